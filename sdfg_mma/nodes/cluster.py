"""Accumulators on their way between the blocks of a cluster, through distributed shared memory."""

import sympy
from dace import properties

from sdfg_mma.arch.fragment_layout import VALUE
from sdfg_mma.codegen.printing import in_32_bits, unrolled
from sdfg_mma.graph.extents import exact
from sdfg_mma.nodes.block import Site, Storage
from sdfg_mma.nodes.fragments import FragmentBlock

_VECTOR = sympy.Symbol("_vector", integer=True, nonnegative=True)


@properties.make_properties
class _InboxTransfer(FragmentBlock):
    """An inbox has the shape (senders, vectors, threads, values of a vector). Values stay in their thread's order."""

    ordered = True

    def role_at(self, connector: str) -> str | None:
        return "Y" if connector == "_fragments" else None

    def check(self, site: Site) -> None:
        super().check(site)
        site.require_storage("_inbox", Storage.GPU_Shared)
        site.require_type("_inbox", self.record.accumulator_type)
        sizes, values = site.memlet("_inbox").subset.size(), self.fragments(site, "_fragments").values
        fits = len(sizes) == 4 and sizes[0] == sizes[2] == 1 and sizes[1] * sizes[3] == values
        site.require(fits, f"its part of the inbox has shape {sizes}; it must hold one thread's {values} values")

    def vector_type(self, site: Site) -> tuple[str, int]:
        """With the number of its values."""
        desc = site.desc("_inbox")
        return f"sdfg_mma::Vector<{desc.dtype.ctype}, {desc.shape[-1]}>", int(desc.shape[-1])

    def place(self, site: Site) -> str:
        """Where the present vector starts in the inbox."""
        sender, first, thread, _ = map(exact, site.memlet("_inbox").subset.min_element())
        strides = site.desc("_inbox").strides
        return in_32_bits(strides[0] * sender + strides[1] * (first + _VECTOR) + strides[2] * thread)

    def register(self, site: Site) -> str:
        """That of the present value of the present vector."""
        width = int(site.desc("_inbox").shape[-1])
        return self.fragments(site, "_fragments").element("_fragments", width * _VECTOR + VALUE)

    def each_vector(self, site: Site, *statements: str) -> str:
        return unrolled(_VECTOR, int(site.memlet("_inbox").subset.size()[1]), *statements)


@properties.make_properties
class FragmentSend(_InboxTransfer):
    """_inbox = _fragments, in the shared memory of a block of the cluster. A cluster's Synchronize delivers it."""

    reads = ("_fragments",)
    writes = ("_inbox",)

    receiver = properties.SymbolicProperty(default=0, desc="That block's rank")

    def lower(self, site: Site) -> str:
        vector, width = self.vector_type(site)
        inbox = f"auto *_remote = sdfg_mma::in_block(_inbox, {in_32_bits(self.receiver)});"
        gather = unrolled(VALUE, width, f"_sent.values[{VALUE}] = {self.register(site)};")
        store = f"sdfg_mma::store(_remote + {self.place(site)}, _sent);"
        return "\n".join([inbox, self.each_vector(site, f"{vector} _sent;", gather, store)])


@properties.make_properties
class FragmentReceive(_InboxTransfer):
    """_fragments = _inbox"""

    reads = ("_inbox",)
    writes = ("_fragments",)

    def lower(self, site: Site) -> str:
        _, width = self.vector_type(site)
        load = f"const auto _received = sdfg_mma::load<{width}>(_inbox + {self.place(site)});"
        scatter = unrolled(VALUE, width, f"{self.register(site)} = _received.values[{VALUE}];")
        return self.each_vector(site, load, scatter)
