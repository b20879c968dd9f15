"""`compile`: from a DaCe program to something to call."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import dace
from dace.frontend.python.parser import DaceProgram

from sdfg_mma.arch.gpus import ArchLike, GpuArch, get_arch, runs_on
from sdfg_mma.codegen.labels import make_library_labels_identifiers
from sdfg_mma.emulator import Counters, Emulator
from sdfg_mma.errors import MmaError
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.passes.leftovers import check_leftovers
from sdfg_mma.passes.offload import move_arguments_to_gpu, needs_offload, offload
from sdfg_mma.passes.optimize import expand_products, fuse_products
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.report import Report
from sdfg_mma.runtime.build import build
from sdfg_mma.runtime.devices import Device, choose_device
from sdfg_mma.runtime.kernels import Kernel, kernels_of
from sdfg_mma.runtime.library import Library
from sdfg_mma.runtime.signature import Signature
from sdfg_mma.runtime.tuning_file import load_winners


class CompiledProgram:
    """Called like a dace.program, with NumPy, CuPy or torch arrays. Symbols are inferred from their shapes."""

    def __init__(
        self, sdfg: dace.SDFG, report: Report, arch: GpuArch, device: Device, defaults: dict[str, Any]
    ) -> None:
        self.sdfg, self.report = sdfg, report
        self._build, self._device = build(sdfg, arch), device
        self._signature = Signature(sdfg, self._build.call_parameters, defaults)
        persistent = any(desc.lifetime == dace.AllocationLifetime.Persistent for _, _, desc in sdfg.arrays_recursive())
        file = device.library_file(self._build, arch)
        self._library = Library(file, self._build, self._signature.scalar_types, persistent, device.selected)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self.prepare(*arguments, **named)()

    def prepare(self, /, *arguments: Any, **named: Any) -> Callable[[], Any]:
        """Checks the arguments once. The function returned only launches, and always returns the same arrays."""
        return self._device.prepare(self._library, self._signature.bind(arguments, named))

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
    program_or_sdfg: DaceProgram | dace.SDFG, arch: ArchLike = None, device: str | Emulator = "auto", **options: Any
) -> CompiledProgram:
    """Copies a program or graph, moves it to the GPU, expands its products and builds it.

    With `arch` None, a graph that is already expanded is built for the GPU that it was expanded for.
    """
    sdfg, defaults = own_graph(program_or_sdfg)
    where = choose_device(device)
    chosen = Options.parse(where.arch_for(_wanted_arch(sdfg, arch)), **options)
    report = expand_for_call(sdfg, dataclasses.replace(chosen, winners=load_winners(where.card, chosen.arch)))
    return CompiledProgram(sdfg, report, chosen.arch, where, defaults)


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


def own_graph(source: Any) -> tuple[dace.SDFG, dict[str, Any]]:
    """A private graph, and the values of a program's default and captured arguments."""
    if isinstance(source, dace.SDFG):
        return copy.deepcopy(source), {}
    if not isinstance(source, DaceProgram):
        raise MmaError(
            f"compile takes a dace.program or an SDFG, not a {type(source).__name__}: decorate the function."
        )
    try:
        sdfg = source.to_sdfg()
    except Exception as error:  # the frontend raises every kind
        raise MmaError(
            f"DaCe cannot parse {source.name}; its arguments need type annotations that agree: {error}"
        ) from error
    return copy.deepcopy(sdfg), source.default_args | source.__sdfg_closure__()


def _wanted_arch(sdfg: dace.SDFG, arch: ArchLike) -> GpuArch | None:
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
