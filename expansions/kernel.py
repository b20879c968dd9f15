"""What all main loops share: the body of one thread block, its containers, and its launch."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import dace
import sympy
from dace import data
from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.fragment_layout import COLUMNS
from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.arch.integers import round_up
from sdfg_mma.arch.swizzle import TILE_ALIGNMENT, VECTOR_BYTES
from sdfg_mma.arch.tiling import DIRECT
from sdfg_mma.arch.types import is_complex
from sdfg_mma.codegen.launch import Launch
from sdfg_mma.expansions.blocks import fragment_shape
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.graph.extents import Extent, unravel
from sdfg_mma.nodes import Block, FragmentAdd, FragmentFill, FragmentLoad, FragmentMma, Synchronize
from sdfg_mma.nodes.block import WaveBlock
from sdfg_mma.nodes.fragments import REGISTERS, Fragments
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.matrix import ATOM_KEY, SWIZZLE_KEY, Batch, Matrix, Pair

Container = tuple[str, data.Data]
K_BLOCK = "k_block"
_SHARED = dace.StorageType.GPU_Shared(dynamic=True)
_BAND_ROWS = 2048  # blocks that run together then cover a near square of the result, whose operands fit in L2
_SLOPED_BAND_ROWS = 512  # with a triangle, the tiles of a band should be about equally long


class KernelBuilder(GraphBuilder):
    """Builds what one thread runs."""

    def __init__(self, plan: Plan, name: str = "", chain: Chain | None = None) -> None:
        name = name or "{}_{}x{}".format(plan.tiling.main_loop, *plan.tiling.block_shape)
        super().__init__(name, chain or plan.product)
        self.plan, self.tiling, self.instruction = plan, plan.tiling, plan.tiling.instruction
        self._workspace = list(filter(None, [*plan.sources.values(), plan.partial_sums]))
        for matrix in self._workspace:
            self.receive(matrix.name, matrix.desc)
        self.thread = self.symbol("thread")
        self.part: Extent = 0
        self._k_range: Pair | None = None

    # ---- containers

    def fragments(
        self, name: str, role: str, *outer: int, grid: tuple[int, int] | None = None, dtype: Any = None
    ) -> Container:
        """Registers for one operand of the wave tile, or for `grid` fragments of it."""
        grid = grid or fragment_shape(self.tiling, role)[:2]
        shape = (*outer, *grid, self.instruction.layout(role).values)
        return self.transient(name, data.Array(dtype or self.instruction.element_type(role), shape, storage=REGISTERS))

    def operand_fragments(self, role: str, *outer: int) -> Container:
        """With a dimension for the planes, after the `outer` ones."""
        return self.fragments(f"{role.lower()}_fragments", role, *outer, self.plan.planes(role))

    def shared(self, name: str, dtype: dace.typeclass, shape: tuple[int, ...], **details: Any) -> Container:
        return self.transient(
            name, data.Array(dtype, shape, storage=_SHARED, lifetime=dace.AllocationLifetime.SDFG, **details)
        )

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
        return self.shared(
            name, dtype, shape, strides=strides, total_size=size, alignment=TILE_ALIGNMENT, location=location
        )

    # ---- positions

    def tile_corner(self, tile: Extent) -> Pair:
        """Where a cluster's tile starts. Also settles its matrix of the batch, and its K blocks."""
        plan, tiles = self.plan, math.prod(self.plan.tile_grid)
        if plan.cuts_k:
            self.part = self.let("part", int_floor(tile, tiles * plan.product.count))
            tile = self.let("in_part", tile - self.part * tiles * plan.product.count)
        if plan.product.batch:
            self.select(plan.product.batch, int_floor(tile, tiles))
            tile = self.let("in_matrix", CMod(tile, tiles))
        corner = self._corner_in_matrix(tile)
        if plan.cuts_k or plan.slope:
            first, stop = self._part_of(*plan.k_runs(corner)) if plan.cuts_k else plan.k_runs(corner)
            unit = plan.k_block_multiple
            self._k_range = self.let("first_k_block", unit * first), self.let("last_k_block", unit * stop - 1) + 1
        return corner

    def _corner_in_matrix(self, tile: Extent) -> Pair:
        """Tiles are numbered down the columns of one band of rows after another; with a triangle, the longest first."""
        axis, backwards = self.plan.slope or (0, False)
        order = -1 if axis else 1
        (down, across), (rows, columns) = self.plan.tile_grid[::order], self.tiling.cluster_shape[::order]
        band = max(1, (_SLOPED_BAND_ROWS if self.plan.slope else _BAND_ROWS) // rows)
        band_start = self.let("band_start", band * int_floor(tile, band * across))
        band_height = self.let("band_height", sympy.Min(band, down - band_start))
        in_band = self.let("in_band", tile - band_start * across)
        row, column = band_start + CMod(in_band, band_height), columns * int_floor(in_band, band_height)
        row = rows * (down - 1 - row if backwards else row)
        return (column, row) if axis else (row, column)

    def _part_of(self, first: Extent, stop: Extent) -> Pair:
        """The first parts get one more run of K blocks than the last."""
        each = self.let("runs_per_part", int_floor(stop - first, self.plan.parts))
        more = self.let("runs_left", CMod(stop - first, self.plan.parts))
        start, end = (first + each * part + sympy.Min(part, more) for part in (self.part, self.part + 1))
        return start, end

    @property
    def k_range(self) -> Pair:
        """The K blocks of the tile whose corner was last asked for."""
        return self._k_range or (0, self.plan.k_blocks)

    @property
    def k_elements(self) -> Pair:
        """The same in elements, less any padding."""
        first, stop = (self.tiling.k_depth * k_block for k_block in self.k_range)
        return first, sympy.Min(stop, self.plan.product.k) if self._k_range else self.plan.product.k

    def select(self, batch: Batch, number: Extent) -> None:
        """Gives the indices of a batch the values of its matrix of this number."""
        for (index, _), value in zip(batch, unravel(number, [extent for _, extent in batch]), strict=True):
            self.assign(index, value)

    def wave_corner(self, wave: Extent) -> Pair:
        """Where a wave's part of the block tile starts."""
        (down, across), (rows, columns) = self.tiling.warps, self.tiling.wave_shape
        row = self.let("wave_row", rows * int_floor(wave, across) if down > 1 else 0)
        return row, self.let("wave_column", columns * CMod(wave, across) if across > 1 else 0)

    def step_window(self, role: str, wave_corner: Pair, depth: Extent) -> tuple[Pair, Pair]:
        """The corner and the shape of what a wave multiplies of A or B in the step that starts at this depth of K."""
        (row, column), (rows, columns), k = wave_corner, self.tiling.wave_shape, self.instruction.k
        return ((row, depth), (rows, k)) if role == "A" else ((depth, column), (k, columns))

    def wave_of_thread(self) -> Extent:
        return self.let("wave", int_floor(self.thread, self.instruction.threads))

    # ---- blocks

    def add(self, kind: type[Block], label: str, **arguments: Any) -> Any:
        own = {"instruction": self.instruction} if issubclass(kind, WaveBlock) else {}
        return super().add(kind, label, **own, **arguments)

    def k_loop(self, *, start: Extent | None = None, stop: Extent | None = None) -> Any:
        """Only the direct loop may be unrolled: unrolling made nvcc zero the wgmma accumulators twice."""
        first, stop = (own if given is None else given for own, given in zip(self.k_range, (start, stop), strict=True))
        return self.loop(K_BLOCK, stop, start=first, unroll=None if self.tiling.main_loop == DIRECT else 1)

    def zeroed(self, name: str) -> Fragments:
        accumulators = Fragments.whole(*self.fragments(name, "Y"))
        self.zero(accumulators)
        return accumulators

    def zero(self, accumulators: Fragments) -> None:
        self.add(FragmentFill, "fill_Y", operand="Y", _result=accumulators)

    def add_into(self, sums: Fragments, addend: Fragments, component: int = 0) -> None:
        """`component` tells to which parts of complex sums a real addend goes."""
        only = component if sums.desc.dtype != addend.desc.dtype else None
        self.add(FragmentAdd, "add_Y", operand="Y", component=only, _left=sums, _right=addend, _result=sums)

    def load(self, role: str, fragments: Fragments, window: Matrix, **details: Any) -> None:
        self.add(FragmentLoad, f"load_{role}", operand=role, _matrix=window, _fragments=fragments, **details)

    def mma(self, accumulators: Fragments, a: Fragments | Matrix, b: Fragments | Matrix, **details: Any) -> None:
        details.setdefault("k_block", self.symbol(K_BLOCK))
        conjugated = details.pop("conjugated", self.plan.product.conjugated)
        if is_complex(self.instruction.input_type):
            details["conjugate_a"], details["conjugate_b"] = conjugated
        self.add(
            FragmentMma, "mma", operand="Y", _a=a, _b=b, _accumulators=accumulators, _result=accumulators, **details
        )

    @contextlib.contextmanager
    def issuing(self, instruction: MmaInstruction) -> Iterator[None]:
        """Blocks and fragments are this instruction's for a while."""
        usual, self.instruction = self.instruction, instruction
        yield
        self.instruction = usual

    @contextlib.contextmanager
    def working_on(self, plan: Plan) -> Iterator[None]:
        """The kernel computes another product for a while."""
        usual = self.plan, self.tiling, self.instruction
        self.plan, self.tiling, self.instruction = plan, plan.tiling, plan.tiling.instruction
        yield
        self.plan, self.tiling, self.instruction = usual

    def synchronize(self, among: str) -> None:
        self.add(Synchronize, f"synchronize_{among}", among=among)

    # ---- launch

    def launch_from(self, host: GraphBuilder, blocks: Extent, threads: int = 0, results: Sequence[Matrix] = ()) -> None:
        """Appends this kernel to the host's graph, with the symbol "block" running over its grid.

        By default it is the product's kernel, with the tiling's threads and cluster. `results` tell what it writes.
        """
        blocks = host.evaluate("blocks", blocks)
        body, work, state = self.finish(), self.work, host.state(f"launch_{self.sdfg.name}")
        schedule = Launch(target=self.plan.arch.target, cluster=1 if threads else self.tiling.cluster_size)
        scopes = [
            ("launch", host.unused("launch"), 1, schedule),
            (body.name, self.symbol("block").name, blocks, dace.ScheduleType.GPU_Device),
            ("threads", self.thread.name, threads or self.tiling.threads, dace.ScheduleType.GPU_ThreadBlock),
        ]
        entries, exits = zip(
            *(
                state.add_map(
                    label, {variable: dace.subsets.Range([(0, count - 1, 1)])}, kind, debuginfo=self.debuginfo
                )
                for label, variable, count, kind in scopes
            ),
            strict=True,
        )
        reads = self._inputs({matrix.name: matrix.memlet for matrix in (*work.inputs, *self._workspace)})
        written = {access.data for inner in body.states() for access in inner.data_nodes() if inner.in_degree(access)}
        writes = {one.name: one.memlet for one in (*work.outputs, *self._workspace, *results) if one.name in written}
        self.drop_unused_symbols()
        node = state.add_nested_sdfg(body, dict.fromkeys(reads), dict.fromkeys(writes), debuginfo=self.debuginfo)
        node.no_inline = True
        for name, memlet in reads.items():
            source = dace.nodes.AccessNode(name, self.debuginfo)
            state.add_memlet_path(source, *entries, node, dst_conn=name, memlet=memlet, propagate=False)
        if not reads:
            state.add_memlet_path(*entries, node, memlet=dace.Memlet())
        for name, memlet in writes.items():
            memlet.dynamic = True  # each thread writes a part
            target = dace.nodes.AccessNode(name, self.debuginfo)
            state.add_memlet_path(node, *exits[::-1], target, src_conn=name, memlet=memlet, propagate=False)
        for edge in state.edges():  # without propagation, the edges of a path share one memlet
            edge.data = copy.deepcopy(edge.data)

    def _inputs(self, known: dict[str, dace.Memlet]) -> dict[str, dace.Memlet]:
        """What is read of the host's containers. Those that this kernel never touches are dropped."""
        accesses = [(state, access) for state in self.sdfg.states() for access in state.data_nodes()]
        passed = [name for name, desc in self.sdfg.arrays.items() if not desc.transient]
        for name in set(passed) - {access.data for _, access in accesses}:
            self.sdfg.remove_data(name, validate=False)
        read = {access.data for state, access in accesses if state.out_degree(access)}
        return {name: known.get(name) or self.sdfg.make_array_memlet(name) for name in passed if name in read}
