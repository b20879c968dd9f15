"""A product in einsum's notation: the one form in which every kind of node is read."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import dace
import sympy

from sdfg_mma.arch.terms import Flags
from sdfg_mma.graph.extents import substitute, symbols_of
from sdfg_mma.product.elementwise import PRODUCT, Elementwise
from sdfg_mma.product.forms import Triangle
from sdfg_mma.product.indirection import Groups
from sdfg_mma.product.prologue import Prologue
from sdfg_mma.product.related import Related, Relation
from sdfg_mma.product.tensor import Parts, Tensor

Scales = tuple[sympy.Expr, sympy.Expr]
UNSCALED: Scales = sympy.S.One, sympy.S.One
_OWN_ROLES: dict[Relation | None, str] = {Relation.SUM: "ab", Relation.JOINT: "b"}  # the rest are the first product's


@dataclass(frozen=True)
class Contraction:
    """y = alpha * a * b + beta * addend, summed over the indices that y lacks.

    With an epilogue, that value is rounded and goes there instead; y is then the first of what the epilogue stores.
    A reduction in the epilogue combines each STRIP neighbours along one index, and its result is only stored.
    An epilogue with a second product in it makes this an attention, whose reductions take whole lines.
    """

    label: str
    a: Tensor
    b: Tensor
    y: Tensor
    addend: Tensor | None
    alpha: sympy.Expr
    beta: sympy.Expr
    accumulator_type: dace.typeclass | None
    debuginfo: dace.DebugInfo | None
    symbol_types: dict[str, dace.typeclass]
    epilogue: Elementwise | None = None
    fused: tuple[str, ...] = ()  # what has moved into it
    remarks: tuple[str, ...] = ()
    conjugated: Flags = (False, False)
    triangles: tuple[Triangle | None, Triangle | None] = (None, None)  # of a along (SQUARE, k), of b along (k, SQUARE)
    scales: Scales = UNSCALED  # of a and of b. Unlike alpha they count as applied first, and a zero keeps a NaN
    picks: dict[str, Tensor] = field(default_factory=dict)  # indices that are not run over, but read from an array
    groups: Groups | None = None
    prologues: tuple[Prologue | None, Prologue | None] = (None, None)  # with one, a or b only gives the operand's shape
    half: Triangle | None = None  # the part of y that is computed, along (SQUARE, OTHER_SQUARE)
    related: "Related[Contraction] | None" = None

    @property
    def relation(self) -> Relation | None:
        return self.related.relation if self.related else None

    @property
    def lead(self) -> "Contraction":
        """Without the products that are related to it."""
        return dataclasses.replace(self, related=None) if self.related else self

    @property
    def members(self) -> list["Contraction"]:
        return [self.lead, *(self.related.others if self.related else ())]

    @property
    def is_attention(self) -> bool:
        return bool(self.epilogue and self.epilogue.mixing)

    @property
    def keeps_other_half(self) -> bool:
        return self.half is not None and not self.half.mirrored

    @property
    def lookups(self) -> dict[str, Tensor]:
        """The integer arrays of `picks` and `groups`, by role."""
        bounds = {"starts": self.groups.starts, "stops": self.groups.stops} if self.groups else {}
        return bounds | {f"pick_{number}": tensor for number, tensor in enumerate(self.picks.values())}

    @property
    def looked_up(self) -> list[str]:
        """The indices whose values those give. The result lacks them, though they are not summed over."""
        return [*self.picks, *([self.groups.index] if self.groups else [])]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By role. Those of the first related product are a_of_1, b_of_1, and so on."""
        own = {"a": self.a, "b": self.b, "y": self.y} | ({"addend": self.addend} if self.addend else {})
        for factor, prologue in zip("ab", self.prologues, strict=True):
            own |= prologue.operands(factor) if prologue else {}
        own |= (self.epilogue.operands if self.epilogue else {}) | self.lookups
        for number, other in enumerate(self.related.others if self.related else (), 1):
            listed = _OWN_ROLES.get(self.relation, other.tensors)
            own |= {role_of(role, number): other.tensors[role] for role in listed}
        return own

    @property
    def sources(self) -> dict[str, Tensor]:
        return {role: tensor for role, tensor in self.tensors.items() if not is_result(role)}

    @property
    def results(self) -> list[Tensor]:
        return [tensor for role, tensor in self.tensors.items() if is_result(role)]

    @property
    def whole_results(self) -> list[Tensor]:
        """Those that hold an element for each of the product's, and not for each strip."""
        if self.epilogue is None:
            return [self.y]
        reduced = {step.target for step in self.epilogue.reductions}
        return [result for value, result in self.epilogue.stores if value not in reduced]

    @property
    def operand_types(self) -> list[dace.typeclass]:
        return [(prologue or tensor).dtype for prologue, tensor in zip(self.prologues, (self.a, self.b), strict=True)]

    @property
    def programs(self) -> list[Elementwise]:
        return [*(one.program for one in self.prologues if one), *filter(None, [self.epilogue])]

    @property
    def result_type(self) -> dace.typeclass:
        """What the sums are rounded to."""
        return self.epilogue.types[PRODUCT] if self.epilogue else self.y.dtype

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Contraction":
        own: dict[str, Any] = {role: tensors.get(role) for role in ("a", "b", "y", "addend")}
        own["epilogue"] = self.epilogue and self.epilogue.with_operands(tensors)
        own["prologues"] = tuple(
            one and one.with_operands(factor, tensors) for factor, one in zip("ab", self.prologues, strict=True)
        )
        own["picks"] = {index: tensors[f"pick_{number}"] for number, index in enumerate(self.picks)}
        own["groups"] = self.groups and dataclasses.replace(
            self.groups, starts=tensors["starts"], stops=tensors["stops"]
        )
        if self.related:
            others = (
                other.with_tensors(
                    {role: tensors.get(role_of(role, number)) or tensors[role] for role in other.tensors}
                )
                for number, other in enumerate(self.related.others, 1)
            )
            own["related"] = dataclasses.replace(self.related, others=tuple(others))
        return dataclasses.replace(self, **own)

    def commuted(self) -> "Contraction":
        """With a and b in each other's place."""
        pairs: dict[str, Any] = {name: getattr(self, name)[::-1] for name in ("conjugated", "scales", "prologues")}
        related = self.related and self.related.mapped(Contraction.commuted)
        return dataclasses.replace(self, a=self.b, b=self.a, related=related, **pairs)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Contraction":
        return self.with_tensors({role: change(tensor) for role, tensor in self.tensors.items()})

    def with_programs(self, change: Callable[[Elementwise], Elementwise]) -> "Contraction":
        a, b = (one and Prologue(change(one.program), one.result) for one in self.prologues)
        return dataclasses.replace(self, prologues=(a, b), epilogue=self.epilogue and change(self.epilogue))

    def with_epilogue(self, epilogue: Elementwise) -> "Contraction":
        is_idle = [value for value, _ in epilogue.stores] == [PRODUCT] and not epilogue.steps
        work = dataclasses.replace(self, y=epilogue.stores[0][1], epilogue=None if is_idle else epilogue)
        return work.with_tensors(work.tensors) if self.related else work

    def substituted(self, values: dict[str, Any]) -> "Contraction":
        """In ranges, factors and formulas, though not in the containers' descriptors."""
        alpha, beta = substitute(self.alpha, values), substitute(self.beta, values)
        work = self.mapped(lambda tensor: tensor.substituted(values))
        work = work.with_programs(lambda program: program.substituted(values))
        scales = substitute(self.scales[0], values), substitute(self.scales[1], values)
        return dataclasses.replace(work, alpha=alpha, beta=beta, scales=scales)

    def split(self, parts: Parts) -> "Contraction":
        """As `Tensor.split`."""
        work = self.mapped(lambda tensor: tensor.split(parts))
        whole = self.with_programs(lambda program: program.split(parts))
        return dataclasses.replace(work, prologues=whole.prologues, epilogue=whole.epilogue)

    def noting(self, *fused: str, remark: str = "") -> "Contraction":
        remarks = tuple(dict.fromkeys(filter(None, (*self.remarks, remark))))
        return dataclasses.replace(self, fused=tuple(filter(None, (*self.fused, *fused))), remarks=remarks)

    @property
    def symbols(self) -> dict[str, dace.typeclass]:
        """All that the operands, the factors and the epilogue mention."""
        sizes = (size for tensor in self.tensors.values() for size in tensor.sizes)
        in_steps = {name: dtype for program in self.programs for name, dtype in program.symbols.items()}
        in_others = {name: dtype for other in self.members[1:] for name, dtype in other.symbols.items()}
        return symbols_of([*sizes, self.alpha, self.beta, *self.scales]) | in_steps | in_others

    @property
    def names(self) -> set[str]:
        return {*self.symbols, *(tensor.name for tensor in self.tensors.values())}

    @property
    def extents(self) -> dict[str, sympy.Expr]:
        """Of each index, as the first operand that has it says."""
        tensors = reversed(self.tensors.values())
        return {index: tensor.extent(index) for tensor in tensors for index in tensor.own_indices}


def is_result(role: str) -> bool:
    return role.partition("_")[0] in ("y", "out")


def role_of(role: str, number: int) -> str:
    """Among related products, that of an operand of the one of this number."""
    return f"{role}_of_{number}" if number else role


def factor_of(role: str) -> str | None:
    """ "a" or "b" for that operand and for those of its prologue, which every tile reads."""
    return role[0] if role.partition("_")[0] in ("a", "b") else None
