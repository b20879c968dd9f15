"""`compile`: from a DaCe program to something to call."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import dace
from dace.frontend.python.parser import DaceProgram

from sdfg_mma.arch.gpus import ArchLike, GpuArch, get_arch, runs_on
from sdfg_mma.building.build import Build, collector_paused
from sdfg_mma.building.progress import Progress
from sdfg_mma.codegen.labels import make_library_labels_identifiers
from sdfg_mma.emulator import Counters, Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.passes.constants import fix_symbols
from sdfg_mma.passes.leftovers import check_leftovers
from sdfg_mma.passes.offload import move_arguments_to_gpu, needs_offload, offload
from sdfg_mma.passes.optimize import expand_products, fuse_products
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.report import Report
from sdfg_mma.runtime.devices import Device, choose_device
from sdfg_mma.runtime.kernels import Kernel, kernels_of
from sdfg_mma.runtime.library import Library
from sdfg_mma.runtime.modules import Modules
from sdfg_mma.runtime.signature import Signature
from sdfg_mma.runtime.tuning_file import load_winners


class CompiledProgram:
    """Called like a dace.program, with NumPy, CuPy or torch arrays. Symbols are inferred from their shapes."""

    def __init__(self, build: Build, device: Device, defaults: dict[str, Any], *, lazy: bool) -> None:
        self._build, self._device, self.report = build, device, build.recipe.report
        host = build.recipe.host_graph.thaw()
        self._signature = Signature(host, build.recipe.host.call_parameters, defaults)
        persistent = any(desc.lifetime == dace.AllocationLifetime.Persistent for _, _, desc in host.arrays_recursive())
        modules = Modules(build, functools.partial(device.image, build), device.context(build.arch))
        if not lazy:
            modules.fill_all()
        file, types = device.library_file(build), self._signature.scalar_types
        self._library = Library(file, build, modules, types, persistent, device.selected)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self.prepare(*arguments, **named)()

    def prepare(self, /, *arguments: Any, **named: Any) -> Callable[[], Any]:
        """Checks the arguments once. The function returned only launches, and always returns the same arrays."""
        return self._device.prepare(self._library, self._signature.bind(arguments, named))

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
        sdfg, defaults = own_graph(program_or_sdfg, example, symbols)
        where = choose_device(device)
        chosen = Options.parse(where.arch_for(wanted_arch(sdfg, arch)), **options)
        chosen = dataclasses.replace(chosen, winners=load_winners(where.card, chosen.arch))
        build = Build(sdfg, chosen, expand_for_call)
        build.make(progress, functools.partial(where.image, build), lazy=lazy)
        return CompiledProgram(build, where, defaults, lazy=lazy)


def expand_for_call(sdfg: dace.SDFG, options: Options) -> Report:
    """As `optimize`, but the arguments lie on the GPU too, and no product may be left to DaCe."""
    notes = fuse_products(sdfg, options)
    must_move = needs_offload(sdfg)
    move_arguments_to_gpu(sdfg)
    if must_move:
        offload(sdfg, options)
    report = expand_products(sdfg, options, notes)
    check_leftovers(sdfg, report)
    make_library_labels_identifiers(sdfg)
    return report


def own_graph(source: Any, example: Any = None, symbols: Any = None) -> tuple[dace.SDFG, dict[str, Any]]:
    """A private graph, and the values of a program's default and captured arguments."""
    if isinstance(source, dace.SDFG):
        if example is not None:
            raise MmaError(f"{source.name} is an SDFG, whose arguments have their types: drop `example`.")
        sdfg, defaults = copy.deepcopy(source), {}
    elif isinstance(source, DaceProgram):
        sdfg, defaults = copy.deepcopy(_parsed(source, example)), source.default_args | source.__sdfg_closure__()
    else:
        raise MmaError(
            f"compile takes a dace.program or an SDFG, not a {type(source).__name__}: decorate the function."
        )
    if symbols is not None:
        fix_symbols(sdfg, symbols)
    return sdfg, defaults


def _parsed(program: DaceProgram, example: Any) -> dace.SDFG:
    if not isinstance(example, tuple | list | Mapping | None):
        raise MmaError(f"example is a {type(example).__name__}: pass a call's arguments as a tuple or a dictionary.")
    try:
        return program.to_sdfg(**example) if isinstance(example, Mapping) else program.to_sdfg(*example or ())
    except Exception as error:  # the frontend raises every kind
        remedy = "need type annotations that agree, or example=(...)" if example is None else "must suit the example"
        raise MmaError(f"DaCe cannot parse {program.name}; its arguments {remedy}: {error}") from error


def wanted_arch(sdfg: dace.SDFG, arch: ArchLike) -> GpuArch | None:
    expanded_for = [
        GpuArch.from_json(node.arch) for node, _ in sdfg.all_nodes_recursive() if isinstance(node, ProductCheck)
    ]
    newest = max(expanded_for, key=lambda gpu: gpu.compute_capability, default=None)
    if arch is None:
        return newest
    chosen = get_arch(arch)
    if newest is not None and not runs_on(newest, chosen.compute_capability):
        raise MmaError(f"{sdfg.name} was expanded for {newest}, which {chosen} cannot run: expand the original graph.")
    return chosen
