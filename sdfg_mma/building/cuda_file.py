"""Splitting the CUDA file that DaCe generates into host code and one module for each of its kernels.

As one file it needs nvcc, and takes that longer than all the rest of a build.
"""

import re

from sdfg_mma.codegen.kernel_code import KernelCode

_PARTS = re.compile(
    r"(?P<header>.*?)^struct \w+_state_t \{.*?^\};\n"
    r"(?P<declarations>.*?^DACE_EXPORTED void __dace_gpu_set_all_streams\([^\n]*\n)"
    r"(?P<device_functions>.*?)"
    r"(?P<rest>^int __dace_init_cuda\(.*)",
    re.DOTALL | re.MULTILINE,
)
_KERNEL = re.compile(
    r"^__global__ void\s+(?:__\w+__\([^)]*\)\s*)*(?P<name>\w+)\((?P<parameters>[^\n]*)\) \{\n.*?"
    r"(?=^DACE_EXPORTED void __dace_runkernel_(?P=name)\()",
    re.DOTALL | re.MULTILINE,
)
_SHARED_MEMORY_REQUEST = re.compile(r"DACE_KERNEL_REQUEST_DYNAMIC_SHARED_MEMORY\(.*")
_NEEDS_NVCC = re.compile(r"__global__|<<<|cudaLaunch|__device__|DACE_H?DFI|cub::|GPUStream|__constant__")


def split_cuda_file(code: str, target: str, first_slot: int) -> tuple[str, list[KernelCode]] | None:
    """What follows the frame's code in the host's file, and the kernels. None if the two do not come apart."""
    if not (parts := _PARTS.fullmatch(code)):
        return None
    header = parts["header"].replace("#include <cuda_runtime.h>\n", "").lstrip()
    prelude, host, kernels = header + parts["device_functions"], parts["rest"], list[KernelCode]()
    for found in _KERNEL.finditer(parts["rest"]):
        name, slot = found["name"], first_slot + len(kernels)
        # After an error, such as a lack of memory, the kernel's pointers may be null.
        launch = (
            f"__state->gpu_context->lasterror ? cudaSuccess : sdfg_mma::launch_module(__state->mma_modules, {slot}, 1,"
        )
        host = host.replace(found[0], "").replace(f"cudaLaunchKernel((void*){name},", launch)
        parameters = tuple(re.findall(r"(\w+)\s*(?:,(?![^<>]*>)|$)", found["parameters"]))
        kernels.append(
            KernelCode(
                name=name, target=target, prelude=prelude, definition=f'extern "C" {found[0]}', parameters=parameters
            )
        )
    host = parts["declarations"] + _SHARED_MEMORY_REQUEST.sub("", host)  # launching a module does that
    has_shared_state = re.search(r"__device__|__constant__|GridBarrier|GPUStream", prelude)
    return None if has_shared_state or _NEEDS_NVCC.search(host) else (host, kernels)
