"""The blocks that run on the host, before a launch."""

import dace
from dace import data

from sdfg_mma.codegen.guards import DataFault
from sdfg_mma.codegen.launch import TENSOR_MAP
from sdfg_mma.expansions.builder.graph import Container, GraphBuilder
from sdfg_mma.graph.extents import Extent, exact, typical
from sdfg_mma.nodes import (
    AlignmentTest,
    FaultFlag,
    SmCount,
    TensorMapEncode,
    VariantChoice,
    Workspace,
    WorkspaceOrMatrix,
    WorkspaceTest,
)
from sdfg_mma.product.matrix import Matrix


class TensorMap:
    """One that was encoded for a matrix, or for a batch of them."""

    def __init__(self, name: str, matrix: Matrix, *, by_stride: bool = False) -> None:
        self.memlet = dace.Memlet(f"{name}[0]")
        self.origin, self.order = matrix.first.start, _order(matrix, by_stride)


class HostBuilder(GraphBuilder):
    def sm_count(self) -> dace.symbol:
        return self.result_of(SmCount("sm_count"))

    def aligned(
        self, role: str, matrix: Matrix, *, whole_vectors: bool = False, by_stride: bool = False
    ) -> dace.symbol:
        """1 if the matrix can be moved in 16-byte vectors in this call, else 0."""
        test = AlignmentTest(
            f"{role.lower()}_aligned", operand=role, whole_vectors=whole_vectors, **_axes(matrix, by_stride)
        )
        return self.result_of(test, _matrix=matrix)

    def starts_aligned(self, role: str, matrix: Matrix) -> dace.symbol:
        """The same of its first element alone."""
        test = AlignmentTest(f"{role.lower()}_aligned", operand=role, only_start=True, **_axes(matrix))
        return self.result_of(test, _matrix=matrix)

    def choose_variant(
        self, rule: str, extents: tuple[Extent, Extent, Extent], count: Extent, input_bytes: Extent, groups: Extent
    ) -> tuple[dace.symbol, dace.symbol]:
        """The number of this call's variant, and its slices of K."""
        choice = VariantChoice(
            "choose", rule=rule, extents=extents, count=count, input_bytes=input_bytes, groups=groups
        )
        variant, slices = self.variable("variant"), self.variable("slices")
        self.results_of(choice, [variant, slices])
        return variant, slices

    def encode_tensor_map(
        self,
        role: str,
        matrix: Matrix,
        box: tuple[int, int],
        swizzle: int,
        *,
        to_tf32: bool = False,
        by_stride: bool = False,
    ) -> TensorMap:
        name, _ = self.transient(f"{role.lower()}_map", data.Scalar(TENSOR_MAP, storage=dace.StorageType.Register))
        tensor_map, lines = TensorMap(name, matrix, by_stride=by_stride), box[1 - matrix.layout.contiguous_axis]
        details = {"box_lines": lines, "swizzle": swizzle, "to_tf32": to_tf32} | _axes(matrix, by_stride)
        self.append(TensorMapEncode(f"encode_{role}", operand=role, **details), _matrix=matrix, _result=tensor_map)
        return tensor_map

    def workspace(
        self, role: str, reference: Container, size: Extent, otherwise: Matrix | None = None, *, skipped: Extent = 0
    ) -> None:
        """Points a reference at `size` bytes of the stream's workspace; if that is 0, at the matrix `otherwise`."""
        label, target = f"place_{role}", dace.Memlet.from_array(*reference)
        if otherwise is None:
            self.append(Workspace(label, operand=role, bytes=size, skipped=skipped), _result=target)
        else:
            block = WorkspaceOrMatrix(label, operand=role, bytes=size, outer_axes=otherwise.batch_axes)
            self.append(block, _matrix=otherwise, _result=target)

    def has_workspace(self, role: str, size: Extent) -> dace.symbol:
        return self.result_of(WorkspaceTest("has_workspace", operand=role, bytes=size))

    def fault_flag(self) -> dace.Memlet:
        """Where kernels report a bad index."""
        desc = data.ArrayReference(dace.int32, [len(DataFault)], storage=dace.StorageType.GPU_Global, may_alias=True)
        flag = dace.Memlet.from_array(*self.transient("fault_flag", desc))
        self.append(FaultFlag("place_flag"), _result=flag)
        return flag


def _axes(matrix: Matrix, by_stride: bool = False) -> dict[str, object]:
    return {"contiguous_axis": matrix.layout.contiguous_axis} | _order(matrix, by_stride)


def _order(matrix: Matrix, by_stride: bool) -> dict[str, object]:
    """A tensor map's strides must grow. `by_stride` lets the batch lie between the lines, as heads do within tokens."""
    if not by_stride:
        return {"outer_axes": matrix.batch_axes}
    strides = {axis: typical(exact(matrix.desc.strides[axis])) for axis in matrix.batch_axes}
    line = typical(matrix.strides[1 - matrix.layout.contiguous_axis])
    return {
        "outer_axes": sorted(strides, key=strides.__getitem__),
        "line_place": sum(one < line for one in strides.values()),
    }
