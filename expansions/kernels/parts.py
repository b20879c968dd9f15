"""Picking a plan's scheduler, operands and epilogue, and the consumer's loop that joins them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import dace

from sdfg_mma.arch.fragment_layout import REGISTER_BYTES
from sdfg_mma.arch.instructions import K_AXES, Place
from sdfg_mma.arch.swizzle import INTERLEAVED_DEPTH, VECTOR_BYTES, WIDEST_SWIZZLE, swizzle_for
from sdfg_mma.expansions.accumulators.base import Accumulator
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.base import Epilogue
from sdfg_mma.expansions.epilogue.finishing import Finisher
from sdfg_mma.expansions.epilogue.half import halved
from sdfg_mma.expansions.epilogue.split_k import Slices, StoreSlice
from sdfg_mma.expansions.epilogue.stores import DirectStore, StagedStore, Subtile
from sdfg_mma.expansions.pipelines.stage import Pipeline
from sdfg_mma.expansions.pipelines.staging import Operand
from sdfg_mma.expansions.pipelines.tma import share_shape
from sdfg_mma.expansions.schedulers.cells import Cells, CellScheduler
from sdfg_mma.expansions.schedulers.grouped import GroupedScheduler, PickingScheduler
from sdfg_mma.expansions.schedulers.half import HalfScheduler
from sdfg_mma.expansions.schedulers.raster import RasterScheduler
from sdfg_mma.expansions.schedulers.split_k import SplitKScheduler
from sdfg_mma.expansions.schedulers.terms import terms_of
from sdfg_mma.expansions.schedulers.triangular import TriangularScheduler
from sdfg_mma.expansions.schedulers.work import Scheduler, WorkTile
from sdfg_mma.graph.extents import Extent
from sdfg_mma.planning.gathering import Fetch
from sdfg_mma.planning.plan import Plan
from sdfg_mma.product.forms import triangle_of
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.related import Relation, numbered

_QUAD = 4  # lanes that hold neighbours along K


@dataclass(frozen=True)
class Workspace:
    """What the host has prepared for a kernel."""

    sources: dict[str, Matrix] = field(default_factory=dict)  # that a staged loop reads in place of A and B
    slices: Slices | None = None  # if this kernel may be given only a slice of K
    fault_flag: dace.Memlet | None = None  # if integer arrays are read
    fetches: dict[str, Fetch] = field(default_factory=dict)  # if the loop gathers
    cells: Cells | None = None  # if the kernel computes only some

    def transposed(self) -> "Workspace":
        other = {"A": "B", "B": "A"}
        sources = {other[name[0]] + name[1:]: source.transposed() for name, source in self.sources.items()}
        return Workspace(sources, self.slices and self.slices.transposed(), self.fault_flag)


class Share(NamedTuple):
    """A product with tiles of its own, among those of one kernel."""

    plan: Plan
    workspace: Workspace
    scheduler: Scheduler


def shares_of(plan: Plan, workspace: Workspace, *, persistent: bool = False) -> list[Share]:
    if plan.product.relation is not Relation.BESIDE:
        return [Share(plan, workspace, scheduler_for(plan, workspace, persistent=persistent))]
    shares: list[Share] = []
    for member in plan.members:
        own = dataclasses.replace(workspace, slices=workspace.slices and workspace.slices.members[member.number])
        shares.append(Share(member, own, scheduler_for(member, own, persistent=persistent, after=clusters_of(shares))))
    return shares


def clusters_of(shares: Sequence[Share]) -> Extent:
    return sum(share.scheduler.clusters for share in shares)


def compute_tile(
    g: DeviceBuilder,
    plan: Plan,
    work: WorkTile,
    pipeline_for: Callable[[Plan], Pipeline],
    accumulator: Accumulator,
    epilogue: Epilogue,
) -> None:
    accumulator.clear()
    for term, within, rescale in terms_of(g, plan, work):
        for stage in pipeline_for(term).consume(within):
            accumulator.multiply(stage)
        g.scale("rescale", accumulator.result().fragments, rescale)
    epilogue.store(accumulator.result(), work)


def new_kernel(host: HostBuilder, plan: Plan, name: str = "") -> KernelBuilder:
    name = name or "{}_{}x{}".format(plan.tiling.main_loop, *plan.tiling.block_shape)
    return KernelBuilder(host, name, plan.arch, plan.tiling.instruction)


def scheduler_for(
    plan: Plan, workspace: Workspace, *, persistent: bool = False, after: Extent | None = None
) -> Scheduler:
    product, space, flag = plan.product, plan.space, workspace.fault_flag
    if product.groups:
        return GroupedScheduler(space, product.groups, flag)
    whole = (HalfScheduler if space.half else RasterScheduler)(space, persistent=persistent, after=after)
    if (axis := product.sloped_axis) is not None and (triangle := triangle_of(product.operand("AB"[axis]))):
        whole = TriangularScheduler(space, axis, grows=triangle.lower == (axis == 0), persistent=persistent)
    scheduler: Scheduler = whole
    if workspace.slices or space.cluster_k > 1:
        scheduler = SplitKScheduler(whole, workspace.slices.count if workspace.slices else 1)
    if workspace.cells:
        scheduler = CellScheduler(scheduler, workspace.cells)
    return PickingScheduler(scheduler, product.picks, flag) if product.picks else scheduler


def finisher_for(g: DeviceBuilder, plan: Plan) -> Finisher:
    tiling, instruction = plan.tiling, plan.tiling.instruction
    values = math.prod(tiling.fragment_grid("Y")) * instruction.y.values
    held = tiling.factors * values * instruction.accumulator_type.bytes // REGISTER_BYTES
    return Finisher(g, plan.product, tiling.register_budget(plan.arch) - held)


def store_directly(g: DeviceBuilder, plan: Plan) -> Epilogue:
    return halved(finisher := finisher_for(g, plan), DirectStore(finisher))


def store_by_threads(g: DeviceBuilder, plan: Plan, wave: Extent) -> Epilogue:
    """For a staged loop: through shared memory, unless its lines would be too short."""
    finisher, subtile = finisher_for(g, plan), Subtile.of(plan.tiling, plan.product)
    store = StagedStore(finisher, plan.tiling, subtile, wave) if subtile else DirectStore(finisher, wide=True)
    return halved(finisher, store)


def or_slice(g: DeviceBuilder, workspace: Workspace, result_store: Callable[[], Epilogue]) -> Epilogue:
    """Stores a slice's sums where K is split. The result's store is made only if some call may leave K whole."""
    if (slices := workspace.slices) is None:
        return result_store()
    return StoreSlice(g, slices, None if slices.are_always_used else result_store())


def staged_operands(plan: Plan, workspace: Workspace) -> list[Operand]:
    sources = (workspace.sources[numbered(name, plan.number)] for name in plan.operand_names)
    return [
        staged_operand(plan, source, name, workspace.fetches.get(name, Fetch.ASYNC))
        for name, source in zip(plan.operand_names, sources, strict=True)
    ]


def staged_operand(plan: Plan, source: Matrix, name: str, fetch: Fetch = Fetch.ASYNC) -> Operand:
    """A factor, laid out in shared memory so that the instruction's loads meet no bank conflict."""
    tiling, instruction, role = plan.tiling, plan.tiling.instruction, name[0]
    k_axis, axis, dtype = K_AXES[role], source.layout.contiguous_axis, source.dtype
    if fetch != Fetch.ASYNC:
        axis, dtype = k_axis, instruction.element_type(role)
    element = dtype.bytes
    buffer = tiling.shared_memory[role]
    width = share_shape((buffer.shape[1], buffer.shape[2]), k_axis, sharers=tiling.cluster[k_axis])[axis]
    is_read_in_place = instruction.place(role) == Place.SHARED_MEMORY
    if is_read_in_place and axis != k_axis:
        width = math.gcd(width, instruction.shape[axis])  # a descriptor starts at a panel
    by_elements = instruction.tensor_cores and not (
        is_read_in_place or instruction.layout(role).matrix_moves(axis, element)
    )
    by_tma = bool(tiling.loop.producer_threads)  # which knows only atoms of 16 bytes
    wide_atom = max(2 * VECTOR_BYTES, _QUAD * element if axis == k_axis else 0)
    atom = wide_atom if by_elements and not by_tma else VECTOR_BYTES
    if not instruction.tensor_cores and axis != k_axis:  # all lanes read one line, which needs no permutation
        atom = WIDEST_SWIZZLE
    return Operand(
        name=name,
        source=source,
        planes=tiling.planes["AB".index(role)],
        dtype=dtype,
        axis=axis,
        k_axis=k_axis,
        clips=plan.space.clips(role),
        buffer_shape=buffer.shape,
        swizzle=swizzle_for(width * element),
        atom=atom,
        interleaved=by_tma and source.dtype == dace.float64 and tiling.k_depth % INTERLEAVED_DEPTH == 0,
        is_relayed=fetch != Fetch.ASYNC,
        in_vectors=fetch != Fetch.ELEMENTS,
    )
