"""An attention as one nested graph: its checks, the choice of a kernel, and the launches."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import dace
import sympy
from dace import data, subsets
from dace.symbolic import int_ceil, int_floor

from sdfg_mma.arch.loops import DIRECT, PIPELINED, WARP_SPECIALIZED
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.expansions.accumulators.online import OnlineRows
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.split_keys import KeySlices
from sdfg_mma.expansions.host.check import Provenance, heading_fields, requirement_fields
from sdfg_mma.expansions.host.packing import gather_tests
from sdfg_mma.expansions.kernels.attention_parts import AttentionJob
from sdfg_mma.expansions.kernels.attention_warpgroups import launch_warpgroups
from sdfg_mma.expansions.kernels.attention_warps import launch_direct_warps, launch_staged_warps
from sdfg_mma.expansions.kernels.reduction import launch_nest
from sdfg_mma.expansions.schedulers.queries import QueryScheduler, Skipping
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, at_least, at_most, provably_equal, symbols_of
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.planning.attention import AttentionPlan, Tiles
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.product import Requirement
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.writer import ProgramWriter

_KERNELS = {WARP_SPECIALIZED: launch_warpgroups, PIPELINED: launch_staged_warps, DIRECT: launch_direct_warps}
_SHORTEST_SLICE, _MOST_SLICES = 512, 64
_FEWEST_SKIPPED = 256  # keys of one query, that repay a pass over the values


def attention_graph(
    plan: AttentionPlan, values: Matrix, provenances: Sequence[Provenance], requirements: list[Requirement]
) -> dace.SDFG:
    """Each of the two products has a provenance, and gets a check."""
    attention = plan.attention
    host = HostBuilder("mma_attention", attention.debuginfo, attention.symbol_types)
    host.receive([*attention.inputs, *attention.outputs])
    host.names |= {index.name for index, _ in attention.batch}
    _add_checks(host, plan, provenances, requirements)
    plan = dataclasses.replace(plan, band=plan.band.with_offsets(functools.partial(_within_matrix, host, plan)))
    skipping, count = _prepare_skipping(host, plan, values), _slices(host, plan)
    slices = None if count == 1 else KeySlices.claim(host, plan, count)
    is_aligned = _is_aligned(host, plan)
    with contextlib.ExitStack() as otherwise:
        for tiles in plan.variants:
            fits = (attention.depth <= tiles.depth) & (attention.columns <= tiles.columns) & is_aligned
            with host.branch(tiles.scores.main_loop, tiles is plan.direct or fits):
                _KERNELS[tiles.scores.loop](host, AttentionJob(plan, tiles, slices, skipping))
            if tiles is not plan.direct:
                otherwise.enter_context(host.otherwise("other_variants"))
    if slices:
        with host.branch("split", count > 1):
            _launch_merge(host, plan, slices)
    return host.finish()


def _add_checks(
    host: HostBuilder, plan: AttentionPlan, provenances: Sequence[Provenance], requirements: list[Requirement]
) -> None:
    attention = plan.attention
    lines = [f"{one.scores.main_loop}: {one.queries} queries meet {one.keys} keys at a time" for one in plan.variants]
    sizes = (attention.key_count, attention.depth), (attention.columns, attention.key_count)
    for number, (provenance, own) in enumerate(zip(provenances, sizes, strict=True)):
        tilings = [(number and one.mixing) or one.scores for one in plan.variants]
        fields = heading_fields(provenance, plan.arch) | requirement_fields([] if number else requirements)
        fields |= {"extents": (attention.query_count, *own), "count": attention.count, "explanation": "\n".join(lines)}
        host.append(ProductCheck("check_sizes", tiling_fields="\n".join(one.to_json() for one in tilings), **fields))


def _within_matrix(host: HostBuilder, plan: AttentionPlan, offset: sympy.Expr) -> sympy.Expr:
    """A window may be so wide that its bounds overflow."""
    queries, keys = plan.attention.query_count, plan.attention.key_count
    if symbols_of([offset]).keys() <= symbols_of([queries, keys]).keys():
        return offset
    return host.evaluate("offset", at_most(keys, at_least(-queries, offset)))


def _is_aligned(host: HostBuilder, plan: AttentionPlan) -> sympy.Basic:
    """And not empty."""
    attention, tests = plan.attention, []
    by_tma = any(tiles.scores.loop is WARP_SPECIALIZED for tiles in plan.staged)
    for name, matrix in zip("QKV", attention.factors, strict=True) if plan.staged else ():
        if by_tma:
            tests.append(sympy.Ne(host.aligned(name, matrix, by_stride=True), 0))
        else:
            tests += gather_tests(host, name, matrix)
    return sympy.And(*tests, attention.key_count > 0)


def _slices(host: HostBuilder, plan: AttentionPlan) -> Extent:
    """As many as there are idle SMs for. Each has more keys than there are queries, so the workspace stays small."""
    attention = plan.attention
    most = int_floor(attention.key_count, at_least(_SHORTEST_SLICE, attention.query_count))
    is_short = (attention.key_count < 2 * _SHORTEST_SLICE) is sympy.true
    if provably_equal(attention.query_count, attention.key_count) or is_short or (most <= 1) is sympy.true:
        return 1
    tiles = at_least(1, attention.count * int_ceil(attention.query_count, plan.variants[0].queries))
    idle = host.evaluate("idle", int_floor(2 * host.sm_count(), tiles))
    return host.evaluate("slices", at_least(1, at_most(_MOST_SLICES, at_most(idle, most))))


def _prepare_skipping(host: HostBuilder, plan: AttentionPlan, values: Matrix) -> Skipping | None:
    """In NumPy a masked key's weight of 0 still meets its value. So nothing is skipped if any value is Inf or NaN."""
    attention, band = plan.attention, plan.band
    unseen = [
        *band.first_keys(attention.query_count - 1),
        *(attention.key_count - 1 - one for one in band.last_keys(0)),
    ]
    most_unseen = at_most(attention.key_count, functools.reduce(at_least, unseen, sympy.S.Zero))
    if not band or (most_unseen.is_number and most_unseen <= _FEWEST_SKIPPED):
        return None
    desc = data.ArrayReference(dace.int32, [VECTOR_BYTES // 4], storage=dace.StorageType.GPU_Global, may_alias=True)
    flag = host.transient("not_finite", desc)
    host.workspace("A", flag, VECTOR_BYTES)
    is_wanted = host.evaluate("may_skip", at_most(1, at_least(0, most_unseen - _FEWEST_SKIPPED)))
    with host.branch("check_values", sympy.Ne(is_wanted, 0)):
        launch_nest(host, plan.arch, _any_not_finite(values, Tensor.of(*flag, (None,), point([0]))))
    return Skipping(band, is_wanted, dace.Memlet(f"{flag[0]}[0]"))


def _any_not_finite(values: Matrix, flag: Tensor) -> Nest:
    along = zip(values.memlet.subset.ndrange(), values.desc.strides, strict=True)
    ranges = subsets.Range([(first, first, 1) if stride == 0 else (first, *rest) for (first, *rest), stride in along])
    source = Tensor.of(values.name, values.desc, (), ranges)
    source = dataclasses.replace(
        source, indices=tuple(None if n == 1 else f"i{axis}" for axis, n in enumerate(source.lengths))
    )
    writer = ProgramWriter()
    number = writer.as_type(writer.load(source), dace.float64 if source.dtype == dace.float64 else dace.float32)
    is_odd = writer.compute("not_finite", "0 if _x - _x == 0 else 1", dace.int32, _x=number)
    writer.stores.append(
        (writer.reduce("max", is_odd, dace.int32, [mode.index for mode in source.by_stride], []), flag)
    )
    return Nest(writer.program, {index: source.extent(index) for index in source.own_indices}, ("not finite",))


def _launch_merge(host: HostBuilder, plan: AttentionPlan, slices: KeySlices) -> None:
    """One warp for each tile takes in the slices, in their order."""
    one_warp = (one and dataclasses.replace(one, warps=(1, 1)) for one in (plan.direct.scores, plan.direct.mixing))
    tiles = Tiles(*one_warp)  # type: ignore[arg-type]
    g = KernelBuilder(host, "attention_merge", plan.arch, tiles.scores.instruction)
    scheduler = QueryScheduler(host, plan.attention, tiles, 1, None, persistent=False)
    g.await_previous_kernel()
    with scheduler.tiles(g) as work:
        rows = OnlineRows(g, plan, tiles, work, 0)
        with g.loop("slice", 0, slices.count) as number:
            rows.merge(*slices.load(rows, work, number))
        rows.store_results()
    g.launch(scheduler.clusters, tiles.scores.threads)
