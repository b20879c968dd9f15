// Arithmetic on single values of any element type.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#define SDFG_MMA_DEVICE __device__ __forceinline__

namespace sdfg_mma {

template <class T>
concept Complex = requires(T value) { value.imag(); };

template <class T>
concept NarrowFloat = std::is_class_v<T> && sizeof(T) <= 2;

// ---- conversions

// Rounds once, to nearest.
template <class To, class From>
SDFG_MMA_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) return value;
  else if constexpr (NarrowFloat<From>) return convert<To>(float(value));
  else if constexpr (Complex<To> && !Complex<From>) return To(convert<typename To::value_type>(value));
  else if constexpr (NarrowFloat<To> && std::is_integral_v<From>)
    return convert<To>(std::conditional_t<(sizeof(From) < 4), float, double>(value));
#ifdef __CUDA_FP8_TYPES_EXIST__
  else if constexpr (NarrowFloat<To> && sizeof(To) == 1) {  // the constructor saturates, and NumPy does not
    To result;
    result.__x = __nv_cvt_double_to_fp8(value, __NV_NOSAT, std::is_same_v<To, __nv_fp8_e4m3> ? __NV_E4M3 : __NV_E5M2);
    return result;
  }
#endif
  else return To(value);
}

// Converting 0 to a narrow type is an asm statement, beside which a masked load would become a branch.
template <class T>
SDFG_MMA_DEVICE T zero() {
  T value;
  memset(&value, 0, sizeof value);
  return value;
}

// The real (0) or the imaginary (1) part.
template <class T>
SDFG_MMA_DEVICE auto component(T value, int number) {
  if constexpr (Complex<T>) return number ? value.imag() : value.real();
  else return number ? convert<T>(0.0f) : value;
}

template <Complex T>
SDFG_MMA_DEVICE auto &component_at(T &value, int number) { return reinterpret_cast<T::value_type *>(&value)[number]; }

template <Complex T>
SDFG_MMA_DEVICE T conjugate(T value) { return {value.real(), -value.imag()}; }

// Neighbouring values that move in one access.
template <class T, int Count>
struct alignas(Count * sizeof(T)) Vector {
  T values[Count];
};

// Vectors move as plain words, since the compiler copies class types member by member.
template <class T, int Count, int Bytes = Count * sizeof(T)>
using Words = std::conditional_t<Bytes == 16, uint4, std::conditional_t<Bytes == 8, uint2,
              std::conditional_t<Bytes == 4, uint32_t, Vector<T, Count>>>>;

template <int Count, class T>
SDFG_MMA_DEVICE Vector<T, Count> load(const T *from, bool wanted = true) {
  Words<T, Count> words{};
  if (wanted) words = *reinterpret_cast<const Words<T, Count> *>(from);
  Vector<T, Count> vector;
  memcpy(&vector, &words, sizeof words);
  return vector;
}

template <class T, int Count>
SDFG_MMA_DEVICE void store(T *to, const Vector<T, Count> &vector) {
  Words<T, Count> words;
  memcpy(&words, &vector, sizeof words);
  *reinterpret_cast<Words<T, Count> *>(to) = words;
}

// Of values, where a conditional would choose between addresses and move registers to the stack.
template <class T>
SDFG_MMA_DEVICE Vector<T, 2> select(bool first, Vector<T, 2> one, Vector<T, 2> other) {
  return {first ? T(one.values[0]) : T(other.values[0]), first ? T(one.values[1]) : T(other.values[1])};
}

template <class To, class From>
SDFG_MMA_DEVICE Vector<To, 2> convert_pair(const From *values) {
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, __half>) {
    const __half2 both = __floats2half2_rn(values[0], values[1]);
    return {both.x, both.y};
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, __nv_bfloat16>) {
    const __nv_bfloat162 both = __floats2bfloat162_rn(values[0], values[1]);
    return {both.x, both.y};
  } else {
    return {convert<To>(values[0]), convert<To>(values[1])};
  }
}

// Neighbouring values as one register, and back.
template <class T>
SDFG_MMA_DEVICE uint32_t pack(const T *values) {
  uint32_t bits;
  memcpy(&bits, values, sizeof bits);
  return bits;
}

template <class T, int Count>
SDFG_MMA_DEVICE uint32_t pack(Vector<T, Count> vector) { return pack(vector.values); }

template <class T>
SDFG_MMA_DEVICE void unpack(uint32_t bits, T *values) { memcpy(values, &bits, sizeof bits); }

// ---- float32 as a sum of bfloat16 planes

constexpr uint32_t TINY = (127 - 100) << 23, LARGE = (127 + 127) << 23;  // the bits of 2^-100 and 2^127

SDFG_MMA_DEVICE uint32_t magnitude(float value) { return __float_as_uint(value) & 0x7FFFFFFF; }
SDFG_MMA_DEVICE bool is_tiny(float value) { return magnitude(value) - 1 < TINY - 1; }

// A value whose planes would underflow becomes NaN, as do the planes of one that overflows.
// Two values take one conversion, and come as one register.
SDFG_MMA_DEVICE uint32_t planes(float low, float high, int number) {
  const float nan = __uint_as_float(0x7FC00000);
  float values[2] = {is_tiny(low) ? nan : low, is_tiny(high) ? nan : high};
  uint32_t both = pack(convert_pair<__nv_bfloat16>(values));
  for (int before = 0; before < number; ++before) {
    values[0] -= __uint_as_float(both << 16);
    values[1] -= __uint_as_float(both & 0xFFFF0000);
    both = pack(convert_pair<__nv_bfloat16>(values));
  }
  return both;
}

// ---- sums that may have left their type's range

SDFG_MMA_DEVICE bool is_doubtful(float sum) { return is_tiny(sum) || magnitude(sum) >= LARGE; }
SDFG_MMA_DEVICE bool is_doubtful(double sum) {
  const uint32_t exponent = uint32_t(__double2hiint(sum)) >> 20 & 0x7FF;
  return (exponent < 54 && sum != 0) || exponent >= 2046;
}

template <Complex T>
SDFG_MMA_DEVICE bool is_doubtful(T sum) { return is_doubtful(sum.real()) | is_doubtful(sum.imag()); }

template <class T>
SDFG_MMA_DEVICE bool is_zero(T value) { return component(value, 0) == 0 && component(value, 1) == 0; }

// Whether it would lift products that have underflowed to zero back into the normal range.
template <class T>
SDFG_MMA_DEVICE bool is_huge(T factor) {
  const auto real = component(factor, 0), imaginary = component(factor, 1);
  return real * real + imaginary * imaginary >= (sizeof real == 4 ? 0x1p46f : 0x1p104f);
}

// Half of TF32's last place is added, so that the tensor core's truncation rounds. A NaN comes out quiet.
SDFG_MMA_DEVICE uint32_t tf32(float value) {
  return __float_as_uint(__fmaf_rn(__uint_as_float(__float_as_uint(value) & 0xFF800000), 0x1p-11f, value));
}

// ---- arithmetic that no compiler flag contracts or flushes to zero; integers wrap

SDFG_MMA_DEVICE float multiply_add(float left, float right, float sum) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(left), "f"(right));
  return sum;
}

SDFG_MMA_DEVICE float multiply(float left, float right) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
  return left;
}

SDFG_MMA_DEVICE float add(float left, float right) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
  return left;
}

SDFG_MMA_DEVICE double multiply_add(double left, double right, double sum) { return __fma_rn(left, right, sum); }
SDFG_MMA_DEVICE double multiply(double left, double right) { return __dmul_rn(left, right); }
SDFG_MMA_DEVICE double add(double left, double right) { return __dadd_rn(left, right); }

template <class T>
SDFG_MMA_DEVICE T add(T left, T right) {
  if constexpr (Complex<T>) return {add(left.real(), right.real()), add(left.imag(), right.imag())};
  else return T(std::make_unsigned_t<T>(left) + right);
}

template <int Number, Complex T>
SDFG_MMA_DEVICE T add_to_component(T sum, typename T::value_type addend) {
  return {Number ? sum.real() : add(sum.real(), addend), Number ? add(sum.imag(), addend) : sum.imag()};
}

template <class T>
SDFG_MMA_DEVICE T multiply_add(T left, T right, T sum) {
  if constexpr (Complex<T>)
    return {multiply_add(left.real(), right.real(), multiply_add(-left.imag(), right.imag(), sum.real())),
            multiply_add(left.real(), right.imag(), multiply_add(left.imag(), right.real(), sum.imag()))};
  else return T(std::make_unsigned_t<T>(left) * right + sum);
}

template <class T>
SDFG_MMA_DEVICE T multiply(T left, T right) { return multiply_add(left, right, T(0)); }

// The value of the lane whose number differs in these bits.
template <class T>
SDFG_MMA_DEVICE T exchange(T value, int bits) {
  if constexpr (Complex<T>) return {exchange(value.real(), bits), exchange(value.imag(), bits)};
  else return __shfl_xor_sync(0xffffffff, value, bits);
}

// Four neighbouring lanes each hold four pairs. Pair j of lane i changes places with pair i of lane j.
template <class T>
SDFG_MMA_DEVICE Vector<T, 8> transposed_in_quad(Vector<T, 8> vector) {
  std::conditional_t<sizeof(T) == 2, uint32_t, uint16_t> pairs[4];
  memcpy(pairs, &vector, sizeof pairs);
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t own = pairs[low], other = pairs[low + bit], received = exchange(upper ? own : other, bit);
      pairs[low] = upper ? received : own;
      pairs[low + bit] = upper ? other : received;
    }
  }
  memcpy(&vector, pairs, sizeof pairs);
  return vector;
}

// Keeps the compiler from moving uses of a register across an asynchronous instruction's fence or wait.
SDFG_MMA_DEVICE void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
SDFG_MMA_DEVICE void pin(int &value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace sdfg_mma
