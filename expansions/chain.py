"""One kernel for a chain of small products. An element's operands come to shared memory, and only its results leave."""

import dataclasses
from typing import Any

import dace
import sympy
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.swizzle import swizzle_for
from sdfg_mma.expansions.builder import GraphBuilder
from sdfg_mma.expansions.direct import load_planes
from sdfg_mma.expansions.epilogue import store_directly
from sdfg_mma.expansions.kernel import K_BLOCK, Container, KernelBuilder
from sdfg_mma.expansions.plan import Plan
from sdfg_mma.expansions.sums import finish_sums, multiply
from sdfg_mma.graph.extents import Extent, exact
from sdfg_mma.nodes import AsyncCommit, AsyncWait, FragmentStore, IndexLoad, PatchCopy, ProductCheck, SmCount, WaveIndex
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.chains import LONGEST_SIDE, ChainPlan, Link, Planes, Slot, moves_as_span
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.elementwise import position
from sdfg_mma.product.matrix import Matrix, Pair
from sdfg_mma.product.product import Product
from sdfg_mma.product.tensor import Tensor

_MOST_UNROLLED = 16  # steps along K


def chain_graph(arch: GpuArch, chain: Chain, plan: ChainPlan) -> tuple[dace.SDFG, list[ProductCheck]]:
    """Returns the host's graph, and the check of each link."""
    host = GraphBuilder("mma_chain", chain)
    checks = [
        host.add(ProductCheck, "check_sizes", arch=arch.to_json(), extents=link.extents, count=chain.count)
        for link in plan.links
    ]
    elements = host.evaluate("elements", chain.count, dace.int64)
    resident = plan.resident_blocks(arch) * host.compute("sm_count", SmCount)
    blocks = host.evaluate("chain_blocks", sympy.Min(resident, int_ceil(elements, plan.teams)))
    g = _ChainBuilder(arch, chain, plan, host)
    g.load_shared_operands()
    with g.loop(
        "element", elements, start=plan.teams * g.symbol("block") + g.team, step=plan.teams * blocks
    ) as element:
        g.select(g.batch, element)
        g.load_element()
        for link in plan.links:
            g.multiply_link(link)
        g.store_element()
    g.launch_from(host, blocks, threads=g.waves * g.instruction.threads)
    return host.finish(), checks


class _ChainBuilder(KernelBuilder):
    def __init__(self, arch: GpuArch, chain: Chain, plan: ChainPlan, host: GraphBuilder) -> None:
        self._chain, self._layout, self._asynchronous = chain, plan, arch.async_copies
        self.waves, self._among = plan.teams * plan.team_waves, "wave" if plan.team_waves == 1 else "block"
        nothing = Matrix.whole("", dace.data.Array(dace.int8, (1, 1)))  # each link brings its own product
        super().__init__(Plan(Product("", nothing, nothing, nothing), plan.links[0].tiling, arch), "chain", chain)
        for name, dtype in host.sdfg.symbols.items():
            self.sdfg.symbols.setdefault(name, dtype)
        self.symbol("element", dace.int64)
        self._wave = self.wave_of_thread()
        self.team: Extent = self._wave if plan.team_waves == 1 else 0
        self._member: Extent = 0 if plan.team_waves == 1 else self._wave
        self._indices: dict[str, Extent] = {
            index: self.symbol(f"batch_{n}") for n, index in enumerate(chain.batch_indices)
        }
        self.batch = tuple((self._indices[index], extent) for index, extent in chain.extents.items())
        self._slots = {slot: self._container(slot) for slot in plan.slots}
        self._planes = {planes: self._tiles(planes) for planes in plan.planes}

    # ---- the steps

    def load_shared_operands(self) -> None:
        if not self._load([(tensor, slot) for tensor, slot in self._layout.loads if slot.shared], "block"):
            return
        users = {planes: link for link in self._layout.links for planes in link.planes.values()}
        for planes, link in users.items():
            with self.working_on(self._plan_for(link)):
                self._fill_planes(planes)
        if users:
            self.synchronize("block")

    def load_element(self) -> None:
        if self._layout.teams > 1:  # anew, or the compiler would hold every address of the loop in a register
            self.team = self.compute("team", WaveIndex)
        for index, tensor in self._chain.picks.items():
            source = tensor.element(self._indices)
            picked = (one for link in self._chain.links for one in link.tensors.values() if index in one.indices)
            extent = next((one.extent(index) for one in picked), 0)
            dtype = tensor.dtype if tensor.dtype.bytes >= 4 else dace.int32
            self._indices[index] = self.compute(self.unused("pick"), IndexLoad, dtype, _indices=source, extent=extent)
        self._load([(tensor, slot) for tensor, slot in self._layout.loads if not slot.shared], self._among)

    def multiply_link(self, link: Link) -> None:
        with self.working_on(self._plan_for(link)):
            (down, across), (rows, columns) = self.plan.tile_grid, self.tiling.wave_shape
            with self.loop("tile", down * across, start=self._member, step=self._layout.team_waves, unroll=1) as tile:
                corner = (
                    self.let("row", rows * int_floor(tile, across) if down > 1 else 0),
                    self.let("column", columns * CMod(tile, across) if across > 1 else 0),
                )
                sums, steps = self.zeroed("accumulators"), int(self.plan.k_blocks)
                # A step of split values is long enough alone, and ptxas spills if it may interleave several.
                unroll = 1 if self.tiling.promotes else steps if steps <= _MOST_UNROLLED else None
                with self.loop(K_BLOCK, steps, unroll=unroll) as k_block:
                    self._multiply_step(link, sums, corner, k_block)
                finish_sums(self, sums, corner)
                store_directly(self, sums, corner)
        self.synchronize(self._among)

    def store_element(self) -> None:
        for tensor, slot in self._layout.stores:
            ends = {"_from": self._whole(slot), "_to": self._patch(tensor)}
            as_span = moves_as_span(self._chain, tensor, slot, gaps=False)
            self.add(PatchCopy, "store_result", among=self._among, as_span=as_span, **ends)
        self.synchronize(self._among)

    def _load(self, loads: list[tuple[Tensor, Slot]], among: str) -> bool:
        for tensor, slot in loads:
            ends = {"_from": self._patch(tensor), "_to": self._whole(slot)}
            how = {"as_span": moves_as_span(self._chain, tensor, slot, gaps=True), "asynchronous": self._asynchronous}
            self.add(PatchCopy, "load_operand", among=among, **how, **ends)
        if loads:
            if self._asynchronous:
                self.add(AsyncCommit, "commit_copies", queue="copy")
                self.add(AsyncWait, "wait_for_copies", queue="copy", pending=0)
            self.synchronize(among)
        return bool(loads)

    # ---- fragments

    def _multiply_step(self, link: Link, sums: Fragments, corner: Pair, k_block: Extent) -> None:
        """The operand with fewer fragments is held, while the other's pass by one at a time."""
        (down, across), (m, n, _) = self.tiling.wave_tile, self.instruction.shape
        passing, held = "AB" if down >= across else "BA"
        fragments = {held: self._fragments(link, held, corner, k_block)}
        part = (1, across) if passing == "A" else (down, 1)
        # Clipped even where its own tile divides the matrix: the whole one's may overhang.
        ragged = self.plan.clips["M" if passing == "A" else "N"] or None
        narrow = dataclasses.replace(self.plan, tiling=dataclasses.replace(self.tiling, wave_tile=part), ragged=ragged)
        with self.unrolled(f"fragment_{passing}", max(down, across)) as number, self.working_on(narrow):
            i, j = (number, 0) if passing == "A" else (0, number)
            fragments[passing] = self._fragments(link, passing, (corner[0] + m * i, corner[1] + n * j), k_block)
            multiply(self, sums.part((i, j), part), fragments["A"], fragments["B"])

    def _fragments(self, link: Link, role: str, corner: Pair, k_block: Extent) -> list[Fragments]:
        window = self.step_window(role, corner, self.instruction.k * k_block)
        if role not in link.planes:
            return load_planes(self, role, self.plan.window(role, *window))
        registers, tiles = self.operand_fragments(role), self._planes[link.planes[role]]
        planes = [Fragments.whole(*registers, plane) for plane in range(self.plan.planes(role))]
        for plane, fragments in enumerate(planes):
            self.load(role, fragments, Matrix.whole(*tiles, plane).window(*window))
        return planes

    def _fill_planes(self, planes: Planes) -> None:
        """The waves deal out its wave tiles, each one instruction deep."""
        role, steps, side = planes.role, self.plan.k_blocks, "AB".index(planes.role)
        with self.loop(
            "piece", self.plan.tile_grid[side] * steps, start=self._wave, step=self.waves, unroll=1
        ) as piece:
            start = self.tiling.wave_shape[side] * int_floor(piece, steps)
            window = self.step_window(role, (start, start), self.instruction.k * CMod(piece, steps))
            for plane, fragments in enumerate(load_planes(self, role, self.plan.window(role, *window))):
                tile = Matrix.whole(*self._planes[planes], plane).window(*window)
                self.add(FragmentStore, f"prepare_{role}", operand=role, _fragments=fragments, _matrix=tile)

    # ---- containers

    def _container(self, slot: Slot) -> Container:
        """Its two last dimensions have no stride: along them a vector or a scalar is broadcast."""
        copies = 1 if slot.shared else self._layout.teams
        shape, strides = (copies, *slot.shape, LONGEST_SIDE, LONGEST_SIDE), (slot.size, *slot.strides, 0, 0)
        return self.shared("slot", slot.dtype, shape, strides=strides, total_size=copies * slot.size)

    def _tiles(self, planes: Planes) -> Container:
        dtype, axis = planes.instruction.element_type(planes.role), K_AXES[planes.role]
        return self.shared_tiles("planes", dtype, axis, planes.shape, swizzle_for(planes.shape[1 + axis] * dtype.bytes))

    def _start(self, slot: Slot) -> tuple[sympy.Expr, ...]:
        return tuple(map(exact, (0 if slot.shared else self.team, *[0] * (len(slot.shape) + 2))))

    def _whole(self, slot: Slot) -> dace.Memlet:
        ranges = [(at, at + n - 1, 1) for at, n in zip(self._start(slot), (1, *slot.shape, 1, 1), strict=True)]
        return dace.Memlet(data=self._slots[slot][0], subset=dace.subsets.Range(ranges))

    def _patch(self, tensor: Tensor) -> dace.Memlet:
        """This element's part of an operand."""
        along = zip(tensor.ranges, tensor.position(self._indices), tensor.indices, strict=True)
        ranges = [(at, at, 1) if index in self._indices else own for own, at, index in along]
        return dace.Memlet(data=tensor.name, subset=dace.subsets.Range(ranges))

    def _plan_for(self, link: Link) -> Plan:
        """The link as a product of matrices in shared memory."""
        work, (m, n, k) = link.work, zip(link.sides, link.extents, strict=True)
        operands = dict[str, Any](work.tensors)
        for role, slot in link.slots.items():
            operands[role] = self._matrix(slot, work.tensors[role], *{"a": (m, k), "b": (k, n)}.get(role, (m, n)))
        places = self._indices | {index: position(name) for (index, _), name in ((m, "row"), (n, "column")) if index}
        places = {position(index).name: place for index, place in places.items()}
        fields: dict[str, Any] = {role: operands.get(role) for role in ("a", "b", "y", "addend")}
        fields["epilogue"] = work.epilogue and work.epilogue.with_operands(operands).substituted(places)
        product = dataclasses.replace(
            self.plan.product,
            alpha=work.alpha,
            beta=work.beta,
            conjugated=work.conjugated,
            scales=work.scales,
            **fields,
        )
        return dataclasses.replace(self.plan, product=product, tiling=link.tiling)

    def _matrix(self, slot: Slot, tensor: Tensor, *sides: tuple[str | None, int]) -> Matrix:
        """Each side is an index and its extent."""
        own = self._chain.inner_indices(tensor)
        down, across = (1 + (own.index(i) if i in own else len(own) + n) for n, (i, _) in enumerate(sides))
        shape, one = (exact(sides[0][1]), exact(sides[1][1])), sympy.S.One
        return Matrix(*self._slots[slot], self._start(slot), (down, across), shape, (one, one))
