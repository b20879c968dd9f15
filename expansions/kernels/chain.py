"""One kernel for a chain of small products. An element's operands come to shared memory, and only its results leave."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import dace
import sympy
from dace.symbolic import CMod, int_ceil, int_floor

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.swizzle import swizzle_for
from sdfg_mma.codegen.guards import DataFault, wrapped
from sdfg_mma.expansions.accumulators.base import WaveTile, planes_of
from sdfg_mma.expansions.accumulators.warp import multiply_planes
from sdfg_mma.expansions.builder.device import Among
from sdfg_mma.expansions.builder.graph import Container
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.scales import ApplyScales
from sdfg_mma.expansions.epilogue.stores import DirectStore
from sdfg_mma.expansions.kernels.parts import finisher_for
from sdfg_mma.expansions.pipelines.prologue import load_operand
from sdfg_mma.expansions.schedulers.raster import RasterScheduler
from sdfg_mma.graph.edits import point
from sdfg_mma.graph.extents import Extent, exact
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.chains import ChainPlan, Link, Planes, Slot, moves_as_span
from sdfg_mma.planning.plan import Plan
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.contraction import factor_of
from sdfg_mma.product.elementwise import Elementwise, position
from sdfg_mma.product.flattening import places_along
from sdfg_mma.product.matrix import Matrix, Pair, coalesced
from sdfg_mma.product.product import AXES, Product
from sdfg_mma.product.prologue import Computed, Prologue
from sdfg_mma.product.tensor import Tensor

_ANY_SIDE = 2**16  # more than fits shared memory
_MOST_UNROLLED = 16  # steps along K


def launch_chain(host: HostBuilder, arch: GpuArch, chain: Chain, plan: ChainPlan) -> None:
    elements = host.evaluate("elements", chain.count, dace.int64)
    resident = plan.resident_blocks(arch) * host.sm_count()
    blocks = host.evaluate("chain_blocks", sympy.Min(resident, int_ceil(elements, plan.teams)))
    flag = host.fault_flag() if chain.picks or chain.controls else None
    instruction = plan.links[0].tiling.instruction
    g = KernelBuilder(host, "chain", arch, instruction)
    kernel = _ChainKernel(g, chain, plan)

    kernel.load_common_operands()
    first = plan.teams * g.block + kernel.team
    with (
        g.loop("element", first, elements, plan.teams * blocks, dtype=dace.int64) as element,
        kernel.at_element(element, flag),
    ):
        kernel.load_element(each_pass=False)
        with kernel.passes(flag):
            kernel.load_element(each_pass=True)
            for link in plan.links:
                kernel.multiply_link(link)
        kernel.store_element()
    g.launch(blocks, kernel.waves * instruction.threads)


class _ChainKernel:
    def __init__(self, g: KernelBuilder, chain: Chain, plan: ChainPlan) -> None:
        self.g, self._chain, self._layout = g, chain, plan
        self.waves = plan.teams * plan.team_waves
        self._among: Among = "wave" if plan.team_waves == 1 else "block"
        self._wave = g.wave_of_thread()
        self.team: Extent = self._wave if plan.team_waves == 1 else 0
        self._member: Extent = 0 if plan.team_waves == 1 else self._wave
        self._indices: dict[str, Extent] = {index: g.variable("batch") for index in chain.batch_indices}
        self._slots = {slot: self._container(slot) for slot in plan.slots}
        self._planes = {planes: self._tiles(planes) for planes in plan.planes}

    # ---- the steps

    def load_common_operands(self) -> None:
        if not self._load([(tensor, slot) for tensor, slot in self._layout.loads if slot.is_common], "block"):
            return
        users = {planes: link for link in self._layout.links for planes in link.planes.values()}
        for planes, link in users.items():
            self._fill_planes(self._plan_for(link), planes)
        if users:
            self.g.synchronize("block")

    @contextmanager
    def at_element(self, element: Extent, flag: dace.Memlet | None) -> Iterator[None]:
        """An element that picks an index outside its axis is reported, and left out."""
        g, chain, valid = self.g, self._chain, []
        g.select(tuple((self._indices[index], extent) for index, extent in chain.extents.items()), element)
        if self._layout.teams > 1:  # anew, or the compiler would hold every address of the loop in a register
            self.team = g.uniform_wave("team")
        for index, array in chain.picks.items():
            users = (one for link in chain.links for one in link.tensors.values() if index in one.indices)
            if extents := [one.extent(index) for one in users]:
                source, self._indices[index] = array.element(self._indices), g.variable("pick", dace.int64)
                valid.append(g.load_index(self._indices[index], source, extents[0], flag))
        with g.branch("valid_picks", sympy.And(*valid)):
            yield

    @contextmanager
    def passes(self, flag: dace.Memlet | None) -> Iterator[None]:
        """A pass with an index outside its axis is reported, and left out."""
        g = self.g
        with ExitStack() as stack:
            for control in self._chain.controls:
                terms = control.substituted(self._positions).terms
                if control.kind == "repeat":
                    count = g.evaluate("passes", terms[0], dace.int64)
                    self._indices[control.name] = stack.enter_context(g.loop("own_pass", 0, count, unroll=1))
                elif control.kind == "guard":
                    stack.enter_context(g.branch("guard", sympy.Ne(g.evaluate("holds", terms[0]), 0)))
                elif control.array:
                    element = dace.Memlet(data=control.array.name, subset=point(terms))
                    self._indices[control.name] = g.load_integer("looked_up", element, dace.int64)
                else:
                    at, extent = g.evaluate("given", terms[0], dace.int64), terms[1]
                    self._indices[control.name] = index = g.evaluate("index", wrapped(at, extent), dace.int64)
                    with g.branch("outside", sympy.Or(index < 0, index >= extent)):
                        g.report(DataFault.INDEX, flag)
                    stack.enter_context(g.otherwise("inside"))
            yield

    @property
    def _positions(self) -> dict[str, Extent]:
        return {position(index).name: place for index, place in self._indices.items()}

    def load_element(self, *, each_pass: bool) -> None:
        own = (load for load in self._layout.loads if not load[1].is_common)
        self._load([load for load in own if self._chain.changes_with_passes(load[0]) == each_pass], self._among)

    def multiply_link(self, link: Link) -> None:
        g, plan, tiling = self.g, self._plan_for(link), link.tiling
        down, across = plan.space.grid
        rows, columns = tiling.wave_shape
        epilogue = ApplyScales(g, plan, DirectStore(finisher_for(g, plan)))
        with g.loop("tile", self._member, down * across, self._layout.team_waves, unroll=1) as tile:
            row = rows * int_floor(tile, across) if down > 1 else 0
            column = columns * CMod(tile, across) if across > 1 else 0
            work = RasterScheduler(plan.space).at(g, (row, column))
            sums = g.fragments("accumulators", tiling.instruction, "Y", tiling.fragment_grid("Y"))
            g.zero(sums)
            steps = int(plan.space.k_blocks)
            # A step of split values is long enough alone, and ptxas spills if it may interleave several.
            unroll = 1 if tiling.promotes else steps if steps <= _MOST_UNROLLED else None
            with g.loop("k_block", 0, steps, unroll=unroll) as k_block:
                self._multiply_step(link, plan, sums, work.origin, k_block)
            epilogue.store(WaveTile(sums), work)
        g.synchronize(self._among)

    def store_element(self) -> None:
        for tensor, slot in self._layout.stores:
            as_span = moves_as_span(self._chain, tensor, slot, gaps=False)
            ends = self._whole(slot), self._patch(tensor)
            self.g.copy_patch("store_result", *ends, self._among, as_span=as_span, asynchronous=False)
        self.g.synchronize(self._among)

    def _load(self, loads: list[tuple[Tensor, Slot]], among: Among) -> bool:
        g, asynchronous = self.g, self.g.arch.async_copies
        for tensor, slot in loads:
            as_span = moves_as_span(self._chain, tensor, slot, gaps=True)
            ends = self._patch(tensor), self._whole(slot)
            g.copy_patch("load_operand", *ends, among, as_span=as_span, asynchronous=asynchronous)
        if loads:
            if asynchronous:
                g.commit("copy")
                g.wait("copy")
            g.synchronize(among)
        return bool(loads)

    # ---- fragments

    def _multiply_step(self, link: Link, plan: Plan, sums: Fragments, origin: Pair, k_block: Extent) -> None:
        """The operand with fewer fragments is held, while the other's pass by one at a time."""
        tiling, (row, column) = link.tiling, origin
        down, across = tiling.wave_tile
        depth = tiling.instruction.k * k_block
        if down >= across:
            b = self._fragments(link, plan, "B", (1, across), (depth, column))
            with self.g.unrolled("fragment_A", down) as i:
                a = self._fragments(link, plan, "A", (1, 1), (row + tiling.instruction.m * i, depth))
                multiply_planes(self.g, tiling, sums.part((i, 0), (1, across)), a, b, plan.product.conjugated, k_block)
        else:
            a = self._fragments(link, plan, "A", (down, 1), (row, depth))
            with self.g.unrolled("fragment_B", across) as j:
                b = self._fragments(link, plan, "B", (1, 1), (depth, column + tiling.instruction.n * j))
                multiply_planes(self.g, tiling, sums.part((0, j), (down, 1)), a, b, plan.product.conjugated, k_block)

    def _fragments(self, link: Link, plan: Plan, role: str, grid: tuple[int, int], origin: Pair) -> Sequence[Fragments]:
        if role not in link.planes:
            return self._split_fragments(plan, role, grid, origin)
        planes = self._registers(plan, role, grid)
        for plane, fragments in enumerate(planes):
            tile = Matrix.whole(*self._planes[link.planes[role]], plane)
            self.g.load(fragments, tile.window(origin, fragments.shape))
        return planes

    def _split_fragments(self, plan: Plan, role: str, grid: tuple[int, int], origin: Pair) -> Sequence[Fragments]:
        planes = self._registers(plan, role, grid)
        load_operand(self.g, planes, plan.window(role, origin, planes[0].shape), plan.tiling.instruction.components)
        return planes

    def _registers(self, plan: Plan, role: str, grid: tuple[int, int]) -> list[Fragments]:
        count = plan.tiling.planes["AB".index(role)]
        return planes_of(self.g.fragments(f"{role.lower()}_fragments", plan.tiling.instruction, role, grid, count))

    def _fill_planes(self, plan: Plan, planes: Planes) -> None:
        """The waves deal out its wave tiles, each one instruction deep."""
        g, tiling, role = self.g, plan.tiling, planes.role
        steps, side = plan.space.k_blocks, "AB".index(role)
        with g.loop("piece", self._wave, plan.space.grid[side] * steps, self.waves, unroll=1) as piece:
            start, depth = tiling.wave_shape[side] * int_floor(piece, steps), tiling.instruction.k * CMod(piece, steps)
            origin = (start, depth) if role == "A" else (depth, start)
            for plane, fragments in enumerate(self._split_fragments(plan, role, tiling.fragment_grid(role), origin)):
                tile = Matrix.whole(*self._planes[planes], plane)
                g.store(f"prepare_{role}", fragments, tile.window(origin, fragments.shape))

    # ---- containers

    def _container(self, slot: Slot) -> Container:
        """Its two last dimensions have no stride: they count along a side that is broadcast or folded."""
        copies = 1 if slot.is_common else self._layout.teams
        shape, strides = (copies, *slot.shape, _ANY_SIDE, _ANY_SIDE), (slot.size, *slot.strides, 0, 0)
        return self.g.shared("slot", slot.dtype, shape, strides=strides, total_size=copies * slot.size)

    def _tiles(self, planes: Planes) -> Container:
        dtype, axis = planes.instruction.element_type(planes.role), K_AXES[planes.role]
        swizzle = swizzle_for(planes.shape[1 + axis] * dtype.bytes)
        return self.g.shared_tiles("planes", dtype, axis, planes.shape, swizzle)

    def _start(self, slot: Slot) -> tuple[sympy.Expr, ...]:
        return tuple(map(exact, (0 if slot.is_common else self.team, *[0] * (len(slot.shape) + 2))))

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
        work, operands = link.work, dict[str, Any](link.work.tensors)
        m, n, k = ({index: work.extents[index] for index in side} for side in link.sides)
        sides = {"a": (m, k), "b": (k, n), None: (m, n)}
        for role, slot in link.slots.items():
            operands[role] = self._matrix(slot, work.tensors[role], sides[factor_of(role)])

        def placed(program: Elementwise, factor: str | None) -> Elementwise:
            along = (
                item for name, own in zip(AXES, sides[factor], strict=True) for item in places_along(name, own).items()
            )
            return program.substituted(self._positions | {position(index).name: place for index, place in along})

        fields: dict[str, Any] = {role: operands.get(role) for role in ("a", "b", "y", "addend")}
        for role, prologue in zip("ab", work.prologues, strict=True):
            if prologue:
                program = placed(prologue.with_operands(role, operands).program, role)
                fields[role] = Computed.over(fields[role], Prologue(program, prologue.result))
        fields["epilogue"] = work.epilogue and placed(work.epilogue.with_operands(operands), None)
        fields |= {name: getattr(work, name) for name in ("alpha", "beta", "conjugated", "scales")}
        return Plan(Product(work.label, **fields), link.tiling, self.g.arch)

    def _matrix(self, slot: Slot, tensor: Tensor, sides: tuple[dict[str, sympy.Expr], ...]) -> Matrix:
        """Each side is its indices with their extents."""
        own = self._chain.inner_indices(tensor)
        strides, axes, folds = dict(zip(own, slot.strides, strict=True)), [], []
        for number, side in enumerate(sides):
            is_dimension = len(side) == 1 and side.keys() <= strides.keys()
            axes.append(1 + (own.index(next(iter(side))) if is_dimension else len(own) + number))
            is_folded = len(side) > 1 and not strides.keys().isdisjoint(side)
            folds.append(
                coalesced((extent, strides.get(index, 0)) for index, extent in side.items()) if is_folded else ()
            )
        (rows, columns), one = (sympy.Mul(*side.values()) for side in sides), sympy.S.One
        layout = (axes[0], axes[1]), (rows, columns), (one, one)
        return Matrix(*self._slots[slot], self._start(slot), *layout, folds=(folds[0], folds[1]))
