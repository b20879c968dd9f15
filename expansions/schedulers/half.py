"""Only the tiles that meet one triangle of the result."""

import sympy
from dace.symbolic import CMod, IfExpr, int_floor

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.schedulers.raster import GROUP_ROWS, RasterScheduler, rasterized
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent


class HalfScheduler(RasterScheduler):
    """Tiles make up squares. A long and a short row of those make one row of a rectangle, which is rasterized."""

    def in_matrix(self, g: DeviceBuilder, number: Extent) -> WorkTile:
        space, (rows, columns) = self.space, self.space.cluster_shape
        side, tiles_in_square = max(rows, columns), max(rows, columns) // min(rows, columns)
        squares = g.let("squares", space.squares)
        grid = int_floor(squares + 1, 2), squares + 1 - CMod(squares, 2)
        row, place = rasterized(g, int_floor(number, tiles_in_square), grid, max(1, GROUP_ROWS // side // 2))
        row, place = g.let("folded_row", row), g.let("place", place)
        is_long = place < squares - row
        far = side * g.let("far", IfExpr(is_long, squares - 1 - row, row - CMod(squares, 2)))
        near = side * g.let("near", IfExpr(is_long, place, place - squares + row))
        top, left = (far, near) if space.half == "lower" else (near, far)
        own = min(rows, columns) * CMod(number, tiles_in_square) if tiles_in_square > 1 else sympy.S.Zero
        return self.at(g, (top + own, left) if rows < columns else (top, left + own))
