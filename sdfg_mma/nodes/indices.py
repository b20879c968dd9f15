"""Integers that a kernel reads from arrays, and how it tells the host of a bad one."""

import dace
import sympy
from dace import properties

from sdfg_mma.codegen.guards import DataFault
from sdfg_mma.codegen.printing import in_32_bits, in_64_bits
from sdfg_mma.graph.extents import exact
from sdfg_mma.nodes.block import Block, Site


@properties.make_properties
class IndexLoad(Block):
    """_result = _indices, one element of an integer array.

    With an extent, a negative index wraps. One that lies outside traps, or is reported at _flag and gives -1.
    """

    reads = ("_indices",)
    writes = ("_result",)
    extent = properties.SymbolicProperty(default=0, desc="Of the axis that is indexed, if it is to be checked")

    def check(self, site: Site) -> None:
        super().check(site)
        site.require(isinstance(site.desc("_indices"), dace.data.Array), "_indices must lead to an array")
        site.require(site.memlet("_indices").subset.num_elements() == 1, "its memlet must name one element")

    def lower(self, site: Site) -> str:
        along = zip(site.memlet("_indices").subset.min_element(), site.desc("_indices").strides, strict=True)
        offset = in_64_bits(sympy.Add(*(exact(at) * exact(stride) for at, stride in along)))
        # Through a pointer that is not __restrict__, or the load might move ahead of the wait for the previous kernel.
        index, extent = f"*sdfg_mma::advanced(_indices, {offset})", in_64_bits(self.extent)
        if self.extent == 0 and "_flag" not in site.memlets:
            return f"_result = {index};"
        flag = "_flag" if "_flag" in site.memlets else "nullptr"
        return f"_result = sdfg_mma::checked_index({index}, {extent}, {flag}, {DataFault.INDEX.value});"


@properties.make_properties
class ReportFault(Block):
    """Tells the host, through a FaultFlag, that the data of this call is bad."""

    writes = ("_flag",)
    fault = properties.Property(dtype=str, default="INDEX", choices=[one.name for one in DataFault], desc="What is")

    def lower(self, site: Site) -> str:
        return f"sdfg_mma::report_fault(_flag, {DataFault[self.fault].value});"


@properties.make_properties
class WarpUniform(Block):
    """_result = a value that all lanes of the warp have, in a way that tells ptxas so."""

    writes = ("_result",)
    value = properties.SymbolicProperty(default=0, desc="The same in each lane")

    def lower(self, site: Site) -> str:
        return f"_result = __shfl_sync(0xffffffff, {in_32_bits(self.value)}, 0);"


@properties.make_properties
class WarpAny(Block):
    """_result = whether the value is not 0 in some lane of the warp."""

    writes = ("_result",)
    value = properties.SymbolicProperty(default=0, desc="Each lane's own")

    def lower(self, site: Site) -> str:
        return f"_result = __any_sync(0xffffffff, {in_32_bits(self.value)});"
