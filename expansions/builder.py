"""Writing a graph of blocks the way one writes a program: statements, loops and branches in sequence."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import dace
import sympy
from dace import data
from dace.properties import CodeBlock
from dace.sdfg.state import ConditionalBlock, ControlFlowRegion, LoopRegion
from dace.symbolic import symstr

from sdfg_mma.expansions.blocks import place
from sdfg_mma.graph.extents import Extent, exact, symbols_of
from sdfg_mma.nodes import AlignmentTest, Block, Evaluate
from sdfg_mma.nodes.addressing import MatrixBlock
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.forms import Formed, form_to_json
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product


def as_argument(desc: data.Data) -> data.Data:
    """A container as a nested graph sees it."""
    inner = desc.as_array() if isinstance(desc, data.View | data.Reference) else desc.clone()
    inner.transient, inner.lifetime = False, dace.AllocationLifetime.Scope
    return inner


class GraphBuilder:
    """Appends to a new SDFG around a product. Every block gets a state of its own."""

    def __init__(self, name: str, work: Product | Chain, symbols: dict[str, dace.typeclass] | None = None) -> None:
        """The graph takes the work's operands and symbols, unless it is given symbols of its own."""
        self.sdfg, self.debuginfo, self.work = dace.SDFG(name), work.debuginfo, work
        for symbol, dtype in (work.symbols if symbols is None else symbols).items():
            self.sdfg.add_symbol(symbol, dtype)
        self._reserved = {index.name for index, _ in work.batch} if isinstance(work, Product) else set()
        for operand in (*work.inputs, *work.outputs) if symbols is None else ():
            self.receive(operand.name, operand.desc)
        self._region: ControlFlowRegion = self.sdfg
        self._last: Any = None
        self._assignments: dict[str, str] = {}
        self._own_symbols: dict[str, dace.symbol] = {}

    # ---- names

    def receive(self, name: str, desc: data.Data) -> None:
        """Declares a container that the enclosing graph passes in."""
        if name not in self.sdfg.arrays:
            self.sdfg.add_datadesc(name, as_argument(desc))

    def transient(self, name: str, desc: data.Data) -> tuple[str, data.Data]:
        desc.transient, desc.debuginfo = True, self.debuginfo
        return self.sdfg.add_datadesc(self.unused(name), desc), desc

    def symbol(self, name: str, dtype: dace.typeclass = dace.int32) -> dace.symbol:
        """Our variable of this name, renamed if the user's graph has one too."""
        if name not in self._own_symbols:
            self._own_symbols[name] = dace.symbol(self.unused(name), dtype)
            self.sdfg.add_symbol(self._own_symbols[name].name, dtype)
        return self._own_symbols[name]

    def unused(self, name: str) -> str:
        while name in self.sdfg.symbols or name in self.sdfg.arrays or name in self._reserved:
            name += "_"
        return name

    # ---- statements

    def state(self, label: str) -> dace.SDFGState:
        state = self._region.add_state(label, is_start_block=self._first_in_region())
        self._follow(state)
        return state

    def add(self, kind: type[Block], label: str, **arguments: Any) -> Any:
        """Appends a block. Arguments that start with an underscore are its connections, the rest its properties."""
        connections = {key: arguments.pop(key) for key in list(arguments) if key[0] == "_"}
        if issubclass(kind, MatrixBlock):
            window = connections["_matrix"]
            arguments |= {"axes": list(window.axes), "clip_rows": window.clips[0], "clip_columns": window.clips[1]}
            if isinstance(window, Formed):
                arguments |= {"form": form_to_json(window.form), "corner": window.corner, "extents": window.extents}
            if "outer_axes" in kind.__properties__:
                arguments.setdefault("outer_axes", window.batch_axes)
        node = kind(label, debuginfo=self.debuginfo, **arguments)
        for connector in connections.keys() - {*kind.reads, *kind.writes}:
            (node.add_out_connector if connector == "_result" else node.add_in_connector)(connector)
        memlets = {name: getattr(connection, "memlet", connection) for name, connection in connections.items()}
        state = self.state(label)
        state.nosync = True  # only launches and copies have anything to wait for
        return place(state, node, **memlets)

    def compute(
        self, name: str, kind: type[Block], dtype: dace.typeclass = dace.int32, **arguments: Any
    ) -> dace.symbol:
        """Appends a block with an integer result, and gives that result a symbol."""
        return self.compute_all((name,), kind, dtype, **arguments)[0]

    def compute_all(
        self, names: tuple[str, ...], kind: type[Block], dtype: dace.typeclass = dace.int32, **arguments: Any
    ) -> list[dace.symbol]:
        """The same for a block with several results."""
        desc = functools.partial(data.Scalar, dtype, storage=dace.StorageType.Register)
        scalars = [self.transient(f"{name}_value", desc())[0] for name in names]
        results = {connector: dace.Memlet(f"{one}[0]") for connector, one in zip(kind.writes, scalars, strict=True)}
        self.add(kind, names[0], **results, **arguments)
        symbols = [self.symbol(name, dtype) for name in names]
        self._assignments |= {symbol.name: scalar for symbol, scalar in zip(symbols, scalars, strict=True)}
        return symbols

    def aligned(self, role: str, matrix: Matrix, *, whole_vectors: bool = False) -> dace.symbol:
        """Appends a test of whether a matrix can be moved in 16-byte vectors in this call."""
        details = {"contiguous_axis": matrix.layout.contiguous_axis, "whole_vectors": whole_vectors}
        return self.compute(f"{role.lower()}_aligned", AlignmentTest, operand=role, _matrix=matrix, **details)

    def evaluate(self, name: str, value: Extent, dtype: dace.typeclass = dace.int32) -> sympy.Expr:
        """As `let` on the host, but computed in 64 bits and kept by simplify().

        Bounds of maps need this: DaCe's type inference fails on some longer ones, such as (M + 1) * (N + 1).
        """
        return exact(value) if exact(value).is_Atom else self.compute(self.unused(name), Evaluate, dtype, value=value)

    def let(self, name: str, value: Extent) -> sympy.Expr:
        """A name for a value, so that it is computed once and reads well. Constants need none."""
        return exact(value) if exact(value).is_Atom else self.assign(self.symbol(name), value)

    def assign(self, variable: dace.symbol, value: Extent) -> dace.symbol:
        if variable.name not in self.sdfg.symbols:
            self.sdfg.add_symbol(variable.name, variable.dtype)
        # The assignments of one edge happen at once.
        is_read = any(re.search(rf"\b{variable.name}\b", pending) for pending in self._assignments.values())
        if is_read or self._assignments.keys() & {variable.name, *symbols_of([value])}:
            self.state("assign")
        self._assignments[variable.name] = symstr(exact(value))
        return variable

    # ---- control flow

    @contextlib.contextmanager
    def loop(
        self, name: str, stop: Extent, *, start: Extent = 0, step: Extent = 1, unroll: int | None = None
    ) -> Iterator[dace.symbol]:
        """`unroll` is the number of trips to flatten; None leaves that to the compiler."""
        variable = self.symbol(name)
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
            with self.loop(name, count, unroll=count) as variable:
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
