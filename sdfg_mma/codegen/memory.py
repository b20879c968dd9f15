"""Allocating GPU memory: marked temporaries borrow buffers that the program keeps, and References own nothing."""

import functools
from typing import Any

import dace
from dace import data, nodes, registry
from dace.codegen.dispatcher import DefinedType
from dace.codegen.prettycode import CodeIOStream
from dace.codegen.target import TargetCodeGenerator

from sdfg_mma.codegen.environments import MmaHost
from sdfg_mma.codegen.printing import in_64_bits

BORROWED_KEY, SLOT_KEY = "borrowed", "slot"  # in the `location` of a container; those of one slot share a buffer
_GLOBAL = dace.StorageType.GPU_Global


@registry.autoregister_params(name="mma_memory")
class MemoryTarget(TargetCodeGenerator):
    """Stands before DaCe's allocator in graphs that hold something of ours, and hands on what is not."""

    target_name = "mma_memory"
    title = "MMA memory"

    def __init__(self, frame: Any, sdfg: dace.SDFG) -> None:
        self.dispatcher, self._slots = frame.dispatcher, dict[str, str]()  # the first pointer to each
        tasklets = (node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, nodes.Tasklet))
        borrows = any(BORROWED_KEY in desc.location for _, _, desc in sdfg.arrays_recursive())
        if borrows or any(MmaHost.full_class_path() in tasklet.environments for tasklet in tasklets):
            frame.targets.add(self)

    def preprocess(self, sdfg: dace.SDFG) -> None:
        """Only now is DaCe's CUDA generator sure to exist: generators are created in the order of their imports."""
        self._cuda = self.dispatcher.get_array_dispatcher(_GLOBAL)
        self.dispatcher.register_array_dispatcher(_GLOBAL, self)
        self.dispatcher.used_targets.update({self, self._cuda})  # DaCe insists that these end up as all its targets

    def declare_array(self, *arguments: Any) -> None:
        self._cuda.declare_array(*arguments)

    def allocate_array(
        self, sdfg: dace.SDFG, cfg: Any, dfg: Any, state_id: int, node: nodes.AccessNode, desc: data.Data, *streams: Any
    ) -> None:
        if BORROWED_KEY not in desc.location:
            return self._cuda.allocate_array(sdfg, cfg, dfg, state_id, node, desc, *streams)
        name, pointer, (_, declarations, allocations) = (
            self._cuda.ptr(node.data, desc, sdfg),
            f"{desc.dtype.ctype} *",
            streams,
        )
        if self.dispatcher.defined_vars.has(name):
            return
        if not self.dispatcher.declared_arrays.has(name):
            declarations.write(f"{pointer}{name};", cfg, state_id, node)
        self.dispatcher.defined_vars.add(name, DefinedType.Pointer, pointer)
        self.dispatcher.used_environments.add(MmaHost.full_class_path())
        size = f"{in_64_bits(desc.total_size)} * {desc.dtype.bytes}"
        allocations.write(f"{name} = {self._buffer(sdfg, desc, name, size)};", cfg, state_id, node)
        if node.setzero:
            zeroing = f"cudaMemsetAsync({name}, 0, {size}, __state->gpu_context->streams[0])"
            allocations.write(f"DACE_GPU_CHECK({zeroing});", cfg, state_id, node)

    def _buffer(self, sdfg: dace.SDFG, desc: data.Data, name: str, size: str) -> str:
        if (slot := desc.location.get(SLOT_KEY)) is not None and sdfg.parent is None:
            if self._slots.setdefault(slot, name) != name:
                return f"reinterpret_cast<{desc.dtype.ctype} *>({self._slots[slot]})"
            sharers = (one for one in sdfg.arrays.values() if one.location.get(SLOT_KEY) == slot)
            sizes = dict.fromkeys(f"{in_64_bits(one.total_size)} * {one.dtype.bytes}" for one in sharers)
            size = functools.reduce("sdfg_mma_larger({}, {})".format, sizes)
        return f"sdfg_mma_borrow(__state, {size})"

    def deallocate_array(
        self, sdfg: dace.SDFG, cfg: Any, dfg: Any, state_id: int, node: nodes.AccessNode, desc: data.Data, *streams: Any
    ) -> None:
        functions, callsite = streams
        if BORROWED_KEY in desc.location:
            callsite.write(
                f"sdfg_mma_give_back(__state, {self._cuda.ptr(node.data, desc, sdfg)});", cfg, state_id, node
            )
        owns_nothing = BORROWED_KEY in desc.location or isinstance(desc, data.Reference)  # DaCe would cudaFree those
        self._cuda.deallocate_array(
            sdfg, cfg, dfg, state_id, node, desc, functions, CodeIOStream() if owns_nothing else callsite
        )
