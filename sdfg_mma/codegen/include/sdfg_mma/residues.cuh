// float64 as integers, and those as one byte for each of some moduli. docs/float64.md has the proof.
#pragma once

#include "values.cuh"

namespace sdfg_mma {

// ---- lines: the rows of A and the columns of B

constexpr double LEAST_SQUARES = 0x1p-900, MOST_SQUARES = 0x1p900;

SDFG_MMA_DEVICE bool is_in_range(double squares) { return squares >= LEAST_SQUARES && squares <= MOST_SQUARES; }
SDFG_MMA_DEVICE double inverse_of_power(double power) { return __longlong_as_double((2046ll << 52) - __double_as_longlong(power)); }

template <class T>
SDFG_MMA_DEVICE double squared(T value) {
  const double real = component(value, 0), imaginary = component(value, 1);
  return Complex<T> ? real * real + imaginary * imaginary : real * real;
}

template <class T>
SDFG_MMA_DEVICE double taxicab(T value) { return fabs(component(value, 0)) + fabs(component(value, 1)); }

// The largest power of two that keeps a line's 2-norm within the limit.
SDFG_MMA_DEVICE double line_scale(double squares, double limit) {
  return is_in_range(squares) ? __longlong_as_double(__double_as_longlong(limit / sqrt(squares)) & 0x7FFll << 52) : 1;
}

// A line's share of the error's bound. A line of zeros is exact beside any other that is in range.
SDFG_MMA_DEVICE float line_error(double squares, double norm, double scale, double depth, double factor) {
  if (norm == 0) return -0x1p120f;
  return is_in_range(squares) ? float((norm * scale + depth / 2) * factor) : __uint_as_float(0x7F800000);
}

// ---- residues

// Congruent to Factor * value, for a value under 2^62 in size.
template <unsigned Modulus, unsigned Factor>
SDFG_MMA_DEVICE uint32_t folded(int64_t value, uint32_t sum) {
  constexpr auto weights = [](int first) {
    uint32_t packed = 0;
    for (int byte = 0; byte < 4; ++byte) packed |= uint32_t((1ull << 8 * (first + byte)) % Modulus * Factor % Modulus) << 8 * byte;
    return packed;
  };
  constexpr uint32_t low = weights(0), high = weights(4), back = Modulus - (1ull << 62) % Modulus * Factor % Modulus;
  const uint64_t positive = uint64_t(value) + (1ull << 62);
  return __dp4a(uint32_t(positive), low, __dp4a(uint32_t(positive >> 32), high, sum + back));
}

// Of real + Root * imaginary, the nearest to zero.
template <unsigned Modulus, unsigned Root>
SDFG_MMA_DEVICE int8_t residue(int64_t real, int64_t imaginary) {
  uint32_t sum = folded<Modulus, 1>(real, Modulus / 2);
  if constexpr (Root != 0) sum = folded<Modulus, Root>(imaginary, sum);
  return int8_t(int(sum % Modulus) - int(Modulus / 2));
}

// Never more than the size of the value, counted in units.
SDFG_MMA_DEVICE int8_t magnitude_below(int64_t real, int64_t imaginary, float per_unit) {
  const float x = float(real), y = float(imaginary);
  return int8_t(fminf(127, (imaginary ? sqrtf(x * x + y * y) : fabsf(x)) * per_unit));
}

// Of the next 16, or of fewer.
SDFG_MMA_DEVICE unsigned any_byte(const uint8_t *bytes, int count) {
  if (count >= 16) {
    const uint4 words = *reinterpret_cast<const uint4 *>(bytes);
    return words.x | words.y | words.z | words.w;
  }
  unsigned any = 0;
  for (int byte = 0; byte < count; ++byte) any |= bytes[byte];
  return any;
}

// ---- and back

struct Weight {
  uint32_t limbs[4], share;  // the lowest first; and its share of the moduli's product, in units of 2^-32
};

struct Remainder {
  uint64_t limbs[4], share;

  SDFG_MMA_DEVICE void add(uint32_t residue, Weight weight) {
#pragma unroll
    for (int limb = 0; limb < 4; ++limb) limbs[limb] += uint64_t(residue) * weight.limbs[limb];
    share += uint64_t(residue) * weight.share;
  }

  // `minus_product` is that of the moduli, negated modulo 2^128. All is exact until one rounding at the end.
  SDFG_MMA_DEVICE double nearest_to_zero(Weight minus_product) {
    add(uint32_t((share + (1u << 31)) >> 32), minus_product);
#pragma unroll
    for (int limb = 1; limb < 4; ++limb) limbs[limb] += limbs[limb - 1] >> 32;
    uint64_t low = limbs[1] << 32 | uint32_t(limbs[0]), high = limbs[3] << 32 | uint32_t(limbs[2]);
    const bool is_negative = high >> 63;
    if (is_negative) low = -low, high = ~high + (low == 0);
    const int excess = 64 - __clzll(high);
    if (excess) low = high << (64 - excess) | low >> excess | (low << (64 - excess) != 0);
    const double size = __ull2double_rn(low) * __longlong_as_double(int64_t(1023 + excess) << 52);
    return is_negative ? -size : size;
  }
};

}  // namespace sdfg_mma

// For Python tasklets, which know no namespaces. The table has a byte for each modulus, less one.
template <class... Words>
SDFG_MMA_DEVICE uint8_t sdfg_mma_reduced(int sum, int number, Words... table) {
  int place = 0, word = 0;
  ((word = number / 3 == place++ ? int(table) : word), ...);
  const int modulus = (word >> 8 * (number % 3) & 255) + 1;
  const int rest = int(unsigned(sum) - unsigned(__mulhi(sum, int(0xFFFFFFFFu / modulus))) * modulus);
  return rest < 0 ? rest + modulus : rest >= modulus ? rest - modulus : rest;
}
