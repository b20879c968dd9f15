// The values of operands that are stored as a triangle, or as halves of bytes.
#pragma once

#include "values.cuh"

namespace sdfg_mma {

// Reads nothing but the stored triangle, and not even its diagonal if that is taken to be 1.
template <bool Lower, bool Mirrored, bool Hermitian, bool UnitDiagonal, class T>
SDFG_MMA_DEVICE T triangle_element(const T *matrix, int64_t down, int64_t across, int row, int column) {
  const bool stored = Lower ? row >= column : row <= column;
  if (!Mirrored && !stored) return convert<T>(0.0f);
  if (UnitDiagonal && row == column) return convert<T>(1.0f);
  const T value = matrix[(stored ? row : column) * down + (stored ? column : row) * across];
  if constexpr (Hermitian && Complex<T>) return T(value.real(), row == column ? 0 : stored ? value.imag() : -value.imag());
  else return value;
}

// What one half of a byte is read into.
using Int4 = int8_t;
using UInt4 = uint8_t;

template <int Axis, bool Signed>
SDFG_MMA_DEVICE auto nibble(const uint8_t *bytes, int64_t down, int64_t across, int row, int column) {
  const int byte = bytes[(row >> (Axis == 0)) * down + (column >> (Axis == 1)) * across];
  const int bits = byte >> 4 * ((Axis ? column : row) & 1) & 15;
  if constexpr (Signed) return Int4((bits ^ 8) - 8);
  else return UInt4(bits);
}

// Two neighbours along K as one byte. Past an odd depth stands a zero.
template <int Axis, int KAxis>
SDFG_MMA_DEVICE uint8_t nibble_pair(const uint8_t *bytes, int64_t down, int64_t across, int row, int column, int depth) {
  const auto at = [&](int k) { return nibble<Axis, false>(bytes, down, across, KAxis ? row : k, KAxis ? k : column); };
  const int k = 2 * (KAxis ? column : row);
  return at(k) | (k + 1 < depth ? at(k + 1) << 4 : 0);
}

}  // namespace sdfg_mma
