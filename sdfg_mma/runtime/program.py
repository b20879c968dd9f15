"""`compile`: from a DaCe program to something to call."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import dace
from dace.frontend.python.parser import DaceProgram

from sdfg_mma.arch.gpus import ArchLike, GpuArch, get_arch, runs_on
from sdfg_mma.building.build import Build
from sdfg_mma.building.progress import Progress
from sdfg_mma.emulator import Counters, Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.frontend.source import Graph, Source, Specialization
from sdfg_mma.graph.collector import collector_paused
from sdfg_mma.nodes.headings import heading_of
from sdfg_mma.passes.options import Options
from sdfg_mma.runtime.devices import Device, choose_device
from sdfg_mma.runtime.kernels import Kernel, kernels_of
from sdfg_mma.runtime.library import Library
from sdfg_mma.runtime.modules import Modules
from sdfg_mma.runtime.signature import Arguments, Signature, Unfit
from sdfg_mma.runtime.sizes import ProductSizes
from sdfg_mma.runtime.tuning_file import load_winners


class _Loaded:
    """One specialization of a program, built and loaded."""

    def __init__(self, graph: Graph, device: Device, options: Options, progress: Progress, *, lazy: bool) -> None:
        self.graph = graph
        device.check_libraries(graph.sdfg)
        options = dataclasses.replace(options, wide=graph.specialization.wide, large=graph.specialization.large)
        self.build = build = Build(graph.sdfg, options)
        if (needed := build.recipe.shared_bytes) > (limit := device.shared_bytes(build.arch)):
            raise MmaError(
                f"A kernel of {build.name} takes {needed} bytes of shared memory, and this GPU has {limit}: "
                "expand the original graph for it."
            )
        build.make(progress, functools.partial(device.image, build), lazy=lazy)
        host = build.recipe.host_graph.thaw()
        self.signature = Signature(host, build.recipe.host.call_parameters, graph.defaults, self._check_fit)
        persistent = any(desc.lifetime == dace.AllocationLifetime.Persistent for _, _, desc in host.arrays_recursive())
        modules = Modules(build, functools.partial(device.image, build), device.context(build.arch))
        if not lazy:
            modules.fill_all()
        file, types = device.library_file(build), self.signature.scalar_types
        self.library = Library(file, build, modules, types, persistent, device.selected)

    @functools.cached_property
    def _check_fit(self) -> Callable[[dict[str, Any], ProductSizes], None]:
        graph = self.graph  # and not `self`, which would then live until a collection

        def check(values: dict[str, Any], sizes: ProductSizes) -> None:
            needed = graph.needed_for(values)
            needed = dataclasses.replace(needed, large=needed.large or sizes.want_residues(values))
            if needed != graph.specialization:
                raise Unfit(needed)

        return check


class CompiledProgram:
    """Called like a dace.program, with NumPy, CuPy or torch arrays. Symbols are inferred from their shapes."""

    def __init__(self, source: Source, usual: _Loaded, device: Device, options: Options, *, lazy: bool) -> None:
        self._source, self._device, self._options, self._lazy = source, device, options, lazy
        self._build, self.report = usual.build, usual.build.recipe.report
        specialization = usual.graph.specialization
        self._loaded = {specialization: usual, Specialization(specialization.kinds): usual}
        if not lazy and usual.signature.sizes.may_want_residues:
            self._load(dataclasses.replace(specialization, large=True), source.example)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self.prepare(*arguments, **named)()

    def prepare(self, /, *arguments: Any, **named: Any) -> Callable[[], Any]:
        """Checks the arguments once. The function returned only launches, and always returns the same arrays."""
        given, wanted = self._source.arguments(arguments, named)
        while True:
            loaded = self._loaded.get(wanted) or self._load(wanted, given)
            try:
                bound = loaded.signature.bind(loaded.graph.named(given))
            except Unfit as unfit:
                (wanted,) = unfit.args
            else:
                return _as_a_guest(self._device.prepare(loaded.library, bound), bound)

    def wait(self) -> None:
        """Waits for the GPU. Raises MmaError if a call since the last wait has met a bad index or bad offsets."""
        self._device.wait()
        for loaded in self._loaded.values():
            loaded.library.raise_fault()

    def _load(self, wanted: Specialization, given: dict[str, Any]) -> _Loaded:
        with Progress(f"Building {self._source.name} for these arguments") as progress, collector_paused():
            graph = self._source.graph(wanted, given)
            self._loaded[wanted] = _Loaded(graph, self._device, self._options, progress, lazy=self._lazy)
        return self._loaded[wanted]

    @functools.cached_property
    def sdfg(self) -> dace.SDFG:
        """The expanded graph. Changing it does not change this program."""
        with collector_paused():
            return self._build.recipe.graph.thaw()

    @property
    def device(self) -> str:
        """Either "gpu" or "emulator"."""
        return self._device.name

    @property
    def counters(self) -> Counters | None:
        """What the last emulated call did; None before it, and on a GPU."""
        return self._device.counters

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return kernels_of(self._build)


def compile(
    program_or_sdfg: DaceProgram | dace.SDFG,
    arch: ArchLike = None,
    device: str | Emulator = "auto",
    *,
    symbols: Mapping[Any, int] | None = None,
    example: Any = None,
    lazy: bool = True,
    **options: Any,
) -> CompiledProgram:
    """Copies a program or graph, moves it to the GPU, expands its products and builds it.

    With `arch` None, a graph that is already expanded is built for the GPU that it was expanded for.
    `symbols` fixes sizes. `example` is a call's arguments, which give a program without annotations its types.
    If `lazy`, a kernel is built when a call first launches it.
    """
    if not isinstance(lazy, bool):
        raise MmaError(f"lazy is {lazy!r}: pass True or False.")
    with Progress(f"Building {getattr(program_or_sdfg, 'name', '')}") as progress, collector_paused():
        source = Source(program_or_sdfg, example, symbols)
        graph, where = source.graph(), choose_device(device)
        chosen = Options.parse(where.arch_for(wanted_arch(graph.sdfg, arch)), **options)
        chosen = dataclasses.replace(chosen, winners=load_winners(where.card, chosen.arch))
        usual = _Loaded(graph, where, chosen, progress, lazy=lazy)
    return CompiledProgram(source, usual, where, chosen, lazy=lazy)


def _as_a_guest(call: Callable[[], Any], bound: Arguments) -> Callable[[], Any]:
    """Moves what has another layout through its copy, and tells autograd of each tensor that is written."""
    written = [bound.arrays[name].tensor for name in bound.written if bound.arrays[name].tensor is not None]
    if not written and not bound.staged:
        return call

    def whole() -> Any:
        for name, given in bound.staged.items():
            bound.arrays[name].assign(given)
        result = call()
        for name in bound.staged.keys() & bound.written:
            bound.staged[name].assign(bound.arrays[name])
        for tensor in written:
            sys.modules["torch"].autograd.graph.increment_version(tensor)
        return result

    return whole


def wanted_arch(sdfg: dace.SDFG, arch: ArchLike) -> GpuArch | None:
    expanded_for = [
        GpuArch.from_json(heading.arch) for node, _ in sdfg.all_nodes_recursive() if (heading := heading_of(node))
    ]
    newest = max(expanded_for, key=lambda gpu: gpu.compute_capability, default=None)
    if arch is None:
        return newest
    chosen = get_arch(arch)
    if newest is not None and not runs_on(newest, chosen.compute_capability):
        raise MmaError(f"{sdfg.name} was expanded for {newest}, which {chosen} cannot run: expand the original graph.")
    return chosen
