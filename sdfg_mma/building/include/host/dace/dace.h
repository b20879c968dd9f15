// Stands in for <dace/dace.h> in host code that only counts and launches. It declares nothing that could compute on
// a program's values in another way than DaCe: such code fails to compile, and then gets the real header.
#pragma once

#include <cuda_runtime_api.h>
#include <sdfg_mma/integers.h>

#include <cstdint>
#include <cstdio>
#include <dace/cuda/cudacommon.cuh>

#define DACE_EXPORTED extern "C"
#define DACE_ALIGN(bytes) __attribute__((aligned(bytes)))

namespace dace {

// Passed and copied like the type that it stands for.
template <class Part, int Count, int Kind = 0>
class Opaque {
  Part parts[Count];
};

using float16 = Opaque<uint16_t, 1>;
using bfloat16 = Opaque<uint16_t, 1, 1>;
using float8_e4m3fn = Opaque<uint8_t, 1>;
using float8_e5m2 = Opaque<uint8_t, 1, 1>;
using complex64 = Opaque<float, 2>;
using complex128 = Opaque<double, 2>;
using uint = unsigned;

}  // namespace dace
