"""The direct main loop: fragments come straight from memory, whatever its type and strides."""

from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.epilogue import store_directly
from sdfg_mma.expansions.kernel import KernelBuilder
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.sums import finish_sums, multiply
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.product.matrix import Matrix


def launch_direct(host: GraphBuilder, plan: Plan) -> None:
    g = KernelBuilder(plan)
    compute_tile(g, g.symbol("block"))
    g.launch_from(host, blocks=plan.tiles)


def launch_without_product(host: GraphBuilder, plan: Plan) -> None:
    """For alpha = 0: all that follows the sums, with zeros for them."""
    g = KernelBuilder(plan, "no_product")
    (tile_row, tile_column), (wave_row, wave_column) = (
        g.tile_corner(g.symbol("block")),
        g.wave_corner(g.wave_of_thread()),
    )
    corner = g.let("row", tile_row + wave_row), g.let("column", tile_column + wave_column)
    store_directly(g, g.zeroed("accumulators"), corner)
    g.launch_from(host, blocks=plan.tiles)


def compute_tile(g: KernelBuilder, tile: Extent) -> None:
    plan, tiling, k = g.plan, g.tiling, g.instruction.k
    (tile_row, tile_column), (wave_row, wave_column) = g.tile_corner(tile), g.wave_corner(g.wave_of_thread())
    row, column = g.let("row", tile_row + wave_row), g.let("column", tile_column + wave_column)

    accumulators = g.zeroed("accumulators")
    with g.k_loop() as k_block, g.unrolled("k_step", tiling.k_steps) as k_step:
        depth = tiling.k_depth * k_block + k * k_step
        a, b = (load_planes(g, role, plan.window(role, *g.step_window(role, (row, column), depth))) for role in "AB")
        multiply(g, accumulators, a, b)
    finish_sums(g, accumulators, (row, column))
    store_directly(g, accumulators, (row, column))


def load_planes(g: KernelBuilder, role: str, window: Matrix) -> list[Fragments]:
    registers, count = g.operand_fragments(role), g.plan.planes(role)
    planes = [Fragments.whole(*registers, plane) for plane in range(count)]
    components, terms = g.instruction.components, count // g.instruction.components
    for number, fragments in enumerate(planes):
        component, plane = divmod(number, terms)
        g.load(
            role, fragments, window, plane=plane if terms > 1 else None, component=component if components > 1 else None
        )
    return planes
