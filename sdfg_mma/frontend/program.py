"""Parsing a dace.program with our visitor, and with its globals as they are now."""

import ast
import contextlib
import copy
import dataclasses
import inspect
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import dace
from dace.frontend.python import astutils, newast, parser, preprocessing
from dace.frontend.python.cached_program import DaceProgramCache
from dace.frontend.python.common import DaceSyntaxError
from dace.frontend.python.parser import DaceProgram

from sdfg_mma.codegen.internals import rebound
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.assumptions import PARSING, Assumption, Parsing, Site
from sdfg_mma.frontend.functions import Functions
from sdfg_mma.frontend.syntax import respell
from sdfg_mma.frontend.variables import Retyped


class Visitor(Functions):
    def parse_program(self, program: Any, is_tasklet: bool = False) -> Any:
        if not self.map_symbols and not is_tasklet:
            respell(program)
        return super().parse_program(program, is_tasklet)

    def _parse_subprogram(self, name: str, node: Any, *arguments: Any, **named: Any) -> Any:
        with self.parsing.within(*self.frames_of(node)):
            result = _parse_subprogram(self, name, node, *arguments, **named)
        for written in result[2].keys() & self.sdfg.arrays.keys():
            self.note_write(written, node)
        return result

    def _parse_sdfg_call(self, name: str, function: Any, node: ast.Call) -> Any:
        region = self.cfg_target
        result = super()._parse_sdfg_call(name, Program.like(function), node)
        for state in region.states():
            for access in (one for one in state.data_nodes() if state.in_degree(one)):
                if any(isinstance(source, dace.nodes.NestedSDFG) for source in state.predecessors(access)):
                    self.note_write(access.data, node)
        return result

    def create_callback(self, node: ast.Call, create_graph: bool = True) -> Any:
        results = super().create_callback(node, create_graph)
        library, _, name = astutils.rname(node).partition("_")
        if library == "numpy" and any(map(self._is_object, results)):
            remedy = "write it with other functions, or compute it outside the program"
            raise MmaError(f"{self.place(node)}: DaCe lacks NumPy's {name}: {remedy}.")
        return results

    def _is_object(self, value: Any) -> bool:
        """Whether it is one of Python's, of which the graph knows no type."""
        return isinstance(self.sdfg.arrays[value].dtype if isinstance(value, str) else value, dace.dtypes.pyobject)


class _Resolver(preprocessing.GlobalResolver):
    def _visit_potential_constant(self, node: ast.AST, recurse_on_fail: bool) -> Any:
        """DaCe would take `np.arange(8)[:, None]` for a global array, and then find no name for it."""
        try:
            return super()._visit_potential_constant(node, recurse_on_fail)
        except NameError:
            return self.generic_visit(node)


_preprocess = rebound(preprocessing.preprocess_dace_program, GlobalResolver=_Resolver)
_preprocessing = types.SimpleNamespace(preprocess_dace_program=_preprocess)
_parse_subprogram = rebound(newast.ProgramVisitor._parse_subprogram, ProgramVisitor=Visitor)
_parse = rebound(newast.parse_dace_program, ProgramVisitor=Visitor, print=lambda *_: None)
_generate = rebound(
    DaceProgram._generate_pdp, newast=types.SimpleNamespace(parse_dace_program=_parse), preprocessing=_preprocessing
)


class Program(DaceProgram):
    closure_resolver = rebound(DaceProgram.closure_resolver, preprocessing=_preprocessing)

    @classmethod
    def like(cls, program: Any, twins: dict[int, "Program"] | None = None) -> Any:
        """DaCe keeps the globals from when a function was decorated. The programs that it names get twins too."""
        twins = {} if twins is None else twins
        if not isinstance(program, DaceProgram) or isinstance(program, cls) or id(program) in twins:
            return twins.get(id(program), program)
        twin: Any = object.__new__(cls)
        twins[id(program)] = twin
        vars(twin).update(vars(program), autoopt=False, recreate_sdfg=True, recompile=True)
        twin._cache = DaceProgramCache(twin._eval_closure)
        twin.global_vars = program.global_vars | parser._get_locals_and_globals(program.f)
        for name in _names_in(program.f.__code__) & twin.global_vars.keys():
            twin.global_vars[name] = cls.like(twin.global_vars[name], twins)
        return twin

    def with_defaults(self, defaults: dict[str, Any]) -> "Program":
        twin = copy.copy(self)
        twin.default_args, twin._cache = defaults, DaceProgramCache(twin._eval_closure)
        return twin

    def _generate_pdp(self, arguments: tuple[Any, ...], named: dict[str, Any], simplify: bool | None = None) -> Any:
        """What a program that is called assumes, its caller does in its own symbols."""
        caller = PARSING.get()
        own = Parsing(caller.clamped, caller.scalar_types, caller.depth + 1)
        with _parsing(own):
            sdfg, is_cached = _generate(self, arguments, named, simplify)
        given = dict(zip(self.argnames, arguments, strict=False)) | named
        if caller.fixed and own.assumptions:
            descs = {name: one for name, one in given.items() if isinstance(one, dace.data.Array)}
            values = {name: one for name, one in given.items() if dace.symbolic.issymbolic(one) or type(one) is int}
            values |= parser.infer_symbols_from_datadescriptor(sdfg, descs)
            scalars = {name for name, one in given.items() if isinstance(one, dace.data.Scalar)}
            lifted = (one.substituted(values) for one in own.assumptions if not one.needs & scalars)
            own.assumptions = [dataclasses.replace(one, frames=(*caller.frames, *one.frames)) for one in lifted]
        caller.assumptions += own.assumptions
        return sdfg, is_cached


def parse(
    program: DaceProgram, arguments: tuple[Any, ...], named: Mapping[str, Any], clamped: frozenset[Site]
) -> tuple[dace.SDFG, list[Assumption]]:
    scalar_types: dict[Site, dace.typeclass] = {}
    while True:
        with _parsing(attempt := Parsing(clamped, scalar_types)), contextlib.suppress(Retyped), _explained(program):
            return program.to_sdfg(*arguments, **named), attempt.assumptions


@contextlib.contextmanager
def _parsing(parsing: Parsing) -> Iterator[None]:
    token = PARSING.set(parsing)
    try:
        yield
    except MmaError as refusal:
        setattr(refusal, "__noskipcall__", True)  # noqa: B010  (or DaCe would make a callback of the function)
        raise
    finally:
        PARSING.reset(token)


@contextlib.contextmanager
def _explained(program: DaceProgram) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", 'Performance warning: .* from method "print"|Using sets for connectors')
            yield
    except (MmaError, Retyped):
        raise
    except Exception as error:  # the frontend raises every kind
        cause = error.message if isinstance(error, DaceSyntaxError) else f"{type(error).__name__}: {error}"
        if "Not enough arguments given to program" in cause and not _place_of(error):
            remedy = "its arguments need type annotations, or example=(...)"
        else:
            remedy = f"{_place_of(error) or 'its arguments or its graph'}: check its types and shapes, or rewrite it"
        raise MmaError(f"DaCe cannot parse {program.name}; {remedy}. {cause}") from error


def _place_of(error: BaseException) -> str:
    """The innermost line of the user's that was being parsed."""
    visitors = [
        frame.f_locals["self"]
        for frame, *_ in inspect.getinnerframes(error.__traceback__, 0)  # type: ignore[arg-type]
        if hasattr(frame.f_locals.get("self"), "current_ast_stack")
    ]
    return f"{visitors[-1].filename}, line {visitors[-1].current_lineinfo.start_line}" if visitors else ""


def _names_in(code: types.CodeType) -> set[str]:
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return {*code.co_names, *code.co_freevars}.union(*map(_names_in, inner))
