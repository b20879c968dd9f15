"""A program's build: the recipe that expanding it gives, and the library and modules that follow from that."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import dace

from sdfg_mma.building import device_compiler, host_compiler
from sdfg_mma.building.detaching import detach_kernels
from sdfg_mma.building.fingerprint import fingerprint, is_foreign
from sdfg_mma.building.frozen import UNPICKLABLE, FrozenGraph, pickled, unpickled
from sdfg_mma.building.lowering import HostCode, changed_settings, check, lower_host, lower_kernel
from sdfg_mma.building.progress import Progress
from sdfg_mma.cache import Cache, key_of
from sdfg_mma.codegen.kernel_code import KernelCode
from sdfg_mma.errors import MmaError, ToolFailure
from sdfg_mma.graph.collector import collector_paused
from sdfg_mma.nodes import Block
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import expand_for_call
from sdfg_mma.passes.report import Report


@dataclass(frozen=True)
class Slot:
    """One launch in the host's code. Its kernel is a graph until it has been lowered."""

    kernel: FrozenGraph | KernelCode
    target: str
    arguments: tuple[str, ...]
    is_ours: bool
    is_urgent: bool  # whether even a lazy build makes it, so that errors in the user's code are raised by `compile`


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that comes of a graph before any compiler runs."""

    graph: FrozenGraph
    host_graph: FrozenGraph
    report: Report
    host: HostCode
    slots: list[Slot]
    shared_bytes: int  # the most that one of our kernels takes


class Build:
    """Makes each of its parts when that is first asked for, unless the cache holds it."""

    def __init__(self, sdfg: dace.SDFG, options: Options) -> None:
        """Uses the graph up. It is not even expanded if an equal one has been."""
        self.name, self.arch, self.cache = sdfg.name, options.arch, Cache()
        self._cuda_flags = changed_settings().get("cuda.args", "")
        self._ptx: dict[KernelCode, str] = {}
        digest = fingerprint(sdfg, options)
        self._key = digest and key_of("recipe", digest)
        stored = self._key and self.cache.get(self._key)
        self.recipe: Recipe = unpickled(stored) if stored else _recipe(sdfg, options)
        self._is_stored = bool(stored)

    def make(self, progress: Progress, finish: Callable[[KernelCode], object], *, lazy: bool) -> None:
        """The library, and the kernels as far as `finish` takes them. Compilers run while Python lowers."""
        slots = [number for number, slot in enumerate(self.recipe.slots) if slot.is_urgent or not lazy]
        progress.total = len(slots) + 1
        pool, jobs = ThreadPoolExecutor(len(os.sched_getaffinity(0))), dict[KernelCode | None, Future]()
        try:
            jobs[None] = pool.submit(lambda: self.library)
            jobs[None].add_done_callback(progress.advance)
            for code in map(self.code, slots):
                if code not in jobs:
                    jobs[code] = pool.submit(finish, code)
                jobs[code].add_done_callback(progress.advance)
            for job in jobs.values():
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
        if self._key and not self._is_stored and not any(map(is_foreign, self.recipe.host.environments)):
            with contextlib.suppress(*UNPICKLABLE):
                self.cache.put(self._key, pickled(self.recipe))

    @functools.cached_property
    def library(self) -> bytes:
        with self._compiling():
            return host_compiler.build_library(self.recipe.host, self.arch, self.cache)

    @functools.cached_property
    def embedded_ptx(self) -> str:
        return host_compiler.embedded_ptx(self.library, self.cache)

    def code(self, number: int) -> KernelCode:
        """Of the kernel in this slot."""
        slot = self.recipe.slots[number]
        if isinstance(slot.kernel, KernelCode):
            return slot.kernel
        with collector_paused():
            digest = fingerprint(graph := slot.kernel.thaw())

            def lower() -> bytes:
                return pickled(lower_kernel(graph, self.name))

            code: KernelCode = unpickled(self.cache.get_or_make(key_of("kernel", digest), lower) if digest else lower())
        code = dataclasses.replace(code, target=slot.target)
        self.recipe.slots[number], self._is_stored = dataclasses.replace(slot, kernel=code), False
        return code

    def ptx(self, code: KernelCode) -> str:
        if code not in self._ptx:
            with self._compiling():
                self._ptx[code] = device_compiler.translate(code.source, code.target, self._cuda_flags, self.cache)
        return self._ptx[code]

    def assemble(self, ptx: str, entry: str) -> device_compiler.MachineCode:
        with self._compiling():
            return device_compiler.assemble(ptx, entry, self._cuda_flags, self.cache)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        except ToolFailure as failure:
            lines = str(failure).splitlines()
            errors = [line for line in lines if re.search(r"\b(error|fatal|ld)\b", line)]  # amid pages of warnings
            raise MmaError("\n".join([f"DaCe could not build {self.name}:", *(errors or lines)])) from failure


def _recipe(sdfg: dace.SDFG, options: Options) -> Recipe:
    came_with_kernels = any(isinstance(node, Block) for node, _ in sdfg.all_nodes_recursive())
    report = expand_for_call(sdfg, options)
    for graph in sdfg.all_sdfgs_recursive():  # a history holds a whole second graph
        graph.transformation_hist, graph.orig_sdfg = [], None
    if came_with_kernels:  # which the user may have changed
        check(sdfg)
    whole, detached = FrozenGraph(sdfg), detach_kernels(sdfg)
    shared_bytes = max((_shared_bytes(kernel.graph) for kernel in detached), default=0)
    urgent = _cheapest_for_users_code([kernel.graph for kernel in detached])
    slots = [
        Slot(FrozenGraph(one.graph), one.target, one.arguments, is_ours=True, is_urgent=one.graph in urgent)
        for one in detached
    ]
    host_graph = FrozenGraph(sdfg)
    host, kernels = lower_host(sdfg, options, len(slots))
    slots += [Slot(code, code.target, code.parameters, is_ours=False, is_urgent=True) for code in kernels]
    return Recipe(graph=whole, host_graph=host_graph, report=report, host=host, slots=slots, shared_bytes=shared_bytes)


def _shared_bytes(kernel: dace.SDFG) -> int:
    own = (desc for _, _, desc in kernel.arrays_recursive() if desc.transient and not isinstance(desc, dace.data.View))
    return sum(int(desc.total_size) * desc.dtype.bytes for desc in own if desc.storage == dace.StorageType.GPU_Shared)


def _cheapest_for_users_code(kernels: list[dace.SDFG]) -> list[dace.SDFG]:
    """The smallest kernels that between them hold each of the user's tasklets."""
    chosen, covered = [], set[tuple[Any, ...]]()
    for kernel in sorted(kernels, key=lambda one: sum(1 for _ in one.all_nodes_recursive())):
        codes = {
            (node.code.as_string, *(state.sdfg.arrays[e.data.data].dtype for e in state.all_edges(node) if e.data.data))
            for node, state in kernel.all_nodes_recursive()
            if isinstance(node, dace.nodes.Tasklet)
        }
        if codes - covered:
            chosen.append(kernel)
            covered |= codes
    return chosen
