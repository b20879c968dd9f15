"""Every private name of DaCe's that we rely on; a test holds each."""

from typing import Any

import dace
from dace.codegen import common

DYNAMIC_SHARED_MEMORY = "__dace_dynsmem_extern"


def dynamic_shared_bytes(kernel: dace.nodes.MapEntry) -> Any:
    return kernel._cuda_dynamic_shared_memory


def stream_of(kernel: dace.nodes.MapEntry) -> str:
    """The C++ expression for the stream that DaCe gave this kernel."""
    return str(common.gpu_stream_expr(getattr(kernel, "_cuda_stream", "nullptr")))


def name_in_kernel(frame: Any, sdfg: dace.SDFG, name: str) -> str:
    """Device code qualifies the names of containers that another SDFG allocates."""
    return name if frame.where_allocated.get((sdfg, name), sdfg) is sdfg else f"__{sdfg.cfg_id}_{name}"


def on_current_gpu(cuda_source: str) -> str:
    """DaCe's initialization selects GPU 0, and has no setting for another."""
    return cuda_source.replace("const int __dace_device = 0;", "int __dace_device = 0; cudaGetDevice(&__dace_device);")
