// Floats as integers, and those as one byte for each of some moduli. docs/residues.md has the proof.
#pragma once

#include "values.cuh"

namespace sdfg_mma {

// ---- lines: the rows of A and the columns of B

SDFG_MMA_DEVICE bool is_in_range(double squares, double most) { return squares >= 1 / most && squares <= most; }
SDFG_MMA_DEVICE double inverse_of_power(double power) { return __longlong_as_double((2046ll << 52) - __double_as_longlong(power)); }
SDFG_MMA_DEVICE float inverse_of_power(float power) { return __int_as_float((254 << 23) - __float_as_int(power)); }

template <class T>
SDFG_MMA_DEVICE double squared(T value) {
  const double real = component(value, 0), imaginary = component(value, 1);
  return Complex<T> ? real * real + imaginary * imaginary : real * real;
}

template <class T>
SDFG_MMA_DEVICE double taxicab(T value) { return fabs(component(value, 0)) + fabs(component(value, 1)); }

// The largest power of two that keeps a line's 2-norm within the limit.
SDFG_MMA_DEVICE double line_scale(double squares, double most, double limit) {
  return is_in_range(squares, most) ? __longlong_as_double(__double_as_longlong(limit / sqrt(squares)) & 0x7FFll << 52) : 1;
}

// A line's share of the error's bound. A line of zeros is exact beside any other that is in range.
SDFG_MMA_DEVICE float line_error(double squares, double most, double norm, double scale, double depth, double factor) {
  if (norm == 0) return -0x1p120f;
  return is_in_range(squares, most) ? float((norm * scale + depth / 2) * factor) : __uint_as_float(0x7F800000);
}

// ---- residues

SDFG_MMA_DEVICE int32_t nearest_integer(float value) { return __float2int_rn(value); }
SDFG_MMA_DEVICE int64_t nearest_integer(double value) { return __double2ll_rn(value); }

// Congruent to sum + Factor * value, and less than 2^20 above the sum.
template <unsigned Modulus, unsigned Factor, class Integer>
SDFG_MMA_DEVICE uint32_t folded(Integer value, uint32_t sum) {
  constexpr auto weights = [](int first) {
    uint32_t packed = 0;
    for (int byte = 0; byte < 4; ++byte) packed |= uint32_t((1ull << 8 * (first + byte)) % Modulus * Factor % Modulus) << 8 * byte;
    return packed;
  };
  constexpr uint64_t shift = 1ull << (8 * sizeof(Integer) - 1);
  constexpr uint32_t low = weights(0), high = weights(4), back = Modulus - shift % Modulus * Factor % Modulus;
  const uint64_t positive = uint64_t(value) + shift;
  sum += back;
  if constexpr (sizeof(Integer) == 8) sum = __dp4a(uint32_t(positive >> 32), high, sum);
  return __dp4a(uint32_t(positive), low, sum);
}

// Of real + Root * imaginary, the nearest to zero. The quotient is exact for sums under 2^24.
template <unsigned Modulus, unsigned Root, class Integer>
SDFG_MMA_DEVICE int8_t residue(Integer real, Integer imaginary) {
  uint32_t sum = folded<Modulus, 1>(real, Modulus / 2);
  if constexpr (Root != 0) sum = folded<Modulus, Root>(imaginary, sum);
  return int8_t(sum - __umulhi(sum, 0xFFFFFFFFu / Modulus + 1) * Modulus - Modulus / 2);
}

// Never more than the size of the value, counted in units.
SDFG_MMA_DEVICE int8_t magnitude_below(float real, float imaginary, float per_unit) {
  return int8_t(fminf(127, (imaginary ? sqrtf(real * real + imaginary * imaginary) : fabsf(real)) * per_unit));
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

template <int Limbs>
struct Weight {
  uint32_t limbs[Limbs], share;  // the lowest first; and its share of the moduli's product, in units of 2^-32
};

// Without default member initializers: in an array of two dimensions, CUDA 13.0 applies those only to the first row.
template <int Limbs>
struct Remainder {
  uint64_t limbs[Limbs], share;

  SDFG_MMA_DEVICE void add(uint32_t residue, Weight<Limbs> weight) {
#pragma unroll
    for (int limb = 0; limb < Limbs; ++limb) limbs[limb] += uint64_t(residue) * weight.limbs[limb];
    share += uint64_t(residue) * weight.share;
  }

  // `minus_product` is that of the moduli, negated. All is exact until one rounding: two limbs to a float, four to a double.
  SDFG_MMA_DEVICE auto nearest_to_zero(Weight<Limbs> minus_product) {
    add(uint32_t((share + (1u << 31)) >> 32), minus_product);
#pragma unroll
    for (int limb = 1; limb < Limbs; ++limb) limbs[limb] += limbs[limb - 1] >> 32;
    const uint64_t low = limbs[1] << 32 | uint32_t(limbs[0]);
    if constexpr (Limbs == 2) return __ll2float_rn(int64_t(low));
    else return rounded(low, limbs[3] << 32 | uint32_t(limbs[2]));
  }

  static SDFG_MMA_DEVICE double rounded(uint64_t low, uint64_t high) {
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
