"""Loops, maps and branches: which iterations run, and what that tells about the indices within."""

import ast
import collections
import functools
from typing import Any

import dace
import sympy
from dace import data
from dace.frontend.python import astutils
from dace.frontend.python.newast import ProgramVisitor

from sdfg_mma.arch.types import is_integer
from sdfg_mma.codegen.guards import guard_code
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.assumptions import PARSING, Assumption, Frame, Loop, Site, is_never_negative
from sdfg_mma.graph.extents import canonical, exact, forwards

_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Name, ast.Constant, ast.Load, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv)
_LOGIC = (ast.BoolOp, ast.Compare, ast.cmpop, ast.boolop, ast.Not)


class Control(ProgramVisitor):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.parsing = PARSING.get()
        self._frames_of: dict[int, list[Frame]] = {}  # by the id of a list of statements

    def parse_program(self, program: Any, is_tasklet: bool = False) -> Any:
        names = (node for node in ast.walk(program) if isinstance(node, ast.Name))
        self.bindings = collections.Counter(one.id for one in names if isinstance(getattr(one, "ctx", 0), ast.Store))
        if not self.map_symbols:
            symbols = {
                name for name, value in self.globals.items() if isinstance(value, dace.symbol) and value.is_integer
            }
            scalars = {name for name, desc in self.scope_arrays.items() if isinstance(desc, data.Scalar)}
            scalars = {name for name in scalars if is_integer(self.scope_arrays[name].dtype)}
            self.parsing.fixed |= (symbols | scalars) - self.bindings.keys()
        inner = (node for statement in program.body[:-1] for node in ast.walk(statement))
        jumps = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(program))
        with self.parsing.within(*[None] * (jumps or any(isinstance(node, ast.Return) for node in inner))):
            return super().parse_program(program, is_tasklet)

    def visit(self, node: ast.AST) -> Any:
        """Notes what the integers are that DaCe computes from scalars."""
        formula = self.formula_of(node) if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call) else None
        result = super().visit(node)
        if formula is not None and isinstance(name := result[0] if isinstance(result, list) else result, str):
            self.parsing.definitions[name] = formula
        return result

    # ---- assumptions

    def site(self, node: ast.AST, *details: Any) -> Site:
        return self.filename, *(getattr(node, end, 0) for end in ("lineno", "col_offset", "end_col_offset")), *details

    def place(self, node: ast.AST) -> str:
        return f"{self.filename}, line {getattr(node, 'lineno', self.current_lineinfo.start_line)}"

    def assumes(self, margin: Any, site: Site) -> bool:
        """Whether the graph may count on `margin >= 0`. If not, it must be right without."""
        return self._note(margin, site, "") and site not in self.parsing.clamped

    def requires(self, margin: Any, node: ast.AST, complaint: str) -> None:
        """That `margin >= 0`, wherever it is certain that the program gets here."""
        refusal = f"{self.place(node)}: {complaint}"
        if (
            None not in self.parsing.frames
            and not self._note(margin, self.site(node), refusal)
            and not self.parsing.frames
        ):
            raise MmaError(f"{refusal}: correct the program or its sizes.")

    def requires_equal(self, one: Any, other: Any, node: ast.AST, complaint: str) -> None:
        self.requires(one - other, node, complaint)
        self.requires(other - one, node, complaint)

    def guard(self, margins: list[Any], node: ast.AST, complaint: str) -> None:
        """Stops a call that gets here with one of these negative."""
        if margins:
            holds = " and ".join(f"{dace.symbolic.symstr(exact(one))} >= 0" for one in margins)
            code = guard_code(holds, f"line {node.lineno}: {complaint}")  # type: ignore[attr-defined]
            self._add_state("guard").add_tasklet("guard", {}, {}, code, side_effects=True)

    def _note(self, margin: Any, site: Site, refusal: str) -> bool:
        """False if it never holds."""
        margin = self.parsing.resolved(margin)
        if not is_never_negative(margin, self._sizes) and self.parsing.is_known(margin):
            if (refusal or not margin.is_number) and site not in self.parsing.clamped:
                self.parsing.assumptions.append(Assumption(site, margin, tuple(self.parsing.frames), refusal))
            return not margin.is_number
        return True

    @functools.cached_property
    def _sizes(self) -> set[str]:
        return {str(side) for desc in self.scope_arrays.values() for side in desc.shape}

    def formula_of(self, node: ast.AST, kinds: tuple[type, ...] = ()) -> sympy.Basic | None:
        """What an expression of integers comes to, unless it reads data."""
        parts = list(ast.walk(node))
        calls = [part for part in parts if isinstance(part, ast.Call)]
        if not all(isinstance(part, (*_ARITHMETIC, ast.USub, ast.Call, *kinds)) for part in parts):
            return None
        if any(getattr(call.func, "id", "") not in ("min", "max", "py_mod") for call in calls):
            return None
        if any(type(part.value) is not int for part in parts if isinstance(part, ast.Constant)):
            return None
        names = {part.id for part in parts if isinstance(part, ast.Name)} - {astutils.rname(call) for call in calls}
        values = {name: self.parsing.resolved(dace.symbol(self.variables.get(name, name))) for name in names}
        return _evaluated(node, values) if all(map(self.parsing.is_known, values.values())) else None

    # ---- control flow

    def visit_If(self, node: ast.If) -> None:
        holds = self.formula_of(node.test, _LOGIC)
        holds = sympy.Ne(holds, 0) if isinstance(holds, sympy.Expr) else holds
        self._frames_of |= {id(node.body): [holds], id(node.orelse): [None if holds is None else ~holds]}
        super().visit_If(node)

    def visit_For(self, node: ast.For) -> Any:
        self._loop = node
        counts = isinstance(node.iter, ast.Call) and getattr(node.iter.func, "id", "") in (
            "range",
            "prange",
            "parrange",
        )
        self._written_bounds = list(map(self.formula_of, node.iter.args)) if counts else []  # type: ignore[attr-defined]
        return super().visit_For(node)

    def _parse_for_iterator(self, node: ast.expr) -> Any:
        kind, ranges, *rest = super()._parse_for_iterator(node)
        if getattr(self, "_loop", None) is None or self._loop.iter is not node:
            return kind, ranges, *rest
        if kind == "dace.map":
            ranges = list(map(_forwards, ranges))
        frames: list[Frame] = []
        for name, bounds in zip(self._parse_for_indices(self._loop.target), ranges, strict=False):
            is_plain = not any("[" in str(bound) for bound in bounds)
            own = [self.parsing.resolved(bound) for bound in bounds] if is_plain else []
            if own and not own[2].is_number and not (exact(bounds[2]) < 0) == sympy.true:  # noqa: SIM201
                self.requires(own[2] - 1, node, "a step that is known only in the call must be positive")
            if own and self._written_bounds and None not in self._written_bounds and kind == "range":
                own = [sympy.S.Zero] * (len(self._written_bounds) == 1) + self._written_bounds
            frames.append(Loop(canonical(dace.symbol(name)), tuple(own)) if own else None)
        self._frames_of[id(self._loop.body)] = frames
        return kind, ranges, *rest

    def _recursive_visit(self, body: list[ast.AST], *arguments: Any, **named: Any) -> Any:
        with self.parsing.within(*self._frames_of.get(id(body), [None])):
            return super()._recursive_visit(body, *arguments, **named)

    def frames_of(self, node: Any) -> list[Frame]:
        return self._frames_of.get(id(getattr(node, "body", None)), [None])


def _forwards(bounds: tuple[Any, ...]) -> tuple[Any, ...]:
    """The iterations of a map have no order, and DaCe miscounts those of one that runs backwards."""
    if "[" in str(bounds[2]) or not exact(bounds[2]).is_negative:
        return bounds
    start, stop, step = map(exact, bounds)
    first, last, step = forwards(start, stop + 1, step)
    return str(first), str(last + 1), str(step)


def _evaluated(node: ast.AST, values: dict[str, sympy.Expr]) -> sympy.Basic:
    def part(inner: ast.AST) -> Any:
        return _evaluated(inner, values)

    def truth(inner: ast.AST) -> sympy.Basic:
        return sympy.Ne(value, 0) if isinstance(value := part(inner), sympy.Expr) else value

    match node:
        case ast.BoolOp(op=kind, values=terms):
            return (sympy.And if isinstance(kind, ast.And) else sympy.Or)(*map(truth, terms))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return ~truth(operand)
        case ast.Compare(left=left, ops=kinds, comparators=others):
            sides, names = [left, *others], {"Eq": "==", "NotEq": "!=", "Lt": "<", "LtE": "<=", "Gt": ">", "GtE": ">="}
            tests = zip(sides, others, kinds, strict=False)
            return sympy.And(*(sympy.Rel(part(a), part(b), names.get(type(k).__name__, "==")) for a, b, k in tests))
    functions = {"min": sympy.Min, "max": sympy.Max, "py_mod": sympy.Mod}
    return sympy.sympify(eval(astutils.unparse(node), functions | values))
