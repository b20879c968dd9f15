"""Every private name of DaCe's that we rely on; a test holds each."""

from typing import Any

import dace
from dace.codegen import common
from dace.codegen.targets import cuda

DYNAMIC_SHARED_MEMORY: str = cuda._DYNAMIC_SHARED_MEMORY_SYMBOL


def dynamic_shared_bytes(kernel: dace.nodes.MapEntry) -> Any:
    return kernel._cuda_dynamic_shared_memory


def stream_of(kernel: dace.nodes.MapEntry) -> str:
    """The C++ expression for the stream that DaCe gave this kernel."""
    return str(common.gpu_stream_expr(getattr(kernel, "_cuda_stream", "nullptr")))


def name_in_kernel(frame: Any, sdfg: dace.SDFG, name: str) -> str:
    """Device code qualifies the names of containers that another SDFG allocates."""
    return name if frame.where_allocated.get((sdfg, name), sdfg) is sdfg else f"__{sdfg.cfg_id}_{name}"
