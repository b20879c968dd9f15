// What a program keeps from call to call, so that a warm call neither allocates nor encodes.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <map>
#include <vector>

namespace {

constexpr size_t SDFG_MMA_MOST_TENSOR_MAPS = 1024;
using sdfg_mma_map_key = std::array<int64_t, 14>;  // the address, element and box, and five strides and extents

struct sdfg_mma_pointer {
  void *memory = nullptr;

  template <class T>
  operator T *() const { return static_cast<T *>(memory); }
};

struct sdfg_mma_buffer {
  void *memory = nullptr;
  int64_t bytes = 0;
  bool captured = false;  // a CUDA graph may hold its address, so it outlives its own growth
  bool lent = false;

  bool grow(int64_t wanted, cudaStream_t stream, std::vector<void *> &outgrown) {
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
    return bytes >= wanted;
  }
};

struct sdfg_mma_stream_memory {
  sdfg_mma_buffer workspace[3];  // for A, B and partial sums
  std::vector<sdfg_mma_buffer> temporaries;
};

struct sdfg_mma_kept {
  std::map<sdfg_mma_map_key, CUtensorMap> tensor_maps;
  std::map<void *, sdfg_mma_stream_memory> memory;  // by stream
  std::vector<void *> outgrown;

  ~sdfg_mma_kept() {
    for (const auto &[stream, own] : memory) {
      for (const auto &buffer : own.workspace) cudaFree(buffer.memory);
      for (const auto &buffer : own.temporaries) cudaFree(buffer.memory);
    }
    for (void *old : outgrown) cudaFree(old);
  }
};

template <class State>
sdfg_mma_kept &sdfg_mma_kept_by(State *state) {
  if (!state->mma_kept) state->mma_kept = new sdfg_mma_kept;
  return *static_cast<sdfg_mma_kept *>(state->mma_kept);
}

}  // namespace
