"""The cost model's choice, for a product on its own."""

from typing import Any

import dace

from sdfg_mma.arch.gpus import ArchLike, get_arch
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.expansions.layouts import add_product, check_layouts
from sdfg_mma.planning.ranking import Ranking, rank
from sdfg_mma.planning.tilings import Constraints
from sdfg_mma.product.layout import TensorLayout


def choose_tiling(
    arch: ArchLike,
    layout_a: TensorLayout,
    layout_b: TensorLayout,
    layout_y: TensorLayout,
    input_type: Any,
    output_type: Any,
    *,
    precision: str = "full",
) -> MmaTiling:
    """The fast tiling for these operands, to pass to `expand_mma_standalone`."""
    return rank_tilings(arch, layout_a, layout_b, layout_y, input_type, output_type, precision=precision).tilings[0]


def rank_tilings(
    arch: ArchLike,
    layout_a: TensorLayout,
    layout_b: TensorLayout,
    layout_y: TensorLayout,
    input_type: Any,
    output_type: Any,
    *,
    precision: str = "full",
) -> Ranking:
    """The cost model's candidates for these operands, the fastest first. Prints as a table that explains the order."""
    check_layouts(layout_a, layout_b, layout_y)
    product = add_product(
        dace.SDFG("operands"), ("Y", "A", "B"), (layout_y, layout_a, layout_b), input_type, output_type
    )
    return rank(get_arch(arch), product, Constraints(precision=precision))
