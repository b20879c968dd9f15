"""A thread block's body as a kernel of its own, and its launch."""

import copy
from collections.abc import Iterable

import dace
from dace import nodes

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.codegen.launch import Launch
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import GridSize


class KernelBuilder(DeviceBuilder):
    """Sees all of the host's symbols and containers. The launch passes those that it has used."""

    def __init__(self, host: HostBuilder, name: str, arch: GpuArch, wave: MmaInstruction | None = None) -> None:
        self.host = host
        super().__init__(name, host.debuginfo, self._hosts_symbols(), arch, wave)
        host.names |= self.names
        self.names = host.names  # so that neither takes a name of the other's
        self.block = self._block = self.variable("block")

    def grid_size(self) -> Extent:
        """Asking makes the grid persistent: it gets no more clusters than can be resident."""
        return self.result_of(GridSize("grid_size"))

    def declare(self, containers: Iterable[str]) -> None:
        for name in containers:
            if name not in self.sdfg.arrays:
                self._declare_hosts_symbols()
                self.receive_container(name, self.host.sdfg.arrays[name])

    def launch(self, blocks: Extent, threads: int, cluster_size: int = 1) -> None:
        """Appends this kernel to the host's graph."""
        host = self.host
        with host.scope():
            blocks = host.evaluate("blocks", blocks)
            self._declare_hosts_symbols()
            body, state = self.finish(), host.state(f"launch_{self.sdfg.name}")
            scopes = [
                ("launch", host.index("launch"), 1, Launch(target=self.arch.target, cluster=cluster_size)),
                (body.name, self._block, blocks, dace.ScheduleType.GPU_Device),
                ("threads", self.thread, threads, dace.ScheduleType.GPU_ThreadBlock),
            ]
        maps = [
            state.add_map(label, {index.name: dace.subsets.Range([(0, count - 1, 1)])}, kind, debuginfo=self.debuginfo)
            for label, index, count, kind in scopes
        ]
        self.drop_unused_symbols()
        self._nest(state, [entry for entry, _ in maps], [end for _, end in reversed(maps)])
        self.names.difference_update(self._scopes[0])

    def _nest(self, state: dace.SDFGState, entries: list[nodes.MapEntry], exits: list[nodes.MapExit]) -> None:
        accesses = [(inner, access) for inner in self.sdfg.states() for access in inner.data_nodes()]
        read = {access.data for inner, access in accesses if inner.out_degree(access)}
        written = {access.data for inner, access in accesses if inner.in_degree(access)}
        passed = [name for name, desc in self.sdfg.arrays.items() if not desc.transient]
        inputs, outputs = (dict.fromkeys(name for name in passed if name in side) for side in (read, written))
        node = state.add_nested_sdfg(self.sdfg, inputs, outputs, debuginfo=self.debuginfo)
        node.no_inline = True
        for name in inputs:
            source = nodes.AccessNode(name, self.debuginfo)
            state.add_memlet_path(source, *entries, node, dst_conn=name, memlet=self._memlet(name), propagate=False)
        if not inputs:
            state.add_memlet_path(*entries, node, memlet=dace.Memlet())
        for name in outputs:
            target, memlet = nodes.AccessNode(name, self.debuginfo), self._memlet(name)
            memlet.dynamic = True  # each thread writes a part
            state.add_memlet_path(node, *exits, target, src_conn=name, memlet=memlet, propagate=False)
        for edge in state.edges():  # without propagation, the edges of a path share one memlet
            edge.data = copy.deepcopy(edge.data)

    def _memlet(self, name: str) -> dace.Memlet:
        return copy.deepcopy(self.host.memlets.get(name)) or self.host.sdfg.make_array_memlet(name)

    def _hosts_symbols(self) -> dict[str, dace.typeclass]:
        return {name: dtype for name, dtype in self.host.sdfg.symbols.items() if name in self.host.names}

    def _declare_hosts_symbols(self) -> None:
        """It may have gained some meanwhile."""
        for name, dtype in self._hosts_symbols().items():
            self.sdfg.symbols.setdefault(name, dtype)
