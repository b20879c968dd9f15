// Apart from kept.h, since the standard containers take longer to compile than a program's whole host code.
#include "kept.h"

#include <cstring>
#include <map>
#include <vector>

#pragma GCC visibility push(hidden)
namespace sdfg_mma {

constexpr size_t MOST_TENSOR_MAPS = 1024;

inline bool operator<(const MapKey &left, const MapKey &right) { return std::memcmp(&left, &right, sizeof left) < 0; }

struct Buffer {
  void *memory = nullptr;
  int64_t bytes = 0;
  bool captured = false;  // a CUDA graph may hold its address, so it outlives its own growth
  bool lent = false;

  void *grown(int64_t wanted, cudaStream_t stream, std::vector<void *> &outgrown) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(stream, &capture);
    const bool capturing = capture != cudaStreamCaptureStatusNone;
    if (bytes < wanted) {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // any other forbids allocating during a capture
      cudaThreadExchangeStreamCaptureMode(&mode);
      if (captured || capturing) outgrown.push_back(memory);
      else if (memory) cudaFree(memory);  // waits for the kernels that still use it
      *this = {};
      if (cudaMalloc(&memory, wanted) == cudaSuccess) bytes = wanted;
      else memory = nullptr;
      cudaThreadExchangeStreamCaptureMode(&mode);
    }
    captured |= capturing;
    return memory;
  }
};

struct StreamMemory {
  Buffer workspace[3];  // for A, B and partial sums
  std::vector<Buffer> temporaries;
};

struct Kept {
  std::map<MapKey, CUtensorMap> tensor_maps;
  std::map<void *, StreamMemory> memory;  // by stream
  std::vector<void *> outgrown;

  StreamMemory &memory_of(cudaStream_t stream) {
    static thread_local char own_stream;  // one handle stands for each thread's default stream
    return memory[stream == cudaStreamPerThread ? static_cast<void *>(&own_stream) : stream];
  }

  ~Kept() {
    for (const auto &[stream, own] : memory) {
      for (const auto &buffer : own.workspace) cudaFree(buffer.memory);
      for (const auto &buffer : own.temporaries) cudaFree(buffer.memory);
    }
    for (void *old : outgrown) cudaFree(old);
  }
};

Kept *start_keeping() { return new Kept; }

void stop_keeping(Kept *kept) { delete kept; }

const CUtensorMap *known_map(Kept *kept, const MapKey &key) {
  const auto found = kept->tensor_maps.find(key);
  return found == kept->tensor_maps.end() ? nullptr : &found->second;
}

void keep_map(Kept *kept, const MapKey &key, const CUtensorMap &map) {
  if (kept->tensor_maps.size() == MOST_TENSOR_MAPS) kept->tensor_maps.clear();
  kept->tensor_maps.emplace(key, map);
}

void *workspace(Kept *kept, cudaStream_t stream, int slot, int64_t bytes) {
  return kept->memory_of(stream).workspace[slot].grown(bytes, stream, kept->outgrown);
}

// The first free buffer whatever its size, so that a second call finds each as large as it needs it.
void *borrow(Kept *kept, cudaStream_t stream, int64_t bytes) {
  auto &buffers = kept->memory_of(stream).temporaries;
  size_t number = 0;
  while (number < buffers.size() && buffers[number].lent) ++number;
  if (number == buffers.size()) buffers.emplace_back();
  void *memory = buffers[number].grown(bytes > 0 ? bytes : 1, stream, kept->outgrown);
  buffers[number].lent = memory != nullptr;
  return memory;
}

void give_back(Kept *kept, cudaStream_t stream, const void *memory) {
  for (auto &buffer : kept->memory_of(stream).temporaries) buffer.lent &= buffer.memory != memory;
}

void *driver_function(const char *name) {
  void *function = nullptr;
  cudaDriverEntryPointQueryResult status;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &status);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &status);
#endif
  return function;
}

}  // namespace sdfg_mma
#pragma GCC visibility pop
