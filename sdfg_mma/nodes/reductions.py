"""The steps of a reduction: each thread's accumulators, and combining them with those of other threads."""

from typing import ClassVar

from dace import properties

from sdfg_mma.arch.instructions import WARP
from sdfg_mma.codegen.printing import in_32_bits, in_64_bits, unrolled
from sdfg_mma.nodes.block import Block, Site, Storage
from sdfg_mma.product.elementwise import KINDS


def kind_property() -> properties.Property:
    return properties.Property(dtype=str, default="sum", choices=list(KINDS), desc="How two values are combined")


def kind_tag(kind: str) -> str:
    return f"sdfg_mma::Kind::{kind}"


@properties.make_properties
class _Reducing(Block):
    ordered = False
    writes: ClassVar[tuple[str, ...]] = ("_result",)

    kind = kind_property()

    @property
    def tag(self) -> str:
        return kind_tag(self.kind)

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_result", Storage.Register)
        for connector in self.reads:
            site.require_type(connector, site.desc("_result").dtype)


@properties.make_properties
class ReductionStart(_Reducing):
    """_result = the value that changes no other."""

    def lower(self, site: Site) -> str:
        result = site.desc("_result")
        return unrolled(
            "_i", result.total_size, f"_result[_i] = sdfg_mma::neutral<{self.tag}, {result.dtype.ctype}>();"
        )


@properties.make_properties
class ReductionStep(_Reducing):
    """_result = _accumulators, of which the first `count` are combined with _values."""

    reads = ("_accumulators", "_values")
    count = properties.SymbolicProperty(default=1, desc="How many of the values lie inside")

    def lower(self, site: Site) -> str:
        combined = f"sdfg_mma::combine<{self.tag}>(_accumulators[_i], _values[_i])"
        chosen = f"_result[_i] = _i < {in_64_bits(self.count)} ? {combined} : _accumulators[_i];"
        return unrolled("_i", site.desc("_result").total_size, chosen)


@properties.make_properties
class TeamReduction(_Reducing):
    """_result = _accumulators, combined over the threads of a team; and over each one's own, if it has one element.

    All threads of the block take part. _scratch is shared memory, with room for each one's result.
    """

    ordered = True
    reads = ("_accumulators",)
    writes = ("_result", "_scratch")
    members = properties.SymbolicProperty(default=0, desc="The bits in which the numbers of a team's threads differ")

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_scratch", Storage.GPU_Shared)
        needed = site.block_threads(multiple_of=WARP) * site.desc("_result").total_size
        site.require(site.desc("_scratch").total_size >= needed, f"_scratch must have {needed} elements")

    def lower(self, site: Site) -> str:
        count = site.desc("_result").total_size
        own = site.desc("_accumulators").total_size // count
        return "\n".join(
            [
                unrolled("_i", count, f"_result[_i] = sdfg_mma::over_values<{self.tag}, {own}>(_accumulators + _i);"),
                f"sdfg_mma::over_team<{self.tag}, {count}, {site.block_threads(WARP)}>"
                f"(_result, _scratch, {in_32_bits(self.members)});",
            ]
        )
