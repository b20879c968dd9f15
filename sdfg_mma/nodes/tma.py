"""Tiles that the tensor memory accelerator copies. One thread issues them, and the tensor map does the clipping."""

import sympy
from dace import properties
from dace.symbolic import int_floor

from sdfg_mma.arch.fragment_layout import ROWS
from sdfg_mma.codegen.launch import TENSOR_MAP
from sdfg_mma.codegen.printing import in_32_bits, inline_ptx, placeholders, unrolled
from sdfg_mma.graph.extents import exact
from sdfg_mma.nodes.addressing import Addressing, MatrixBlock
from sdfg_mma.nodes.barriers import barrier_at
from sdfg_mma.nodes.block import Block, Site, Storage

_PANEL = sympy.Symbol("_panel", integer=True, nonnegative=True)


def _check_map(site: Site) -> None:
    site.require(site.desc("_map").dtype == TENSOR_MAP, "_map has the wrong type; connect a TensorMapEncode's result")


@properties.make_properties
class TensorMapPrefetch(Block):
    """Fetches a tensor map ahead of the first copy that uses it."""

    reads = ("_map",)

    def check(self, site: Site) -> None:
        super().check(site)
        _check_map(site)

    def lower(self, site: Site) -> str:
        return 'if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" :: "l"(&_map) : "memory");'


@properties.make_properties
class _TmaCopy(MatrixBlock):
    map_origin = properties.ShapeProperty(default=(0, 0), desc="The container's index at which the tensor map starts")
    outer_axes = properties.ListProperty(element_type=int, default=[], desc="The map's dimensions beyond the matrix's")
    line_place = properties.Property(dtype=int, default=0, desc="How many of those come before that of the lines")

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_matrix", Storage.GPU_Global)
        _check_map(site)
        site.require(not (self.row_fold or self.column_fold), "TMA cannot follow a fold; copy with threads")
        self.check_window(site, self.tile(site).shape)

    def _each_box(self, site: Site, form: str, *more: str) -> str:
        """`form` follows the instruction's rank. Its operands are {tile} and {box}, then `more` from %0 on."""
        matrix, shared = self.matrix(site), Addressing("_tile", self.tile(site))
        assert shared.tile is not None
        axis, width = shared.tile.contiguous_axis, shared.tile.panel_width
        index = [exact(at - origin) for at, origin in zip(matrix.start, self.map_origin, strict=True)]
        corner = [int_floor(index[matrix.axes[side]], matrix.steps[side]) for side in (0, 1)]
        box = [corner[axis] + width * _PANEL, *(index[outer] for outer in self.outer_axes)]
        box.insert(1 + self.line_place, corner[1 - axis])
        offset = shared.unswizzled_offset(*((width * _PANEL, 0) if axis == ROWS else (0, width * _PANEL)))
        inputs = [*more, f'"r"(sdfg_mma::shared_address(_tile) + {offset})', '"l"(&_map)']
        places = {"tile": f"[%{len(more)}]", "box": f"[%{len(more) + 1}, {placeholders(len(inputs), len(box))}]"}
        inputs += [f'"r"(int{in_32_bits(coordinate)})' for coordinate in box]
        copy = inline_ptx(f"cp.async.bulk.tensor.{len(box)}d.{form.format(**places)};", [], inputs, ordered=True)
        return "\n".join([shared.declare(), unrolled(_PANEL, int(shared.matrix.shape[axis]) // width, copy)])


@properties.make_properties
class TmaLoad(_TmaCopy):
    """Starts _tile = _matrix, and counts the bytes on _barrier as they land."""

    reads = ("_matrix", "_map")
    writes = ("_tile", "_barrier")

    receivers = properties.SymbolicProperty(default=0, desc="The cluster's blocks that get the tile, as bits; 0: this")

    def check(self, site: Site) -> None:
        super().check(site)
        barrier_at(site)

    def lower(self, site: Site) -> str:
        source, barrier = ".global.mbarrier::complete_tx::bytes", f'"r"({barrier_at(site)})'
        if self.receivers == 0:
            return self._each_box(site, '" SDFG_MMA_OWN_SHARED "' + source + " {tile}, {box}, [%0]", barrier)
        receivers = f'"h"(uint16_t{in_32_bits(self.receivers)})'
        form = "shared::cluster" + source + ".multicast::cluster {tile}, {box}, [%0], %1"
        return self._each_box(site, form, barrier, receivers)


@properties.make_properties
class TmaStore(_TmaCopy):
    """Starts _matrix = _tile. Lines must be whole 16-byte vectors, since TMA may write the rest of the last one."""

    reads = ("_tile", "_map")
    writes = ("_matrix",)

    def lower(self, site: Site) -> str:
        return self._each_box(site, "global.shared::cta.bulk_group {box}, {tile}")
