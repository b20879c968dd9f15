"""Small operands on their way between global and shared memory."""

import itertools
import math
import operator

import sympy
from dace import properties

from sdfg_mma.codegen.printing import in_64_bits, loop
from sdfg_mma.graph.extents import exact
from sdfg_mma.nodes.block import Site, Storage, WaveBlock
from sdfg_mma.product.tensor import Tensor


def _offset(patch: Tensor) -> str:
    return in_64_bits(
        sympy.Add(*(at * exact(step) for at, step in zip(patch.position({}), patch.desc.strides, strict=True)))
    )


def _patch(site: Site, connector: str) -> Tensor:
    """Its dimensions of extent other than 1 are numbered."""
    memlet = site.memlet(connector)
    patch, numbers = Tensor.of(memlet.data, site.desc(connector), (), memlet.subset), iter("0123456789")
    return Tensor(patch.name, patch.desc, patch.ranges, tuple(None if n == 1 else next(numbers) for n in patch.lengths))


@properties.make_properties
class PatchCopy(WaveBlock):
    """A wave or the whole block does _to = _from, for patches of one constant shape."""

    reads = ("_from",)
    writes = ("_to",)

    among = properties.Property(dtype=str, default="wave", choices=["wave", "block"], desc="Who shares the work")
    as_span = properties.Property(
        dtype=bool, default=False, desc="Whether to copy all from the first element to the last, gaps included"
    )
    asynchronous = properties.Property(dtype=bool, default=False, desc="Whether to use cp.async, where it serves")

    def check(self, site: Site) -> None:
        super().check(site)
        source, target = _patch(site, "_from"), _patch(site, "_to")
        shapes = [[patch.extent(index) for index in patch.own_indices] for patch in (source, target)]
        is_small = all(extent.is_number for extent in shapes[0])
        site.require(
            is_small and shapes[0] == shapes[1], f"its patches have shapes {shapes}; they need one constant shape"
        )
        site.require_type("_to", source.dtype)
        site.require_storage("_from", Storage.GPU_Global, *([] if self.asynchronous else [Storage.GPU_Shared]))
        site.require_storage("_to", Storage.GPU_Shared, *([] if self.asynchronous else [Storage.GPU_Global]))
        alike = all(source.stride(index) == target.stride(index) for index in source.own_indices)
        site.require(alike or not self.as_span, "the strides of a span differ between its ends; unset as_span")

    def lower(self, site: Site) -> str:
        source, target = _patch(site, "_from"), _patch(site, "_to")
        threads = self.record.threads if self.among == "wave" else site.block_threads(multiple_of=1)
        kind, start = str(self.asynchronous).lower(), f"const unsigned _lane = threadIdx.x % {threads};"
        start += f"\nauto *_source = _from + {_offset(source)};\nauto *_target = _to + {_offset(target)};"
        extents = {index: int(source.extent(index)) for index in source.own_indices}
        if self.as_span:
            span = 1 + sum((extent - 1) * source.stride(index) for index, extent in extents.items())
            return f"{start}\nsdfg_mma::copy_span<{kind}, {span}, {threads}>(_target, _source, _lane);"

        # Neighbouring lanes take neighbours in global memory.
        in_global = source if source.desc.storage == Storage.GPU_Global else target
        order = sorted(extents, key=lambda index: stride if (stride := in_global.stride(index)).is_number else math.inf)
        inner = itertools.accumulate((extents[index] for index in order), operator.mul, initial=1)
        places = {index: f"_element / {step} % {extents[index]}" for index, step in zip(order, inner, strict=False)}
        to, from_ = (
            " + ".join(
                [
                    name,
                    *(f"({at}) * {in_64_bits(patch.stride(i))}" for i, at in places.items()),
                ]
            )
            for name, patch in (("_target", target), ("_source", source))
        )
        count = math.prod(extents.values())
        copy = f"if (_element < {count}) sdfg_mma::copy_element<{kind}>({to}, {from_});"
        rounds = loop("_round", -(-count // threads), f"const unsigned _element = {threads} * _round + _lane;", copy)
        return f"{start}\n#pragma unroll 4\n{rounds}"
