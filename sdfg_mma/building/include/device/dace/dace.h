// Stands in for <dace/dace.h> in kernels: DaCe's own arithmetic, without its streams, its instrumentation and CUB.
#pragma once

#include <dace/types.h>
#ifdef __CUDACC_RTC__  // which has no host
#undef DACE_CONSTEXPR_HOSTDEV
#define DACE_CONSTEXPR_HOSTDEV constexpr __device__
#endif

// In the order that they need.
#include <dace/vector.h>
#include <dace/math.h>
#include <dace/pyinterop.h>
#include <sdfg_mma/sizes.h>

// DaCe's call the host's standard library, which gives 0 in a kernel.
template <class T, class Other>
__device__ constexpr T sdfg_mma_gcd(T a, Other b) { return b ? sdfg_mma_gcd<T, T>(b, a % b) : a < 0 ? -a : a; }
template <class T, class Other>
__device__ constexpr T sdfg_mma_lcm(T a, Other b) {
  const T product = a && b ? a / sdfg_mma_gcd(a, b) * b : 0;
  return product < 0 ? -product : product;
}
#define gcd(a, b) sdfg_mma_gcd(a, b)
#define lcm(a, b) sdfg_mma_lcm(a, b)

#ifdef __CUDACC_RTC__  // where CUB is a stub, and complex numbers are left to nvcc
// CUDA has these for `long long` only, and DaCe's 64-bit integers are `long`.
#define SDFG_MMA_ATOMICS(Long)                                                                                       \
  inline __device__ Long atomicMin(Long *at, Long value) { return atomicMin((Long long *)at, (Long long)value); }    \
  inline __device__ Long atomicMax(Long *at, Long value) { return atomicMax((Long long *)at, (Long long)value); }    \
  inline __device__ Long atomicCAS(Long *at, Long old, Long value) {                                                 \
    return atomicCAS((unsigned long long *)at, (unsigned long long)old, (unsigned long long)value);                  \
  }
SDFG_MMA_ATOMICS(long)
SDFG_MMA_ATOMICS(unsigned long)
#include <dace/reduction.h>
#include <dace/copy.h>
#else
#include <dace/complex.h>
#include <cstdio>
#endif

#include <dace/cuda/cudacommon.cuh>
