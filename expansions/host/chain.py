"""A chain as one nested graph."""

from collections.abc import Sequence

import dace

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.host.check import Provenance, heading_fields
from sdfg_mma.expansions.kernels.chain import launch_chain
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.planning.chains import ChainPlan
from sdfg_mma.product.chain import Chain


def chain_graph(arch: GpuArch, chain: Chain, plan: ChainPlan, provenances: Sequence[Provenance]) -> dace.SDFG:
    """Each link has a provenance, and gets a check."""
    host = HostBuilder("mma_chain", chain.debuginfo, chain.symbols)
    host.receive([*chain.inputs, *chain.outputs])
    explanation = (
        f"A block works on {plan.teams} of the chain's elements at a time, "
        f"in {plan.shared_bytes} bytes of shared memory."
    )
    for link, provenance in zip(plan.links, provenances, strict=True):
        fields = heading_fields(provenance, arch) | {"extents": link.extents, "count": chain.count}
        host.append(ProductCheck("check_sizes", tiling_fields=link.tiling.to_json(), explanation=explanation, **fields))
    launch_chain(host, arch, chain, plan)
    return host.finish()
