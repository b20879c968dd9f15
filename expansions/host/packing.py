"""What a staged loop reads: each operand where it lies if it can, else a packed copy in the stream's workspace."""

import dataclasses

import dace
import sympy
from dace import data
from dace.symbolic import CMod, int_ceil

from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.kernels.pack import PackJob, launch_pack
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.alignment import Aligned, gather_sizes
from sdfg_mma.planning.dispatch import Dispatch
from sdfg_mma.planning.packing import Packing, packing_pays, work_of, workspace_allowance
from sdfg_mma.product.forms import Formed
from sdfg_mma.product.matrix import Matrix


def gather_tests(host: HostBuilder, role: str, matrix: Matrix) -> list[sympy.Basic]:
    """All hold in a call in which threads can copy it in vectors."""
    width = VECTOR_BYTES // matrix.dtype.bytes
    tests = [sympy.Eq(CMod(size, width), 0) for size in gather_sizes(matrix) or ()]
    return [*tests, sympy.Ne(host.starts_aligned(role, matrix), 0)]


class Sources:
    """Appends the tests that decide, for each call, whether a staged loop runs and what is packed for it."""

    def __init__(self, host: HostBuilder, dispatch: Dispatch, already_claimed: Extent) -> None:
        self._host, self._dispatch = host, dispatch
        self._is_packed: dict[Packing, sympy.Expr] = {}  # 1 or 0
        conditions = []
        for packing in dict.fromkeys(dispatch.packings.values()):
            is_ready = 0 if packing.in_place == Aligned.NEVER else self._lies_ready(packing)
            if packing.in_place == Aligned.ALWAYS:
                conditions.append(sympy.Ne(is_ready, 0))
            else:
                self._is_packed[packing] = sympy.sympify(1 - is_ready)
        if self._is_packed:
            packs_nothing = sympy.Eq(sum(self._is_packed.values()), 0)
            conditions.append(sympy.Or(packs_nothing, self._packing_pays(already_claimed)))
        if dispatch.product.related:  # no tensor map describes an empty matrix
            conditions += [size > 0 for one in dispatch.unswapped.product.members for size in (one.m, one.n, one.k)]
        self.usable = sympy.And(*conditions)

    def claim(self) -> list[PackJob]:
        """Only takes the workspace."""
        return [PackJob(packing, self._source(packing, flag), flag) for packing, flag in self._is_packed.items()]

    def prepare(self, only_if: dace.Memlet | None = None) -> dict[str, Matrix]:
        """Appends the packing, which a flag on the GPU may call off. Returns what is to be read in place of A and B."""
        dispatch, jobs = self._dispatch, self.claim()
        if jobs:
            staged = (plan for plan in dispatch.plans if plan.tiling.is_staged)
            reach = max(max(one.tiling.cluster_shape) + one.k_block_multiple * one.tiling.k_depth for one in staged)
            launch_pack(self._host, dispatch.arch, jobs, reach, only_if)
        packed = {job.packing: job.target for job in jobs}
        return {name: packed.get(packing, packing.operand.stored) for name, packing in dispatch.packings.items()}

    def _lies_ready(self, packing: Packing) -> sympy.Expr:
        """1 or 0. With an odd K, the last byte of a 4-bit line holds something else too."""
        operand, aligned = packing.operand, self._host.aligned(packing.role, packing.operand.stored)
        if isinstance(operand, Formed) and packing.in_place == Aligned.SOMETIMES:
            return self._host.evaluate("ready", aligned * CMod(operand.extents[K_AXES[packing.role]] + 1, 2))
        return aligned

    def _packing_pays(self, already_claimed: Extent) -> sympy.Basic:
        host, product = self._host, self._dispatch.unswapped.product
        needed = sum(flag * packing.bytes for packing, flag in self._is_packed.items())
        spare = host.evaluate("spare_bytes", workspace_allowance(product) - needed - already_claimed, dace.int64)
        return packing_pays(spare, host.evaluate("work", work_of(product), dace.int64), product.whole_extents[2])

    def _source(self, packing: Packing, is_packed: sympy.Expr) -> Matrix:
        """A reference to the operand or to its copy, whose strides are those of whichever it is."""
        host, operand, name = self._host, packing.operand, packing.role.lower()
        batch = operand.batch
        # The index, the extent and the operand's own stride of each dimension before the matrix's two.
        outer = [(index, extent, _batch_stride(operand, index)) for index, extent in batch]
        if is_packed == 1 and batch:  # one dimension serves any rank
            outer = [(operand.number, operand.count, 0)]
        if packing.planes > 1:
            plane = host.index("plane")
            outer.insert(0, (plane, packing.planes, 0))
            batch = ((plane, sympy.Integer(packing.planes)), *batch)

        def stride(label: str, own: Extent, packed: Extent) -> sympy.Expr:
            either = (1 - is_packed) * sympy.expand(own) + is_packed * packed
            return host.evaluate(f"{name}_{label}", either, dace.int64)

        extents = [extent for _, extent, _ in outer]
        strides = [
            stride(f"stride_{axis}", own, packing.matrix_size * sympy.Mul(*extents[axis + 1 :]))
            for axis, (_, _, own) in enumerate(outer)
        ]
        pitch = stride("pitch", operand.strides[1 - packing.axis], packing.pitch)
        strides += [pitch, 1] if packing.axis else [1, pitch]
        width, shape = VECTOR_BYTES // packing.dtype.bytes, list(operand.shape)
        shape[packing.axis] = width * int_ceil(shape[packing.axis], width)
        storage = dace.StorageType.GPU_Global
        desc = data.ArrayReference(packing.dtype, [*extents, *shape], strides=strides, storage=storage)
        reference = host.transient(f"{name}_source", desc)
        host.workspace(packing.role, reference, is_packed * packing.bytes, otherwise=operand.stored)
        source = Matrix.whole(*reference, *(index for index, _, _ in outer))
        return dataclasses.replace(source, shape=operand.shape, batch=batch)


def _batch_stride(matrix: Matrix, index: dace.symbol) -> sympy.Expr:
    return matrix.at({index.name: 1}).first.offset - matrix.first.offset
