"""The library nodes that fusion leaves, and the form in which they are saved."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import dace
import dace.library
import sympy
from dace import data, properties

from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.graph.extents import exact, provably_equal, symbols_of
from sdfg_mma.product.chain import Chain, Control
from sdfg_mma.product.contraction import UNSCALED, Contraction, is_result, role_of
from sdfg_mma.product.elementwise import Elementwise, Reduction, Step, position
from sdfg_mma.product.forms import Triangle
from sdfg_mma.product.indirection import Groups
from sdfg_mma.product.nest import Nest
from sdfg_mma.product.prologue import Prologue
from sdfg_mma.product.related import Related, Relation
from sdfg_mma.product.saved_node import SavedByPublicName
from sdfg_mma.product.tensor import Mode, Tensor

IMPLEMENTATION = "MMA"
FORMATS = 1, 2, 3, 4  # a node is written in the first that can hold it
_SINCE = {"scale_a": 2, "affine": 3, "over": 3, "prologues": 3, "nest": 3}  # the format that brought a key
_SINCE |= dict.fromkeys(("half", "related", "controls"), 4)
Record = dict[str, Any]
Connected = Callable[[str], Tensor]  # gives the tensor at a connector, without indices


@properties.make_properties
class FusedNode(SavedByPublicName):
    """Its expressions stand in `terms`, where DaCe renames symbols, and `description` refers to them by number."""

    default_implementation = IMPLEMENTATION

    description = properties.Property(dtype=str, default="", desc="What the node computes, as JSON")
    terms = properties.ShapeProperty(default=(), desc="Factors, and the formulas of the tasklets' symbols")

    @property
    def free_symbols(self) -> set[str]:
        return {name for name in symbols_of(self.terms) if not name.startswith(position("").name)}

    def _describe(self, **fields: Any) -> None:
        text = json.dumps({"format": max(_SINCE.get(key, 1) for key in _keys_in(fields))} | fields)
        self.description = text.replace("<", r"\u003c")  # for DaCe's viewer

    def _described(self) -> Record:
        record: Record = json.loads(self.description or "{}")
        if record.get("format") not in FORMATS:
            raise UnsupportedProduct(f"its description has the format {record.get('format')}; upgrade sdfg_mma")
        return record

    def _term(self, value: sympy.Expr) -> int:
        self.terms = (*self.terms, value)
        return len(self.terms) - 1

    def _connect(self, state: dace.SDFGState, sources: dict[str, Tensor], results: dict[str, Tensor]) -> None:
        state.add_node(self)
        for connector, tensor in sources.items():
            self.add_in_connector(connector)
            state.add_edge(tensor.access, None, self, connector, tensor.memlet)
        for connector, tensor in results.items():
            self.add_out_connector(connector)
            edge = state.add_edge(self, connector, tensor.access, None, tensor.memlet)
            edge.data.dynamic = bool(tensor.affine) and tensor.has_gaps

    def _save(self, work: Contraction, place: Callable[[str, Tensor], Record]) -> Record:
        operands = {role: place(role, one) | self._save_indices(one) for role, one in work.lead.tensors.items()}
        factors = {"alpha": self._term(work.alpha), "beta": self._term(work.beta)}
        if work.scales != UNSCALED:
            factors |= {"scale_a": self._term(work.scales[0]), "scale_b": self._term(work.scales[1])}
        sums = work.accumulator_type and work.accumulator_type.to_string()
        notes = {"label": work.label, "fused": work.fused, "remarks": work.remarks}
        epilogue = work.epilogue and self._save_program(work.epilogue)
        forms: Record = {"conjugated": work.conjugated, "triangles": [one and vars(one) for one in work.triangles]}
        if work.lookups:
            forms |= {"picked": list(work.picks), "groups": work.groups and (work.groups.index, work.groups.rows)}
        if any(work.prologues):
            forms["prologues"] = [
                one and self._save_program(one.program) | {"result": one.result} for one in work.prologues
            ]
        if work.half:
            forms["half"] = vars(work.half)
        if work.related:
            others = [
                self._save(other, functools.partial(_place_of_other, work, number, place))
                for number, other in enumerate(work.related.others, 1)
            ]
            forms["related"] = {"relation": work.related.relation.name, "others": others, "values": work.related.values}
        return notes | factors | forms | {"operands": operands, "accumulator_type": sums, "epilogue": epilogue}

    def _save_program(self, program: Elementwise) -> Record:
        steps = [
            vars(step)
            | {"symbols": {name: (kind.to_string(), self._term(term)) for name, (kind, term) in step.symbols.items()}}
            for step in program.steps
        ]
        ends = {side: [value for value, _ in getattr(program, side)] for side in ("loads", "stores")}
        return ends | {"types": [dtype.to_string() for dtype in program.types], "steps": steps}

    def _load(self, record: Record, connected: Connected, declared: dict[str, dace.typeclass]) -> Contraction:
        tensors: Any = {role: self._load_tensor(one, connected) for role, one in record["operands"].items()}
        left, right = (one and Triangle(**one) for one in record["triangles"])
        scale_a, scale_b = (exact(self.terms[record[key]] if key in record else 1) for key in ("scale_a", "scale_b"))
        groups = record.get("groups")
        first, second = (
            one and Prologue(self._load_program(one), one["result"]).with_operands(factor, tensors)
            for factor, one in zip("ab", record.get("prologues", (None, None)), strict=True)
        )
        if related := record.get("related"):
            others = tuple(self._load(other, connected, declared) for other in related["others"])
            related = Related(Relation[related["relation"]], others, tuple(related["values"]))
        return Contraction(
            label=record["label"],
            **{role: tensors.get(role) for role in ("a", "b", "y", "addend")},
            **{factor: exact(self.terms[record[factor]]) for factor in ("alpha", "beta")},
            accumulator_type=record["accumulator_type"] and _type(record["accumulator_type"]),
            debuginfo=self.debuginfo,
            symbol_types=declared,
            epilogue=record["epilogue"] and self._load_program(record["epilogue"]).with_operands(tensors),
            fused=tuple(record["fused"]),
            remarks=tuple(record["remarks"]),
            conjugated=tuple(record["conjugated"]),
            triangles=(left, right),
            scales=(scale_a, scale_b),
            picks={index: tensors[f"pick_{number}"] for number, index in enumerate(record.get("picked", ()))},
            groups=groups and Groups(groups[0], groups[1], tensors["starts"], tensors["stops"]),
            prologues=(first, second),
            half=Triangle(**record["half"]) if "half" in record else None,
            related=related,
        )

    def _load_program(self, record: Record) -> Elementwise:
        steps = []
        for step in record["steps"]:
            symbols = {name: (_type(kind), exact(self.terms[term])) for name, (kind, term) in step["symbols"].items()}
            over = {"over": tuple(step["over"])} if "over" in step else {}
            steps.append((Reduction if "over" in step else Step)(**step | over | {"symbols": symbols}))
        loads, stores = (tuple((value, None) for value in record[side]) for side in ("loads", "stores"))
        return Elementwise(tuple(map(_type, record["types"])), loads, tuple(steps), stores)

    def _save_indices(self, tensor: Tensor) -> Record:
        record: Record = {"indices": tensor.indices, "late": tensor.late}
        if tensor.affine:
            modes = [(index, self._term(extent), self._term(stride)) for index, extent, stride in tensor.affine.modes]
            strides = [self._term(exact(stride)) for stride in tensor.desc.strides]
            record["affine"] = {"offset": self._term(tensor.affine.offset), "modes": modes, "strides": strides}
        return record

    def _load_tensor(self, record: Record, connected: Connected) -> Tensor:
        if "connector" in record:
            tensor = connected(record["connector"])
        else:  # with a name that no container can have
            tensor = Tensor.of(f"({record['temporary']})", data.Array(_type(record["type"]), record["shape"]), ())
        if (rank := len(record["indices"])) != len(tensor.ranges):
            raise UnsupportedProduct(f"{tensor.name} had {rank} dimensions when it was fused; keep them")
        tensor = dataclasses.replace(tensor, indices=tuple(record["indices"]), late=record["late"])
        if (affine := record.get("affine")) is None:
            return tensor
        if not all(
            provably_equal(self.terms[n], own) for n, own in zip(affine["strides"], tensor.desc.strides, strict=True)
        ):
            raise UnsupportedProduct(f"{tensor.name} had other strides when it was fused; keep them")
        modes = (Mode(index, exact(self.terms[n]), exact(self.terms[step])) for index, n, step in affine["modes"])
        return tensor.with_modes(modes, self.terms[affine["offset"]])


@dace.library.node
class FusedProduct(FusedNode):
    """A product with what has moved into it. Each operand has the connector _<role>."""

    implementations: ClassVar[dict[str, type]] = {}

    @classmethod
    def add(cls, state: dace.SDFGState, work: Contraction) -> "FusedProduct":
        """Connects the new node to the tensors' access nodes."""
        node = cls(work.label)
        node.debuginfo = work.debuginfo
        node._describe(product=node._save(work, lambda role, _: {"connector": f"_{role}"}))
        sources = {f"_{role}": tensor for role, tensor in work.sources.items()}
        results = {f"_{role}": tensor for role, tensor in work.tensors.items() if role not in work.sources}
        node._connect(state, sources, results)
        for edge in state.out_edges(node) if work.half else ():
            edge.data.dynamic = True  # the other triangle keeps its values
        return node

    @property
    def fused(self) -> list[str]:
        """What has moved into it."""
        return list(self._described()["product"]["fused"])

    def contraction(self, connected: Connected, declared: dict[str, dace.typeclass]) -> Contraction:
        return dataclasses.replace(self._load(self._described()["product"], connected, declared), label=self.label)


@dace.library.node
class GroupedProduct(FusedProduct):
    """A product in which integer arrays say which matrix each group of rows meets. It takes in no more neighbours."""

    implementations: ClassVar[dict[str, type]] = {}

    @classmethod
    def add(cls, state: dace.SDFGState, work: Contraction) -> FusedProduct:
        node = super().add(state, work)
        for edge in state.out_edges(node):
            edge.data.dynamic = True  # rows outside all groups keep their values
            desc = edge.dst.desc(state.sdfg)  # and the tiles of a later product may load them
            edge.dst.setzero = type(desc) is data.Array and desc.transient
        return node


@dace.library.node
class FusedAttention(FusedProduct):
    """Two products, with the steps and the row reductions between and after them. It takes in no more neighbours."""

    implementations: ClassVar[dict[str, type]] = {}


def add_product(state: dace.SDFGState, work: Contraction) -> FusedProduct:
    """As the kind of node that suits it."""
    return (FusedAttention if work.is_attention else GroupedProduct if work.lookups else FusedProduct).add(state, work)


@dace.library.node
class ProductChain(FusedNode):
    """A batch of small products that follow each other. It has a connector for each of their inputs and outputs."""

    implementations: ClassVar[dict[str, type]] = {}

    @classmethod
    def add(cls, state: dace.SDFGState, chain: Chain) -> "ProductChain":
        node = cls(chain.links[-1].label)
        node.debuginfo = chain.debuginfo
        sources = {f"_in_{number}": tensor for number, tensor in enumerate(chain.inputs)}
        for connector, tensor in sources.items():
            if any(tensor.access is result.access for result in chain.outputs):
                sources[connector] = dataclasses.replace(tensor, access=dace.nodes.AccessNode(tensor.name))
        results = {f"_out_{number}": tensor for number, tensor in enumerate(chain.outputs)}
        connectors = {chain.key(tensor): connector for connector, tensor in (sources | results).items()}

        def place(_: str, tensor: Tensor) -> Record:
            if tensor.name not in chain.temporaries:
                return {"connector": connectors[chain.key(tensor)]}
            return {"temporary": tensor.name, "type": tensor.dtype.to_string(), "shape": [*map(int, tensor.lengths)]}

        picks = {index: place(index, tensor) | node._save_indices(tensor) for index, tensor in chain.picks.items()}
        controls = [
            {"kind": one.kind, "name": one.name, "terms": [*map(node._term, one.terms)]}
            | {"array": one.array and place("", one.array) | node._save_indices(one.array)}
            for one in chain.controls
        ]
        links = [node._save(link, place) for link in chain.links]
        node._describe(
            links=links, batch=chain.batch_indices, picks=picks, **{"controls": controls} if controls else {}
        )
        node._connect(state, sources, results)
        return node

    def chain(self, connected: Connected, declared: dict[str, dace.typeclass]) -> Chain:
        record = self._described()
        links = tuple(self._load(link, connected, declared) for link in record["links"])
        picks = {index: self._load_tensor(tensor, connected) for index, tensor in record["picks"].items()}
        temporaries = {tensor.name for link in links for tensor in link.results if tensor.access is None}
        controls = tuple(
            Control(
                one["kind"],
                one["name"],
                tuple(exact(self.terms[term]) for term in one["terms"]),
                one["array"] and self._load_tensor(one["array"], connected),
            )
            for one in record.get("controls", ())
        )
        return Chain(links, tuple(record["batch"]), picks, frozenset(temporaries), controls)


@dace.library.node
class FusedMap(FusedNode):
    """Elementwise maps and reductions that have become one. Each operand has the connector _<role>."""

    implementations: ClassVar[dict[str, type]] = {}

    @classmethod
    def add(cls, state: dace.SDFGState, nest: Nest) -> "FusedMap":
        node, operands = cls(nest.label), nest.program.operands
        node.debuginfo = nest.debuginfo
        record = {
            "extents": {index: node._term(extent) for index, extent in nest.extents.items()},
            "operands": {role: {"connector": f"_{role}"} | node._save_indices(one) for role, one in operands.items()},
            "program": node._save_program(nest.program),
            "fused": nest.fused,
        }
        node._describe(nest=record)
        sources = {f"_{role}": tensor for role, tensor in operands.items() if not is_result(role)}
        node._connect(state, sources, {f"_{role}": tensor for role, tensor in operands.items() if is_result(role)})
        return node

    def nest(self, connected: Connected) -> Nest:
        record = self._described()["nest"]
        operands = {role: self._load_tensor(one, connected) for role, one in record["operands"].items()}
        extents = {index: exact(self.terms[term]) for index, term in record["extents"].items()}
        program = self._load_program(record["program"]).with_operands(operands)
        return Nest(program, extents, tuple(record["fused"]), self.debuginfo)


def _place_of_other(
    work: Contraction, number: int, place: Callable[[str, Tensor], Record], role: str, tensor: Tensor
) -> Record:
    """What it has in common with the first product lies at that one's connector."""
    return place(own if (own := role_of(role, number)) in work.tensors else role, tensor)


def _keys_in(record: Any) -> Iterator[str]:
    if isinstance(record, dict):
        yield from record
        record = [value for key, value in record.items() if key not in ("inputs", "outputs", "symbols")]  # users' names
    for part in record if isinstance(record, list | tuple) else ():
        yield from _keys_in(part)


def _type(name: str) -> dace.typeclass:
    return getattr(dace, "bool_" if name == "bool" else name)
