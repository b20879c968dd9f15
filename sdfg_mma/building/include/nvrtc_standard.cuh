// NVRTC has no C++ library. This is every header that it is asked for and lacks, as far as DaCe's kernels need them.
// What is left out or left incomplete makes a kernel fail to compile, and nvcc builds that one.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define FLT_MAX 3.40282346638528859811704183484516925e+38F
#define DBL_MAX 1.79769313486231570814527423731704357e+308
#define M_PI 3.14159265358979323846
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)

namespace std {

// ---- type traits. libcu++ has them too, but takes longer to read than a kernel takes to compile.

template <class T, T Value>
struct integral_constant {
  static constexpr T value = Value;
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;

template <class A, class B> struct is_same : bool_constant<false> {};
template <class A> struct is_same<A, A> : bool_constant<true> {};

// Concepts, since a variable would be emitted into every kernel.
template <class A, class B> concept is_same_v = is_same<A, B>::value;
template <class T, class... Kinds> concept is_among = ((is_same_v<T, Kinds> || is_same_v<T, const Kinds>) || ...);
template <class T> concept is_const_v = is_same_v<T, const T>;
template <class T> concept is_class_v = __is_class(T);
template <class T> concept is_unsigned_v = is_among<T, bool, uint8_t, uint16_t, uint32_t, uint64_t, unsigned long long>;
template <class T> concept is_integral_v = is_unsigned_v<T> || is_among<T, char, int8_t, int16_t, int32_t, int64_t, long long>;

template <class T> struct is_integral : bool_constant<is_integral_v<T>> {};
template <class T> struct is_floating_point : bool_constant<is_among<T, float, double>> {};
template <class T> struct is_arithmetic : bool_constant<is_integral_v<T> || is_floating_point<T>::value> {};
template <class T> struct is_unsigned : bool_constant<is_unsigned_v<T>> {};
template <class T> struct is_signed : bool_constant<is_arithmetic<T>::value && !is_unsigned_v<T>> {};
template <class T> struct is_scalar : is_arithmetic<T> {};
template <class T> struct is_fundamental : is_arithmetic<T> {};
template <class T> struct is_trivially_copyable : bool_constant<__is_trivially_copyable(T)> {};
template <class T, class... From> struct is_constructible : bool_constant<__is_constructible(T, From...)> {};
template <class... Tests> struct disjunction : bool_constant<(Tests::value || ...)> {};

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool Holds, class T = void> using enable_if_t = typename enable_if<Holds, T>::type;

template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool Holds, class A, class B> using conditional_t = typename conditional<Holds, A, B>::type;

template <class...> using void_t = void;
template <class T> struct remove_reference { using type = T; };
template <class T> struct remove_reference<T &> { using type = T; };
template <class T> using remove_reference_t = typename remove_reference<T>::type;
template <class T> T &&declval();
template <class T> T decayed(T);
template <class T> using decay_t = decltype(decayed(declval<T>()));

template <class T>
using make_unsigned_t = conditional_t<sizeof(T) == 1, uint8_t, conditional_t<sizeof(T) == 2, uint16_t,
                        conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

template <class A, class B, class = void> struct either {};
template <class A, class B> struct either<A, B, void_t<decltype(false ? declval<A>() : declval<B>())>> {
  using type = decay_t<decltype(false ? declval<A>() : declval<B>())>;
};
template <class... Types> struct common_type {};
template <class... Types> using common_type_t = typename common_type<Types...>::type;
template <class A> struct common_type<A> { using type = A; };
template <class A, class B> struct common_type<A, B> : either<A, B> {};
template <class A, class B, class C, class... Rest>
struct common_type<A, B, C, Rest...> : common_type<common_type_t<A, B>, C, Rest...> {};

template <class T>
struct numeric_limits {
  static constexpr T quiet_NaN() { return __builtin_bit_cast(float, 0x7FC00000); }
};

}  // namespace std

// ---- <cmath>: CUDA's own functions, with the standard's rule that integers and mixed arguments become double.

#define SDFG_MMA_UNARY(name)                             \
  template <class T> requires std::is_integral_v<T>      \
  double name(T x) { return name(double(x)); }           \
  namespace std { using ::name; }
#define SDFG_MMA_BINARY(name)                                                                            \
  template <class A, class B> requires(std::is_arithmetic<A>::value && std::is_arithmetic<B>::value)     \
  double name(A x, B y) { return name(double(x), double(y)); }                                           \
  namespace std { using ::name; }

SDFG_MMA_UNARY(acos) SDFG_MMA_UNARY(acosh) SDFG_MMA_UNARY(asin) SDFG_MMA_UNARY(asinh) SDFG_MMA_UNARY(atan)
SDFG_MMA_UNARY(atanh) SDFG_MMA_UNARY(cbrt) SDFG_MMA_UNARY(ceil) SDFG_MMA_UNARY(cos) SDFG_MMA_UNARY(cosh)
SDFG_MMA_UNARY(erf) SDFG_MMA_UNARY(erfc) SDFG_MMA_UNARY(exp) SDFG_MMA_UNARY(exp2) SDFG_MMA_UNARY(expm1)
SDFG_MMA_UNARY(floor) SDFG_MMA_UNARY(lgamma) SDFG_MMA_UNARY(log) SDFG_MMA_UNARY(log10) SDFG_MMA_UNARY(log1p)
SDFG_MMA_UNARY(log2) SDFG_MMA_UNARY(nearbyint) SDFG_MMA_UNARY(rint) SDFG_MMA_UNARY(round) SDFG_MMA_UNARY(sin)
SDFG_MMA_UNARY(sinh) SDFG_MMA_UNARY(sqrt) SDFG_MMA_UNARY(tan) SDFG_MMA_UNARY(tanh) SDFG_MMA_UNARY(tgamma)
SDFG_MMA_UNARY(trunc)
SDFG_MMA_BINARY(atan2) SDFG_MMA_BINARY(copysign) SDFG_MMA_BINARY(fdim) SDFG_MMA_BINARY(fmax) SDFG_MMA_BINARY(fmin)
SDFG_MMA_BINARY(fmod) SDFG_MMA_BINARY(hypot) SDFG_MMA_BINARY(remainder)

// NVRTC's own have other types than the standard's, and cannot be redeclared.
#define SDFG_MMA_TEST(name)                                \
  inline bool standard_##name(float x) { return name(x); } \
  inline bool standard_##name(double x) { return name(x); }
SDFG_MMA_TEST(isfinite) SDFG_MMA_TEST(isinf) SDFG_MMA_TEST(isnan) SDFG_MMA_TEST(signbit)
inline float standard_pow(float x, float y) { return powf(x, y); }
inline double standard_pow(double x, double y) { return pow(x, y); }
#define isfinite standard_isfinite
#define isinf standard_isinf
#define isnan standard_isnan
#define signbit standard_signbit
#define pow standard_pow
SDFG_MMA_BINARY(pow)

namespace std {

using ::abs, ::frexp, ::isfinite, ::isinf, ::isnan, ::modf, ::signbit;

// ---- only named, in parts of DaCe's headers that no kernel of ours reaches

template <class T> struct complex;
struct Missing;
void arg(Missing &), conj(Missing &), div(Missing &), gcd(Missing &), lcm(Missing &);

}  // namespace std

namespace thrust {

template <class T> struct complex;
void conj(std::Missing &), exp(std::Missing &), pow(std::Missing &);

template <class... Types>
struct counting_iterator {
  counting_iterator(Types...) {}
};
template <class... Types>
struct transform_iterator {
  transform_iterator(auto...) {}
};

}  // namespace thrust

#include <driver_types.h>

cudaError_t cudaFuncSetAttribute(...), cudaGetDevice(...), cudaDeviceGetAttribute(...);
const char *cudaGetErrorString(...);
