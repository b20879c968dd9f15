"""Where few queries meet many keys, each slice of keys leaves its state in workspace for a second kernel."""

import dataclasses
from dataclasses import dataclass

import dace
import sympy
from dace import data

from sdfg_mma.arch.types import common_type
from sdfg_mma.expansions.accumulators.online import Held, OnlineRows
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent, at_most
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.attention import AttentionPlan
from sdfg_mma.product.matrix import Matrix


@dataclass(frozen=True)
class KeySlices:
    count: Extent
    states: Matrix  # for each slice and matrix: the second product's sums, and then a column for each row value
    index: dace.symbol  # of the slice
    columns: Extent

    @classmethod
    def claim(cls, host: HostBuilder, plan: AttentionPlan, count: Extent) -> "KeySlices":
        attention, online = plan.attention, plan.online
        dtype = common_type(
            *(online.program.types[value] for value in (*online.starts, *(one.total for one in online.sums)))
        )
        columns = attention.columns if attention.values else 0
        shape = [count, attention.count, attention.query_count, columns + len(online.starts)]
        size = host.evaluate("state_size", shape[2] * shape[3], dace.int64)
        # Without __restrict__, or the second kernel's loads might move ahead of its wait for the first.
        details = {"storage": dace.StorageType.GPU_Global, "may_alias": True}
        desc = data.ArrayReference(dtype, shape, strides=[shape[1] * size, size, shape[3], 1], **details)
        host.workspace(
            "B",
            reference := host.transient("slice_states", desc),
            at_most(1, count - 1) * count * shape[1] * size * dtype.bytes,
        )
        index, number = host.index("slice_index"), dataclasses.replace(attention.queries, batch=attention.batch).number
        return cls(count, Matrix.whole(*reference, index, number), index, columns)

    def store(self, rows: OnlineRows, work: WorkTile) -> None:
        states = self.states.at({self.index.name: work.slice})
        if rows.mixed:
            rows.g.store("store_slice", rows.mixed, self._window(states, rows, work))
        rows.store_rows([(one, states, self.columns + place) for place, one in enumerate(rows.state.values())])

    def load(self, rows: OnlineRows, work: WorkTile, number: Extent) -> tuple[Held, Fragments | None]:
        states, mixed = (
            self.states.at({self.index.name: number}),
            rows.mixed and rows.g.fragments_like("other", rows.mixed),
        )
        if mixed:
            rows.g.load(mixed, self._window(states, rows, work))
        places = enumerate(rows.state.items())
        return {value: rows.load_rows(states, self.columns + place, one.dtype) for place, (value, one) in places}, mixed

    def _window(self, states: Matrix, rows: OnlineRows, work: WorkTile) -> Matrix:
        assert rows.mixed is not None
        sums = dataclasses.replace(states, shape=(states.shape[0], sympy.sympify(self.columns)))
        return sums.window((rows.row, work.column), rows.mixed.shape, work.clips)


def finish(rows: OnlineRows, work: WorkTile, slices: KeySlices | None) -> None:
    """After a tile's last block of keys."""
    rows.add_up_lanes()
    with rows.g.branch("all_keys", slices is None or sympy.Eq(slices.count, 1)):
        rows.store_results()
    if slices:
        with rows.g.otherwise("slice_of_keys"):
            slices.store(rows, work)
