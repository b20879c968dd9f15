"""A whole product as one nested graph: its checks, the run-time choice of a variant, and the launches."""

import contextlib
import dataclasses

import dace
import sympy
from dace.symbolic import int_floor

from sdfg_mma.arch.tiling import DIRECT, PIPELINED, SYMMETRIC, VECTOR, WARP_SPECIALIZED, MmaTiling
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.direct import compute_tile, launch_direct, launch_without_product
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.nibbles import as_bytes
from sdfg_mma.expansions.parts import launch_sum_of_parts, part_bytes, with_partial_sums
from sdfg_mma.expansions.pipelined import launch_pipelined
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.sources import Sources, packed_bytes
from sdfg_mma.expansions.symmetric import launch_symmetric, symmetric_parts
from sdfg_mma.expansions.vector import launch_vector
from sdfg_mma.expansions.warp_specialized import launch_warp_specialized
from sdfg_mma.graph.extents import Extent, is_zero
from sdfg_mma.nodes import Evaluate, ProductCheck, VariantChoice
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.ranking import direct_tiling
from sdfg_mma.planning.variants import Variants
from sdfg_mma.product.product import open_requirements

_NOT_PACKED = "packing its operands for a tuned loop would not pay"
_LAUNCHERS = {
    DIRECT: launch_direct,
    VECTOR: launch_vector,
    SYMMETRIC: launch_symmetric,
    PIPELINED: launch_pipelined,
    WARP_SPECIALIZED: launch_warp_specialized,
}


def host_graph(plan: Plan, variants: Variants | None = None, remark: str = "") -> dace.SDFG:
    """Launches the plan's kernel or a variant's. A direct one stands in where a tuned one cannot serve."""
    host, variants = GraphBuilder("mma_product", plan.product), variants or Variants((plan.tiling,))
    (check := _add_check(host, plan, variants)).remark = remark
    plan, alpha = _with_signed_sizes(host, plan), plan.product.alpha
    if alpha.is_number and alpha != 0:
        _launch_product(host, plan, variants, check)
        return host.finish()
    with host.branch("no_alpha", is_zero(alpha)):
        launch_without_product(host, as_bytes(plan.with_tiling(_stand_in(plan))))
    if alpha != 0:
        with host.otherwise("alpha"):
            _launch_product(host, plan, variants, check)
    return host.finish()


def _launch_product(host: GraphBuilder, plan: Plan, variants: Variants, check: ProductCheck) -> None:
    variant, parts = _choose(host, plan, variants)
    plan, claimed = with_partial_sums(host, plan, parts) if parts != 1 else (plan, 0)
    parts_to_add = host.assign(host.symbol("parts_to_add"), parts) if parts != 1 else parts

    numbered = dict(enumerate(variants.tilings))
    tuned = {number: tiling for number, tiling in numbered.items() if tiling.is_staged}
    untuned = {number: tiling for number, tiling in numbered.items() if not tiling.is_staged}
    with _launch_one_of(host, plan, variant, untuned, exhaustive=not tuned):
        if tuned:
            # The parts that a user's own tiling asks for do not count against the allowance.
            sources = Sources(host, as_bytes(plan), tuned.values(), claimed if variants.rule else 0)
            _launch_tuned(host, plan, sources, variant, tuned)
            if sources.usable is sympy.false:
                check.tilings = _stand_in(plan), *untuned.values()
                check.workspace_bytes = _most_partial_bytes(plan, variants) if parts != 1 else 0
                check.remark = "; ".join(filter(None, [check.remark, _NOT_PACKED]))
    if parts != 1:
        with host.branch("in_parts", parts_to_add > 1):
            launch_sum_of_parts(host, plan)


def block_graph(plan: Plan) -> tuple[dace.SDFG, str]:
    """One thread block computes the whole product. Returns the graph and its symbol for the thread's index."""
    g = KernelBuilder(plan)
    _add_check(g, plan, Variants((plan.tiling,), explanation="Inside a kernel only the direct loop serves."))
    g.plan = _with_signed_sizes(g, plan)
    with g.loop("tile", g.let("tiles", g.plan.tiles)) as tile:
        compute_tile(g, tile)
    return g.finish(), g.thread.name


def _choose(host: GraphBuilder, plan: Plan, variants: Variants) -> tuple[Extent, Extent]:
    """The number of this call's variant, and its parts of K."""
    product, k_parts = plan.product, plan.tiling.k_parts
    if plan.tiling.main_loop == SYMMETRIC:
        return 0, host.evaluate("parts", symmetric_parts(plan))
    if not variants.rule:
        parts = sympy.Max(1, sympy.Min(k_parts, plan.k_blocks / plan.k_block_multiple)) if k_parts > 1 else 1
        return 0, host.evaluate("parts", parts)
    sizes = {"extents": (product.m, product.n, product.k), "count": product.count, "input_bytes": product.input_bytes}
    variant, parts = host.compute_all(("variant", "parts"), VariantChoice, rule=variants.rule, **sizes)
    return variant, parts if any(tiling.k_parts > 1 for tiling in variants.tilings) else 1


def _launch_one_of(
    host: GraphBuilder, plan: Plan, variant: Extent, tilings: dict[int, MmaTiling], *, exhaustive: bool
) -> contextlib.ExitStack:
    """Appends a branch for each tiling. What is appended within the returned context runs if none was taken."""
    otherwise = contextlib.ExitStack()
    for place, (number, tiling) in enumerate(tilings.items(), 1):
        is_last = exhaustive and place == len(tilings)
        with host.branch(f"variant_{number}", is_last or sympy.Eq(variant, number)):
            _LAUNCHERS[tiling.main_loop](host, as_bytes(plan.with_tiling(tiling)))
        if not is_last:
            otherwise.enter_context(host.otherwise("other_variants"))
    return otherwise


def _launch_tuned(
    host: GraphBuilder, plan: Plan, sources: Sources, variant: Extent, tilings: dict[int, MmaTiling]
) -> None:
    if sources.usable is not sympy.false:
        with host.branch("tuned", sources.usable):
            _launch_one_of(
                host, dataclasses.replace(plan, sources=sources.prepare()), variant, tilings, exhaustive=True
            ).close()
    if sources.usable is not sympy.true:
        with contextlib.nullcontext() if sources.usable is sympy.false else host.otherwise("direct"):
            launch_direct(host, as_bytes(plan.with_tiling(_stand_in(plan))))
            if plan.partial_sums is not None:
                host.assign(host.symbol("parts_to_add"), 1)


def _stand_in(plan: Plan) -> MmaTiling:
    """The direct tiling that is as precise as the plan's."""
    return direct_tiling(plan.arch, plan.product, Arithmetic.of(plan.product).precision_of(plan.tiling.instruction))


def _with_signed_sizes(g: GraphBuilder, plan: Plan) -> Plan:
    """What is left of an extent past a tile's corner may be negative."""
    unsigned = [name for name, dtype in plan.product.symbols.items() if dtype in (dace.uint32, dace.uint64)]
    signed = {name: g.compute(f"{name}_signed", Evaluate, dace.int64, value=dace.symbol(name)) for name in unsigned}
    return dataclasses.replace(plan, product=plan.product.substituted(signed)) if signed else plan


def _add_check(g: GraphBuilder, plan: Plan, variants: Variants) -> ProductCheck:
    product = plan.product
    sizes = {
        "extents": (product.m, product.n, product.k),
        "count": product.count,
        "k_block_multiple": plan.k_block_multiple,
        "workspace_bytes": packed_bytes(as_bytes(plan)) + _most_partial_bytes(plan, variants),
    }
    texts = {"subject": product.label, "explanation": variants.explanation}
    check = g.add(ProductCheck, "check_sizes", arch=plan.arch.to_json(), **texts, **sizes)
    check.tilings, check.types, check.layout = variants.tilings, product.type_names, product.majors
    check.requirements = open_requirements(product.label, product.requirements + plan.promises)
    return check


def _most_partial_bytes(plan: Plan, variants: Variants) -> Extent:
    if plan.tiling.main_loop == SYMMETRIC:
        return symmetric_parts(plan) * part_bytes(plan)
    k_parts = max(tiling.k_parts for tiling in variants.tilings)
    needed = k_parts * part_bytes(plan) if k_parts > 1 else sympy.S.Zero
    return needed if needed.is_number or not variants.rule else int_floor(plan.product.input_bytes, 2)
