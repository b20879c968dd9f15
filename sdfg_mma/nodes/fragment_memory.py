"""Moving fragments between registers and memory. Every address follows from the fragment's layout."""

import dataclasses
from typing import Any

import dace
import sympy
from dace import properties
from dace.symbolic import bitwise_xor

from sdfg_mma.arch.fragment_layout import COLUMNS, LANE, MOVE, REGISTER_BYTES, VALUE, MatrixMoves
from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.swizzle import VECTOR_BYTES, WIDEST_SWIZZLE
from sdfg_mma.arch.types import component_type, holds
from sdfg_mma.codegen.printing import in_32_bits, inline_ptx, placeholders, unrolled
from sdfg_mma.nodes.addressing import Addressing, MatrixBlock, declare_position
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.forms import FormedRead
from sdfg_mma.nodes.fragments import FragmentBlock, Fragments
from sdfg_mma.nodes.wide_lines import WideLines

_RUN = sympy.Symbol("_run", integer=True, nonnegative=True)
# "matrices" is ldmatrix or stmatrix. "lines" holds a test of the call's alignment, and else moves elements.
PATHS = "lines", "matrices", "vectors", "pairs", "planes", "elements"
LINES, MATRICES, VECTORS, PAIRS, PLANES, ELEMENTS = PATHS


@properties.make_properties
class _FragmentTransfer(FragmentBlock, MatrixBlock):
    ordered = True

    wide = properties.Property(
        dtype=bool, default=False, desc="Whether Y moves in whole sectors where a call's layout allows that"
    )
    path = properties.Property(
        dtype=str, default="", choices=["", *PATHS], desc="The way that values move; by default the fastest possible"
    )

    def takes_any_type(self, connector: str) -> bool:
        return bool(self.operand == "Y")

    def role_at(self, connector: str) -> str | None:
        return self.operand if connector == "_fragments" else None

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_matrix", Storage.GPU_Global, Storage.GPU_Shared)
        site.require_numbers("_matrix")
        self.check_window(site, self.layout(self.fragments(site, "_fragments")).shape)

    def lower(self, site: Site) -> str:
        memory = self.addressing(site)
        fragments = self.fragments(site, "_fragments")
        possible = self._possible_paths(fragments, memory)
        path = self.path or self.fastest_path(site, has_stmatrix=self.record.is_asynchronous)
        site.require(path in possible, f"its path is {path!r}, but its operands allow only {', '.join(possible)}")
        transfer = self.transfer(possible[1] if path == LINES else path, fragments, memory)
        if path == LINES and (lines := WideLines.of(self, fragments, memory)):
            moves = lines.load() if self.reads == ("_matrix",) else lines.store()
            transfer = "\n".join([f"if ({lines.condition}) {{", moves, "} else {", transfer, "}"])
        return "\n".join([self.declare_lane(), memory.declare(), self.declare_extents(memory.matrix), transfer])

    def fastest_path(self, site: Site, *, has_stmatrix: bool) -> str:
        paths = self._possible_paths(self.fragments(site, "_fragments"), self.addressing(site))
        lacks_instruction = paths[0] == MATRICES and "_matrix" in self.writes and not has_stmatrix
        return paths[1] if lacks_instruction else paths[0]

    def paths(self, fragments: Fragments, memory: Addressing) -> dict[str, Any]:
        """Whether each is possible, the fastest first."""
        raise NotImplementedError

    def transfer(self, path: str, fragments: Fragments, memory: Addressing) -> str:
        raise NotImplementedError

    def _possible_paths(self, fragments: Fragments, memory: Addressing) -> list[str]:
        in_lines = self.wide and self.operand == "Y" and not self.mask and WideLines.of(self, fragments, memory)
        return [path for path, possible in ({LINES: in_lines} | self.paths(fragments, memory)).items() if possible]

    def _matrix_moves(self, fragments: Fragments, memory: Addressing) -> MatrixMoves | None:
        """ldmatrix and stmatrix serve whole windows of swizzled tiles."""
        if memory.tile is None or any(self.clips):
            return None
        return self.layout(fragments).matrix_moves(memory.tile.contiguous_axis, memory.tile.element_bytes)

    def _each_value(self, fragments: Fragments, statement: str) -> str:
        position = self.layout(fragments).position(LANE, VALUE)
        return unrolled(VALUE, fragments.values, declare_position(*position), statement)


def split_into_plane(fragments: Fragments, connector: str, plane: int, position: str, element: str) -> str:
    """Fills fragments with one bfloat16 term of each element, which may use the position that is declared for it."""
    whole = unrolled(VALUE, fragments.values, position, f"_whole[{VALUE}] = sdfg_mma::convert<float>({element});")
    pair = f"sdfg_mma::planes(_whole[{2 * _RUN}], _whole[{2 * _RUN + 1}], {plane})"
    terms = unrolled(
        _RUN, fragments.values // 2, f"sdfg_mma::unpack({pair}, &{fragments.element(connector, 2 * _RUN)});"
    )
    return "\n".join([f"float _whole[{fragments.values}];", whole, terms])


def _spelling(mnemonic: str, moves: MatrixMoves) -> str:
    return f"{mnemonic}.sync.aligned.m8n8.x{moves.matrices}{'.trans' if moves.transposed else ''}.shared.b16"


def _moved_values(fragments: Fragments, moves: MatrixMoves, element_bytes: int) -> list[str]:
    """The address of the first value of each matrix."""
    firsts = (REGISTER_BYTES // element_bytes * (moves.matrices * MOVE + i) for i in range(moves.matrices))
    return [f"&{fragments.element('_fragments', first)}" for first in firsts]


@properties.make_properties
class FragmentLoad(_FragmentTransfer, FormedRead):
    """_fragments = _matrix, with zeros for whatever lies beyond a clipped window. A and B may only be widened."""

    reads = ("_matrix",)
    writes = ("_fragments",)

    plane = properties.Property(
        dtype=int, default=None, allow_none=True, desc="Which bfloat16 term of each value to load"
    )
    component = properties.Property(
        dtype=int, default=None, allow_none=True, desc="Whether to load the real (0) or the imaginary (1) parts"
    )
    in_vectors = properties.Property(
        dtype=bool, default=False, desc="Whether lines are contiguous and start on 16 bytes"
    )
    interleaved = properties.Property(
        dtype=bool, default=False, desc="Whether K is permuted, against bank conflicts; A and B must agree in this"
    )
    as_stored = properties.Property(
        dtype=bool, default=False, desc="Whether the fragments have the matrix's type, as a prologue's operands do"
    )

    def takes_any_type(self, connector: str) -> bool:
        return self.as_stored or super().takes_any_type(connector)

    def addressing(self, site: Site) -> Addressing:
        memory = super().addressing(site)
        if self.interleaved and memory.tile is not None:
            memory.tile = dataclasses.replace(memory.tile, interleaved_axis=K_AXES[self.operand])
        return memory

    def check(self, site: Site) -> None:
        super().check(site)
        found, own = self.matrix(site).dtype, self.record.element_type(self.operand)
        found = found if self.component is None else component_type(found)
        fits = holds(own, found) or component_type(own) == dace.float64
        if self.as_stored:
            site.require_type("_fragments", found)
        elif self.plane is not None:
            site.require_type("_fragments", dace.bfloat16)
        elif self.operand != "Y" and self.record.tensor_cores and not fits:
            site.require_type("_matrix", own)
        is_plain = self.plane is None and self.component is None and not (self.form or any(self.clips))
        site.require(is_plain or not self.in_vectors, "a clipped, split or formed window cannot be loaded in vectors")

    def paths(self, fragments: Fragments, memory: Addressing) -> dict[str, Any]:
        is_copy = fragments.dtype == memory.matrix.dtype and not (self.component or self.interleaved)
        return {
            MATRICES: is_copy and self._matrix_moves(fragments, memory),
            VECTORS: self.in_vectors or (is_copy and self._has_pairs_in_tile(memory)),
            PLANES: self.plane is not None,
            ELEMENTS: self.plane is None,
        }

    def transfer(self, path: str, fragments: Fragments, memory: Addressing) -> str:
        if path == MATRICES and (moves := self._matrix_moves(fragments, memory)):
            return self._load_matrices(fragments, memory, moves)
        if path == VECTORS:
            return self._load_vectors(fragments, memory)
        element, layout = self._element(fragments, memory, VALUE), self.layout(fragments)
        # Along an axis without a stride, every line is the first. Unmasked, the compiler loads it once.
        if inside := self.inside(
            tuple(axis for axis in (0, 1) if not (self.wide or self.as_stored) or memory.matrix.strides[axis] != 0)
        ):
            element = f"({inside} ? {element} : sdfg_mma::zero<{memory.matrix.dtype.ctype}>())"
        if self.component is not None:
            element = f"sdfg_mma::component({element}, {self.component})"
        if path == ELEMENTS:
            value = self._converted(element, fragments)
            return self._each_value(fragments, f"{fragments.element('_fragments', VALUE)} = {value};")
        position = declare_position(*layout.position(LANE, VALUE))
        return split_into_plane(fragments, "_fragments", self.plane, position, element)

    def _element(self, fragments: Fragments, memory: Addressing, value: sympy.Expr) -> str:
        """Where the position of this value has been declared."""
        layout = self.layout(fragments)
        if memory.tile is not None and self.operand in K_AXES and layout.is_additive:  # saves address registers
            return memory.element_past(layout.position(LANE, 0), layout.position(0, value), K_AXES[self.operand])
        return memory.element

    def _has_pairs_in_tile(self, memory: Addressing) -> bool:
        """The scalar record's B, where it is contiguous along N."""
        is_plain = self.operand == "B" and not (self.record.tensor_cores or any(self.clips) or self.plane is not None)
        return is_plain and memory.tile is not None and memory.tile.contiguous_axis == COLUMNS

    def _converted(self, element: str, fragments: Fragments) -> str:
        return f"sdfg_mma::convert<{fragments.desc.dtype.ctype}>({element})"

    def _load_matrices(self, fragments: Fragments, memory: Addressing, moves: MatrixMoves) -> str:
        count, targets = moves.matrices, _moved_values(fragments, moves, memory.matrix.dtype.bytes)
        text = f"{_spelling('ldmatrix', moves)} {placeholders(0, count)}, [%{count}];"
        outputs = [f'"=r"(_bits[{i}])' for i in range(count)]
        own, shift = moves.line, (0, 0)
        if 1 in fragments.grid:  # then each move lies as the first does
            own, shift = (
                tuple(index.xreplace({fixed: sympy.S.Zero}) for index in moves.line) for fixed in (MOVE, LANE)
            )
        return unrolled(
            MOVE,
            moves.count,
            f"uint32_t _bits[{count}];",
            inline_ptx(text, outputs, [f'"r"({memory.shared_address_past(own, shift)})'], ordered=True),
            *(f"sdfg_mma::unpack(_bits[{i}], {target});" for i, target in enumerate(targets)),
        )

    def _load_vectors(self, fragments: Fragments, memory: Addressing) -> str:
        dtype, layout = memory.matrix.dtype, self.record.layout(self.operand)
        run = min(layout.run_length(memory.matrix.layout.contiguous_axis), VECTOR_BYTES // dtype.bytes)
        target = fragments.element("_fragments", run * _RUN + VALUE)
        return unrolled(
            _RUN,
            fragments.values // run,
            declare_position(*self.layout(fragments).position(LANE, run * _RUN)),
            f"const auto _vector = sdfg_mma::load<{run}>(&{self._element(fragments, memory, run * _RUN)});",
            unrolled(VALUE, run, f"{target} = {self._converted(f'_vector.values[{VALUE}]', fragments)};"),
        )


@properties.make_properties
class FragmentStore(_FragmentTransfer):
    """_matrix = _fragments, rounded to nearest, leaving alone whatever lies beyond a clipped window."""

    reads = ("_fragments",)
    writes = ("_matrix",)

    in_pairs = properties.Property(
        dtype=bool, default=False, desc="Whether lines of global memory are contiguous, and hold whole aligned pairs"
    )
    in_vectors = properties.Property(
        dtype=bool, default=False, desc="Whether each thread holds 16 bytes of each line, and those are aligned"
    )

    def paths(self, fragments: Fragments, memory: Addressing) -> dict[str, Any]:
        element = memory.matrix.dtype.bytes
        axis = memory.matrix.layout.contiguous_axis if memory.tile is None else memory.tile.contiguous_axis
        is_aligned = self.in_pairs or (memory.tile is not None and not any(self.clips))
        has_pairs = self.record.layout(self.operand).run_length(axis) % 2 == 0 and 2 * element <= VECTOR_BYTES
        return {
            MATRICES: element == 2 and self._matrix_moves(fragments, memory),
            VECTORS: self.in_vectors,
            PAIRS: is_aligned and has_pairs,
            ELEMENTS: True,
        }

    def transfer(self, path: str, fragments: Fragments, memory: Addressing) -> str:
        ctype = memory.matrix.dtype.ctype
        if path == MATRICES and (moves := self._matrix_moves(fragments, memory)):
            text = f"{_spelling('stmatrix', moves)} [%0], {placeholders(1, moves.matrices)};"
            inputs = [
                f'"r"(sdfg_mma::pack(sdfg_mma::convert_pair<{ctype}>({pair})))'
                for pair in _moved_values(fragments, moves, 2)
            ]
            store = inline_ptx(text, [], [f'"r"({memory.shared_address})', *inputs], ordered=True)
            return unrolled(MOVE, moves.count, declare_position(*moves.line), store)
        if path == VECTORS:
            return self._store_vectors(fragments, memory)
        if path == PAIRS:
            return self._store_pairs(fragments, memory)
        value = f"sdfg_mma::convert<{ctype}>({fragments.element('_fragments', VALUE)})"
        return self._each_value(fragments, self.masked(f"{memory.element} = {value};"))

    def _store_vectors(self, fragments: Fragments, memory: Addressing) -> str:
        dtype = memory.matrix.dtype
        run = VECTOR_BYTES // dtype.bytes
        value = f"sdfg_mma::convert<{dtype.ctype}>({fragments.element('_fragments', run * _RUN + VALUE)})"
        return unrolled(
            _RUN,
            fragments.values // run,
            declare_position(*self.layout(fragments).position(LANE, run * _RUN)),
            f"sdfg_mma::Vector<{dtype.ctype}, {run}> _vector;",
            unrolled(VALUE, run, f"_vector.values[{VALUE}] = {value};"),
            self.masked(f"sdfg_mma::store(&{memory.element}, _vector);"),
        )

    def _store_pairs(self, fragments: Fragments, memory: Addressing) -> str:
        ctype, (row, column) = memory.matrix.dtype.ctype, self.layout(fragments).position(LANE, 2 * _RUN)

        def pair(run: sympy.Expr) -> str:
            return f"sdfg_mma::convert_pair<{ctype}>(&{fragments.element('_fragments', 2 * run)})"

        value = pair(_RUN)
        if apart := self._fragments_apart(fragments, memory):
            other = pair(bitwise_xor(_RUN, apart * self.record.y.values // 2))
            value = f"sdfg_mma::select({in_32_bits(row % 2)}, {other}, {value})"
            column = bitwise_xor(column, apart * self.record.y.shape[COLUMNS] * (row % 2))
        store = self.masked(f"sdfg_mma::store(&{memory.element}, {value});")
        return unrolled(_RUN, fragments.values // 2, declare_position(row, column), store)

    def _fragments_apart(self, fragments: Fragments, memory: Addressing) -> int:
        """Two neighbouring rows of wide pairs would meet in the banks, so odd rows store this many fragments away."""
        width = self.record.y.shape[COLUMNS] * memory.matrix.dtype.bytes
        if memory.tile is None or memory.tile.swizzle != WIDEST_SWIZZLE or width <= VECTOR_BYTES:
            return 0
        apart = WIDEST_SWIZZLE // 2 // width
        return 0 if memory.tile.contiguous_axis != COLUMNS or fragments.grid[1] % (2 * apart) else apart
