"""What all our library nodes share: connectors, validation, and lowering to a tasklet."""

from typing import Any, ClassVar

import dace
import dace.library
from dace import dtypes, nodes, properties
from dace.transformation.transformation import ExpandTransformation

from sdfg_mma.arch.instructions import MmaInstruction, instruction_named
from sdfg_mma.arch.types import is_element_type
from sdfg_mma.codegen.environments import MmaDevice, MmaHost
from sdfg_mma.codegen.internals import DYNAMIC_SHARED_MEMORY
from sdfg_mma.codegen.labels import as_identifier, text_property
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.extents import range_length, symbols_of
from sdfg_mma.graph.scopes import enclosing_map, in_kernel
from sdfg_mma.product.saved_node import SavedByPublicName

Storage = dtypes.StorageType


class Site:
    """A block where it stands in a graph: what its connectors lead to."""

    def __init__(self, node: "Block", state: dace.SDFGState) -> None:
        self.node, self.state, self.sdfg = node, state, state.sdfg
        self.memlets = {edge.dst_conn: edge.data for edge in state.in_edges(node) if edge.dst_conn}
        self.memlets |= {edge.src_conn: edge.data for edge in state.out_edges(node) if edge.src_conn}

    @property
    def in_kernel(self) -> bool:
        return in_kernel(self.state, self.node)

    def require(self, holds: Any, complaint: str) -> None:
        if not holds:
            raise MmaError(f"{type(self.node).__name__} {self.node.label}: {complaint}.")

    def memlet(self, connector: str) -> dace.Memlet:
        self.require(connector in self.memlets, f"nothing is connected to {connector}; add that edge")
        self.require(self.memlets[connector].wcr is None, f"{connector} cannot resolve conflicts; remove the WCR")
        return self.memlets[connector]

    def desc(self, connector: str) -> dace.data.Data:
        return self.sdfg.arrays[self.memlet(connector).data]

    def shared_origin(self, connector: str) -> str:
        """A C++ pointer at a constant distance from this container in shared memory, and from its neighbours."""
        return DYNAMIC_SHARED_MEMORY if getattr(self.desc(connector).storage, "dynamic", False) else connector

    def require_storage(self, connector: str, *storages: dtypes.StorageType) -> None:
        found, wanted = self.desc(connector).storage, " or ".join(storage.name for storage in storages)
        self.require(found in storages, f"{self.memlet(connector).data} has storage {found.name}; it must be {wanted}")

    def require_type(self, connector: str, *types: dace.typeclass) -> None:
        found = self.desc(connector).dtype
        if found not in types:
            name = found.ctype if isinstance(found, dace.opaque) else found.to_string()
            wanted = " or ".join(dtype.to_string() for dtype in types)
            self.require(False, f"{self.memlet(connector).data} has type {name}; it must be {wanted}")

    def require_numbers(self, connector: str) -> None:
        self.require(
            is_element_type(self.desc(connector).dtype), f"the type at {connector} must be a plain number type"
        )

    def block_threads(self, multiple_of: int) -> int:
        """The size of the enclosing thread block, whose threads must come in whole groups."""
        entry = enclosing_map(self.state, self.node, dtypes.ScheduleType.GPU_ThreadBlock)
        self.require(
            entry is not None and self.in_kernel,
            "its scope must be a GPU_ThreadBlock map in a GPU_Device map; move a graph to the GPU before expanding it",
        )
        assert entry is not None
        sizes = [range_length(*bounds) for bounds in entry.map.range]
        self.require(
            len(sizes) == 1 and sizes[0].is_number and sizes[0] % multiple_of == 0,
            f"its thread-block scope has size {sizes}; it must be one constant multiple of {multiple_of}",
        )
        return int(sizes[0])


@dace.library.expansion
class LowerBlock(ExpandTransformation):
    """Replaces a block by the tasklet that it describes."""

    environments: ClassVar[list[type]] = []

    @staticmethod
    def expansion(node: "Block", state: dace.SDFGState, sdfg: dace.SDFG) -> nodes.Tasklet:
        site = Site(node, state)
        node.check(site)
        code = node.lower(site)
        types = {}
        for edge in state.all_edges(node):
            if connector := edge.dst_conn if edge.dst is node else edge.src_conn:
                desc = sdfg.arrays[edge.data.data]
                types[connector] = desc.dtype
                if isinstance(desc, dace.data.Array):
                    # The code gets the container's start and finds its own way from there, in 64 bits.
                    types[connector] = dace.pointer(desc.dtype)
                    edge.data = dace.Memlet.from_array(edge.data.data, desc)
                elif edge.dst is node:
                    edge.data.dynamic = True  # by reference: a copy of a tensor map is of no use
        inputs, outputs = ({name: types[name] for name in side} for side in (node.in_connectors, node.out_connectors))
        language = dace.Language.Python if node.runs_on_host(site) else dace.Language.CPP
        side_effects = node.has_side_effects(sdfg) or None
        return nodes.Tasklet(as_identifier(node.label), inputs, outputs, code, language, side_effects=side_effects)

    def apply(self, state: dace.SDFGState, sdfg: dace.SDFG, *arguments: Any, **options: Any) -> None:
        """DaCe gives the tasklet the environments of this class, and ours differ by block."""
        (block,), before = map(state.node, self.subgraph.values()), set(state.nodes())
        super().apply(state, sdfg, *arguments, **options)
        (tasklet,) = set(state.nodes()) - before
        own = MmaHost if tasklet.language == dace.Language.Python else MmaDevice
        tasklet.environments = {one.full_class_path() for one in (own, *block.launch_needs)}
        tasklet.code_exit = properties.CodeBlock(block.keepsake(), dace.Language.CPP)


@dace.library.node
class Block(SavedByPublicName):
    """One step of a kernel, or of the host code that launches it. Properties are given by keyword."""

    implementations: ClassVar[dict[str, type]] = {"CUDA": LowerBlock}
    default_implementation = "CUDA"

    reads: ClassVar[tuple[str, ...]] = ()
    writes: ClassVar[tuple[str, ...]] = ()
    sets_reference: ClassVar[bool] = False  # whether its result is an address for a Reference
    # Whether other threads, or the hardware's queues, see its effects: then nothing may move across it.
    ordered: ClassVar[bool] = True
    launch_needs: ClassVar[tuple[Any, ...]] = ()  # environments that tell how its kernel is launched

    operand = properties.Property(dtype=str, default="", desc="The operand that this works on: A, B or Y")

    def __init__(self, name: str, **values: Any) -> None:
        super().__init__(name, inputs=dict.fromkeys(self.reads), outputs=dict.fromkeys(self.writes))
        for key, kind in type(self).__properties__.items():
            if not hasattr(self, key):  # DaCe sets the defaults of one base class only
                setattr(self, key, kind.default)
        for key, value in values.items():
            if key not in type(self).__properties__:
                raise MmaError(f"{type(self).__name__} {name}: there is no property {key!r}; see the class for them.")
            setattr(self, key, value.name if isinstance(value, MmaInstruction) else value)

    def check(self, site: Site) -> None:
        """Raises MmaError unless operands and scope are what this block needs."""
        site.block_threads(multiple_of=1)

    def lower(self, site: Site) -> str:
        """The tasklet's code: CUDA on the device, Python on the host."""
        raise NotImplementedError

    def keepsake(self) -> str:
        """A comment that its tasklet carries."""
        return ""

    def runs_on_host(self, site: Site) -> bool:
        return False

    def validate(self, sdfg: dace.SDFG, state: dace.SDFGState) -> None:
        self.check(Site(self, state))

    def has_side_effects(self, sdfg: dace.SDFG) -> bool:
        return self.ordered

    @property
    def free_symbols(self) -> set[str]:
        shapes = [value for kind, value in self.properties() if isinstance(kind, properties.ShapeProperty)]
        return set(super().free_symbols) | symbols_of(size for shape in shapes for size in shape).keys()


@properties.make_properties
class WaveBlock(Block):
    """A block that the threads of one instruction run together."""

    instruction = text_property("The name of the instruction's record")

    @property
    def record(self) -> MmaInstruction:
        return instruction_named(self.instruction)

    def check(self, site: Site) -> None:
        site.block_threads(multiple_of=self.record.threads)

    def declare_lane(self) -> str:
        return f"const unsigned _lane = threadIdx.x % {self.record.threads};"
