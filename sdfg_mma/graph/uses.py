"""Where the containers of one graph are used, found in one sweep."""

import collections
from collections.abc import Collection

import dace
from dace import nodes

_PASSING = (dace.AllocationLifetime.Scope, dace.AllocationLifetime.State, dace.AllocationLifetime.SDFG)


class Uses:
    def __init__(self, sdfg: dace.SDFG) -> None:
        self.sdfg = sdfg
        self.accesses: dict[str, dict[nodes.AccessNode, dace.SDFGState]] = collections.defaultdict(dict)
        for state in sdfg.states():
            self.note(state, state.data_nodes())
        regions = (block for block in sdfg.all_control_flow_blocks() if hasattr(block, "get_meta_codeblocks"))
        self.in_control_flow = {name for edge in sdfg.all_interstate_edges() for name in edge.data.free_symbols}
        for region in regions:
            self.in_control_flow |= {name for code in region.get_meta_codeblocks() for name in code.get_free_symbols()}

    def note(self, state: dace.SDFGState, accesses: Collection[nodes.AccessNode]) -> None:
        for access in accesses:
            self.accesses[access.data][access] = state

    def forget(self, access: nodes.AccessNode) -> None:
        self.accesses[access.data].pop(access, None)

    def is_temporary(self, name: str) -> bool:
        """Whether only its access nodes can see its values."""
        desc = self.sdfg.arrays[name]
        is_plain = type(desc) in (dace.data.Array, dace.data.Scalar) and name not in self.sdfg.constants_prop
        return is_plain and desc.transient and desc.lifetime in _PASSING and name not in self.in_control_flow

    def is_confined(self, name: str, to: Collection[nodes.Node]) -> bool:
        return self.is_temporary(name) and all(access in to for access in self.accesses[name])

    def is_written(self, name: str) -> bool:
        return any(access in state.nx and state.in_degree(access) for access, state in self.accesses[name].items())

    def remove(self, state: dace.SDFGState, doomed: Collection[nodes.Node]) -> None:
        """Removes nodes, and the transients that only they named."""
        state.remove_nodes_from([node for node in doomed if node in state.nx])
        self.release([node for node in doomed if isinstance(node, nodes.AccessNode)])

    def release(self, accesses: Collection[nodes.AccessNode]) -> None:
        for access in accesses:
            self.forget(access)
        for name in {access.data for access in accesses}:
            desc = self.sdfg.arrays.get(name)
            if desc is not None and desc.transient and not self.accesses[name] and name not in self.in_control_flow:
                del self.sdfg.arrays[name]  # remove_data would sweep the graph again
