"""What a consumer asks of an epilogue."""

from sdfg_mma.expansions.accumulators.base import WaveTile
from sdfg_mma.expansions.schedulers.work import WorkTile


class Epilogue:
    then: "Epilogue | None" = None  # the next step, unless this one stores

    def store(self, tile: WaveTile, work: WorkTile) -> None:
        raise NotImplementedError

    def drain(self) -> None:
        """After the last tile."""
        if self.then:
            self.then.drain()
