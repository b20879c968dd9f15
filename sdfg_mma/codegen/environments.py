"""What DaCe must include and configure for lowered blocks."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import dace.library

HERE = Path(__file__).parent


class _Headers:
    cmake_minimum_version = None
    cmake_packages: ClassVar[list[str]] = []
    cmake_variables: ClassVar[dict[str, str]] = {}
    cmake_includes: ClassVar[list[str]] = [str(HERE / "include")]
    cmake_libraries: ClassVar[list[str]] = []
    cmake_compile_flags: ClassVar[list[str]] = []
    cmake_link_flags: ClassVar[list[str]] = []
    cmake_files: ClassVar[list[str]] = [str(HERE / "default_architecture.cmake")]
    state_fields: ClassVar[list[str]] = []
    init_code = ""
    finalize_code = ""
    dependencies: ClassVar[list[type]] = []
    full_class_path: ClassVar[Callable[[], str]]  # added by DaCe's decorator


@dace.library.environment
class MmaHost(_Headers):
    headers: ClassVar[dict[str, list[str]]] = {"frame": ["sdfg_mma/host.h"]}
    state_fields: ClassVar[list[str]] = ["void *mma_kept = nullptr;"]
    finalize_code = "sdfg_mma::stop_keeping(static_cast<sdfg_mma::Kept *>(__state->mma_kept));"


@dace.library.environment
class MmaDevice(_Headers):
    headers: ClassVar[dict[str, list[str]]] = {"cuda": ["sdfg_mma/device.cuh"]}


@dace.library.environment
class MmaEarlyLaunch(_Headers):
    """A kernel with such a block may start while the one before it ends."""

    headers: ClassVar[dict[str, list[str]]] = {}


@dace.library.environment
class MmaPersistentGrid(_Headers):
    """A kernel with such a block is launched with no more clusters than can be resident at once."""

    headers: ClassVar[dict[str, list[str]]] = {}


@dace.library.environment
class MmaTwoResident(_Headers):
    """A kernel with such a block takes at most half of an SM's registers, so that two of its thread blocks fit."""

    headers: ClassVar[dict[str, list[str]]] = {}


@dace.library.environment
class MmaModules(_Headers):
    """For host code whose kernels are built apart from it."""

    headers: ClassVar[dict[str, list[str]]] = {"frame": ["sdfg_mma/modules.h"]}
    state_fields: ClassVar[list[str]] = ["void *mma_modules = nullptr;"]
    # For a program that has no CUDA file, too.
    cmake_packages: ClassVar[list[str]] = ["CUDAToolkit"]
    cmake_libraries: ClassVar[list[str]] = ["CUDA::cudart"]
    dependencies: ClassVar[list[type]] = [MmaHost]


DEVICE_ENVIRONMENTS = {one.full_class_path() for one in (MmaDevice, MmaEarlyLaunch, MmaPersistentGrid, MmaTwoResident)}
