"""No staging at all: fragments come straight from the operands, whatever their type and strides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.pipelines.prologue import load_operand
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix, Pair

Windows = Callable[[str, Pair, Pair], Matrix]  # of an operand, by its role, an origin and a shape


@dataclass(frozen=True)
class DirectPipeline:
    g: DeviceBuilder
    windows: Windows
    k_depth: int
    components: int  # 2 if the real and the imaginary parts have planes of their own

    def consume(self, work: WorkTile) -> Iterator["_DirectStage"]:
        with self.g.loop("k_block", *work.k_blocks) as k_block:
            yield _DirectStage(self, work, k_block)


@dataclass(frozen=True)
class _DirectStage:
    pipeline: DirectPipeline
    work: WorkTile
    k_block: Extent

    def load(self, name: str, planes: Sequence[Fragments], offset: Pair) -> None:
        pipeline = self.pipeline
        row, column = operand_origin(self.work, K_AXES[name[0]], pipeline.k_depth * self.k_block)
        window = pipeline.windows(name, (row + offset[0], column + offset[1]), planes[0].shape)
        load_operand(pipeline.g, planes, window, pipeline.components)

    def release(self) -> None:
        pass


def operand_origin(work: WorkTile, k_axis: int, depth: Extent) -> Pair:
    """Where a tile's K block starts in an operand."""
    return (work.row, depth) if k_axis else (depth, work.column)
