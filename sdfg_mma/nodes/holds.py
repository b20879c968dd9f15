"""Holding an operand's residues at the front of the workspace, from one pass of a loop to the next."""

from dace import properties

from sdfg_mma.codegen.printing import in_64_bits
from sdfg_mma.nodes.block import Site
from sdfg_mma.nodes.host import HostBlock


@properties.make_properties
class _OwnedBlock(HostBlock):
    ordered = True
    writes = ("_result",)

    owner = properties.Property(dtype=int, default=0, desc="Tells apart the operands that one loop holds")


@properties.make_properties
class Hold(_OwnedBlock):
    """_result = where the owner's bytes start, or -1 if it has none and gets none."""

    bytes = properties.SymbolicProperty(default=0, desc="Those that it wants, the same in every pass; or 0")
    limit = properties.SymbolicProperty(default=0, desc="The most bytes of all owners together")

    def lower(self, site: Site) -> str:
        return f"_result = sdfg_mma_hold({self.owner}, {in_64_bits(self.bytes)}, {in_64_bits(self.limit)})"


@properties.make_properties
class MustFill(_OwnedBlock):
    """_result = 0 if the owner's bytes are as it left them. Else it must write them before it asks again."""

    def lower(self, site: Site) -> str:
        return f"_result = sdfg_mma_must_fill({self.owner})"


@properties.make_properties
class HeldBytes(HostBlock):
    """_result = the bytes of all owners."""

    ordered = True
    writes = ("_result",)

    def lower(self, site: Site) -> str:
        return "_result = sdfg_mma_held_bytes()"


@properties.make_properties
class ReleaseHolds(HostBlock):
    """Stands before and after a loop whose products hold operands."""

    ordered = True

    def lower(self, site: Site) -> str:
        return "sdfg_mma_release_holds()"
