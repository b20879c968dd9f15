"""The body of one thread block: its shared memory, and the blocks that copy, wait and tell threads apart."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import dace
import sympy
from dace import data
from dace.symbolic import int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS
from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.arch.integers import round_up
from sdfg_mma.arch.swizzle import TILE_ALIGNMENT, VECTOR_BYTES
from sdfg_mma.codegen.guards import DataFault
from sdfg_mma.expansions.builder.fragments import FragmentBlocks
from sdfg_mma.expansions.builder.graph import Container
from sdfg_mma.expansions.builder.host import TensorMap
from sdfg_mma.graph.extents import Extent, unravel
from sdfg_mma.nodes import (
    AsyncCommit,
    AsyncFence,
    AsyncWait,
    AwaitPreviousKernel,
    BarrierArrive,
    BarrierExpect,
    BarrierInit,
    BarrierWait,
    Elect,
    IndexLoad,
    PatchCopy,
    ReportFault,
    SetRegisters,
    Synchronize,
    TensorMapPrefetch,
    TileLoad,
    TilePack,
    TileStore,
    TmaLoad,
    TmaStore,
    WarpAny,
    WarpUniform,
    WaveIndex,
)
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import ATOM_KEY, SWIZZLE_KEY, Batch, Matrix

Among = Literal["wave", "block", "cluster"]
Queue = Literal["copy", "store", "mma"]
_SHARED = dace.StorageType.GPU_Shared(dynamic=True)


class DeviceBuilder(FragmentBlocks):
    """Builds what one thread runs. As it stands, its block is alone, as within a user's kernel."""

    def __init__(
        self,
        name: str,
        debuginfo: dace.DebugInfo | None,
        symbols: Mapping[str, dace.typeclass],
        arch: GpuArch,
        wave: MmaInstruction | None,
    ) -> None:
        """A wave is the threads that issue the instruction `wave` together."""
        super().__init__(name, debuginfo, symbols)
        self.arch, self._wave = arch, wave
        self.block: Extent = 0
        self._common: dict[str, Container] = {}
        self.thread = self.variable("thread")

    # ---- shared memory

    def shared(self, name: str, dtype: dace.typeclass, shape: tuple[int, ...], **layout: Any) -> Container:
        desc = data.Array(dtype, shape, storage=_SHARED, lifetime=dace.AllocationLifetime.SDFG, **layout)
        return self.transient(name, desc)

    def once(self, purpose: str, allocate: Callable[[], Container]) -> Container:
        """For a buffer that related products use in turn."""
        if purpose not in self._common:
            self._common[purpose] = allocate()
        return self._common[purpose]

    def shared_tiles(
        self,
        name: str,
        dtype: dace.typeclass,
        axis: int,
        shape: tuple[int, ...],
        swizzle: int,
        atom: int = VECTOR_BYTES,
    ) -> Container:
        """Swizzled tiles, contiguous along `axis`, in the last two dimensions of `shape`."""
        *outer, rows, columns = shape
        strides = [math.prod(shape[number + 1 :]) for number in range(len(outer))]
        strides += [columns, 1] if axis == COLUMNS else [1, rows]
        size = round_up(math.prod(shape), TILE_ALIGNMENT // dtype.bytes)
        location = {SWIZZLE_KEY: str(swizzle)} | ({ATOM_KEY: str(atom)} if atom != VECTOR_BYTES else {})
        layout = {"strides": strides, "total_size": size, "alignment": TILE_ALIGNMENT, "location": location}
        return self.shared(name, dtype, shape, **layout)

    # ---- who does what

    def grid_size(self) -> Extent:
        return 1

    def wave_of_thread(self) -> Extent:
        assert self._wave is not None
        return self.let("wave", int_floor(self.thread, self._wave.threads))

    def uniform_wave(self, name: str = "wave") -> dace.symbol:
        """The same, in a way that ptxas knows to be equal in all lanes."""
        return self.result_of(WaveIndex(name, instruction=self._wave))

    def is_elected(self) -> sympy.Basic:
        """Holds in one thread of each wave."""
        return sympy.Ne(self.result_of(Elect("elected", instruction=self._wave)), 0)

    def set_registers(self, count: int, *, grows: bool) -> None:
        self.append(SetRegisters("set_registers", count=count, grows=grows))

    # ---- indices

    def select(self, batch: Batch, number: Extent) -> None:
        """Gives the indices of a batch the values of its matrix of this number."""
        for (index, _), value in zip(batch, unravel(number, [extent for _, extent in batch]), strict=True):
            self.assign(index, value)

    def load_integer(self, name: str, element: dace.Memlet, dtype: dace.typeclass = dace.int32) -> dace.symbol:
        return self.result_of(IndexLoad(name), dtype, _indices=element)

    def load_index(self, index: dace.symbol, element: dace.Memlet, extent: Extent, flag: dace.Memlet) -> sympy.Basic:
        """A negative one wraps. Returns the condition that it lies within the extent; if not, that is reported."""
        self.results_of(IndexLoad(index.name, extent=extent), [index], _indices=element, _flag=flag)
        return index >= 0

    def in_any_lane(self, name: str, value: Extent) -> dace.symbol:
        return self.result_of(WarpAny(name, value=value))

    def make_uniform(self, variable: dace.symbol) -> None:
        self.results_of(WarpUniform(f"same_{variable}", value=variable), [variable])

    def report(self, fault: DataFault, flag: dace.Memlet) -> None:
        self.append(ReportFault("report", fault=fault.name), _flag=flag)

    # ---- waiting

    def synchronize(self, among: Among, *, relaxed: bool = False) -> None:
        wave = self._wave or ""  # a kernel without a product has only warps
        self.append(Synchronize(f"synchronize_{among}", among=among, relaxed=relaxed, instruction=wave))

    def await_previous_kernel(self) -> None:
        """Lets the kernel start early, where the GPU can. Global memory is off limits until here."""
        if self.arch.early_launches:
            self.append(AwaitPreviousKernel("await_previous_kernel"))

    def fence(self, queue: Queue, accumulators: Fragments | None = None) -> None:
        self.append(AsyncFence(f"fence_{queue}", queue=queue), **_pinning(accumulators))

    def commit(self, queue: Queue) -> None:
        self.append(AsyncCommit(f"commit_{queue}", queue=queue))

    def wait(self, queue: Queue, *, pending: int = 0, accumulators: Fragments | None = None) -> None:
        self.append(AsyncWait(f"wait_for_{queue}", queue=queue, pending=pending), **_pinning(accumulators))

    def barriers(self, name: str, shape: tuple[int, ...], arrivals: int) -> str:
        """A new row of mbarriers. A relaxed `synchronize` must publish them."""
        row = self.shared(name, dace.uint64, shape)
        self.append(BarrierInit(f"init_{name}", arrivals=arrivals), _barrier=dace.Memlet.from_array(*row))
        return row[0]

    def barrier_wait(self, label: str, barrier: dace.Memlet, phase: Extent) -> None:
        self.append(BarrierWait(label, parity=phase), _barrier=barrier)

    def barrier_expect(self, barrier: dace.Memlet, size: int) -> None:
        self.append(BarrierExpect("expect_stage", bytes=size), _barrier=barrier)

    def barrier_arrive(
        self, label: str, barrier: dace.Memlet, *, receivers: Extent = 0, each_warp: bool = False
    ) -> None:
        block = BarrierArrive(label, receivers=receivers, each_warp=each_warp, instruction=self._wave)
        self.append(block, _barrier=barrier)

    # ---- copies

    def copy_to_tile(self, role: str, window: Matrix, tile: Matrix) -> None:
        """With cp.async, where the GPU has it."""
        block = TileLoad(f"copy_{role}", operand=role, asynchronous=self.arch.async_copies, instruction=self._wave)
        self.append(block, _matrix=window, _tile=tile)

    def copy_from_tile(self, tile: Matrix, window: Matrix) -> None:
        self.append(TileStore("store_Y", operand="Y", instruction=self._wave), _tile=tile, _matrix=window)

    def copy_patch(
        self, label: str, source: dace.Memlet, target: dace.Memlet, among: Among, *, as_span: bool, asynchronous: bool
    ) -> None:
        block = PatchCopy(label, among=among, as_span=as_span, asynchronous=asynchronous, instruction=self._wave)
        self.append(block, _from=source, _to=target)

    def pack(self, role: str, window: Matrix, packed: Matrix, planes: int, components: int) -> None:
        block = TilePack(f"pack_{role}", operand=role, planes=planes, components=components)
        self.append(block, _matrix=window, _packed=packed)

    def prefetch(self, role: str, tensor_map: TensorMap) -> None:
        self.append(TensorMapPrefetch(f"prefetch_map_{role}", operand=role), _map=tensor_map)

    def tma_load(
        self, role: str, tensor_map: TensorMap, window: Matrix, tile: Matrix, barrier: dace.Memlet, receivers: Extent
    ) -> None:
        block = TmaLoad(f"copy_{role}", operand=role, receivers=receivers, **_through(tensor_map))
        self.append(block, _map=tensor_map, _matrix=window, _tile=tile, _barrier=barrier)

    def tma_store(self, tensor_map: TensorMap, tile: Matrix, window: Matrix) -> None:
        self.append(
            TmaStore("store_Y", operand="Y", **_through(tensor_map)), _map=tensor_map, _tile=tile, _matrix=window
        )


def _pinning(accumulators: Fragments | None) -> dict[str, Fragments]:
    return {"_accumulators": accumulators, "_result": accumulators} if accumulators else {}


def _through(tensor_map: TensorMap) -> dict[str, Any]:
    return {"map_origin": tensor_map.origin} | tensor_map.order
