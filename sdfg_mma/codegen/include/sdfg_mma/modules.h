// Launching kernels that were built apart from the host code. Each is a module of its own, loaded at its first launch.
#pragma once

#include "kept.h"

#pragma GCC visibility push(hidden)
namespace sdfg_mma {

// These two are mirrored in runtime/modules.py.
struct Module {
  const void *image;
  const char *name;
  const int *parameters;  // for each of the kernel's, its place among the arguments of the launch
  int parameter_count;
  int shared_bytes;
  int starts_early;
  int is_persistent;
  int granted_bytes;
  int resident_clusters;
  CUfunction function;
};

struct Modules {
  Module **by_slot;
  void (*fill)(int slot);  // leaves the slot empty if it fails
};

// `shared_bytes` come on top of the module's own.
cudaError_t launch_module(void *modules, int slot, unsigned cluster, dim3 grid, dim3 block, void **arguments,
                          size_t shared_bytes, cudaStream_t stream);

inline cudaError_t launch_blocks(void *modules, int slot, int64_t blocks, unsigned threads, unsigned cluster,
                                 const void **arguments, cudaStream_t stream) {
  if (blocks <= 0) return cudaSuccess;
  if (blocks > INT32_MAX || blocks % cluster) return cudaErrorInvalidConfiguration;
  return launch_module(modules, slot, cluster, dim3(blocks), dim3(threads), const_cast<void **>(arguments), 0, stream);
}

}  // namespace sdfg_mma
#pragma GCC visibility pop

#ifndef SDFG_MMA_LINKS_RUNTIME
#include "modules.cpp"
#endif
