// Powers in sizes. DaCe's go through floating point.
#pragma once

#include <cstdint>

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

SDFG_MMA_ANYWHERE constexpr int64_t sdfg_mma_power_of_two(int64_t exponent) { return int64_t(1) << exponent; }

SDFG_MMA_ANYWHERE constexpr int64_t sdfg_mma_bit_length(int64_t value) {
  return value > 0 ? 1 + sdfg_mma_bit_length(value / 2) : 0;
}
