"""Reading two products, and the statements between and after them, as one attention. Nothing here changes a flow."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import dace
import sympy
from dace import nodes

from sdfg_mma.codegen.printing import widest_factor
from sdfg_mma.errors import MmaError
from sdfg_mma.fusion.alignment import common_parts, new_indices
from sdfg_mma.fusion.epilogues import with_addend_in_epilogue
from sdfg_mma.fusion.flow import Flow
from sdfg_mma.fusion.maps import read_tasklet
from sdfg_mma.fusion.prologues import REORDERS
from sdfg_mma.fusion.scope import Scope, Unfusable
from sdfg_mma.fusion.sequences import check_length, writes_argument
from sdfg_mma.fusion.statements import MapStatement, ProductStatement, Statement
from sdfg_mma.graph.extents import provably_equal, symbols_of
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.attention import mixing_of, values_of, with_keys_on_the_right
from sdfg_mma.product.contraction import UNSCALED, Contraction
from sdfg_mma.product.elementwise import MIXING, PRODUCT, Elementwise, Reduction, Step
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.writer import ProgramWriter


class AttentionReader:
    """Walks on from the first product, in its indices, and takes in each statement that reads what it has so far."""

    def __init__(
        self, flow: Flow, first: ProductStatement, second: ProductStatement, may_move: Callable[[Any], bool]
    ) -> None:
        self._flow, self._first, self._second, self._may_move = flow, first, second, may_move
        self._work = work = _plain(first.work)
        self._writer = ProgramWriter(Elementwise((Arithmetic.of(work).sums,), (), (), ()))
        self._extents = {index: work.y.extent(index) for index in work.y.own_indices}
        self._names = new_indices(work.extents)
        self._results: dict[Any, tuple[int, Tensor, Statement]] = {}  # by their access nodes
        self._inlined: dict[Statement, None] = {}  # that prepare an operand, and vanish if nothing else needs them
        self._fused = list(work.fused)
        self.members: list[Statement] = []
        self._append(first, _after_sums(work), {PRODUCT: PRODUCT})
        refusals = []
        for statement in sorted((one for one in flow.graph if isinstance(one, Statement)), key=flow.depth):
            if statement not in self.members and any(map(self._held, statement.sources)):
                try:
                    self._take_in(statement)
                except Unfusable as refusal:
                    refusals += [f"{statement.label} cannot move into it: {refusal}"] * flow.is_before(
                        statement, second
                    )
        if second not in self.members:
            raise Unfusable(refusals[0] if refusals else "something that cannot move lies between the products")

    def attention(self) -> Contraction:
        """Also settles the members."""
        for statement in sorted(self._inlined, key=self._flow.depth, reverse=True):
            if not self._is_needed(statement.results[0]):
                self.members.append(statement)
        if not self._flow.may_unite(self.members, only_writers=False):
            raise Unfusable("something else has to run between its steps")
        program = dataclasses.replace(self._writer.program, stores=tuple(self._stores())).pruned()
        if program.mixing is None:
            raise Unfusable("nothing uses its result")
        check_length(program)
        fields: dict[str, Any] = {"alpha": sympy.S.One, "scales": UNSCALED, "fused": ("attention", *self._fused)}
        work = with_keys_on_the_right(dataclasses.replace(self._work, **fields).with_epilogue(program))
        _check_shapes(work, program, set(self._first.work.y.own_indices))
        return work.noting(remark=REORDERS)

    def _held(self, source: Tensor) -> tuple[int, Tensor, Statement] | None:
        """A load without a node of its own reads what was written last."""
        if source.access in self._flow.state.nx or source.access in self._results:
            return self._results.get(source.access)
        return next((one for one in reversed(self._results.values()) if one[1].name == source.name), None)

    # ---- taking in statements

    def _take_in(self, statement: Statement) -> None:
        flow = self._flow
        if statement is not self._second and not (isinstance(statement, MapStatement) and self._may_move(statement)):
            raise Unfusable("it is no map or reduction on the GPU")
        outside = set(flow.graph.pred[statement]) - self._results.keys() - set(self.members)
        if any(flow.is_before(self._first, earlier) for earlier in outside):
            raise Unfusable("it also needs something else that is computed from the scores")
        nest = self._aligned(
            statement.nest if isinstance(statement, MapStatement) else _as_nest(self._with_weights_first())
        )
        if nest.extents.keys() - self._extents.keys() and statement is not self._second:
            raise Unfusable("it runs over other elements than the scores or the result")
        if nest.has_tables or any(not provably_equal(n, self._extents.get(i, n)) for i, n in nest.extents.items()):
            raise Unfusable("it gathers, or its extents may differ")
        if self._writer.program.mixing and self._clashes(nest):
            raise Unfusable("it overwrites an operand")
        shared = {}
        for value, source in nest.program.loads:
            if held := self._held(source):
                if not held[1].is_same(source):
                    raise Unfusable(f"it reads {source.name} in part, or at other places than were written")
                shared[value] = held[0]
        self._extents |= nest.extents
        self._fused += nest.fused
        self._append(statement, nest.program, shared)

    def _with_weights_first(self) -> Contraction:
        work = self._second.work
        if bool(self._held(work.a)) == bool(self._held(work.b)):
            raise Unfusable("not exactly one of its factors comes from the scores")
        return work if self._held(work.a) else work.commuted()

    def _clashes(self, nest: Nest) -> bool:
        """For what may as well stay outside."""
        others = self._work.a, self._work.b, *(source for _, source in self._writer.loads)
        over = {index for step in nest.program.reductions for index in step.over}
        is_elsewhere = not over <= set(self._writer.program.reductions[0].over)
        return is_elsewhere or any(may_overlap(result, other) for result in nest.results for other in others)

    def _aligned(self, nest: Nest) -> Nest:
        nest = nest.split({index: [(next(self._names), extent)] for index, extent in nest.extents.items()})
        for number in range(len(nest.sources)):
            source = nest.sources[number]
            if (held := self._held(source)) and not self._extents.keys() >= set(source.own_indices):
                parts = common_parts(held[1], source, self._names)
                if parts is None or any(own[1:] for own in parts[0].values()):
                    raise Unfusable(f"it reads {source.name} in part, or in another shape")
                names = {own[0][0]: index for index, own in parts[0].items()}
                nest = nest.split(
                    {index: [(names.get(name, name), n) for name, n in own] for index, own in parts[1].items()}
                )
        return nest

    def _append(self, statement: Statement, program: Elementwise, shared: dict[int, int]) -> None:
        is_late = any(map(writes_argument, self.members))
        for value, result in self._adopt(program, shared, is_late=is_late):
            self._results[result.access] = value, result, statement
        self.members.append(statement)

    def _adopt(self, program: Elementwise, shared: dict[int, int], *, is_late: bool) -> list[tuple[int, Tensor]]:
        """Returns its stores, with our numbers."""
        writer, values = self._writer, {step.inputs["_with"] for step in program.reductions if step.code == MIXING}
        for value, source in (load for load in program.loads if load[0] not in shared):
            source = dataclasses.replace(source, late=source.late or is_late)
            computed = None if value in values else self._computed(source)
            shared[value] = writer.load(source) if computed is None else computed
        adopted = writer.program.adopting(program, shared)
        writer.types[:], writer.steps = adopted.types, [*writer.steps, *adopted.steps]
        return list(adopted.stores)

    # ---- operands that are computed

    def _computed(self, source: Tensor) -> int | None:
        """Constants, formulas of the indices, and all that is as large as the scores."""
        if source.is_by_value:
            constant = constant_program(self._flow.scope, source)
            return self._adopt(constant, {}, is_late=False)[0][0] if constant else None
        producer = self._producer_of(source)
        factors = set(self._work.a.own_indices), set(self._work.b.own_indices)
        is_large = not any(own >= set(source.own_indices) for own in factors)
        if producer is None or not (is_large or self._is_formula(producer)):
            return None
        parts = common_parts(source, producer.results[0], self._names)
        if parts is None or any([name for name, _ in own] != [index] for index, own in parts[0].items()):
            return None
        try:
            for operand in producer.sources:
                self._flow.check_unchanged(operand, until=self._second, vanishing=None)
        except Unfusable:
            return None
        self._inlined[producer] = None
        return self._adopt(producer.program.split(parts[1]), {}, is_late=source.late)[0][0]

    def _producer_of(self, source: Tensor) -> MapStatement | None:
        producer, *others = self._flow.graph.pred.get(source.access) or [None]
        if others or not isinstance(producer, MapStatement) or not self._may_move(producer):
            return None
        (result, *further), nest = producer.results, producer.nest
        is_plain = not (further or nest.reduced or nest.has_tables) and set(result.own_indices) == nest.extents.keys()
        return producer if is_plain and self._flow.uses.is_temporary(result.name) else None

    def _is_formula(self, statement: MapStatement) -> bool:
        producers = (self._producer_of(source) for source in statement.sources if not source.is_by_value)
        return all(producer and self._is_formula(producer) for producer in producers)

    # ---- results

    def _is_needed(self, result: Tensor) -> bool:
        """By anything but the members."""
        flow, members = self._flow, {*self.members, *self._inlined}
        own = {tensor.access for member in members for tensor in member.results}
        outside = (one for one in flow.graph if isinstance(one, Statement) and one not in self.members)
        if any(source.name == result.name for one in outside for source in one.sources if source.access not in own):
            return True
        is_confined = flow.uses.is_confined(result.name, {*own, *flow.dropped})
        return (
            not is_confined
            or any(one not in self.members for one in flow.graph.succ[result.access])
            or len(flow.graph.pred[result.access]) > 1
        )

    def _stores(self) -> list[tuple[int, Tensor]]:
        stores: list[tuple[int, Tensor]] = []
        for value, result, _ in reversed(self._results.values()):
            has_readers = any(reader not in self.members for reader in self._flow.graph.succ[result.access])
            is_overwritten = any(result.is_same(later) for _, later in stores)
            if has_readers or (self._is_needed(result) and not is_overwritten):
                stores.append((value, result))
        return stores


def constant_program(scope: Scope, scalar: Tensor) -> Elementwise | None:
    """That of the one tasklet that sets a scalar, if it uses only numbers, fixed symbols and other constants."""
    uses, sdfg = scope.uses, scope.state.sdfg
    accesses = ((access, state) for access, state in uses.accesses[scalar.name].items() if access in state.nx)
    writers = [(edge.src, state) for access, state in accesses for edge in state.in_edges(access) if edge.data.data]
    if len(writers) != 1 or not isinstance(writers[0][0], nodes.Tasklet) or not uses.is_temporary(scalar.name):
        return None
    try:
        statement = read_tasklet(Scope(writers[0][1], uses), writers[0][0])
    except MmaError:
        return None
    program = statement.program
    is_fixed = not program.symbols or program.symbols.keys() <= sdfg.free_symbols
    if (
        statement.sums
        or program.stores[1:]
        or not is_fixed
        or any(one.name == scalar.name for one in statement.sources)
    ):
        return None
    return program if all(one.is_by_value and constant_program(scope, one) for one in statement.sources) else None


def _plain(work: Contraction) -> Contraction:
    work = with_addend_in_epilogue(work)
    is_special = any([*work.triangles, *work.prologues, work.half, work.related, work.lookups, work.addend])
    if is_special or any(program.reductions for program in work.programs):
        raise Unfusable("one of its products is no plain one")
    pairs = ((work.extents[index], one.extent(index)) for one in work.tensors.values() for index in one.own_indices)
    if not all(provably_equal(*pair) for pair in pairs):
        raise Unfusable("its operands' extents may differ")
    return work


def _after_sums(work: Contraction) -> Elementwise:
    """All that a product does with its sums, which are the first value."""
    sums, factor = Arithmetic.of(work).sums, work.alpha * work.scales[0] * work.scales[1]
    writer, value = ProgramWriter(Elementwise((sums,), (), (), ())), PRODUCT
    if factor != 1:
        symbols = {
            name: (work.symbol_types.get(name, own), dace.symbol(name, own))
            for name, own in symbols_of([factor]).items()
        }
        code = f"_to = dace.{sums.to_string()}({widest_factor(factor, sums, cpp=False)})"
        writer.steps.append(Step("alpha", code, {}, {"_to": (alpha := writer.new(sums))}, symbols=symbols))
        value = writer.compute("scale", "_by * _sums", sums, _by=alpha, _sums=PRODUCT)
    value = writer.as_type(value, work.result_type)
    rest = writer.program.adopting(work.epilogue or Elementwise.storing(work.y), {PRODUCT: value})
    return dataclasses.replace(rest, steps=(*writer.steps, *rest.steps))


def _as_nest(work: Contraction) -> Nest:
    """The second product. Its first load is the weights."""
    work = _plain(work)
    summed = tuple(index for index in work.extents if index not in work.y.own_indices)
    if len(summed) != 1:
        raise Unfusable("it does not sum over exactly one index")
    writer = ProgramWriter(_after_sums(work))
    factors = {"_from": writer.load(work.a), "_with": writer.load(work.b)}
    writer.steps.insert(0, Reduction(work.label, MIXING, factors, {"_to": PRODUCT}, over=summed))
    return Nest(writer.program, work.extents, work.fused)


def _check_shapes(work: Contraction, program: Elementwise, of_scores: set[str]) -> None:
    (key,), values = mixing_of(program).over, values_of(program)
    if key in work.a.own_indices or any(step.over != (key,) for step in program.reductions):
        raise Unfusable("it reduces along something else than the keys")
    columns, mixed = set(values.own_indices) - of_scores, mixing_of(program).target
    for value, result in program.stores:
        own = set(result.own_indices)
        if key in own:
            raise Unfusable(f"{result.name} has an element for each score, and is needed elsewhere")
        if own != of_scores - {key} | (columns if mixed in program.needed_for([value]) else set()):
            raise Unfusable(f"{result.name} has no element for each query")
        for source in work.sources.values():
            is_in_place = source.is_same(result) and own >= columns and source not in (work.a, work.b)
            if may_overlap(source, result) and not is_in_place:
                raise Unfusable(f"it would overwrite {source.name} while it still needs that")
    if any(may_overlap(*pair) for pair in itertools.combinations(work.results, 2)):
        raise Unfusable("it would write one array twice")
