// Stands in for <dace/dace.h> in kernels that hold nothing but our blocks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "integers.h"

#define DACE_DFI __device__ __forceinline__
#define DACE_ALIGN(bytes) __attribute__((aligned(bytes)))

namespace dace {

// Blocks do their own arithmetic on the parts.
template <class T>
struct alignas(2 * sizeof(T)) complex {
  using value_type = T;
  T parts[2];

  complex() = default;
  DACE_DFI complex(T real, T imaginary = 0) : parts{real, imaginary} {}
  template <class Other>
  DACE_DFI complex(complex<Other> other) : parts{T(other.real()), T(other.imag())} {}
  DACE_DFI T real() const { return parts[0]; }
  DACE_DFI T imag() const { return parts[1]; }
};

using complex64 = complex<float>;
using complex128 = complex<double>;
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float8_e4m3fn = __nv_fp8_e4m3;
using float8_e5m2 = __nv_fp8_e5m2;
using uint = unsigned;

}  // namespace dace
