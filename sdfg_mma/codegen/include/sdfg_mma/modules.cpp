#include "modules.h"

#define SDFG_MMA_DRIVER(function, ...)                                                          \
  [&] {                                                                                         \
    static const auto found = reinterpret_cast<decltype(&function)>(driver_function(#function)); \
    return found ? cudaError_t(found(__VA_ARGS__)) : cudaErrorInsufficientDriver;               \
  }()

#pragma GCC visibility push(hidden)
namespace sdfg_mma {

// Modules stay loaded, since a CUDA graph may hold their kernels and other programs share them.
static cudaError_t load(Module &module) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // the first launch may be a captured one
  cudaThreadExchangeStreamCaptureMode(&mode);
  CUmodule loaded = nullptr;
  cudaError_t error = SDFG_MMA_DRIVER(cuModuleLoadData, &loaded, module.image);
  if (!error) error = SDFG_MMA_DRIVER(cuModuleGetFunction, &module.function, loaded, module.name);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return error;
}

// A cluster lies within one GPC, so large ones leave some SMs idle.
static cudaError_t count_resident(Module &module, CUlaunchConfig config, unsigned cluster) {
  config.hStream = nullptr, config.numAttrs = cluster > 1;  // the cluster's is the first
  if (cluster > 1) return SDFG_MMA_DRIVER(cuOccupancyMaxActiveClusters, &module.resident_clusters, module.function, &config);
  int blocks = 0;
  const cudaError_t error = SDFG_MMA_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, module.function,
                                            config.blockDimX, config.sharedMemBytes);
  module.resident_clusters = blocks * sm_count();
  return error;
}

cudaError_t launch_module(void *table, int slot, unsigned cluster, dim3 grid, dim3 block, void **arguments,
                          size_t shared_bytes, cudaStream_t stream) {
  auto *modules = static_cast<Modules *>(table);
  if (!modules->by_slot[slot]) modules->fill(slot);
  if (!modules->by_slot[slot]) return cudaErrorInvalidDeviceFunction;
  Module &module = *modules->by_slot[slot];
  if (auto error = bind_context()) return error;
  if (auto error = module.function ? cudaSuccess : load(module)) return error;

  const int bytes = int(shared_bytes) + module.shared_bytes;
  if (bytes > module.granted_bytes) {
    const auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    if (auto error = SDFG_MMA_DRIVER(cuFuncSetAttribute, module.function, limit, bytes)) return error;
    module.granted_bytes = bytes;
  }

  CUlaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {cluster, 1, 1};
  }
  if (module.starts_early) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  CUlaunchConfig config{grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(bytes), stream, attributes, count};
  if (module.is_persistent) {
    if (auto error = module.resident_clusters ? cudaSuccess : count_resident(module, config, cluster)) return error;
    if (const unsigned most = cluster * module.resident_clusters; most && most < grid.x) config.gridDimX = most;
  }

  auto **parameters = static_cast<void **>(__builtin_alloca(sizeof(void *) * (module.parameter_count + 1)));
  for (int at = 0; at < module.parameter_count; ++at) parameters[at] = arguments[module.parameters[at]];
  return SDFG_MMA_DRIVER(cuLaunchKernelEx, &config, module.function, module.parameter_count ? parameters : nullptr, nullptr);
}

}  // namespace sdfg_mma
#pragma GCC visibility pop
