"""Writing a graph of blocks the way one writes a program: statements, loops and branches in sequence."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import dace
import sympy
from dace import data
from dace.properties import CodeBlock
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion, LoopRegion
from dace.symbolic import symstr

from sdfg_mma.expansions.builder.placing import BlockT, place
from sdfg_mma.graph.edits import as_argument
from sdfg_mma.graph.extents import Extent, exact, symbols_of
from sdfg_mma.nodes import Block, Evaluate
from sdfg_mma.nodes.addressing import MatrixBlock
from sdfg_mma.product.forms import Formed, form_to_json
from sdfg_mma.product.matrix import Matrix

Container = tuple[str, data.Data]


class Argument(Protocol):
    """A part of a container that the enclosing graph passes in."""

    @property
    def name(self) -> str: ...

    @property
    def desc(self) -> data.Data: ...

    @property
    def memlet(self) -> dace.Memlet: ...


class GraphBuilder:
    """Appends to a new SDFG. Every block gets a state of its own.

    A variable belongs to the loop or branch that it was made in. After that its name is free again.
    """

    def __init__(
        self, name: str, debuginfo: dace.DebugInfo | None, symbols: Mapping[str, dace.typeclass] | None = None
    ) -> None:
        self.sdfg, self.debuginfo = dace.SDFG(name), debuginfo
        self.names = set(symbols or ())  # that mean something here and now
        for symbol, dtype in (symbols or {}).items():
            self.sdfg.add_symbol(symbol, dtype)
        self.memlets: dict[str, dace.Memlet] = {}  # what is used of each argument
        self._region: ControlFlowRegion = self.sdfg
        self._last: Any = None
        self._assignments: dict[str, str] = {}
        self._scopes: list[list[str]] = [[]]

    # ---- names

    def receive(self, arguments: Iterable[Argument]) -> None:
        for argument in arguments:
            self.memlets[argument.name] = argument.memlet
            self.receive_container(argument.name, argument.desc)

    def receive_container(self, name: str, desc: data.Data) -> None:
        if name not in self.sdfg.arrays:
            self.sdfg.add_datadesc(name, as_argument(desc))
            self.names.add(name)

    def transient(self, name: str, desc: data.Data) -> Container:
        desc.transient, desc.debuginfo = True, self.debuginfo
        name = self._claim(name, None, self._scopes[0])
        return self.sdfg.add_datadesc(name, desc), desc

    def variable(self, name: str, dtype: dace.typeclass = dace.int32) -> dace.symbol:
        """A new one, whose name is changed if another has it."""
        name = self._claim(name, dtype, self._scopes[-1])
        self.sdfg.symbols[name] = dtype
        return dace.symbol(name, dtype)

    def index(self, name: str) -> dace.symbol:
        """A symbol that only stands in for a value until a matrix is indexed, so that the graph never declares it."""
        return dace.symbol(self._claim(name, None, self._scopes[-1]))

    def _claim(self, wanted: str, dtype: dace.typeclass | None, scope: list[str]) -> str:
        numbered = (f"{wanted}_{number}" for number in itertools.count(1))
        name = next(name for name in itertools.chain([wanted], numbered) if self._is_free(name, dtype))
        self.names.add(name)
        scope.append(name)
        return name

    def _is_free(self, name: str, dtype: dace.typeclass | None) -> bool:
        if name in self.names or hasattr(sympy, name):  # DaCe would parse that as SymPy's function
            return False
        declared = self.sdfg.symbols.get(name)
        return declared is None or (dtype is not None and declared == dtype)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append([])
        yield
        self.names.difference_update(self._scopes.pop())

    # ---- statements

    def state(self, label: str) -> dace.SDFGState:
        state = self._region.add_state(label, is_start_block=self._first_in_region())
        self._follow(state)
        return state

    def append(self, block: BlockT, **connections: Any) -> BlockT:
        """A connection is a memlet, or has one. Subclasses have a typed method for each kind of block."""
        if isinstance(block, MatrixBlock):
            _describe_window(block, connections["_matrix"])
        for connector in connections.keys() - {*block.reads, *block.writes}:
            (block.add_out_connector if connector in ("_result", "_flag") else block.add_in_connector)(connector)
        memlets = {name: getattr(connection, "memlet", connection) for name, connection in connections.items()}
        self.declare(memlet.data for memlet in memlets.values())
        block.debuginfo = self.debuginfo
        state = self.state(block.label)
        state.nosync = True  # only launches and copies have anything to wait for
        return place(state, block, **memlets)

    def declare(self, containers: Iterable[str]) -> None:
        """These are about to be used. A kernel then takes them from its host."""

    def results_of(self, block: Block, variables: list[dace.symbol], **connections: Any) -> None:
        """Appends a block with integer results, and assigns those to the variables."""
        scalars = {}
        for connector, variable in zip(block.writes, variables, strict=True):
            desc = data.Scalar(variable.dtype, storage=dace.StorageType.Register)
            scalars[variable.name], _ = self.transient(f"{variable.name}_value", desc)
            connections[connector] = dace.Memlet(f"{scalars[variable.name]}[0]")
            self.sdfg.symbols[variable.name] = variable.dtype
        self.append(block, **connections)
        self._assignments |= scalars

    def result_of(self, block: Block, dtype: dace.typeclass = dace.int32, **connections: Any) -> dace.symbol:
        """The same for one result, in a new variable that is named after the block."""
        self.results_of(block, [variable := self.variable(block.label, dtype)], **connections)
        return variable

    def evaluate(self, name: str, value: Extent, dtype: dace.typeclass = dace.int32) -> sympy.Expr:
        """As `let`, but computed in 64 bits and kept by simplify().

        Bounds of maps need this: DaCe's type inference fails on some longer ones, such as (M + 1) * (N + 1).
        """
        return exact(value) if exact(value).is_Atom else self.result_of(Evaluate(name, value=value), dtype)

    def convert_symbol(self, name: str, into: dace.symbol) -> None:
        self.names.add(into.name)
        self.results_of(Evaluate(into.name, value=dace.symbol(name)), [into])

    def let(self, name: str, value: Extent) -> sympy.Expr:
        """A name for a value, so that it is computed once and reads well. Constants need none."""
        return exact(value) if exact(value).is_Atom else self.assign(self.variable(name), value)

    def assign(self, variable: dace.symbol, value: Extent) -> dace.symbol:
        self.sdfg.symbols.setdefault(variable.name, variable.dtype)
        # The assignments of one edge happen at once.
        is_read = any(re.search(rf"\b{variable.name}\b", pending) for pending in self._assignments.values())
        if is_read or self._assignments.keys() & {variable.name, *symbols_of([value])}:
            self.state("assign")
        self._assignments[variable.name] = symstr(exact(value))
        return variable

    # ---- control flow

    @contextlib.contextmanager
    def loop(
        self,
        name: str,
        start: Extent,
        stop: Extent,
        step: Extent = 1,
        *,
        unroll: int | None = None,
        dtype: dace.typeclass = dace.int32,
    ) -> Iterator[dace.symbol]:
        """`unroll` is the number of trips to flatten; None leaves that to the compiler."""
        with self.scope():
            variable = self.variable(name, dtype)
            first, bound, stride = (symstr(exact(value)) for value in (start, stop, step))
            statements = f"{variable} = {first}", f"{variable} = {variable} + {stride}"
            region = LoopRegion(name, f"{variable} < {bound}", variable.name, *statements)
            region.unroll, region.unroll_factor = unroll is not None, unroll or 0
            self._append(region)
            with self._within(region):
                yield variable

    @contextlib.contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Extent]:
        """A loop whose variable may index registers; none at all for a single trip."""
        if count == 1:
            yield 0
        else:
            with self.loop(name, 0, count, unroll=count) as variable:
                yield variable

    @contextlib.contextmanager
    def branch(self, label: str, condition: Any) -> Iterator[None]:
        """Runs its body if the condition holds; one that provably does leaves no trace."""
        if condition is sympy.true or condition is True:
            yield
        else:
            self._append(ConditionalBlock(f"if_{label}"))
            with self._case(label, CodeBlock(symstr(condition))):
                yield

    def otherwise(self, label: str) -> contextlib.AbstractContextManager[None]:
        """The other half of the branch that has just ended."""
        return self._case(label, None)

    def finish(self) -> dace.SDFG:
        self._flush()
        self.sdfg.reset_cfg_list()
        return self.sdfg

    def drop_unused_symbols(self) -> None:
        declared, passed = dict(self.sdfg.symbols), self.sdfg.free_symbols
        self.sdfg.symbols.clear()  # DaCe counts a declaration as a use
        unused = passed - self.sdfg.free_symbols
        self.sdfg.symbols.update({name: dtype for name, dtype in declared.items() if name not in unused})

    def _case(self, label: str, condition: CodeBlock | None) -> contextlib.AbstractContextManager[None]:
        region = ControlFlowRegion(label, sdfg=self.sdfg)
        self._last.add_branch(condition, region)
        return self._within(region)

    @contextlib.contextmanager
    def _within(self, region: ControlFlowRegion) -> Iterator[None]:
        outer = self._region, self._last
        self._region, self._last = region, None
        with self.scope():
            yield
        self._flush()
        self._region, self._last = outer

    def _append(self, region: Any) -> None:
        self._region.add_node(region, is_start_block=self._first_in_region(), ensure_unique_name=True)
        self._follow(region)

    def _first_in_region(self) -> bool:
        if self._last is None and self._assignments:  # assignments need an edge to sit on
            self._last = self._region.add_state("begin", is_start_block=True)
        return self._last is None

    def _follow(self, block: Any) -> None:
        if self._last is not None:
            self._region.add_edge(self._last, block, dace.InterstateEdge(assignments=self._assignments))
        self._last, self._assignments = block, {}

    def _flush(self) -> None:
        if self._assignments:
            self.state("end")


def _describe_window(block: MatrixBlock, window: Matrix) -> None:
    """What the memlet alone does not tell."""
    block.axes = list(window.axes)
    block.clip_rows, block.clip_columns = window.clips
    block.row_fold, block.column_fold = (tuple(size for mode in fold for size in mode) for fold in window.folds)
    if window.mask:
        block.mask, block.mask_distance = "lower" if window.mask.lower else "upper", window.mask.distance
    if isinstance(window, Formed):
        block.form, block.corner, block.extents = form_to_json(window.form), window.corner, window.extents
