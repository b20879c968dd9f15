"""Small products that follow each other, once for each element of a batch."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import dace
import sympy

from sdfg_mma.graph.extents import substitute, symbols_of
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.elementwise import position
from sdfg_mma.product.tensor import Tensor


@dataclass(frozen=True)
class Control:
    """One step on the way from an element to its products. Its terms are in positions, and `name` gives one more.

    "repeat": all that follows runs for each position below the term.
    "lookup": the position is the element of `array` that the terms point to.
    "guard": all that follows runs only if the term is not 0.
    "index": the operands' index `name` is the first term, on an axis as long as the second.
    """

    kind: str
    name: str
    terms: tuple[sympy.Expr, ...]
    array: Tensor | None = None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Control":
        return dataclasses.replace(self, array=self.array and change(self.array))

    def substituted(self, values: dict[str, sympy.Expr]) -> "Control":
        return dataclasses.replace(self, terms=tuple(substitute(term, values) for term in self.terms))


@dataclass(frozen=True)
class Chain:
    """Elements are independent. Each has `temporaries` of its own, which have no index of the batch.

    An index in `picks` is not run over: each element takes its value from the given tensor.
    """

    links: tuple[Contraction, ...]
    batch_indices: tuple[str, ...]
    picks: dict[str, Tensor]
    temporaries: frozenset[str]
    controls: tuple[Control, ...] = ()  # with any, the links may run any number of times for an element

    def key(self, tensor: Tensor) -> tuple:
        """Equal for operands that are the same values of one element, whatever a link calls their other indices."""
        outer = tuple(index if self.is_outer(index) else None for index in tensor.indices)
        return tensor.name, tensor.canonical_ranges, outer

    def is_outer(self, index: str | None) -> bool:
        return index in self.batch_indices or index in self.picks or self.is_controlled(index)

    def is_controlled(self, index: str | None) -> bool:
        return any(control.kind == "index" and control.name == index for control in self.controls)

    def changes_with_passes(self, tensor: Tensor) -> bool:
        return any(map(self.is_controlled, tensor.indices))

    def inner_indices(self, tensor: Tensor) -> list[str]:
        return [index for index in tensor.indices if index is not None and not self.is_outer(index)]

    def is_common(self, tensor: Tensor) -> bool:
        """Whether it is the same for all elements."""
        return tensor.name not in self.temporaries and not any(map(self.is_outer, tensor.indices))

    @property
    def extents(self) -> dict[str, sympy.Expr]:
        return {index: self.outputs[0].extent(index) for index in self.batch_indices}

    @property
    def count(self) -> sympy.Expr:
        return sympy.Mul(*self.extents.values())

    @property
    def inputs(self) -> list[Tensor]:
        """What is read before any link has written it, each once."""
        arrays = [*self.picks.values(), *(control.array for control in self.controls if control.array)]
        found, written = {self.key(tensor): tensor for tensor in arrays}, set[tuple]()
        for link in self.links:
            for source in link.sources.values():
                if self.key(source) not in written:
                    found.setdefault(self.key(source), source)
            written |= set(map(self.key, link.results))
        for result in self.outputs if self.controls else ():  # it keeps its value if the links never run
            found.setdefault(self.key(result), result)
        return list(found.values())

    @property
    def outputs(self) -> list[Tensor]:
        results = (result for link in self.links for result in link.results if result.name not in self.temporaries)
        return list({self.key(result): result for result in results}.values())

    @property
    def symbols(self) -> dict[str, dace.typeclass]:
        types = {name: dtype for link in self.links for name, dtype in link.symbol_types.items()}
        terms = [term for control in self.controls for term in control.terms]
        found = symbols_of([*terms, *(size for tensor in self.inputs for size in tensor.sizes)])
        found = {name: dtype for name, dtype in found.items() if not name.startswith(position("").name)}
        found |= {name: dtype for link in self.links for name, dtype in link.symbols.items()}
        return {name: types.get(name, dtype) for name, dtype in found.items()}

    @property
    def debuginfo(self) -> dace.DebugInfo | None:
        return self.links[0].debuginfo

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Chain":
        picks = {index: change(tensor) for index, tensor in self.picks.items()}
        links, controls = (
            tuple(one.mapped(change) for one in self.links),
            tuple(one.mapped(change) for one in self.controls),
        )
        return dataclasses.replace(self, links=links, picks=picks, controls=controls)
