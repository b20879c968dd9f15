"""The TMA pipeline. The producer signals on an mbarrier that a stage is full, and consumers that it is empty."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import dace
from dace.symbolic import bitwise_or

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import TensorMap
from sdfg_mma.expansions.pipelines.direct import operand_origin
from sdfg_mma.expansions.pipelines.staging import Operand, Stages
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix, Pair


class Multicast(NamedTuple):
    """The blocks of a cluster that need one tile. Each loads a share of it, for all of them."""

    sharers: int = 1
    own_share: Extent = 0
    receivers: Extent = 0  # their ranks, as bits; 0 if the block is alone


class TmaOperand(NamedTuple):
    operand: Operand
    tensor_map: TensorMap
    multicast: Multicast


def share_shape(tile: tuple[int, int], k_axis: int, sharers: int) -> tuple[int, int]:
    rows, columns = tile
    return (rows // sharers, columns) if k_axis else (rows, columns // sharers)


class TmaPipeline:
    def __init__(self, g: DeviceBuilder, operands: Sequence[TmaOperand], readers: int) -> None:
        """`readers` is the waves of a block that read each stage."""
        self.g, self._operands = g, operands
        self.stages = Stages(g, [one.operand for one in operands], has_phase=True)
        self._multicasts = list(dict.fromkeys(one.multicast for one in operands if one.multicast.sharers > 1))
        self._loading_blocks = 1 + sum(one.sharers - 1 for one in self._multicasts)
        self._full = g.barriers("full", (self.stages.count,), arrivals=1)
        self._empty = g.barriers("empty", (self.stages.count,), arrivals=readers * self._loading_blocks)
        self.stages.reset()

    # ---- the producer

    def produce(self, work: WorkTile, operands: Sequence[TmaOperand]) -> None:
        """The operands lie in a stage as the pipeline's own do."""
        with self.g.loop("k_block", *work.k_blocks, unroll=1) as k_block:
            self.fill(work, k_block, operands)

    def fill(self, work: WorkTile, k_block: Extent, operands: Sequence[TmaOperand] = ()) -> None:
        """The next stage; by default with the pipeline's own operands."""
        self._acquire()
        full = barrier_at(self._full, self.stages.index)
        self.g.barrier_expect(full, sum(one.operand.stage_bytes for one in self._operands))
        for one in operands or self._operands:
            self._load_share(one, work, k_block, full)
        self.stages.advance()

    def producer_tail(self) -> None:
        """A block may not exit while another can still arrive at its barriers."""
        if self._loading_blocks > 1:
            with self.g.loop("last_stage", 0, self.stages.count):
                self._acquire()
                self.stages.advance()

    def _acquire(self) -> None:
        """A new barrier counts the phase before its first as complete."""
        self.g.barrier_wait("wait_until_empty", barrier_at(self._empty, self.stages.index), 1 - self.stages.phase)

    def _load_share(self, loaded: TmaOperand, work: WorkTile, k_block: Extent, full: dace.Memlet) -> None:
        operand, tensor_map, multicast = loaded
        shape = share_shape(operand.shape, operand.k_axis, multicast.sharers)
        offset = (shape[0] * multicast.own_share, 0) if operand.k_axis else (0, shape[1] * multicast.own_share)
        row, column = operand_origin(work, operand.k_axis, operand.k_depth * k_block)
        for plane, tile in enumerate(self.stages.tiles(operand.name, self.stages.index)):
            window = operand.plane(plane).window((row + offset[0], column + offset[1]), shape, operand.clips)
            self.g.tma_load(operand.name[0], tensor_map, window, tile.window(offset, shape), full, multicast.receivers)

    # ---- the consumers

    def consume(self, work: WorkTile) -> Iterator["TmaStage"]:
        """The loop is never unrolled: that made nvcc zero wgmma's accumulators twice."""
        g, stages, (first, stop) = self.g, self.stages, work.k_blocks
        if work.is_conditional:  # past a branch, ptxas would work out wgmma's descriptors in each lane
            g.make_uniform(stages.index)
        with g.branch("any_block", stop > first):
            with g.loop("k_block", first, stop, unroll=1) as k_block:
                self.wait_until_full()
                yield (stage := TmaStage(self, work, k_block))
                stages.advance()
            for action in stage.after_loop:
                action()

    def wait_until_full(self) -> None:
        self.g.barrier_wait("wait_until_full", barrier_at(self._full, self.stages.index), self.stages.phase)

    def move_on(self) -> None:
        """Releases the present stage."""
        self.release(self.stages.index)
        self.stages.advance()

    def release(self, stage: Extent) -> None:
        """Tells every block that loads into the stage, and no other: nothing keeps us in step with those."""
        masks = [one.receivers for one in self._multicasts]
        loaders = functools.reduce(bitwise_or, masks) if masks else 0
        self.g.barrier_arrive("release_stage", barrier_at(self._empty, stage), receivers=loaders)


@dataclass(frozen=True)
class TmaStage:
    pipeline: TmaPipeline
    work: WorkTile
    k_block: Extent
    after_loop: list[Callable[[], None]] = field(default_factory=list)  # these append what follows the last K block

    def __getitem__(self, name: str) -> list[Matrix]:
        """The tile of each plane of an operand."""
        return self.pipeline.stages.tiles(name, self.pipeline.stages.index)

    def load(self, name: str, planes: Sequence[Fragments], offset: Pair) -> None:
        self.pipeline.stages.load(name, planes, offset)

    def release(self) -> None:
        self.pipeline.release(self.pipeline.stages.index)

    def release_previous(self) -> None:
        """For a reader that is still at this stage, and done with the one before."""
        with self.pipeline.g.branch("previous_block", self.k_block > self.work.k_blocks[0]):
            self.pipeline.release(self.pipeline.stages.previous)

    def release_last(self) -> None:
        """For the same reader, after the K loop."""
        self.pipeline.release(self.pipeline.stages.previous)


def barrier_at(row: str, index: Extent) -> dace.Memlet:
    return dace.Memlet(data=row, subset=point([index]))
