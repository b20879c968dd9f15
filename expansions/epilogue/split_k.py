"""The two ways to add up split-K, both in a fixed order: through workspace, and within a cluster."""

import dataclasses
from dataclasses import dataclass

import dace
import sympy
from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.instructions import WARP
from sdfg_mma.arch.loops import cluster_k_shares
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.epilogue.base import Epilogue
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent, exact
from sdfg_mma.product.matrix import Matrix


@dataclass(frozen=True)
class Slices:
    """Workspace for the sums of each slice of K."""

    sums: Matrix  # the slice is the first index of its batch. Its lines are padded to whole sectors
    count: Extent
    others: tuple["Slices", ...] = ()  # of related products

    @property
    def members(self) -> list["Slices"]:
        return [dataclasses.replace(self, others=()), *self.others]

    @property
    def are_always_used(self) -> bool:
        """If not, a call may leave K whole."""
        return bool(exact(self.count).is_number)

    def at(self, number: Extent) -> Matrix:
        return self.sums.at({self.sums.batch[0][0].name: number})

    def transposed(self) -> "Slices":
        return dataclasses.replace(
            self, sums=self.sums.transposed(), others=tuple(one.transposed() for one in self.others)
        )


class StoreSlice(Epilogue):
    """Leaves the sums for a second kernel. `then` stores the result, in a call that leaves K whole."""

    def __init__(self, g: DeviceBuilder, slices: Slices, then: Epilogue | None) -> None:
        self._g, self._slices, self.then = g, slices, then

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        g, slices = self._g, self._slices
        with g.branch("split", self.then is None or slices.count > 1):
            for own, sums in zip(slices.members, tile.all_sums, strict=True):
                g.store("store_slice", sums, work.window(own.at(work.slice), tile.offset, tile.shape), in_pairs=True)
        if self.then:
            with g.otherwise("whole"):
                self.then.store(tile, work)


class SumInCluster(Epilogue):
    """Each block of the cluster gets a share of the tile from all of them, adds those up by rank, and goes on with it.

    Blocks write to each other's inboxes and read only their own, so one barrier serves, and any block may then exit.
    A cluster must have only one tile, since the producer does not come to that barrier until it has ended.
    """

    then: Epilogue

    def __init__(self, g: DeviceBuilder, tiling: MmaTiling, then: Epilogue) -> None:
        self._g, self.then = g, then
        self._blocks, self._shares = tiling.cluster_k, cluster_k_shares(tiling)
        self._shape = tiling.shared_memory["inbox"].shape
        self._inbox, _ = g.once("inbox", lambda: g.shared("inbox", tiling.instruction.accumulator_type, self._shape))

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        g = self._g
        column_groups, warp_groups = self._shares
        rank = g.let("rank", CMod(g.block, self._blocks))
        warp = int_floor(g.thread, WARP)
        warp_group = g.let("warp_group", CMod(warp, warp_groups) if warp_groups > 1 else 0)
        slot = g.let("slot", WARP * int_floor(warp, warp_groups) + CMod(g.thread, WARP))
        grid = tile.fragments.grid[0], tile.fragments.grid[1] // column_groups

        with g.unrolled("column_group", column_groups) as group:
            share = tile.fragments.part((0, grid[1] * group), grid)
            g.send(share, self._place(rank, slot), receiver=warp_groups * group + warp_group)
        g.synchronize("cluster")
        with g.branch("own_share", warp_groups == 1 or sympy.Eq(warp_group, CMod(rank, warp_groups))):
            total, addend = g.fragments_like("share_sums", share), g.fragments_like("received_sums", share)
            g.take_from(self._place(0, slot), total)
            with g.loop("sender", 1, self._blocks, unroll=self._blocks - 1) as sender:
                g.take_from(self._place(sender, slot), addend)
                g.add_into(total, addend)
            own_offset = tile.part((0, grid[1] * int_floor(rank, warp_groups)), grid).offset
            self.then.store(WaveTile(total, own_offset), work)

    def _place(self, sender: Extent, slot: Extent) -> dace.Memlet:
        _, vectors, _, width = self._shape
        ranges = [(sender, sender, 1), (0, vectors - 1, 1), (slot, slot, 1), (0, width - 1, 1)]
        return dace.Memlet(data=self._inbox, subset=dace.subsets.Range(ranges))
