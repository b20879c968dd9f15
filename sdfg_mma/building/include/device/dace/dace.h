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

#ifdef __CUDACC_RTC__  // where CUB is a stub, and complex numbers are left to nvcc
#include <dace/reduction.h>
#include <dace/copy.h>
#else
#include <dace/complex.h>
#include <cstdio>
#endif

#include <dace/cuda/cudacommon.cuh>
