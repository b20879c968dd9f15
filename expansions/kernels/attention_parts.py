"""What the kernels of attention share."""

from dataclasses import dataclass

from sdfg_mma.arch.swizzle import swizzle_for
from sdfg_mma.expansions.builder.host import HostBuilder
from sdfg_mma.expansions.builder.kernel import KernelBuilder
from sdfg_mma.expansions.epilogue.split_keys import KeySlices
from sdfg_mma.expansions.pipelines.staging import Operand
from sdfg_mma.expansions.schedulers.queries import QueryScheduler, Skipping
from sdfg_mma.expansions.schedulers.work import WorkTile
from sdfg_mma.graph.extents import Extent, provably_multiple
from sdfg_mma.planning.attention import STAGES, AttentionPlan, Tiles
from sdfg_mma.product.attention import Attention
from sdfg_mma.product.matrix import Matrix


@dataclass(frozen=True)
class AttentionJob:
    """One kernel, and what the host has prepared for it."""

    plan: AttentionPlan
    tiles: Tiles
    slices: KeySlices | None
    skipping: Skipping | None

    @property
    def attention(self) -> Attention:
        return self.plan.attention

    def new_kernel(self, host: HostBuilder) -> KernelBuilder:
        name = f"attention_{self.tiles.scores.main_loop}_{self.tiles.queries}x{self.tiles.keys}"
        return KernelBuilder(host, name, self.plan.arch, self.tiles.scores.instruction)

    def scheduler(self, host: HostBuilder, *, persistent: bool = False) -> QueryScheduler:
        slices = self.slices.count if self.slices else 1
        return QueryScheduler(host, self.attention, self.tiles, slices, self.skipping, persistent=persistent)

    def keys_left(self, key: Extent) -> Extent | None:
        """From the start of a block that may be the last; None if that is whole too."""
        count = self.attention.key_count
        return None if provably_multiple(count, self.tiles.keys) else count - key

    def staged_operands(self) -> list[Operand]:
        """Q, K and V. The K block of Q is all its depth, and that of the others a block of keys."""
        tiles, (queries, keys, values) = self.tiles, self.attention.factors
        return [
            _operand("Q", queries, (1, tiles.queries, tiles.depth), 1),
            _operand("K", keys, (STAGES, tiles.depth, tiles.keys), 1),
            _operand("V", values, (STAGES, tiles.keys, tiles.columns), 0),
        ]

    def queries_of(self, work: WorkTile) -> WorkTile:
        """As a pipeline takes them."""
        return WorkTile(row=work.row, column=0, clips=work.clips, k_blocks=(0, 1), k_elements=(0, self.attention.depth))

    def keys_of(self, work: WorkTile) -> WorkTile:
        return WorkTile(row=0, column=0, clips=work.clips, k_blocks=work.k_blocks, k_elements=work.k_elements)


def _operand(name: str, source: Matrix, shape: tuple[int, int, int], k_axis: int) -> Operand:
    axis = source.layout.contiguous_axis
    rows, columns = (own != size for own, size in zip(source.shape, shape[1:], strict=True))
    return Operand(
        name=name,
        source=source,
        planes=1,
        dtype=source.dtype,
        axis=axis,
        k_axis=k_axis,
        clips=(rows, columns),
        buffer_shape=shape,
        swizzle=swizzle_for(shape[1 + axis] * source.dtype.bytes),
    )
