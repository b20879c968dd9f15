"""The library nodes that fusion leaves, and the form in which they are saved."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, ClassVar

import dace
import dace.library
import sympy
from dace import data, properties

from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.graph.extents import exact, symbols_of
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.contraction import UNSCALED, Contraction
from sdfg_mma.product.elementwise import Elementwise, Step, position
from sdfg_mma.product.forms import Triangle
from sdfg_mma.product.indirection import Groups
from sdfg_mma.product.saved_node import SavedByPublicName
from sdfg_mma.product.tensor import Tensor

IMPLEMENTATION = "MMA"
FORMATS = 1, 2  # the second has scales, and is written only where they are needed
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
        products = fields.get("links") or [fields["product"]]
        text = json.dumps({"format": FORMATS[any("scale_a" in one for one in products)]} | fields)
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
            state.add_edge(self, connector, tensor.access, None, tensor.memlet)

    def _save(self, work: Contraction, place: Callable[[str, Tensor], Record]) -> Record:
        operands = {role: place(role, one) | _saved_indices(one) for role, one in work.tensors.items()}
        factors = {"alpha": self._term(work.alpha), "beta": self._term(work.beta)}
        if work.scales != UNSCALED:
            factors |= {"scale_a": self._term(work.scales[0]), "scale_b": self._term(work.scales[1])}
        sums = work.accumulator_type and work.accumulator_type.to_string()
        notes = {"label": work.label, "fused": work.fused, "remarks": work.remarks}
        epilogue = work.epilogue and self._save_epilogue(work.epilogue)
        forms: Record = {"conjugated": work.conjugated, "triangles": [one and vars(one) for one in work.triangles]}
        if work.lookups:
            forms |= {"picked": list(work.picks), "groups": work.groups and (work.groups.index, work.groups.rows)}
        return notes | factors | forms | {"operands": operands, "accumulator_type": sums, "epilogue": epilogue}

    def _save_epilogue(self, epilogue: Elementwise) -> Record:
        steps = [
            vars(step)
            | {"symbols": {name: (kind.to_string(), self._term(term)) for name, (kind, term) in step.symbols.items()}}
            for step in epilogue.steps
        ]
        ends = {side: [value for value, _ in getattr(epilogue, side)] for side in ("loads", "stores")}
        return ends | {"types": [dtype.to_string() for dtype in epilogue.types], "steps": steps}

    def _load(self, record: Record, connected: Connected, declared: dict[str, dace.typeclass]) -> Contraction:
        tensors: Any = {role: _loaded_tensor(one, connected) for role, one in record["operands"].items()}
        left, right = (one and Triangle(**one) for one in record["triangles"])
        scale_a, scale_b = (exact(self.terms[record[key]] if key in record else 1) for key in ("scale_a", "scale_b"))
        groups = record.get("groups")
        return Contraction(
            label=record["label"],
            **{role: tensors.get(role) for role in ("a", "b", "y", "addend")},
            **{factor: exact(self.terms[record[factor]]) for factor in ("alpha", "beta")},
            accumulator_type=record["accumulator_type"] and _type(record["accumulator_type"]),
            debuginfo=self.debuginfo,
            symbol_types=declared,
            epilogue=record["epilogue"] and self._load_epilogue(record["epilogue"]).with_operands(tensors),
            fused=tuple(record["fused"]),
            remarks=tuple(record["remarks"]),
            conjugated=tuple(record["conjugated"]),
            triangles=(left, right),
            scales=(scale_a, scale_b),
            picks={index: tensors[f"pick_{number}"] for number, index in enumerate(record.get("picked", ()))},
            groups=groups and Groups(groups[0], groups[1], tensors["starts"], tensors["stops"]),
        )

    def _load_epilogue(self, record: Record) -> Elementwise:
        steps = []
        for step in record["steps"]:
            symbols = {name: (_type(kind), exact(self.terms[term])) for name, (kind, term) in step["symbols"].items()}
            steps.append(Step(**step | {"symbols": symbols}))
        loads, stores = (tuple((value, None) for value in record[side]) for side in ("loads", "stores"))
        return Elementwise(tuple(map(_type, record["types"])), loads, tuple(steps), stores)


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
        return node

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
class ProductChain(FusedNode):
    """A batch of small products that follow each other. It has a connector for each of their inputs and outputs."""

    implementations: ClassVar[dict[str, type]] = {}

    @classmethod
    def add(cls, state: dace.SDFGState, chain: Chain) -> "ProductChain":
        node = cls(chain.links[-1].label)
        node.debuginfo = chain.debuginfo
        sources = {f"_in_{number}": tensor for number, tensor in enumerate(chain.inputs)}
        results = {f"_out_{number}": tensor for number, tensor in enumerate(chain.outputs)}
        connectors = {chain.key(tensor): connector for connector, tensor in (sources | results).items()}

        def place(_: str, tensor: Tensor) -> Record:
            if tensor.name not in chain.temporaries:
                return {"connector": connectors[chain.key(tensor)]}
            return {"temporary": tensor.name, "type": tensor.dtype.to_string(), "shape": [*map(int, tensor.lengths)]}

        picks = {index: place(index, tensor) | _saved_indices(tensor) for index, tensor in chain.picks.items()}
        node._describe(links=[node._save(link, place) for link in chain.links], batch=chain.batch_indices, picks=picks)
        node._connect(state, sources, results)
        return node

    def chain(self, connected: Connected, declared: dict[str, dace.typeclass]) -> Chain:
        record = self._described()
        links = tuple(self._load(link, connected, declared) for link in record["links"])
        picks = {index: _loaded_tensor(tensor, connected) for index, tensor in record["picks"].items()}
        temporaries = {tensor.name for link in links for tensor in link.results if tensor.access is None}
        return Chain(links, tuple(record["batch"]), picks, frozenset(temporaries))


def _type(name: str) -> dace.typeclass:
    return getattr(dace, "bool_" if name == "bool" else name)


def _saved_indices(tensor: Tensor) -> Record:
    return {"indices": tensor.indices, "late": tensor.late}


def _loaded_tensor(record: Record, connected: Connected) -> Tensor:
    if "connector" in record:
        tensor = connected(record["connector"])
    else:  # with a name that no container can have
        tensor = Tensor.of(f"({record['temporary']})", data.Array(_type(record["type"]), record["shape"]), ())
    if len(record["indices"]) != len(tensor.ranges):
        raise UnsupportedProduct(f"{tensor.name} had {len(record['indices'])} dimensions when it was fused; keep them")
    return dataclasses.replace(tensor, indices=tuple(record["indices"]), late=record["late"])
