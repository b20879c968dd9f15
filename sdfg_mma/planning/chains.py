"""Where the operands of a chain lie in shared memory, and how its products are tiled."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import dace

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import K_AXES, MmaInstruction
from sdfg_mma.arch.integers import round_up
from sdfg_mma.arch.swizzle import SECTOR_BYTES, TILE_ALIGNMENT, VECTOR_BYTES, WIDEST_SWIZZLE
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.chain import Chain
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.tensor import Tensor

LONGEST_SIDE = 128
_WAVES, _FEWEST_TEAMS, _TEAM_WAVES = 12, 4, 4
_MOST_RESIDENT = 4  # blocks on an SM
_MOST_SUMS, _MOST_OPERAND_BYTES = 32, 96  # that a thread holds
_RAW_COST = 8  # of loading and converting one value, where ldmatrix brings it for 1


@dataclass(frozen=True, eq=False)
class Slot:
    """Shared memory for an operand of up to two dimensions: one for each team, unless it is common to all elements."""

    dtype: dace.typeclass
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_common: bool

    @property
    def size(self) -> int:
        """In elements, and whole vectors."""
        unit = VECTOR_BYTES // self.dtype.bytes
        return round_up(_span(self.shape, self.strides), unit)


@dataclass(frozen=True)
class Planes:
    """A common operand as an instruction wants it: split, padded with zeros, and contiguous along K."""

    source: Slot
    k_dimension: int | None  # of the source; links that sum over different ones cannot share the planes
    role: str
    instruction: MmaInstruction
    shape: tuple[int, int, int]  # planes, rows and columns

    @property
    def bytes(self) -> int:
        return round_up(math.prod(self.shape) * self.instruction.input_type.bytes, TILE_ALIGNMENT)


@dataclass(frozen=True)
class Link:
    work: Contraction
    sides: tuple[str | None, str | None, str | None]  # the indices that are M, N and K
    slots: dict[str, Slot]  # by role
    tiling: MmaTiling
    planes: dict[str, Planes]  # for A or B

    @property
    def extents(self) -> tuple[int, ...]:
        return _extents(self.work, self.sides)


@dataclass(frozen=True)
class ChainPlan:
    """A team works on one element at a time. It is a wave, or the whole block where elements are large."""

    links: list[Link]
    loads: list[tuple[Tensor, Slot]]
    stores: list[tuple[Tensor, Slot]]
    teams: int
    team_waves: int

    @property
    def slots(self) -> list[Slot]:
        return list(dict.fromkeys(slot for link in self.links for slot in link.slots.values()))

    @property
    def planes(self) -> list[Planes]:
        return list(dict.fromkeys(planes for link in self.links for planes in link.planes.values()))

    @property
    def shared_bytes(self) -> int:
        slots = sum(slot.size * slot.dtype.bytes * (1 if slot.is_common else self.teams) for slot in self.slots)
        return slots + sum(planes.bytes for planes in self.planes)

    def resident_blocks(self, arch: GpuArch) -> int:
        return min(_MOST_RESIDENT, arch.shared_bytes // self.shared_bytes)


def plan_chain(arch: GpuArch, chain: Chain, precision: str) -> ChainPlan:
    """Raises UnsupportedProduct, with the cause, unless the chain can be one kernel."""
    _check_small(chain)
    loads = [(tensor, _slot_for(chain, tensor)) for tensor in chain.inputs if _is_staged(chain, tensor)]
    current, links = {chain.key(tensor): slot for tensor, slot in loads}, list[Link]()
    for number, work in enumerate(chain.links):
        slots = {role: current[chain.key(one)] for role, one in work.sources.items() if chain.key(one) in current}
        needed = [*chain.outputs, *(one for later in chain.links[number:] for one in later.sources.values())]
        alive = {current.get(chain.key(tensor)) for tensor in needed}
        for role, result in work.tensors.items():
            if role not in work.sources:
                known = (slot for link in links for slot in link.slots.values())
                free = [slot for slot in known if slot not in alive and slot not in slots.values()]
                slots[role] = current[chain.key(result)] = _result_slot(chain, work, result, slots, free)
        links.append(_link(arch, chain, work, slots, precision))
    plan = ChainPlan(links, loads, [(tensor, current[chain.key(tensor)]) for tensor in chain.outputs], 1, _TEAM_WAVES)
    if plan.shared_bytes > arch.shared_bytes:
        raise UnsupportedProduct(
            f"it needs {plan.shared_bytes} bytes of shared memory, and {arch} has {arch.shared_bytes}"
        )
    by_waves = (dataclasses.replace(plan, teams=n, team_waves=1) for n in range(_WAVES, _FEWEST_TEAMS - 1, -1))
    return next((one for one in by_waves if one.shared_bytes <= arch.shared_bytes), plan)


def moves_as_span(chain: Chain, tensor: Tensor, slot: Slot, *, gaps: bool) -> bool:
    """Gaps may be read, but never written."""
    alike = slot.strides == tuple(tensor.stride(index) for index in chain.inner_indices(tensor))
    return alike and (gaps or _span(slot.shape, slot.strides) == math.prod(slot.shape))


def _check_small(chain: Chain) -> None:
    if any(triangle for link in chain.links for triangle in link.triangles):
        raise UnsupportedProduct("it holds a triangular or symmetric matrix")
    for tensor in (tensor for link in chain.links for tensor in link.tensors.values()):
        extents = [tensor.extent(index) for index in chain.inner_indices(tensor)]
        if not all(extent.is_number and extent > 0 for extent in extents):
            raise UnsupportedProduct("its matrices have no constant size")
        if max(extents, default=1) > LONGEST_SIDE:
            raise UnsupportedProduct(f"a matrix with a side of {max(extents)} is too large for shared memory")
        if len(extents) > min(2, len(set(chain.inner_indices(tensor)))):
            raise UnsupportedProduct(f"an element of {tensor.name} is no matrix")
    for link in chain.links:
        for tensor in link.tensors.values():
            if any(tensor.extent(index) != link.extents[index] for index in chain.inner_indices(tensor)):
                raise UnsupportedProduct("its operands' extents differ")


def _is_staged(chain: Chain, tensor: Tensor) -> bool:
    in_links = any(chain.key(one) == chain.key(tensor) for link in chain.links for one in link.sources.values())
    return in_links and not tensor.is_by_value


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def _slot_for(chain: Chain, tensor: Tensor) -> Slot:
    """Laid out as in global memory if one span is cheaper than its lines, since it fetches the same sectors."""
    indices, element = chain.inner_indices(tensor), tensor.dtype.bytes
    shape, strides = tuple(int(tensor.extent(i)) for i in indices), tuple(tensor.stride(i) for i in indices)
    is_free = tensor.name in chain.temporaries or chain.is_common(tensor)  # then only banks matter
    if not is_free and all(stride.is_number and stride > 0 for stride in strides):
        own = tuple(map(int, strides))
        lines = math.prod(extent for extent, stride in zip(shape, own, strict=True) if stride != 1)
        gaps = _span(shape, own) - math.prod(shape)
        if 0 <= gaps <= math.prod(shape) and gaps * element <= (lines - 1) * SECTOR_BYTES:
            return Slot(tensor.dtype, shape, own, is_common=False)
    if len(shape) < 2:
        return Slot(tensor.dtype, shape, (1,) * len(shape), chain.is_common(tensor))
    fast = _summed_dimension(chain, tensor)
    pitch = _pitch(shape[fast], element)
    return Slot(tensor.dtype, shape, (pitch, 1) if fast else (1, pitch), chain.is_common(tensor))


def _summed_dimension(chain: Chain, tensor: Tensor) -> int:
    """The one that its first product sums over, else the last. Fragments run along it."""
    for link in chain.links:
        for factor in (one for one in (link.a, link.b) if chain.key(one) == chain.key(tensor)):
            return int(chain.inner_indices(factor)[0] in link.y.indices)
    return 1


def _pitch(length: int, element_bytes: int) -> int:
    """An odd number of the pieces that four lanes read from a line, so that lines read together share no bank."""
    piece = max(1, 4 * max(REGISTER_BYTES, element_bytes) // element_bytes)
    return piece * (-(-length // piece) | 1)


def _result_slot(chain: Chain, work: Contraction, result: Tensor, slots: dict[str, Slot], free: list[Slot]) -> Slot:
    """Its own if it is updated in place, else one whose values nothing needs any more, else a new one."""
    readers = {role: one for role, one in work.sources.items() if chain.key(one) == chain.key(result)}
    if readers and all(role not in ("a", "b") and one.indices == result.indices for role, one in readers.items()):
        return slots[next(iter(readers))]
    wanted = _slot_for(chain, result)
    fitting = (slot for slot in free if (slot.dtype, slot.shape, slot.is_common) == (wanted.dtype, wanted.shape, False))
    return next(fitting, wanted)


def _extents(work: Contraction, sides: tuple[str | None, ...]) -> tuple[int, ...]:
    return tuple(int(work.extents[index]) if index else 1 for index in sides)


def _link(arch: GpuArch, chain: Chain, work: Contraction, slots: dict[str, Slot], precision: str) -> Link:
    a, b, y = (set(chain.inner_indices(tensor)) for tensor in (work.a, work.b, work.y))
    groups = (a & y) - b, (b & y) - a, (a & b) - y
    if any(len(group) > 1 for group in groups) or set().union(*groups) != a | b | y or not {"a", "b"} <= slots.keys():
        raise UnsupportedProduct(f"{work.label} is no plain matrix product in each element")
    m, n, k = (next(iter(group), None) for group in groups)
    (rows, columns, depth), arithmetic = _extents(work, (m, n, k)), Arithmetic.of(work)
    instruction = next(one for one in arithmetic.instructions(arch, precision) if not one.is_asynchronous)
    prepared = [role for role in "AB" if slots[role.lower()].is_common and _has_ldmatrix(instruction, role)]
    tiling = _tiling(arithmetic.fitted(MmaTiling(instruction=instruction)), (rows, columns), prepared)

    line_bytes = round_up(depth, instruction.k) * instruction.input_type.bytes
    line = min(1 << (line_bytes - 1).bit_length(), round_up(line_bytes, WIDEST_SWIZZLE)) // instruction.input_type.bytes
    planes = {}
    for role in prepared:
        side, indices = "AB".index(role), chain.inner_indices(work.tensors[role.lower()])
        lines = round_up((rows, columns)[side], tiling.wave_shape[side])
        shape = (tiling.planes[side], lines, line) if role == "A" else (tiling.planes[side], line, lines)
        planes[role] = Planes(slots[role.lower()], indices.index(k) if k else None, role, instruction, shape)
    return Link(work, (m, n, k), slots, tiling, planes)


def _has_ldmatrix(instruction: MmaInstruction, role: str) -> bool:
    fits = instruction.tensor_cores and instruction.input_type.bytes <= REGISTER_BYTES
    return fits and instruction.layout(role).matrix_moves(K_AXES[role], instruction.input_type.bytes) is not None


def _tiling(unit: MmaTiling, shape: tuple[int, int], prepared: list[str]) -> MmaTiling:
    """The wave tile that fits the registers and spends least on loading and multiplying."""
    instruction = unit.instruction
    grid = [-(-extent // side) for extent, side in zip(shape, unit.wave_shape, strict=True)]
    values = [instruction.layout(role).values * planes for role, planes in zip("AB", unit.planes, strict=True)]

    def fits(down: int, across: int) -> bool:
        held = min((down, values[0]), (across, values[1]))
        operand_bytes = math.prod(held) * instruction.input_type.bytes
        return down * across * instruction.y.values <= _MOST_SUMS and operand_bytes <= _MOST_OPERAND_BYTES

    def cost(tile: tuple[int, int]) -> int:
        loads = sum(n * own * (1 if r in prepared else _RAW_COST) for r, n, own in zip("AB", tile, values, strict=True))
        tiles = math.prod(-(-whole // part) for whole, part in zip(grid, tile, strict=True))
        return tiles * (loads + math.prod(tile) * len(unit.terms) * _RAW_COST)

    tiles = itertools.product(range(1, grid[0] + 1), range(1, grid[1] + 1))
    return dataclasses.replace(unit, wave_tile=min((tile for tile in tiles if fits(*tile)), key=cost, default=(1, 1)))
