// Launching a kernel that is linked into the program's library.
#pragma once

#include <cstdint>

namespace sdfg_mma {

template <auto Kernel, class... Arguments>
static cudaError_t launch(int64_t blocks, unsigned threads, unsigned cluster, bool early, int shared_bytes,
                          cudaStream_t stream, const Arguments &...arguments) {
  if (blocks <= 0) return cudaSuccess;
  if (blocks > INT32_MAX || blocks % cluster) return cudaErrorInvalidConfiguration;
  static thread_local int granted_on = -1;  // each GPU has its own limit
  int device = 0;
  cudaGetDevice(&device);
  if (device != granted_on) {
    if (auto error = cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes)) return error;
    granted_on = device;
  }

  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster, 1, 1};
  }
  if (early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes), stream, attributes, count};
  return cudaLaunchKernelEx(&config, Kernel, arguments...);
}

}  // namespace sdfg_mma
