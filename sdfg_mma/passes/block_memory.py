"""Moving a kernel's thread-private temporaries to shared memory, where its whole thread block sees them."""

from collections.abc import Iterable
from typing import Any

import dace
from dace import data, nodes

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.errors import UnsupportedInKernel
from sdfg_mma.graph.extents import upper_bound
from sdfg_mma.graph.scopes import enclosing_map, root_container, root_of_access
from sdfg_mma.graph.uses import Uses

Storage = dace.StorageType
Accesses = Iterable[tuple[dace.SDFGState, nodes.AccessNode]]
_WIDEST_RESULT_BYTES = 4  # a product's temporary may yet be widened


def check_shareable(accesses: Accesses, arch: GpuArch) -> None:
    total = 0
    for (_, name), desc in _private_containers(accesses).items():
        if (size := upper_bound(desc.total_size)) is None:
            raise UnsupportedInKernel(
                f"its kernel's temporary {name} {desc.shape} has no constant bound, so it cannot be shared; "
                "tile the product, or move it out of the map"
            )
        total += size * max(desc.dtype.bytes, _WIDEST_RESULT_BYTES)
    if total > arch.shared_bytes:
        raise UnsupportedInKernel(
            f"its kernel's temporaries need up to {total} bytes of shared memory, over the limit of "
            f"{arch.shared_bytes}; use smaller tiles"
        )


def share_containers(state: dace.SDFGState, kernel: nodes.MapEntry, accesses: Accesses) -> None:
    for (sdfg, name), desc in _private_containers(accesses).items():
        desc.storage = Storage.GPU_Shared
        if isinstance(desc, data.Array):
            size, bounds = upper_bound(desc.total_size), [upper_bound(extent) for extent in desc.shape]
            # DaCe takes a map parameter in a shape for an argument of the program.
            if None not in bounds and desc.is_packed_c_strides() and not _is_described_twice(sdfg, name):
                desc.set_shape(bounds)
            desc.total_size = size
        elif name in Uses(sdfg).in_control_flow:
            _make_array_of_one(sdfg, name)
    _inherit_storage(state, kernel)


def _make_array_of_one(sdfg: dace.SDFG, name: str) -> None:
    """DaCe declares a shared scalar as an array, and still names it as a scalar in conditions and assignments."""
    sdfg.arrays[name] = data.Array(sdfg.arrays[name].dtype, (1,), transient=True, storage=Storage.GPU_Shared)
    for edge in sdfg.all_interstate_edges():
        edge.data.replace(name, f"{name}[0]", replace_keys=False)
    for region in sdfg.all_control_flow_regions():
        region.replace_meta_accesses({name: f"{name}[0]"})


def _private_containers(accesses: Accesses) -> dict[tuple[dace.SDFG, str], data.Data]:
    descs = {(state.sdfg, access.data): access.desc(state.sdfg) for state, access in accesses}
    return {
        key: desc
        for key, desc in descs.items()
        if desc.transient and not isinstance(desc, data.View) and not _is_shared_already(*key)
    }


def _is_shared_already(sdfg: dace.SDFG, name: str) -> bool:
    """A global container is, unless only kernels name it: then DaCe gives each thread its own."""
    if sdfg.arrays[name].storage != Storage.GPU_Global:
        return bool(sdfg.arrays[name].storage == Storage.GPU_Shared)
    accesses = ((state, access) for state in sdfg.states() for access in state.data_nodes() if access.data == name)
    return any(enclosing_map(*access, dace.ScheduleType.GPU_Device) is None for access in accesses)


def _is_described_twice(sdfg: dace.SDFG, name: str) -> bool:
    """Whether a view or a nested graph has a copy of the container's strides."""
    for state in sdfg.states():
        for edge in state.edges():
            ends = [end.data for end in (edge.src, edge.dst) if isinstance(end, nodes.AccessNode)]
            nested = isinstance(edge.src, nodes.NestedSDFG) or isinstance(edge.dst, nodes.NestedSDFG)
            viewed = any(isinstance(sdfg.arrays[end], data.View) for end in ends)
            if name in (edge.data.data, *ends) and (nested or viewed):
                return True
    return False


def _inherit_storage(state: dace.SDFGState, kernel: nodes.MapEntry) -> None:
    """Views and the connectors of nested graphs repeat what their container says."""
    for node, inner in state.scope_subgraph(kernel).all_nodes_recursive():
        if isinstance(node, nodes.AccessNode) and isinstance(node.desc(inner.sdfg), data.View):
            owner, name = root_of_access(inner, node)
            node.desc(inner.sdfg).storage = owner.arrays[name].storage
        elif isinstance(node, nodes.NestedSDFG):
            for edge in (edge for edge in inner.all_edges(node) if edge.data.data):
                owner, name = root_container(inner, edge)
                desc, outer = node.sdfg.arrays[_connector(edge, node)], inner.sdfg.arrays[edge.data.data]
                desc.storage = owner.arrays[name].storage
                if (
                    isinstance(desc, data.Array)
                    and desc.storage == Storage.GPU_Shared
                    and not isinstance(outer, data.View)
                ):
                    desc.total_size = outer.total_size


def _connector(edge: Any, node: nodes.Node) -> str:
    return str(edge.dst_conn if edge.dst is node else edge.src_conn)
