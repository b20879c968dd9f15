"""The implementation "pure" of triangular and symmetric products: plain maps, for any device."""

from typing import ClassVar

import dace
import dace.library
import sympy
from dace import nodes
from dace.transformation.transformation import ExpandTransformation

from sdfg_mma.arch.types import is_complex
from sdfg_mma.codegen.labels import as_identifier
from sdfg_mma.codegen.printing import widest_factor
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.edits import as_argument
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.forms import OTHER_SQUARE, SQUARE
from sdfg_mma.product.reading import read_contraction
from sdfg_mma.product.structured import StructuredProduct, Symm, Symv, Syrk, Trmm
from sdfg_mma.product.tensor import Tensor


class _ExpandPure(ExpandTransformation):
    """The sums are complete before the result is written, so that may be an operand."""

    environments: ClassVar[list[type]] = []

    @staticmethod
    def expansion(node: StructuredProduct, state: dace.SDFGState, sdfg: dace.SDFG) -> dace.SDFG:
        work = read_contraction(state, node)
        _check_extents(work)
        body = dace.SDFG(as_identifier(f"{node.label}_pure"))
        names = dict(zip(("a", "b", "y"), (*node.factors, "_c"), strict=True))
        for name, dtype in work.symbols.items():
            body.add_symbol(name, work.symbol_types.get(name, dtype))
        for role, name in names.items():
            body.add_datadesc(name, as_argument(work.tensors[role].desc))
        a, b, y = (
            Tensor(name, body.arrays[name], (own := work.tensors[role]).ranges, own.indices)
            for role, name in names.items()
        )
        shape = [y.extent(index) for index in y.own_indices]
        name, desc = body.add_transient("_sums", shape, Arithmetic.of(work).sums, y.desc.storage)
        sums = Tensor.of(name, desc, tuple(y.own_indices))

        maps = _Maps(body, work)
        maps.add("zero", sums.own_indices, {}, f"_to = {_cast(sums, '0')}", sums)
        if isinstance(node, Syrk):
            _add_all_products(maps, a, b, sums)
        else:
            _add_products(maps, node, *((a, b) if node.is_left else (b, a)), sums)
        total, inputs = f"{_factor(sums, work.alpha)} * _sum" if work.alpha != 1 else "_sum", {"_sum": sums}
        if work.addend:
            beta, inputs["_old"] = _factor(sums, work.beta), y
            added = f"{total} + {beta} * {_cast(sums, '_old')}"
            total = added if work.beta.is_number else f"({total}) if {beta} == {_cast(sums, '0')} else ({added})"
        code = f"_to = {_cast(y, total)}"
        if work.half:
            row, column = maps.variables[SQUARE], maps.variables[OTHER_SQUARE]
            inputs["_old"], code = y, f"{code} if {row} {'>=' if work.half.lower else '<='} {column} else _old"
        maps.add("store", sums.own_indices, inputs, code, y)
        return body


def _check_extents(work: Contraction) -> None:
    pairs = [(work.extents[SQUARE], work.extents[OTHER_SQUARE if work.half else "k"])]
    pairs += [(one.extent(index), work.extents[index]) for one in work.tensors.values() for index in one.own_indices]
    for own, other in pairs:
        if not provably_equal(own, other):
            raise MmaError(
                f"{work.label}: the extents {own} and {other} must be equal, and its matrix square; use one symbol."
            )


def _add_all_products(maps: "_Maps", a: Tensor, b: Tensor, sums: Tensor) -> None:
    work = maps.work
    left, right = (
        _cast(sums, f"conj({name})" if conjugates and is_complex(a.dtype) else name)
        for name, conjugates in zip(("_left", "_right"), work.conjugated, strict=True)
    )
    value, row, column = f"{left} * {right}", maps.variables[SQUARE], maps.variables[OTHER_SQUARE]
    if any(work.conjugated) and is_complex(sums.dtype):
        value = f"{_cast(sums, f'real({value})')} if {row} == {column} else {value}"
    maps.add("product", sums.own_indices, {"_left": a, "_right": b}, f"_to = {value}", sums, (0, work.extents["k"] - 1))


def _add_products(maps: "_Maps", node: StructuredProduct, square: Tensor, other: Tensor, sums: Tensor) -> None:
    """The triangle without its diagonal, then the diagonal, then any mirror image."""
    triangle, side = node.triangle, maps.variables[SQUARE]
    before, after = (0, side - 1), (side + 1, maps.work.extents["k"] - 1)
    own, opposite = (before, after) if triangle.lower == node.is_left else (after, before)

    def add(label: str, matrix: Tensor, value: str, conjugate: bool, k_range: tuple) -> None:
        value = _cast(sums, f"conj({value})" if conjugate and is_complex(matrix.dtype) else value)
        code = f"_to = {value} * {_cast(sums, '_other')}"
        maps.add(label, sums.own_indices, {"_square": matrix, "_other": other}, code, sums, k_range)

    add("triangle", square, "_square", node.conjugates, own)
    if triangle.hermitian and is_complex(square.dtype):
        add("diagonal", square, "real(_square)", False, (side, side))
    else:
        add(
            "diagonal",
            square,
            "1" if triangle.unit_diagonal else "_square",
            node.conjugates and not triangle.unit_diagonal,
            (side, side),
        )
    if triangle.mirrored:
        add("image", square.renamed({SQUARE: "k", "k": SQUARE}), "_square", triangle.hermitian, opposite)


class _Maps:
    def __init__(self, sdfg: dace.SDFG, work: Contraction) -> None:
        self.work, self._state = work, sdfg.add_state("begin")
        self.variables = {index: dace.symbol(sdfg.find_new_symbol(f"_{index}")) for index in work.extents}

    def add(
        self, label: str, indices: list[str], inputs: dict[str, Tensor], code: str, result: Tensor, k_range: tuple = ()
    ) -> None:
        """With a range for K, the tasklet's values are added up in its order."""
        state = self._state = self._state.sdfg.add_state_after(self._state, label)
        ranges = {self.variables[index].name: f"0:{self.work.extents[index]}" for index in indices}
        scopes = [state.add_map(label, ranges)]
        if k_range:
            along_k = {self.variables["k"].name: dace.subsets.Range([(*k_range, 1)])}
            scopes.append(state.add_map(f"{label}_k", along_k, dace.ScheduleType.Sequential))
        entries, exits = zip(*scopes, strict=True)
        state.add_node(tasklet := nodes.Tasklet(label, dict.fromkeys(inputs), {"_to": None}, code))
        for connector, tensor in inputs.items():
            memlet = tensor.element(self.variables)
            state.add_memlet_path(state.add_read(tensor.name), *entries, tasklet, dst_conn=connector, memlet=memlet)
        if not inputs:
            state.add_nedge(entries[-1], tasklet, dace.Memlet())
        memlet = result.element(self.variables)
        if k_range:
            memlet.wcr, memlet.wcr_nonatomic = "lambda total, term: total + term", True
        state.add_memlet_path(tasklet, *exits[::-1], state.add_write(result.name), src_conn="_to", memlet=memlet)


def _cast(like: Tensor, value: str) -> str:
    return f"dace.{like.dtype.to_string()}({value})"


def _factor(like: Tensor, value: sympy.Expr) -> str:
    return _cast(like, widest_factor(value, like.dtype, cpp=False))


for _kind in (Trmm, Symm, Symv, Syrk):
    dace.library.register_expansion(_kind, "pure")(type(f"Expand{_kind.__name__}Pure", (_ExpandPure,), {}))
