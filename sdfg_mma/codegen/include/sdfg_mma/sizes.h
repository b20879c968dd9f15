// Arithmetic on sizes, where DaCe's would lose digits.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SDFG_MMA_ANYWHERE __host__ __device__
#else
#define SDFG_MMA_ANYWHERE
#endif

// DaCe's powers go through floating point.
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

#ifdef __DACE_INTEROP_H
// DaCe's Min and Max give their first argument's type, and SymPy puts constants first. These overloads win where
// that type is narrower than another argument's.
template <class First, class... Rest>
concept sdfg_mma_narrower = std::is_integral_v<First> && (std::is_arithmetic<Rest>::value && ...) &&
                            ((sizeof(Rest) > sizeof(int) && sizeof(Rest) > sizeof(First)) || ...);

template <class... Types>
using sdfg_mma_widest = std::conditional_t<(std::is_integral_v<Types> && ...), int64_t, double>;

template <typename U, typename... T>
  requires sdfg_mma_narrower<U, T...>
static DACE_HDFI auto Min(U first, T... rest) {
  return min(sdfg_mma_widest<T...>(first), sdfg_mma_widest<T...>(rest)...);
}

template <typename U, typename... T>
  requires sdfg_mma_narrower<U, T...>
static DACE_HDFI auto Max(U first, T... rest) {
  return max(sdfg_mma_widest<T...>(first), sdfg_mma_widest<T...>(rest)...);
}
#endif
