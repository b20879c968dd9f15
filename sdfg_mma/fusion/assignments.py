"""One form for every statement of a loop nest: an array gets, or gains, a value that is summed over some indices."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import dace
import sympy

from sdfg_mma.arch.types import common_type, is_complex, is_integer
from sdfg_mma.fusion.alignment import common_parts
from sdfg_mma.fusion.monomials import is_zeroing
from sdfg_mma.fusion.polynomials import Polynomials, in_single_assignments, is_temporary, temporary
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.fusion.statements import MapStatement
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.contraction import UNSCALED, Contraction
from sdfg_mma.product.elementwise import Elementwise, Step
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.overlap import may_overlap
from sdfg_mma.product.tensor import Tensor
from sdfg_mma.product.writer import ProgramWriter


class Bound(NamedTuple):
    """Of two indices of one extent, only those values count where the first is at least the second."""

    larger: str
    smaller: str


@dataclass(frozen=True)
class Assignment:
    """The program has one store and no reduction. All its loads come before the store."""

    label: str
    program: Elementwise
    extents: dict[str, sympy.Expr]
    adds: bool = False
    bound: Bound | None = None
    was_product: bool = False  # whether the user wrote it with a product node
    is_found: bool = True  # whether it is more than such a node's batch
    debuginfo: dace.DebugInfo | None = None

    @property
    def value(self) -> int:
        return self.program.stores[0][0]

    @property
    def result(self) -> Tensor:
        return self.program.stores[0][1]

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for _, tensor in self.program.loads]

    @property
    def summed(self) -> list[str]:
        return [index for index in self.extents if index not in self.result.own_indices]

    @property
    def nest(self) -> Nest:
        return Nest(self.program, self.extents, (self.label,), self.debuginfo)

    def with_program(self, program: Elementwise) -> "Assignment":
        return dataclasses.replace(self, program=program)

    def renamed(self, names: Iterator[str]) -> "Assignment":
        nest = self.nest.split({index: [(next(names), extent)] for index, extent in self.extents.items()})
        return dataclasses.replace(self, program=nest.program, extents=nest.extents)

    def polynomials(self, names: Iterator[str]) -> Polynomials:
        return Polynomials(self.nest, lambda _: None, names)

    def zeroing(self) -> "Assignment":
        """Fills the same result with zeros."""
        writer = ProgramWriter()
        writer.stores.append((writer.compute("zero", "0", self.result.dtype), self.result))
        extents = {index: self.extents[index] for index in self.result.own_indices}
        return Assignment("zero", writer.program, extents, debuginfo=self.debuginfo)


# ---- reading


def of_statement(statement: MapStatement, names: Iterator[str]) -> list[Assignment]:
    nest = statement.nest.with_program(in_single_assignments(statement.program))
    if set(statement.sums.values()) - {"sum"} or any(step.code != "sum" for step in nest.program.reductions):
        raise Unfusable("it reduces by something other than a sum")
    found = []
    while nest.program.reductions:
        total, nest = without_reduction(nest, nest.program.reductions[0].target, names)
        found.append(total)
    for place, (value, result) in enumerate(nest.program.stores):
        others = [one for number, (_, one) in enumerate(nest.program.stores) if number != place]
        if (others or place in statement.sums) and any(may_overlap(result, one) for one in (*others, *nest.sources)):
            raise Unfusable(f"it reads {result.name} while it {'adds to' if statement.sums else 'writes'} that")
        if place not in statement.sums and len(result.own_indices) < len(nest.extents):
            raise Unfusable(f"{result.name} would be written over and over")
        program = dataclasses.replace(nest.program, stores=((value, result),)).pruned()
        found.append(Assignment(statement.label, program, nest.extents, place in statement.sums))
    return [dataclasses.replace(one, debuginfo=nest.debuginfo).renamed(names) for one in found]


def without_reduction(nest: Nest, target: int, names: Iterator[str]) -> tuple[Assignment, Nest]:
    """The sum that gives this value goes into a temporary, from which the rest loads it."""
    program = nest.program
    (step,) = (one for one in program.reductions if one.target == target)
    order = (mode.index for result in nest.results for mode in result.by_stride)
    kept = {index: nest.extents[index] for index in (*order, *nest.extents) if index not in step.over}
    total = temporary(f"sum_{next(names)}", program.types[target], kept)
    summing = dataclasses.replace(program, stores=((step.source, total),)).pruned()
    steps = tuple(one for one in program.steps if one is not step)
    rest = dataclasses.replace(program, loads=(*program.loads, (target, total)), steps=steps).pruned()
    is_whole = rest.reductions or any(set(one.own_indices) & set(step.over) for _, one in rest.stores)
    extents = nest.extents if is_whole else kept
    return Assignment("sum", summing, nest.extents), dataclasses.replace(nest, program=rest, extents=extents)


def of_product(work: Contraction, names: Iterator[str]) -> Assignment:
    is_plain = (work.alpha, work.scales) == (1, UNSCALED) and not (
        work.programs or work.lookups or work.related or work.half or any(work.triangles)
    )
    if not is_plain or (work.addend and not (work.beta == 1 and work.addend.is_same(work.y))):
        raise Unfusable(f"{work.label} has factors or a form of its own")
    lengths = ((mode.extent, work.extents[mode.index]) for one in work.tensors.values() for mode in one.modes.values())
    if not all(provably_equal(*pair) for pair in lengths):
        raise Unfusable(f"the extents of {work.label}'s operands may differ")
    writer, factors = ProgramWriter(), []
    dtype = common_type(Arithmetic.of(work).sums, work.a.dtype, work.b.dtype)
    for tensor, conjugates in zip((work.a, work.b), work.conjugated, strict=True):
        value = writer.load(tensor)
        factors.append(
            writer.compute("conj", "conj(_x)", dtype, _x=value) if conjugates and is_complex(dtype) else value
        )
    value = writer.compute("multiply", "_x * _y", dtype, _x=factors[0], _y=factors[1])
    writer.stores.append((writer.as_type(value, work.y.dtype), work.y))
    return Assignment(
        work.label,
        writer.program,
        work.extents,
        bool(work.addend),
        was_product=True,
        is_found=False,
        debuginfo=work.debuginfo,
    ).renamed(names)


# ---- rewriting


def simplified(assignments: list[Assignment], names: Iterator[str]) -> list[Assignment]:
    """Temporaries that only carry a value give way to it, and a sum that starts from zero takes that in."""
    done: list[Assignment] = []
    for assignment in assignments:
        for value, source in assignment.program.loads:
            producer = _producer(done, source) if is_temporary(source) else None
            if producer and not (producer.adds or producer.summed or producer.bound):
                assignment = _inlined(assignment, value, producer, names) or assignment
        start = _producer(done, assignment.result) if assignment.adds else None
        if start and _is_zeroing(start, assignment, names) and not _is_read(assignment.result, _after(done, start)):
            done, assignment = [one for one in done if one is not start], dataclasses.replace(assignment, adds=False)
        done.append(assignment)
    return without_dead(done)


def without_dead(assignments: list[Assignment]) -> list[Assignment]:
    alive: list[Assignment] = []
    for one in reversed(assignments):
        if not is_temporary(one.result) or _is_read(one.result, alive):
            alive.insert(0, one)
    return alive


def accumulating(assignment: Assignment, before: list[Assignment], names: Iterator[str]) -> Assignment:
    """`y = y + f` as `y += f`. If f is a multiple of an earlier sum, it goes on with that sum's own indices."""
    if not assignment.adds:
        assignment = _adding(assignment, names)
    terms = (polynomials := assignment.polynomials(names))[assignment.value]
    terms = [term for term in terms if term.factor != 0 or term.tensors]
    for value, source in assignment.program.loads:
        producer = _producer(before, source) if is_temporary(source) else None
        is_linear = all(polynomials.uses(term, value) == 1 for term in terms)
        is_alone = not any(one.own_indices for term in terms for one in term.tensors if one is not source)
        if producer and is_linear and is_alone and not (producer.adds or producer.bound):
            return _inlined(assignment, value, producer, names) or assignment
    return assignment


def _adding(assignment: Assignment, names: Iterator[str]) -> Assignment:
    program, result, polynomials = assignment.program, assignment.result, assignment.polynomials(names)
    old = [(value, source) for value, source in program.loads if source.is_same(result)]
    refusal = Unfusable(f"its passes overwrite {result.name.rstrip('.')}, or do more than add to it")
    if len(old) != 1 or assignment.summed or result.dtype == dace.bool_:
        raise refusal
    ((value, source),), terms = old, polynomials[assignment.value]
    own = [term for term in terms if polynomials.uses(term, value)]
    is_plain = len(own) == 1 and own[0].factor == 1 and own[0].conjugated == (False,) and own[0].tensors[0] is source
    is_cut_off = is_integer(result.dtype) and not all(
        is_integer(program.types[one]) for one in _after_load(program, value)
    )
    if not is_plain or is_cut_off:
        raise refusal
    loads = tuple(load for load in program.loads if load[0] != value)
    program = dataclasses.replace(
        program, loads=loads, steps=(Step("zero", "_to = 0", {}, {"_to": value}), *program.steps)
    )
    return dataclasses.replace(assignment, program=program, adds=True)


def _after_load(program: Elementwise, load: int) -> set[int]:
    """The inputs and the outputs of the steps that depend on it."""
    steps = (step for step in program.steps if load in program.needed_for(step.outputs.values()))
    return {value for step in steps for value in (*step.inputs.values(), *step.outputs.values())}


def _producer(before: list[Assignment], tensor: Tensor) -> Assignment | None:
    """The last that has written it, if that would still find the same sources."""
    last = next((one for one in reversed(before) if may_overlap(one.result, tensor)), None)
    if last is None or any(
        may_overlap(one.result, own) for one in (last, *_after(before, last)) for own in last.sources
    ):
        return None
    return last


def _after(assignments: list[Assignment], one: Assignment) -> list[Assignment]:
    return assignments[[id(own) for own in assignments].index(id(one)) + 1 :]


def _is_read(tensor: Tensor, assignments: list[Assignment]) -> bool:
    return any(may_overlap(tensor, source) for one in assignments for source in one.sources)


def _is_zeroing(start: Assignment, adding: Assignment, names: Iterator[str]) -> bool:
    if start.adds or start.bound or adding.bound or _is_read(adding.result, [adding]):
        return False
    return is_zeroing(start.program) and common_parts(adding.result, start.result, names) is not None


def _inlined(consumer: Assignment, value: int, producer: Assignment, names: Iterator[str]) -> Assignment | None:
    """With the producer's steps in the place of a load."""
    producer = producer.renamed(names)
    parts = common_parts(dict(consumer.program.loads)[value], producer.result, names)
    has_tables = any(one.is_table for one in producer.sources)
    if parts is None or any(own[1:] for own in parts[0].values()) or (has_tables and producer.result.affine):
        return None
    own = producer.program.split(parts[1])
    # Its value gets a number of its own, since it may be one that it loads.
    writer = ProgramWriter(own)
    copied = writer.compute("copy", "_from", own.types[producer.value], _from=producer.value)
    joined = consumer.program.adopting(writer.program, {copied: value})
    loads = [load for load in (*consumer.program.loads, *joined.loads) if load[0] != value]
    program = _with_shared_loads(
        Elementwise(joined.types, tuple(loads), joined.steps + consumer.program.steps, consumer.program.stores)
    )
    return dataclasses.replace(
        consumer,
        label=producer.label if producer.was_product else consumer.label,
        program=program,
        extents=consumer.extents | {index: producer.extents[index] for index in producer.summed},
        was_product=consumer.was_product or producer.was_product,
    )


def _with_shared_loads(program: Elementwise) -> Elementwise:
    first = {
        value: next(own for own, one in program.loads if own == value or one.is_same(source))
        for value, source in program.loads
    }
    steps = tuple(step.renumbered(lambda value: first.get(value, value)) for step in program.steps)
    stores = tuple((first.get(value, value), result) for value, result in program.stores)
    return dataclasses.replace(program, steps=steps, stores=stores).pruned()
