// A power in a size. DaCe's goes through floating point.
#pragma once

#ifdef __CUDACC__
#define SDFG_MMA_ANYWHERE __host__ __device__
#else
#define SDFG_MMA_ANYWHERE
#endif

template <class Base, class Exponent>
SDFG_MMA_ANYWHERE constexpr Base integer_power(Base base, Exponent exponent) {
  Base power = 1;
  for (; exponent > 0; --exponent) power *= base;
  return power;
}
