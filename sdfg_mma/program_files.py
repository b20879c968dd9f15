"""Finding the program that a command line names."""

import contextlib
import copy
import importlib
import importlib.util
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import dace
from dace.frontend.python.parser import DaceProgram

from sdfg_mma.errors import MmaError
from sdfg_mma.graph_files import load_graph


def load_programs(source: str) -> list[DaceProgram | dace.SDFG]:
    """A saved graph, `FILE.py:NAME` or `MODULE:NAME`, in each form that `compile` may meet it in."""
    place, _, name = source.rpartition(":")
    if source.endswith(".py"):
        raise MmaError(f"{source} may hold several programs: name one, as in {source}:NAME.")
    if not place or not name.isidentifier() or Path(source).exists():
        return [load_graph(Path(source))]
    program = getattr(_module(place), name, None)
    if not isinstance(program, DaceProgram | dace.SDFG):
        raise MmaError(f"{place} has no dace.program or SDFG called {name}: name one that importing it defines.")
    if isinstance(program, DaceProgram) and place.endswith(".py"):
        return [program, _as_in_script(program)]
    return [program]


def _module(place: str) -> types.ModuleType:
    is_file, file = place.endswith(".py"), Path(place).absolute()
    sys.path.insert(0, str(file.parent if is_file else Path.cwd()))  # as when Python runs it
    with _reported(place):
        if not is_file:
            return importlib.import_module(place)
        spec = importlib.util.spec_from_file_location(re.sub(r"\W", "_", file.stem), file)
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module


@contextlib.contextmanager
def _reported(place: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # a user's module may raise anything
        raise MmaError(f"{place} cannot be imported ({type(error).__name__}: {error}): mend that first.") from error


def _as_in_script(program: DaceProgram) -> DaceProgram:
    """DaCe names a program and its kernels after its module, which for the file that Python runs is __main__."""
    twin, own = copy.copy(program), program.f
    twin.f = types.FunctionType(own.__code__, own.__globals__, own.__name__, own.__defaults__, own.__closure__)
    twin.f.__annotations__, twin.f.__kwdefaults__ = own.__annotations__, own.__kwdefaults__
    twin.f.__module__ = "__main__"
    return twin
