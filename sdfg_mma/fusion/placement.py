"""Which statements will run on the GPU. Only those become kernels of ours."""

import functools
from typing import Any

import dace
import networkx as nx
from dace import data, nodes

from sdfg_mma.fusion.statements import MapStatement
from sdfg_mma.graph.uses import Uses

Schedule = dace.ScheduleType
_GLOBAL = dace.StorageType.GPU_Global
_DEVICE = None  # stands for all that is no scalar of the host's


class Placement:
    def __init__(self, uses: Uses, *, everything_moves: bool) -> None:
        self._uses, self.everything_moves = uses, everything_moves

    def runs_on_gpu(self, statement: MapStatement) -> bool:
        if not all(map(self.is_ours, statement.nodes)):
            return False
        if not self.everything_moves:
            in_memory = (one for one in statement.sources if not one.is_by_value)
            return all(tensor.desc.storage == _GLOBAL for tensor in (*in_memory, *statement.results))
        if not all(isinstance(node, nodes.Tasklet) for node in statement.nodes):
            return True
        # What the host needs, or can work out without waiting, it keeps.
        if any(result.name in self._for_host for result in statement.results):
            return False
        return any(self._is_on_device(one.name) for one in statement.program.operands.values())

    def holds(self, state: dace.SDFGState) -> bool:
        """Whether all the arrays of a state will be on the GPU. Else its end may be where the host waits for them."""
        arrays = (desc for access in state.data_nodes() if type(desc := access.desc(state.sdfg)) is data.Array)
        return self.everything_moves or all(desc.storage == _GLOBAL for desc in arrays)

    def is_ours(self, node: nodes.Node) -> bool:
        """Not if the user has tuned it, or wants it measured."""
        if isinstance(node, nodes.MapEntry):
            schedules = Schedule.Default, Schedule.GPU_Device, *[Schedule.CPU_Multicore] * self.everything_moves
            if node.map.schedule not in schedules or node.map.gpu_block_size or node.map.unroll:
                return False
        is_measured = isinstance(node, nodes.MapEntry | nodes.CodeNode)
        return not is_measured or node.instrument == dace.InstrumentationType.No_Instrumentation

    def _is_on_device(self, name: str) -> bool:
        return self._key(name) is _DEVICE or name in self._device_scalars

    def _key(self, name: str) -> str | None:
        desc = self._uses.sdfg.arrays[name]
        return name if type(desc) is data.Scalar and desc.storage != _GLOBAL else _DEVICE

    @functools.cached_property
    def _device_scalars(self) -> set[Any]:
        """Those that a kernel writes, or that are computed from such."""
        flows = nx.DiGraph()
        flows.add_node(start := object())
        for state in self._uses.sdfg.states():
            for edge in (edge for edge in state.edges() if edge.data.data):
                ends = [
                    self._key(end.data) if isinstance(end, nodes.AccessNode) else end for end in (edge.src, edge.dst)
                ]
                if isinstance(ends[0], nodes.Tasklet | str) and ends[1] is not _DEVICE:
                    flows.add_edge(*ends)
                elif ends[1] is not _DEVICE:
                    flows.add_edge(start, ends[1])
        return nx.descendants(flows, start)

    @functools.cached_property
    def _for_host(self) -> set[str]:
        """The scalars that decide a branch or bound a map."""
        edges = (edge for state in self._uses.sdfg.states() for edge in state.edges() if edge.dst_conn)
        bounds = (edge for edge in edges if isinstance(edge.dst, nodes.EntryNode) and edge.dst_conn[:3] != "IN_")
        names = self._uses.in_control_flow | {edge.data.data for edge in bounds}
        return {name for name in names if type(self._uses.sdfg.arrays.get(name)) is data.Scalar}
