"""Giving the blocks of a grid, and the waves of a block, their jobs."""

from dace import properties

from sdfg_mma.codegen.environments import MmaPersistentGrid
from sdfg_mma.nodes.block import Block, Site, WaveBlock


@properties.make_properties
class GridSize(Block):
    """_result = the blocks that were launched: as many of the map's as can be resident, which take over the rest."""

    writes = ("_result",)
    launch_needs = (MmaPersistentGrid,)

    def lower(self, site: Site) -> str:
        return "_result = gridDim.x;"


@properties.make_properties
class WaveIndex(WaveBlock):
    """_result = this wave's number in its block, found in a way that ptxas knows to be uniform."""

    writes = ("_result",)

    def lower(self, site: Site) -> str:
        uniform = f"__shfl_sync(0xffffffff, threadIdx.x / {self.record.threads}, 0)"
        return f"_result = {uniform};\n__builtin_assume(_result >= 0);"


@properties.make_properties
class Elect(WaveBlock):
    """_result = 1 in one thread of the wave, and 0 in the others."""

    writes = ("_result",)

    def lower(self, site: Site) -> str:
        first_warp = f"__shfl_sync(0xffffffff, threadIdx.x % {self.record.threads} / 32, 0) == 0"
        return f"_result = {first_warp} && sdfg_mma::elect();"


@properties.make_properties
class SetRegisters(Block):
    """A warpgroup gives registers back to its block, or takes those given back."""

    count = properties.Property(dtype=int, default=24, desc="Registers per thread from here on")
    grows = properties.Property(dtype=bool, default=False, desc="Whether that is more than before")

    def lower(self, site: Site) -> str:
        return f'asm volatile("setmaxnreg.{"inc" if self.grows else "dec"}.sync.aligned.u32 {self.count};");'
