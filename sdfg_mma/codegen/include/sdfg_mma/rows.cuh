// What attention does to every score, in one instruction each.
#pragma once

#include "reductions.cuh"

namespace sdfg_mma {

// As `combine`, but either zero may come out of two.
template <Kind K, class T>
SDFG_MMA_DEVICE T combine_in_row(T left, T right) {
#if __CUDA_ARCH__ >= 800
  if constexpr (K == Kind::max && std::is_same_v<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
    return left;
  }
#endif
  return combine<K>(left, right);
}

// Within 2^-22, and 0 where the result would be subnormal.
SDFG_MMA_DEVICE float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace sdfg_mma
