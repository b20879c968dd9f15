"""Filling the cache for a GPU that need not be there."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import dace

from sdfg_mma.arch.gpus import ArchLike
from sdfg_mma.building.build import Build
from sdfg_mma.building.progress import Progress
from sdfg_mma.codegen.kernel_code import KernelCode
from sdfg_mma.emulator import Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.source import Source
from sdfg_mma.graph.collector import collector_paused
from sdfg_mma.passes.options import Options
from sdfg_mma.runtime.emulated_device import EmulatedDevice
from sdfg_mma.runtime.program import wanted_arch
from sdfg_mma.runtime.sizes import ProductSizes
from sdfg_mma.runtime.tuning_file import load_winners, tuned_cards

_ROOM = "make it writable, free some of its disk, or raise SDFG_MMA_CACHE_LIMIT"


def build_ahead(source: Any, arch: ArchLike = None, *, symbols: Any = None, **options: Any) -> list[str]:
    """Builds all that `compile` and its calls could ask for, on any card of `arch`. Returns the kernels' names."""
    names: dict[str, None] = {}
    with Progress(f"Building {getattr(source, 'name', '')}") as progress, collector_paused():
        sdfg = (graph := Source(source, symbols=symbols).graph()).sdfg
        chosen = dataclasses.replace(Options.parse(wanted_arch(sdfg, arch), **options), wide=graph.specialization.wide)
        tuned = filter(None, (load_winners(card, chosen.arch) for card in tuned_cards()))
        for build in (one for own in ({}, *tuned) for one in _builds(sdfg, dataclasses.replace(chosen, winners=own))):
            build.make(progress, functools.partial(_assemble, build), lazy=False)
            names |= dict.fromkeys(build.code(slot).name for slot in range(len(build.recipe.slots)))
            with contextlib.suppress(MmaError):  # not every program runs there
                EmulatedDevice(Emulator()).library_file(build)
            if build.cache.has_dropped:
                raise MmaError(f"The cache {build.cache.folder} cannot keep all of {build.name}: {_ROOM}.")
    return list(names)


def _builds(sdfg: dace.SDFG, options: Options) -> Iterator[Build]:
    """The usual one, and that for calls which are large enough for residues."""
    yield (usual := Build(copy.deepcopy(sdfg), dataclasses.replace(options, large=False)))
    if ProductSizes(usual.recipe.host_graph.thaw()).may_want_residues:
        yield Build(copy.deepcopy(sdfg), dataclasses.replace(options, large=True))


def _assemble(build: Build, code: KernelCode) -> None:
    build.assemble(build.ptx(code), code.name)
