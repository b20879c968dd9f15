"""An operand's way to shared memory through registers, for one that cp.async cannot copy as it lies."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from dace.symbolic import CMod, int_floor

from sdfg_mma.arch.instructions import WARP, streaming
from sdfg_mma.arch.swizzle import VECTOR_BYTES
from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.pipelines.prologue import prepare_planes
from sdfg_mma.expansions.pipelines.staging import Operand
from sdfg_mma.graph.extents import Extent
from sdfg_mma.product.matrix import Matrix, Pair


class Relay:
    """Each lane holds 16 bytes of each plane along K, and neighbouring lanes load neighbours in memory."""

    def __init__(self, g: DeviceBuilder, operand: Operand, wave: Extent, waves: int, components: int) -> None:
        self._g, self._components, self._in_vectors = g, components, operand.in_vectors
        role, source, width = operand.name[0], operand.source, VECTOR_BYTES // operand.dtype.bytes
        along_k = source.layout.contiguous_axis == operand.k_axis or operand.shape[1 - operand.k_axis] % WARP
        record = streaming(operand.dtype, role, "k", width, math.gcd(operand.k_depth // width, WARP) if along_k else 1)
        down, across = (n // own for n, own in zip(operand.shape, record.layout(role).shape, strict=True))
        waves_down = math.gcd(down, waves)
        waves_across = math.gcd(across, waves // waves_down)
        grid = down // waves_down, across // waves_across
        self._values = g.fragments("fetched", record, role, grid, dtype=source.dtype)
        self._planes = [g.fragments("relayed", record, role, grid) for _ in range(operand.planes)]
        rows, columns = self._values.shape
        self._offset = rows * CMod(wave, waves_down), columns * int_floor(wave, waves_down)
        self._takes_part = waves_down * waves_across == waves or wave < waves_down * waves_across
        self._extents: tuple[Extent, ...] = ()

    def fetch(self, source: Matrix, origin: Pair, clips: tuple[bool, bool]) -> None:
        window = source.window((origin[0] + self._offset[0], origin[1] + self._offset[1]), self._values.shape, clips)
        self._extents = window.shape if any(clips) and 0 in source.strides else ()  # such a load masks nothing
        with self._own_part():
            self._g.load(self._values, window, as_stored=True, in_vectors=self._in_vectors and not any(clips))

    def deposit(self, tiles: Sequence[Matrix]) -> None:
        """What was fetched last goes into the tile of each plane."""
        with self._own_part():
            prepare_planes(self._g, self._values, self._planes, self._components, self._extents)
            for fragments, tile in zip(self._planes, tiles, strict=True):
                self._g.store("deposit", fragments, tile.window(self._offset, fragments.shape), in_vectors=True)

    @contextlib.contextmanager
    def _own_part(self) -> Iterator[None]:
        with self._g.branch("relays", self._takes_part):
            yield
