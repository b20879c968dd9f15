"""The nodes in which an expanded graph keeps what it knows of a product, or of a fused map."""

import json
import zlib
from typing import Any

import dace
from dace import nodes, properties, serialize

from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.codegen.labels import as_message, text_property
from sdfg_mma.codegen.printing import in_64_bits
from sdfg_mma.nodes.block import Site
from sdfg_mma.nodes.host import HostBlock
from sdfg_mma.product.product import Requirement

_KEEPSAKE = '// heading: "'
LARGEST_EXTENT = 2**31 - 2**16  # positions in a matrix, a tile's overhang included, are 32-bit
TOO_LARGE = f"M, N and K may be at most {LARGEST_EXTENT}; split the product"


@properties.make_properties
class Heading(HostBlock):
    """The first node of an expansion."""

    ordered = True

    subject = text_property("The name of the source node")
    # DaCe gives equal nested graphs one function, with the first one's stream built in.
    serial = properties.Property(dtype=int, default=0, desc="Tells equal expansions of one graph apart")
    arch = text_property("The GPU that it was expanded for")
    remark = text_property("What the report says about it")
    fused = text_property("What has moved into it, one per line")
    late_reads = properties.Property(
        dtype=str, default="", desc="The connectors that the program reads after it has written a result"
    )

    def keepsake(self) -> str:
        """As one word, which no renaming of symbols reaches into."""
        fields = {"kind": type(self).__name__, "attributes": serialize.all_properties_to_json(self)}
        fields["attributes"].pop("guid", None)
        return _KEEPSAKE + zlib.compress(json.dumps(fields).encode()).hex() + '"'


@properties.make_properties
class MapHeading(Heading):
    """Heads an expanded FusedMap."""

    extents = properties.ShapeProperty(default=(), desc="Of its indices")

    def lower(self, site: Site) -> str:
        return f"sdfg_mma_require(True, {json.dumps(f'{as_message(self.subject)} (map {self.serial})')})"


@properties.make_properties
class ProductCheck(Heading):
    """Heads every expanded product: says what it is, and stops a call whose sizes break a requirement.

    Inside a user's kernel it runs on the device, where a broken requirement traps.
    """

    tiling_fields = text_property("The tiling of each variant, as a line of JSON")
    explanation = text_property("Why those were chosen")
    types = properties.ListProperty(element_type=str, default=[], desc="Of A, B and the result")
    layout = properties.Property(dtype=str, default="", desc="R or C for the major order of each")
    extents = properties.ShapeProperty(default=(0, 0, 0), desc="M, N and K")
    count = properties.SymbolicProperty(default=1, desc="The products in the batch")
    has_lookups = properties.Property(dtype=bool, default=False, desc="Whether integer arrays say which operands meet")
    k_block_multiple = properties.Property(dtype=int, default=1, desc="The K loop is padded to a multiple of this")
    workspace_bytes = properties.SymbolicProperty(default=0, desc="What a call needs at most")
    residue_gain = properties.SymbolicProperty(default=-1, desc="From 0 on, a graph with residues would be faster")
    lefts = properties.ShapeProperty(default=(), desc="Sizes that must equal those in `rights`")
    rights = properties.ShapeProperty(default=(), desc="Sizes that must equal those in `lefts`")
    complaints = text_property("What to say of each unequal pair, one per line")

    @property
    def tilings(self) -> tuple[MmaTiling, ...]:
        return tuple(map(MmaTiling.from_json, self.tiling_fields.splitlines()))

    @property
    def requirements(self) -> list[Requirement]:
        parts = zip(self.lefts, self.rights, self.complaints.splitlines(), strict=True)
        return [Requirement(*fields) for fields in parts]

    def check(self, site: Site) -> None:
        if not self.runs_on_host(site):
            site.block_threads(multiple_of=1)

    def lower(self, site: Site) -> str:
        tests = [(f"{in_64_bits(need.left)} == {in_64_bits(need.right)}", need.complaint) for need in self.requirements]
        tests += [(f"{in_64_bits(extent)} <= {LARGEST_EXTENT}", TOO_LARGE) for extent in self.extents]
        if not self.runs_on_host(site):
            return "\n".join(f"if (!({test})) __trap();" for test, _ in tests)
        subject = f"{as_message(self.subject)} (product {self.serial})"
        return "\n".join(f"sdfg_mma_require({test}, {json.dumps(f'{subject}: {why}')})" for test, why in tests)


def heading_of(node: Any) -> Heading | None:
    """The heading that a node is, or was until `auto_optimize` or `expand_library_nodes` made a tasklet of it."""
    if not (isinstance(node, nodes.Tasklet) and (text := node.code_exit.as_string or "").startswith(_KEEPSAKE)):
        return node if isinstance(node, Heading) else None
    fields = json.loads(zlib.decompress(bytes.fromhex(text.removeprefix(_KEEPSAKE).rstrip('"'))))
    heading = (MapHeading if fields["kind"] == MapHeading.__name__ else ProductCheck)(node.label)
    serialize.set_properties_from_json(heading, fields, {"version": dace.__version__}, ignore_properties={"guid"})
    return heading
