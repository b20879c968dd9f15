// Launching a kernel that is linked into the program's library.
#pragma once

#include <cstdint>

namespace sdfg_mma {

// A cluster lies within one GPC, so large ones leave some SMs idle.
template <auto Kernel>
static cudaError_t count_resident(int &clusters, cudaLaunchConfig_t config, unsigned cluster, int device) {
  config.stream = nullptr, config.numAttrs = cluster > 1;  // the cluster's is the first
  if (cluster > 1) return cudaOccupancyMaxActiveClusters(&clusters, Kernel, &config);
  int blocks = 0, sms = 0;
  cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
  const auto error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, Kernel, config.blockDim.x, config.dynamicSmemBytes);
  clusters = blocks * sms;
  return error;
}

template <auto Kernel, class... Arguments>
static cudaError_t launch(int64_t blocks, unsigned threads, unsigned cluster, bool early, bool persistent,
                          int shared_bytes, cudaStream_t stream, const Arguments &...arguments) {
  if (blocks <= 0) return cudaSuccess;
  if (blocks > INT32_MAX || blocks % cluster) return cudaErrorInvalidConfiguration;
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
  cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes), stream, attributes, count};

  static thread_local int prepared_on = -1, resident = 0;  // each GPU has its own limits
  int device = 0;
  cudaGetDevice(&device);
  if (device != prepared_on) {
    if (auto error = cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes)) return error;
    if (auto error = persistent ? count_resident<Kernel>(resident, config, cluster, device) : cudaSuccess) return error;
    prepared_on = device;
  }
  if (resident && cluster * resident < blocks) config.gridDim.x = cluster * resident;
  return cudaLaunchKernelEx(&config, Kernel, arguments...);
}

}  // namespace sdfg_mma
