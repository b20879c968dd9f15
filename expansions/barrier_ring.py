"""The ring of the warp-specialized loop, and the mbarriers by which its threads hand stages and turns on."""

import dace
import sympy
from dace.symbolic import CMod, IfExpr, bitwise_or, bitwise_xor, int_floor, left_shift

from sdfg_mma.arch.instructions import WARP
from sdfg_mma.expansions.epilogue import (
    through_map,
)
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.ring import OUTER_AXES, Ring, share_shape, sharers
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import (
    BarrierArrive,
    BarrierExpect,
    BarrierInit,
    BarrierWait,
    Synchronize,
    TmaLoad,
)
from sdfg_mma.product.matrix import Pair


class BarrierRing(Ring):
    """The producer signals that a stage is "full", and consumers that it is "empty". In ping-pong each has a "turn"."""

    def __init__(self, g: KernelBuilder, maps: dict[str, dace.Memlet]) -> None:
        super().__init__(g)
        self._maps, tiling = maps, g.tiling
        rows = {"full": (tiling.stages, 1), "empty": (tiling.stages, tiling.tile_waves * (sum(tiling.cluster) - 1))}
        if tiling.ping_pong:
            rows["turn"] = 2, g.instruction.threads // WARP
        self._barriers = {}
        for name, (count, arrivals) in rows.items():
            self._barriers[name], desc = g.shared(f"stage_{name}", dace.uint64, (count,))
            row = dace.Memlet.from_array(self._barriers[name], desc)
            g.add(BarrierInit, f"init_{name}", arrivals=arrivals, _barrier=row)
        g.add(Synchronize, "publish_barriers", among="cluster" if tiling.cluster_size > 1 else "block", relaxed=True)
        self._parity = g.assign(g.symbol("parity", dace.uint32), 0)  # of the laps around the ring

    def advance(self) -> None:
        stages = self.tiling.stages
        wraps = (
            int_floor(self.stage + 1, stages)
            if stages.bit_count() == 1
            else IfExpr(sympy.Eq(self.stage + 1, stages), 1, 0)
        )
        self.g.assign(self._parity, bitwise_xor(self._parity, wraps))
        super().advance()

    def skip(self, k_blocks: Extent) -> None:
        """Past those that the other consumer takes."""
        ahead = self.g.assign(self.g.symbol("stages_ahead", dace.uint32), self.stage + k_blocks)
        self.g.assign(self._parity, CMod(self._parity + int_floor(ahead, self.tiling.stages), 2))
        self.g.assign(self.stage, CMod(ahead, self.tiling.stages))

    def wait_until_full(self) -> None:
        self._wait("full", self.stage, self._parity)

    def wait_until_empty(self) -> None:
        self._wait("empty", self.stage, 1 - self._parity)  # a new barrier counts the phase before its first as complete

    def release_previous(self) -> None:
        """Tells every block that loads into the stage, and no other: nothing keeps us in step with those."""
        a, b = (_receivers(self.g, role) for role in "AB")
        loaders = bitwise_or(a, b) if a != 0 and b != 0 else a + b
        self.g.add(BarrierArrive, "release_stage", receivers=loaders, _barrier=self._barrier("empty", self.previous))

    def wait_for_turn(self, wave: Extent, turn: Extent) -> None:
        """Without this, a consumer would take a stage's earlier lap for its own. Turn 0 does not wait."""
        self._wait("turn", wave, CMod(int_floor(turn + 3, 2), 2))

    def pass_turn(self, wave: Extent) -> None:
        """Every warp must, or a slow one might miss its own turn's phase altogether."""
        self.g.add(BarrierArrive, "pass_turn", each_warp=True, _barrier=self._barrier("turn", 1 - wave))

    def fill(self, corner: Pair, k_block: Extent) -> None:
        """Loads this block's share of each operand, for itself and for the blocks that need the same tile."""
        g, plan, full = self.g, self.g.plan, self._barrier("full", self.stage)
        g.add(BarrierExpect, "expect_stage", bytes=self.tiling.stage_bytes, _barrier=full)
        depth = self.tiling.k_depth * k_block
        for role, axis in OUTER_AXES.items():
            shape = share_shape(plan, role)
            skipped = shape[axis] * place_in_cluster(g)[1 - axis]
            share = (skipped, 0) if role == "A" else (0, skipped)
            start = (corner[0] + skipped, depth) if role == "A" else (depth, corner[1] + skipped)
            for plane in range(plan.planes(role)):
                g.add(
                    TmaLoad,
                    f"copy_{role}",
                    operand=role,
                    receivers=_receivers(g, role),
                    _matrix=plan.source(role, plane).window(start, shape, plan.clips_of(role)),
                    _tile=self.tile(role, self.stage, plane).window(share, shape),
                    _barrier=full,
                    **through_map(plan.sources[role], self._maps[role]),
                )

    def _wait(self, name: str, index: Extent, parity: Extent) -> None:
        self.g.add(BarrierWait, f"wait_until_{name}", parity=parity, _barrier=self._barrier(name, index))

    def _barrier(self, name: str, index: Extent) -> dace.Memlet:
        return dace.Memlet(data=self._barriers[name], subset=point([index]))


def place_in_cluster(g: KernelBuilder) -> Pair:
    """Neighbouring blocks lie below each other."""
    block, (down, across) = g.symbol("block"), g.tiling.cluster
    return CMod(block, down) if down > 1 else 0, CMod(int_floor(block, down), across) if across > 1 else 0


def _receivers(g: KernelBuilder, role: str) -> Extent:
    """The blocks that share this block's tile of an operand, as bits; 0 if it is alone."""
    if sharers(g.plan, role) == 1:
        return 0
    (row, column), (down, across) = place_in_cluster(g), g.tiling.cluster
    if role == "A":
        return left_shift(sum(1 << down * other for other in range(across)), row)
    return left_shift((1 << down) - 1, down * column)
