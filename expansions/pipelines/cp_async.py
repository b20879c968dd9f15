"""The cp.async pipeline: all threads copy, some K blocks ahead of the one that they multiply."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
from dace.symbolic import int_floor

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.pipelines.direct import operand_origin
from sdfg_mma.expansions.pipelines.registers import Relay
from sdfg_mma.expansions.pipelines.staging import Operand, Stages
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent, exact


class CpAsyncPipeline:
    """A GPU without cp.async copies with plain loads and stores."""

    def __init__(
        self,
        g: DeviceBuilder,
        operands: Sequence[Operand],
        *,
        is_reused: bool,
        relays: Mapping[str, Relay] | None = None,
    ) -> None:
        """`is_reused`: whether a block may come to a second tile. `relays` serve the operands that need one."""
        self.g, self._operands, self._is_reused, self._relays = g, operands, is_reused, relays or {}
        self.stages = Stages(g, operands, has_phase=False)
        self.ahead = self.stages.count - 1

    def reading(self, operands: Sequence[Operand]) -> "CpAsyncPipeline":
        """The same stages, for operands that lie in them as ours do."""
        twin = copy.copy(self)
        twin._operands = operands
        return twin

    def start(self, work: WorkTile) -> None:
        """Starts the first copies of a tile."""
        if self._is_reused:
            self.g.synchronize("block")  # every warp has left the stages of the tile before
        self.stages.reset()
        with self.g.unrolled("first_stage", self.ahead) as stage:
            self.start_copy(work, work.k_blocks[0] + stage, stage, clipped=True)
            self.finish_relays(stage)

    def consume(self, work: WorkTile) -> Iterator["CpAsyncStage"]:
        """Two loops. The steady one tests no bounds, and leaves the last K blocks and tiles at an edge to the other."""
        g, (first, stop) = self.g, work.k_blocks
        next_block = g.assign(g.variable("next_k_block"), first)
        if all(map(self._may_be_whole, self._operands)):
            whole_blocks = int_floor(work.k_elements[1], self._operands[0].k_depth)
            with (
                g.branch("inside", sympy.And(*(_is_inside(operand, work) for operand in self._operands))),
                g.loop("k_block", first, whole_blocks - self.ahead, unroll=1) as k_block,
            ):
                yield CpAsyncStage(self, work, k_block, clipped=False)
                g.assign(next_block, k_block + 1)
        with g.loop("k_block", next_block, stop, unroll=1) as k_block:
            yield CpAsyncStage(self, work, k_block, clipped=True)
        self._wait_for_copies(pending=0)

    def start_copy(self, work: WorkTile, k_block: Extent, stage: Extent, *, clipped: bool) -> None:
        """Clipped copies run past the end of K, where they read nothing and leave zeros."""
        for operand in self._operands:
            origin = operand_origin(work, operand.k_axis, operand.k_depth * k_block)
            extents, clips = list(operand.source.shape), list(operand.clips)
            extents[operand.k_axis], clips[operand.k_axis] = exact(work.k_elements[1]), True
            shape, own_clips = (extents[0], extents[1]), (clipped and clips[0], clipped and clips[1])
            if operand.is_relayed:
                self._relays[operand.name].fetch(dataclasses.replace(operand.source, shape=shape), origin, own_clips)
                continue
            for plane, tile in enumerate(self.stages.tiles(operand.name, stage)):
                window = dataclasses.replace(operand.plane(plane), shape=shape).window(origin, operand.shape, own_clips)
                self.g.copy_to_tile(operand.name[0], window, tile)
        if self.g.arch.async_copies:
            self.g.commit("copy")

    def finish_relays(self, stage: Extent) -> None:
        for name, relay in self._relays.items():
            relay.deposit(self.stages.tiles(name, stage))

    def wait_for_next_block(self) -> None:
        """Also tells that every warp has read the present one, whose stage the next copy overwrites."""
        self._wait_for_copies(pending=self.ahead - 1)
        self.g.synchronize("block")

    def _wait_for_copies(self, pending: int) -> None:
        if self.g.arch.async_copies:
            self.g.wait("copy", pending=pending)

    def _may_be_whole(self, operand: Operand) -> bool:
        """DaCe refuses an unclipped window that provably does not fit."""
        needed = list(operand.shape)
        needed[operand.k_axis] *= self.stages.count
        return all(not own.is_number or own >= size for own, size in zip(operand.source.shape, needed, strict=True))


@dataclass(frozen=True)
class CpAsyncStage:
    pipeline: CpAsyncPipeline
    work: WorkTile
    k_block: Extent
    clipped: bool

    def refill_previous(self) -> None:
        pipeline = self.pipeline
        pipeline.start_copy(self.work, self.k_block + pipeline.ahead, pipeline.stages.previous, clipped=self.clipped)

    def move_on(self) -> None:
        """From here on, loads read the next K block."""
        self.pipeline.finish_relays(self.pipeline.stages.previous)
        self.pipeline.wait_for_next_block()
        self.pipeline.stages.advance()


def _is_inside(operand: Operand, work: WorkTile) -> sympy.Basic:
    axis = 1 - operand.k_axis
    return work.origin[axis] + operand.shape[axis] <= operand.source.shape[axis] if operand.clips[axis] else sympy.true
