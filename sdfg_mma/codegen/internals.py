"""Every private name of DaCe's that we rely on; a test holds each."""

import functools
import types
from collections.abc import Callable
from typing import Any

import dace
import sympy
from dace import library
from dace.codegen import common

from sdfg_mma.errors import MmaError

DYNAMIC_SHARED_MEMORY = "__dace_dynsmem_extern"
_WITHOUT_MEANING = {
    # Where it came from.
    *("_guid", "guid", "_debuginfo", "_default_lineinfo", "_orig_sdfg", "_transformation_hist", "sourcecode"),
    *("_orig_name", "_num", "_temp_transients", "_labels"),
    # Links, which a walk from the root follows the other way.
    *("_sdfg", "_state", "_edge", "_graph", "_parent", "_parent_graph", "_parent_sdfg", "_parent_nsdfg_node"),
    *("_nodes", "_edges", "_nx", "_cfg_list"),
    # Caches.
    *("_node_indices", "_node_list", "_cfg_id_cache", "_cached_start_block", "_cond_sympy", "_uncond"),
    *("_scope_dict_tochildren_cached", "_scope_dict_toparent_cached", "_scope_leaves_cached", "_scope_tree_cached"),
    *("_packed_c_strides", "_packed_fortran_strides", "_new_symbols_key", "_new_symbols_value"),
}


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
    return _replaced(
        cuda_source, "const int __dace_device = 0;", "int __dace_device = 0; cudaGetDevice(&__dace_device);"
    )


def without_wait_at_exit(cuda_source: str) -> str:
    """A program may be collected while a CUDA graph is being captured, which waiting for the device would break."""
    return _replaced(cuda_source, "__err = static_cast<int>(cudaDeviceSynchronize());", ";")


def rebound(function: Callable[..., Any], **names: Any) -> Callable[..., Any]:
    """A twin of a function of DaCe's, in which these global names mean something else. DaCe's own stays as it is."""
    if missing := names.keys() - set(function.__code__.co_names):
        raise _changed(f"{min(missing)} in {function.__qualname__}")
    return types.FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__)


def _replaced(code: str, old: str, new: str) -> str:
    if old not in code:
        raise _changed(f"`{old}` in its CUDA file")
    return code.replace(old, new)


def _changed(what: str) -> MmaError:
    return MmaError(f"DaCe {dace.__version__} has no {what}: install the version that sdfg_mma requires.")


def library_defaults() -> dict[str, str]:
    """The implementations that have been chosen for whole libraries."""
    chosen = {name: module.default_implementation for name, module in library._DACE_REGISTERED_LIBRARIES.items()}
    return {name: implementation for name, implementation in chosen.items() if implementation}


def content_of(expression: sympy.Basic) -> Any:
    """All that tells it from others of its class: a symbol's type and assumptions, or a function's arguments."""
    return expression._hashable_content()


def state_of(element: Any) -> dict[str, Any]:
    """The attributes that give an element of a graph its meaning."""
    kind = type(element)
    return {
        name: value
        for name, value in vars(element).items()
        if name not in _WITHOUT_MEANING and not isinstance(getattr(kind, name, None), functools.cached_property)
    }
