"""Calls from a built program back into Python, such as of `print`."""

from collections.abc import Callable
from typing import Any

import dace


def as_c_function(
    dtype: dace.dtypes.callback, function: Callable[..., Any], symbols: dict[str, Any], failures: list[BaseException]
) -> Any:
    """C++ lies between the function and the caller, so what it raises goes to `failures`."""
    trampoline = dtype.get_trampoline(function, symbols, [], None)

    def guarded(*arguments: Any) -> Any:
        try:
            return trampoline(*arguments)
        except BaseException as error:
            failures.append(error)
            return 0

    return dtype.as_ctypes()(guarded)
