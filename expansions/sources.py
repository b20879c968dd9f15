"""What a tuned loop reads: each operand where it lies if it can, else a packed copy in the stream's workspace."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import dace
import sympy
from dace import data
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.swizzle import VECTOR_BYTES, WIDEST_SWIZZLE
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import TilePack, WorkspaceOrMatrix
from sdfg_mma.nodes.packing import tile_shape
from sdfg_mma.planning.alignment import Aligned, readable_in_place
from sdfg_mma.product.forms import Formed, triangle_of
from sdfg_mma.product.matrix import Matrix, Pair

WORKSPACE_FACTOR = 3  # times the operands' size, at most
# A second launch should not repay less work than this. Over a shorter K, wgmma splits less accurately than we promise.
_LEAST_WORK, _LEAST_K = 2**21, 32
_PACK_THREADS = 256


@dataclass(frozen=True, eq=False)
class _Packing:
    """The form of one operand's packed copy."""

    plan: Plan
    role: str

    @property
    def operand(self) -> Matrix:
        return self.plan.product.operand(self.role)

    @property
    def in_place(self) -> Aligned:
        return readable_in_place(self.operand, self.role, self.plan.tiling)

    @property
    def dtype(self) -> dace.typeclass:
        return self.plan.tiling.instruction.element_type(self.role)

    @property
    def axis(self) -> int:
        instruction = self.plan.tiling.instruction
        if instruction.needs_k_major:
            return K_AXES[self.role]
        if instruction.reads_shared_memory and instruction.components > 1:  # K blocks are too short for TMA's lines
            return 1 - K_AXES[self.role]
        return self.operand.layout.contiguous_axis

    @property
    def pitch(self) -> sympy.Expr:
        unit = WIDEST_SWIZZLE // self.dtype.bytes
        return unit * int_ceil(self.operand.shape[self.axis], unit)

    @property
    def matrix_size(self) -> sympy.Expr:
        return self.pitch * self.operand.shape[1 - self.axis]

    @property
    def bytes(self) -> sympy.Expr:
        return self.plan.planes(self.role) * self.operand.count * self.matrix_size * self.dtype.bytes


def packed_bytes(plan: Plan) -> sympy.Expr:
    """For a call that packs whatever it may have to."""
    packings = [_Packing(plan, role) for role in "AB"] if plan.tiling.is_staged else []
    needed = sympy.Add(*(packing.bytes for packing in packings if packing.in_place != Aligned.ALWAYS))
    return sympy.S.Zero if (needed - _allowance(plan)).is_positive and needed.is_number else needed


def _allowance(plan: Plan) -> sympy.Expr:
    product = plan.product
    return WORKSPACE_FACTOR * (
        product.input_bytes + sympy.Mul(product.count, *product.y.shape, product.result_type.bytes)
    )


class Sources:
    """Appends the tests that decide, for each call, whether the tuned loop runs and what is packed for it."""

    def __init__(self, host: GraphBuilder, plan: Plan, tilings: Iterable[MmaTiling], already_claimed: Extent) -> None:
        # How far a tile's K blocks may reach into the zeros beyond a diagonal.
        self._reach = max(max(tiling.cluster_shape) + plan.k_block_multiple * tiling.k_depth for tiling in tilings)
        self._host, self._plan, product = host, plan, plan.product
        self._packs: dict[_Packing, sympy.Expr] = {}  # 1 or 0
        conditions = []
        for packing in (_Packing(plan, role) for role in "AB"):
            aligned = 0 if packing.in_place == Aligned.NEVER else self._lies_ready(packing)
            if packing.in_place == Aligned.ALWAYS:
                conditions.append(sympy.Ne(aligned, 0))
            else:
                self._packs[packing] = sympy.sympify(1 - aligned)
        if self._packs:
            needed = sum(packs * packing.bytes for packing, packs in self._packs.items())
            spare = self._wide("spare_bytes", _allowance(plan) - needed - already_claimed)
            work = self._wide("work", product.count * product.m * product.n * product.k)
            pays = sympy.And(spare >= 0, work >= _LEAST_WORK, product.k >= _LEAST_K)
            conditions.append(sympy.Or(sympy.Eq(sum(self._packs.values()), 0), pays))
        self.usable = sympy.And(*conditions)

    def _lies_ready(self, packing: _Packing) -> sympy.Expr:
        """1 or 0. With an odd K, the last byte of a 4-bit line holds something else too."""
        operand, aligned = packing.operand, self._host.aligned(packing.role, packing.operand.stored)
        if isinstance(operand, Formed) and packing.in_place == Aligned.SOMETIMES:
            return self._host.evaluate("ready", aligned * CMod(operand.extents[K_AXES[packing.role]] + 1, 2))
        return aligned

    def prepare(self) -> dict[str, Matrix]:
        """Appends the packing, and returns the plan's sources."""
        sources = {packing.role: self._source(packing, packs) for packing, packs in self._packs.items()}
        plan = dataclasses.replace(
            self._plan, sources={role: self._plan.product.operand(role).stored for role in "AB"} | sources
        )
        if sources:
            self._launch_packing(plan)
        return plan.sources

    def _wide(self, name: str, value: Extent) -> sympy.Expr:
        return self._host.evaluate(name, value, dace.int64)

    def _source(self, packing: _Packing, packs: sympy.Expr) -> Matrix:
        """A reference to the operand or to its copy, whose strides are those of whichever it is."""
        host, operand, name = self._host, packing.operand, packing.role.lower()
        batch, planes = operand.batch, self._plan.planes(packing.role)
        outer = [
            (index, extent, operand.at({index.name: 1}).first.offset - operand.first.offset) for index, extent in batch
        ]
        if packs == 1 and batch:  # one dimension serves any rank
            outer = [(operand.number, operand.count, 0)]
        if planes > 1:
            outer.insert(0, (plane := dace.symbol(host.unused("plane")), planes, 0))
            batch = ((plane, sympy.Integer(planes)), *batch)

        def stride(label: str, own: Extent, packed: Extent) -> sympy.Expr:
            return self._wide(f"{name}_{label}", (1 - packs) * sympy.expand(own) + packs * packed)

        extents = [extent for _, extent, _ in outer]
        strides = [
            stride(f"stride_{axis}", own, packing.matrix_size * sympy.Mul(*extents[axis + 1 :]))
            for axis, (_, _, own) in enumerate(outer)
        ]
        pitch = stride("pitch", operand.strides[1 - packing.axis], packing.pitch)
        width, shape = VECTOR_BYTES // packing.dtype.bytes, list(operand.shape)
        shape[packing.axis] = width * int_ceil(shape[packing.axis], width)
        strides += [pitch, 1] if packing.axis else [1, pitch]
        desc = data.ArrayReference(
            packing.dtype, [*extents, *shape], strides=strides, storage=dace.StorageType.GPU_Global
        )
        container = host.transient(f"{name}_source", desc)
        source = Matrix.whole(*container, *(index for index, _, _ in outer))
        target = dace.Memlet.from_array(*container)
        host.add(
            WorkspaceOrMatrix,
            f"place_{packing.role}",
            operand=packing.role,
            bytes=packs * packing.bytes,
            _matrix=operand.stored,
            _result=target,
        )
        return dataclasses.replace(source, shape=operand.shape, batch=batch)

    def _launch_packing(self, plan: Plan) -> None:
        """One kernel for both operands; one that needs no packing gets no blocks."""
        g, first_block = KernelBuilder(plan, "pack"), sympy.S.Zero
        for packing, packs in self._packs.items():
            source, operand = plan.sources[packing.role], packing.operand
            shape = tile_shape(source)
            grid = [int_ceil(extent, side) for extent, side in zip(operand.shape, shape, strict=True)]
            tile, tiles = g.symbol("block") - first_block, packs * operand.count * grid[0] * grid[1]
            with g.branch(packing.role, sympy.And(tile >= 0, tile < tiles)):
                g.select(operand.batch, int_floor(tile, grid[0] * grid[1]))
                fast = operand.layout.contiguous_axis
                along = {fast: CMod(tile, grid[fast]), 1 - fast: CMod(int_floor(tile, grid[fast]), grid[1 - fast])}
                corner = g.let("row", shape[0] * along[0]), g.let("column", shape[1] * along[1])
                with g.branch("needed", self._is_read(operand, corner, shape)):
                    _pack_tile(g, packing.role, corner, shape)
            first_block += tiles
        results = [_padded(plan.sources[packing.role]) for packing in self._packs]
        g.launch_from(self._host, first_block, _PACK_THREADS, results)

    def _is_read(self, operand: Matrix, corner: Pair, shape: Pair) -> sympy.Basic:
        if (triangle := triangle_of(operand)) is None or triangle.mirrored:
            return sympy.true
        long, short = (0, 1) if triangle.lower else (1, 0)
        return corner[short] - corner[long] < shape[long] + self._reach


def _pack_tile(g: KernelBuilder, role: str, corner: Pair, shape: Pair) -> None:
    source, operand = g.plan.sources[role], g.plan.product.operand(role)
    packed = _padded(source).window(corner, shape, (True, True))
    packed = dataclasses.replace(packed, batch=source.batch[: len(source.batch) - len(operand.batch)])
    details = {"operand": role, "planes": g.plan.planes(role), "components": g.instruction.components}
    g.add(TilePack, f"pack_{role}", _matrix=operand.window(corner, shape, (True, True)), _packed=packed, **details)


def _padded(source: Matrix) -> Matrix:
    return dataclasses.replace(source, shape=source.desc.shape[-2:])
