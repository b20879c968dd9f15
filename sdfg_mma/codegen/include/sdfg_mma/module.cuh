// What a kernel needs beside DaCe's runtime.
#pragma once

#include "device.cuh"

#ifdef __CUDACC_RTC__  // <cuda.h> is for the host
struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};
#else
#include <cuda.h>
#endif
