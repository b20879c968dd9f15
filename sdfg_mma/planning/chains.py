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
from sdfg_mma.product.contraction import Contraction, factor_of
from sdfg_mma.product.tensor import Tensor

LONGEST_SIDE = 128
_WAVES, _FEWEST_TEAMS, _TEAM_WAVES = 12, 4, 4
_MOST_RESIDENT = 4  # blocks on an SM
_MOST_SUMS, _MOST_OPERAND_BYTES = 32, 96  # that a thread holds
_RAW_COST = 8  # of loading and converting one value, where ldmatrix brings it for 1


@dataclass(frozen=True, eq=False)
class Slot:
    """Shared memory for an operand: one for each team, unless it is common to all elements."""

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
    dimensions: tuple[tuple[int, ...], ...]  # of the source, in its side and in K. Only equal ones share the planes
    role: str
    instruction: MmaInstruction
    shape: tuple[int, int, int]  # planes, rows and columns

    @property
    def bytes(self) -> int:
        return round_up(math.prod(self.shape) * self.instruction.input_type.bytes, TILE_ALIGNMENT)


@dataclass(frozen=True)
class Link:
    work: Contraction
    sides: tuple[list[str], ...]  # the indices of M, of N and of K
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
    # What the next pass reads again stays where it is.
    lasting = [tensor for tensor, _ in loads if chain.controls and not chain.changes_with_passes(tensor)]
    for number, work in enumerate(_oriented(chain, link) for link in chain.links):
        slots = {role: current[chain.key(one)] for role, one in work.sources.items() if chain.key(one) in current}
        needed = [*lasting, *chain.outputs, *(one for later in chain.links[number:] for one in later.sources.values())]
        alive = {current.get(chain.key(tensor)) for tensor in needed}
        for role, result in work.tensors.items():
            if role not in work.sources:
                known = (slot for link in links for slot in link.slots.values())
                free = [slot for slot in known if slot not in alive and slot not in slots.values()]
                slots[role] = _result_slot(chain, work, result, slots, free)
                if chain.controls and result.name not in chain.temporaries:
                    slots[role] = _lasting_slot(current[chain.key(result)], slots, role)
                current[chain.key(result)] = slots[role]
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
    if any(form for link in chain.links for form in (*link.triangles, link.half, link.related)):
        raise UnsupportedProduct("it holds a triangular or symmetric matrix")
    for tensor in (tensor for link in chain.links for tensor in link.tensors.values()):
        extents = [tensor.extent(index) for index in chain.inner_indices(tensor)]
        if not all(extent.is_number and extent > 0 for extent in extents):
            raise UnsupportedProduct("its matrices have no constant size")
        if max(extents, default=1) > LONGEST_SIDE:
            raise UnsupportedProduct(f"a matrix with a side of {max(extents)} is too large for shared memory")
        if tensor.affine or len(extents) > len(set(chain.inner_indices(tensor))):
            raise UnsupportedProduct(f"an element of {tensor.name} is no matrix")
    for link in chain.links:
        for tensor in link.tensors.values():
            if any(tensor.extent(index) != link.extents[index] for index in chain.inner_indices(tensor)):
                raise UnsupportedProduct("its operands' extents differ")


def _is_staged(chain: Chain, tensor: Tensor) -> bool:
    in_links = any(chain.key(one) == chain.key(tensor) for link in chain.links for one in link.tensors.values())
    return in_links and not tensor.is_by_value


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def _slot_for(chain: Chain, tensor: Tensor) -> Slot:
    """Laid out as in global memory if one span is cheaper than its lines, since it fetches the same sectors."""
    indices, element = chain.inner_indices(tensor), tensor.dtype.bytes
    shape, strides = tuple(int(tensor.extent(i)) for i in indices), tuple(tensor.stride(i) for i in indices)
    is_free = tensor.name in chain.temporaries or chain.is_common(tensor)  # then only banks matter
    if not is_free and len(shape) <= 2 and all(stride.is_number and stride > 0 for stride in strides):
        own = tuple(map(int, strides))
        lines = math.prod(extent for extent, stride in zip(shape, own, strict=True) if stride != 1)
        gaps = _span(shape, own) - math.prod(shape)
        if 0 <= gaps <= math.prod(shape) and gaps * element <= (lines - 1) * SECTOR_BYTES:
            return Slot(tensor.dtype, shape, own, is_common=False)
    if len(shape) < 2:
        return Slot(tensor.dtype, shape, (1,) * len(shape), chain.is_common(tensor))
    if len(shape) > 2:  # products may sum over any dimension
        pitches = itertools.accumulate(shape[:0:-1], lambda inner, extent: _pitch(inner * extent, element), initial=1)
        return Slot(tensor.dtype, shape, tuple(pitches)[::-1], chain.is_common(tensor))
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
    if readers and all(not factor_of(role) and one.indices == result.indices for role, one in readers.items()):
        return slots[next(iter(readers))]
    wanted = _slot_for(chain, result)
    fitting = (slot for slot in free if (slot.dtype, slot.shape, slot.is_common) == (wanted.dtype, wanted.shape, False))
    return next(fitting, wanted)


def _lasting_slot(own: Slot, slots: dict[str, Slot], role: str) -> Slot:
    if slots[role] is not own and own in slots.values():
        raise UnsupportedProduct("a product in its loops overwrites its own factor")
    return own


def _sides(chain: Chain, work: Contraction) -> tuple[list[str], ...]:
    a, b, y = (chain.inner_indices(tensor) for tensor in (work.a, work.b, work.y))
    return tuple(
        [i for i in order if i in one and i not in other] for order, one, other in ((y, a, b), (y, b, a), (a, b, y))
    )


def _oriented(chain: Chain, work: Contraction) -> Contraction:
    """An instruction has more rows than columns, so a side of several indices takes those."""
    rows, columns, _ = _sides(chain, work)
    return work.commuted() if len(columns) > max(1, len(rows)) else work


def _extents(work: Contraction, sides: tuple[list[str], ...]) -> tuple[int, ...]:
    return tuple(math.prod(int(work.extents[index]) for index in side) for side in sides)


def _link(arch: GpuArch, chain: Chain, work: Contraction, slots: dict[str, Slot], precision: str) -> Link:
    m, n, k = _sides(chain, work)
    used = {index for tensor in (work.a, work.b, work.y) for index in chain.inner_indices(tensor)}
    if {*m, *n, *k} != used or not {"a", "b"} <= slots.keys():
        raise UnsupportedProduct(f"{work.label} is no plain matrix product in each element")
    (rows, columns, depth), arithmetic = _extents(work, (m, n, k)), Arithmetic.of(work)
    instruction = next(one for one in arithmetic.instructions(arch, precision) if not one.is_asynchronous)
    common = (role for role, own in zip("AB", work.prologues, strict=True) if slots[role.lower()].is_common and not own)
    prepared = [role for role in common if _has_ldmatrix(instruction, role)]
    tiling = _tiling(arithmetic.fitted(MmaTiling(instruction=instruction)), (rows, columns), prepared)

    line_bytes = round_up(depth, instruction.k) * instruction.input_type.bytes
    line = min(1 << (line_bytes - 1).bit_length(), round_up(line_bytes, WIDEST_SWIZZLE)) // instruction.input_type.bytes
    planes = {}
    for role in prepared:
        side, indices = "AB".index(role), chain.inner_indices(work.tensors[role.lower()])
        lines = round_up((rows, columns)[side], tiling.wave_shape[side])
        shape = (tiling.planes[side], lines, line) if role == "A" else (tiling.planes[side], line, lines)
        dimensions = tuple(tuple(map(indices.index, own)) for own in ((m, n)[side], k))
        planes[role] = Planes(slots[role.lower()], dimensions, role, instruction, shape)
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
