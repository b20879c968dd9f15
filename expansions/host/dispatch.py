"""A whole product as one nested graph: its checks, the run-time choice of a variant, and the launches."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import dace
import sympy
from dace import data

from sdfg_mma.arch.loops import DIRECT, PIPELINED, SYMMETRIC, VECTOR, WARP_SPECIALIZED, MainLoop
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.graph import GraphBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.epilogue.split_k import Slices
from sdfg_mma.expansions.host.check import Provenance, product_check
from sdfg_mma.expansions.host.packing import Sources, gather_tests
from sdfg_mma.expansions.host.residues import ResidueProduct
from sdfg_mma.expansions.kernels.direct import compute_directly, launch_direct, launch_without_product
from sdfg_mma.expansions.kernels.in_load import launch_in_load
from sdfg_mma.expansions.kernels.parts import Workspace, shares_of
from sdfg_mma.expansions.kernels.pipelined import launch_pipelined
from sdfg_mma.expansions.kernels.split_k_reduce import launch_split_k_reduce
from sdfg_mma.expansions.kernels.symmetric import launch_symmetric
from sdfg_mma.expansions.kernels.vector import launch_vector
from sdfg_mma.expansions.kernels.warp_specialized import launch_warp_specialized
from sdfg_mma.graph.extents import Extent, is_zero
from sdfg_mma.planning.dispatch import Dispatch
from sdfg_mma.planning.gathering import Fetch, fetch_of
from sdfg_mma.planning.in_load import staged_source
from sdfg_mma.planning.plan import Plan
from sdfg_mma.planning.residues import ResiduePlan
from sdfg_mma.planning.split_k import slice_axis, slice_shape
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product
from sdfg_mma.product.related import Relation

_KERNELS: dict[MainLoop, Callable[[HostBuilder, Plan, Workspace], None]] = {
    DIRECT: launch_direct,
    VECTOR: launch_vector,
    SYMMETRIC: launch_symmetric,
    PIPELINED: launch_pipelined,
    WARP_SPECIALIZED: launch_warp_specialized,
}


def host_graph(dispatch: Dispatch, provenances: Sequence[Provenance], residues: ResiduePlan | None = None) -> dace.SDFG:
    product = dispatch.product
    host = HostBuilder("mma_product", product.debuginfo, product.symbols)
    _begin(host, dispatch, provenances)
    workspace = Workspace(fault_flag=host.fault_flag() if product.lookups else None)
    alpha = dispatch.fallback.product.alpha
    if alpha.is_number and alpha != 0:
        _launch_either(host, dispatch, workspace, residues)
        return host.finish()
    with host.branch("no_alpha", is_zero(alpha)):
        launch_without_product(host, dispatch.fallback, workspace)
    if alpha != 0:
        with host.otherwise("alpha"):
            _launch_either(host, dispatch, workspace, residues)
    return host.finish()


def block_graph(dispatch: Dispatch, provenances: Sequence[Provenance]) -> tuple[dace.SDFG, str]:
    """One thread block computes the whole product. Returns the graph and its symbol for the thread's index."""
    product, (plan,) = dispatch.product, dispatch.plans
    name = "{}_{}x{}".format(plan.tiling.main_loop, *plan.tiling.block_shape)
    g = DeviceBuilder(name, product.debuginfo, product.symbols, plan.arch, plan.tiling.instruction)
    _begin(g, dispatch, provenances)
    compute_directly(g, shares_of(plan, Workspace(), persistent=True))
    return g.finish(), g.thread.name


def _begin(g: GraphBuilder, dispatch: Dispatch, provenances: Sequence[Provenance]) -> None:
    product = dispatch.product
    g.receive([*product.inputs, *product.outputs])
    g.names |= {index.name for index in product.indices}
    for number, provenance in enumerate(provenances):
        g.append(product_check(dispatch, provenance, number))
    for name, signed in dispatch.signed.items():
        g.convert_symbol(name, signed)


def _launch_either(host: HostBuilder, dispatch: Dispatch, workspace: Workspace, residues: ResiduePlan | None) -> None:
    if residues is None:
        return _launch_product(host, dispatch, workspace)
    by_residues = ResidueProduct(host, residues, _launch)
    with host.branch("residues", by_residues.is_possible):
        failed = by_residues.launch()
        _launch_product(host, residues.native, Workspace(cells=failed))
    with host.otherwise("native"):
        _launch_product(host, dispatch, workspace)


def _launch_product(host: HostBuilder, dispatch: Dispatch, workspace: Workspace) -> None:
    product = dispatch.unswapped.product
    variant, count = _choose(host, dispatch)
    claimed_bytes = slices_to_add = sympy.S.Zero
    is_crossed = product.relation is Relation.CROSSED  # its sums always go through slices
    if count != 1 or is_crossed:
        slices, claimed_bytes = _claim_slices(host, dispatch.unswapped, count)
        workspace = dataclasses.replace(workspace, slices=slices)
        slices_to_add = host.assign(host.variable("slices_to_add"), count)

    staged = {number: plan for number, plan in enumerate(dispatch.plans) if plan.may_read_packed}
    others = {number: plan for number, plan in enumerate(dispatch.plans) if not plan.may_read_packed}
    with _launch_one_of(host, dispatch, variant, others, workspace, is_exhaustive=not staged):
        if staged:
            # The slices that a user's own tiling asks for do not count against the allowance.
            sources = Sources(host, dispatch, claimed_bytes if dispatch.variants.rule else 0)
            with host.branch("staged", sources.usable):
                prepared = dataclasses.replace(
                    workspace, sources=sources.prepare(workspace.cells and workspace.cells.any_failed)
                )
                with _launch_one_of(host, dispatch, variant, staged, prepared, is_exhaustive=True):
                    pass
            if sources.usable is not sympy.true:
                with host.otherwise("direct"):
                    _launch(host, dispatch.fallback, workspace)
                    if workspace.slices:
                        host.assign(slices_to_add, 1)
    if workspace.slices:
        with host.branch("split", is_crossed or slices_to_add > 1):
            launch_split_k_reduce(host, dispatch.arch, product, workspace.slices)


def _choose(host: HostBuilder, dispatch: Dispatch) -> tuple[Extent, Extent]:
    """The number of this call's variant, and its slices of K."""
    product, rule = dispatch.unswapped.product, dispatch.variants.rule
    variant = slices = 0
    if rule:
        extents, groups = product.whole_extents, product.groups.count if product.groups else 0
        variant, slices = host.choose_variant(rule, extents, product.count, product.input_bytes, groups)
    return variant, slices if dispatch.slices is None else host.evaluate("slices", dispatch.slices)


def _claim_slices(host: HostBuilder, plan: Plan, count: Extent) -> tuple[Slices, sympy.Expr]:
    """Also returns the bytes that they take: none in a call that leaves K whole."""
    dtype, is_crossed = plan.tiling.instruction.accumulator_type, plan.product.relation is Relation.CROSSED
    found, starts = [], [sympy.S.Zero]
    for member in plan.members[: 1 if plan.product.relation is Relation.SUM else None]:
        own = host.evaluate("slices", member.space.k_blocks) if is_crossed else count
        found.append(slices := _slices_for(host, member.product, dtype, own))
        size = own * slices.sums.desc.strides[0] * dtype.bytes
        starts.append(starts[-1] + (size if is_crossed else sympy.Min(1, own - 1) * size))
    for slices, start in zip(found, starts, strict=False):
        host.workspace("Y", (slices.sums.name, slices.sums.desc), starts[-1], skipped=start)
    return dataclasses.replace(found[0], others=tuple(found[1:])), starts[-1]


def _slices_for(host: HostBuilder, product: Product, dtype: dace.typeclass, count: Extent) -> Slices:
    shape, axis, y = slice_shape(product, dtype), slice_axis(product), product.y
    pitch = host.evaluate("sums_pitch", shape[axis], dace.int64)
    size = host.evaluate("sums_size", pitch * shape[1 - axis], dace.int64)
    strides = [y.count * size, size, *((pitch, 1) if axis else (1, pitch))]
    # Without __restrict__, or the second kernel's loads might move ahead of its wait for the first.
    details = {"strides": strides, "storage": dace.StorageType.GPU_Global, "may_alias": True}
    reference = host.transient("slice_sums", data.ArrayReference(dtype, [count, y.count, *shape], **details))
    index = host.index("slice_index")
    return Slices(
        dataclasses.replace(Matrix.whole(*reference, index, y.number), batch=((index, count), *y.batch)), count
    )


@contextlib.contextmanager
def _launch_one_of(
    host: HostBuilder,
    dispatch: Dispatch,
    variant: Extent,
    plans: dict[int, Plan],
    workspace: Workspace,
    *,
    is_exhaustive: bool,
) -> Iterator[None]:
    """Appends a branch for each plan. The body runs if none was taken."""
    with contextlib.ExitStack() as otherwise:
        for place, (number, plan) in enumerate(plans.items(), 1):
            is_last = is_exhaustive and place == len(plans)
            with host.branch(f"variant_{number}", is_last or sympy.Eq(variant, number)):
                if plan.computes_in_load:
                    _launch_in_load(host, plan, dispatch.fallback, workspace)
                elif plan.tiling.gathers:
                    _launch_gathering(host, plan, workspace)
                else:
                    _launch(host, plan, workspace)
            if not is_last:
                otherwise.enter_context(host.otherwise("other_variants"))
        yield


def _launch_in_load(host: HostBuilder, plan: Plan, fallback: Plan, workspace: Workspace) -> None:
    aligned = math.prod(host.aligned(role, staged_source(plan.product.operand(role))) for role in "AB")
    with host.branch("in_load", sympy.Ne(aligned, 0)):
        launch_in_load(host, plan, workspace)
    with host.otherwise("direct"):
        _launch(host, fallback, workspace)


def _launch_gathering(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    """A second kernel serves the calls in which something that could move in vectors is not aligned."""
    sources = {role: plan.product.operand(role) for role in "AB"}
    fetches, tests = {role: fetch_of(one, role, plan.tiling) for role, one in sources.items()}, []
    for role, source in ((role, one) for role, one in sources.items() if fetches[role] != Fetch.ELEMENTS):
        tests += gather_tests(host, role, source)
    workspace = dataclasses.replace(workspace, sources=sources)
    with host.branch("aligned", sympy.And(*tests)):
        _launch(host, plan, dataclasses.replace(workspace, fetches=fetches))
    if tests:
        with host.otherwise("unaligned"):
            _launch(host, plan, dataclasses.replace(workspace, fetches=dict.fromkeys(sources, Fetch.ELEMENTS)))


def _launch(host: HostBuilder, plan: Plan, workspace: Workspace) -> None:
    tiling = plan.tiling
    if tiling.k_parts == 1 and tiling.loop is not SYMMETRIC:
        workspace = dataclasses.replace(workspace, slices=None)
    _KERNELS[tiling.loop](host, plan, workspace.transposed() if tiling.swapped else workspace)
