// The integer functions that DaCe prints for symbolic expressions, for code that does without its headers.
#pragma once

template <class A, class B>
constexpr auto int_floor(A top, B bottom) { return top / bottom; }

template <class A, class B>
constexpr auto int_ceil(A top, B bottom) { return (top + bottom - 1) / bottom; }

template <class A, class... Rest>
constexpr auto Min(A first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return first;
  else return first < Min(rest...) ? first : Min(rest...);
}

template <class A, class... Rest>
constexpr auto Max(A first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return first;
  else return first > Max(rest...) ? first : Max(rest...);
}

template <class A, class B>
constexpr auto bitwise_and(A left, B right) { return left & right; }

template <class A, class B>
constexpr auto bitwise_xor(A left, B right) { return left ^ right; }
