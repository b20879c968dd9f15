// Combining the values of many threads, always as the same tree.
#pragma once

#include "values.cuh"

namespace sdfg_mma {

enum class Kind { sum, prod, max, min };

template <Kind K, class T>
SDFG_MMA_DEVICE T neutral() {
  if constexpr (K == Kind::sum || K == Kind::prod) return T(K == Kind::prod ? 1 : 0);
  else if constexpr (std::is_floating_point_v<T>) return __uint_as_float(K == Kind::max ? 0xFF800000 : 0x7F800000);
  else {
    constexpr T lowest = std::is_signed_v<T> ? T(std::make_unsigned_t<T>(1) << (8 * sizeof(T) - 1)) : 0;
    return K == Kind::max ? lowest : T(~lowest);
  }
}

// A NaN survives, as in NumPy.
template <Kind K, class T>
SDFG_MMA_DEVICE T combine(T left, T right) {
  if constexpr (K == Kind::sum) return add(left, right);
  else if constexpr (K == Kind::prod && std::is_floating_point_v<T>) return multiply(left, right);
  else if constexpr (K == Kind::prod) return multiply<T>(left, right);
  else return (K == Kind::max ? left > right : left < right) || left != left ? left : right;
}

template <Kind K, int Count, class T>
SDFG_MMA_DEVICE T over_values(const T *values) {
  if constexpr (Count == 1) return *values;
  else return combine<K>(over_values<K, Count / 2>(values), over_values<K, Count / 2>(values + Count / 2));
}

// `members` has the bits in which the numbers of a team's threads differ. Each gets the result.
template <Kind K, class T>
SDFG_MMA_DEVICE T over_lanes(T value, unsigned members) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2)
    if (members & bit) value = combine<K>(value, exchange(value, bit));
  return value;
}

template <Kind K, int Bit, class T>
SDFG_MMA_DEVICE T over_warps(const T *shared, unsigned thread, unsigned members) {
  if constexpr (Bit < 32) return shared[thread];
  else {
    const T lower = over_warps<K, Bit / 2>(shared, thread & ~(members & Bit), members);
    return members & Bit ? combine<K>(lower, over_warps<K, Bit / 2>(shared, thread | Bit, members)) : lower;
  }
}

template <Kind K, int Count, int Threads, class T>
SDFG_MMA_DEVICE void over_team(T *values, T *shared, unsigned members) {
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = over_lanes<K>(values[i], members);
  if (members < 32) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) shared[i * Threads + threadIdx.x] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = over_warps<K, Threads / 2>(shared + i * Threads, threadIdx.x, members);
  __syncthreads();
}

}  // namespace sdfg_mma
