"""A fused map as one nested graph."""

import dataclasses

import dace
from dace import data

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.expansions.builder.graph import GraphBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.host.adapters import add_nested
from sdfg_mma.expansions.host.check import Provenance, heading_fields
from sdfg_mma.expansions.kernels.reduction import launch_nest
from sdfg_mma.nodes import MapHeading
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.tensor import Tensor


def nest_graph(arch: GpuArch, nest: Nest, symbols: dict[str, dace.typeclass], provenance: Provenance) -> dace.SDFG:
    """`symbols` are those of the nest, as they are declared around it."""
    tensors = nest.program.operands.values()
    scalars = {one.name: one for one in tensors if isinstance(one.desc, data.Scalar) and not one.is_by_value}
    views = {name: _as_array(one, dace.utils.find_new_name(f"{name}_array", symbols)) for name, one in scalars.items()}
    inner = nest.with_program(nest.program.mapped(lambda tensor: views.get(tensor.name, tensor)))

    host = HostBuilder("mma_map", nest.debuginfo, symbols)
    outer = GraphBuilder("mma_operands", nest.debuginfo, symbols) if scalars else host
    host.receive(inner.program.operands.values())
    outer.receive(tensors)
    outer.append(MapHeading("heading", extents=tuple(nest.extents.values()), **heading_fields(provenance, arch)))
    launch_nest(host, arch, inner)
    if scalars:
        for view in views.values():
            outer.sdfg.add_datadesc(view.name, view.desc.clone())
        viewed = {view.name: scalars[name] for name, view in views.items()}
        add_nested(outer.state("map"), host.finish(), inner.sources, inner.results, viewed, nest.debuginfo)
    return outer.finish()


def _as_array(scalar: Tensor, name: str) -> Tensor:
    """Blocks take pointers."""
    desc = data.ArrayView(scalar.dtype, [1], transient=True, storage=scalar.desc.storage)
    return dataclasses.replace(scalar, name=name, desc=desc)
