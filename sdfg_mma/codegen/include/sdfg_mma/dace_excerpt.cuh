// Stands in for <dace/dace.h> in kernels that hold nothing but our blocks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#define DACE_DFI __device__ __forceinline__
#define DACE_ALIGN(bytes) __attribute__((aligned(bytes)))

namespace dace {
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float8_e4m3fn = __nv_fp8_e4m3;
using float8_e5m2 = __nv_fp8_e5m2;
using uint = unsigned;
}  // namespace dace

template <class A, class B>
constexpr auto int_floor(A top, B bottom) { return top / bottom; }

template <class A, class B>
constexpr auto int_ceil(A top, B bottom) { return (top + bottom - 1) / bottom; }

template <class A, class... Rest>
constexpr auto Min(A first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return first;
  else return first < Min(rest...) ? first : Min(rest...);
}

template <class A, class... Rest>
constexpr auto Max(A first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return first;
  else return first > Max(rest...) ? first : Max(rest...);
}

template <class A, class B>
constexpr auto bitwise_and(A left, B right) { return left & right; }

template <class A, class B>
constexpr auto bitwise_xor(A left, B right) { return left ^ right; }
