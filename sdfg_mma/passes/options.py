"""The choices that every route to an expansion shares."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import dace

from sdfg_mma.arch.gpus import ArchLike, GpuArch, get_arch
from sdfg_mma.arch.instructions import scalar
from sdfg_mma.arch.integers import positive_integer, positive_integers
from sdfg_mma.arch.residues import RESIDUE_TYPES
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.arch.types import component_type
from sdfg_mma.errors import MmaError
from sdfg_mma.planning.residues import METHODS
from sdfg_mma.planning.tilings import Constraints
from sdfg_mma.planning.winners import Winners


@dataclass(frozen=True, kw_only=True)
class Options(Constraints):
    """See docs/api.md. What is wrong whatever the graph is refused here."""

    arch: GpuArch
    tiling: MmaTiling | None = None
    k_block_multiple: int = 1
    fuse: bool = True
    reassociate: bool = False
    float32_method: str = "auto"
    float64_method: str = "auto"
    workspace_limit: int = 4 * 10**9
    winners: Winners = dataclasses.field(default_factory=dict)  # set by `compile`, which knows the card
    wide: bool = False  # set by `compile`: whether DaCe's own kernels count in 64 bits
    large: bool | None = None  # set by `compile`: whether products of symbolic size get the kernels of residues

    @classmethod
    def names(cls) -> list[str]:
        """Of those that users pass."""
        return [field.name for field in dataclasses.fields(cls) if field.name not in ("winners", "wide", "large")]

    @classmethod
    def parse(cls, arch: ArchLike = None, **options: Any) -> "Options":
        known = cls.names()
        if unknown := sorted(options.keys() - set(known)):
            raise MmaError(f"There is no option {unknown[0]!r}: use {', '.join(known)}.")
        for name, count in (("block_size_hint", 3), ("wave_tile_hint", 2)):
            if options.get(name) is not None:
                options[name] = positive_integers(name, options[name], count)
        return cls(arch=get_arch(arch), **options)

    def __post_init__(self) -> None:
        positive_integer("k_block_multiple", self.k_block_multiple)
        positive_integer("workspace_limit", self.workspace_limit)
        super().__post_init__()
        for name in ("float32_method", "float64_method"):
            if (method := getattr(self, name)) not in METHODS:
                raise MmaError(f"{name} is {method!r}: use one of {', '.join(map(repr, METHODS))}.")
            if method == "int8" and self.prescribes_tiling:
                raise MmaError(f'{name}="int8" chooses its own tilings: drop it, or the tiling, hints and padding.')
        if self.tiling is not None:
            if not isinstance(self.tiling, MmaTiling):
                raise MmaError(f"tiling is {self.tiling!r}: pass an MmaTiling, or None.")
            if self.has_hints:
                raise MmaError("A tiling leaves nothing for block_size_hint or wave_tile_hint to decide: drop one.")
            self.tiling.check(self.arch)
        elif self.has_hints:
            self._check_hints()

    @property
    def prescribes_tiling(self) -> bool:
        return self.tiling is not None or self.has_hints or self.k_block_multiple > 1

    def method_for(self, sums: dace.typeclass) -> str:
        """TF32 is faster than residues."""
        if sums not in RESIDUE_TYPES or self.prescribes_tiling:
            return "native"
        if component_type(sums) == dace.float64:
            return self.float64_method
        return "native" if (self.float32_method, self.precision) == ("auto", "fast") else self.float32_method

    def _check_hints(self) -> None:
        """Some instruction must be able to honour them."""
        known = [*self.arch.instructions, scalar(dace.float32)]
        chosen = [one for one in known if self.block_size_hint in (None, one.shape)]
        if not chosen:
            shapes = ", ".join(dict.fromkeys(str(one.shape) for one in known))
            raise MmaError(f"{self.arch} has no instruction of shape {self.block_size_hint}: use {shapes}.")
        refusals = []
        for instruction in chosen:
            try:
                return MmaTiling(instruction=instruction, wave_tile=self.wave_tile_hint or (1, 1)).check(self.arch)
            except MmaError as refusal:
                refusals.append(refusal)
        raise MmaError(f"No tiling honours wave_tile_hint={self.wave_tile_hint}: change or drop it. {refusals[-1]}")
