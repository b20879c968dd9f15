// Moving runs of consecutive elements of a flattened tensor: in vectors where they allow it, and else one by one.
#pragma once

#include "values.cuh"

namespace sdfg_mma {

struct Mode {
  int64_t extent, stride;
};

// The element of some number, counted with the last mode fastest. It never moves past the last element.
template <int Rank>
struct Cursor {
  Mode modes[Rank];
  int64_t index[Rank], offset = 0, left = 1;

  template <class... Modes>
  SDFG_MMA_DEVICE Cursor(int64_t number, Modes... given) : modes{given...} {
    uint64_t rest = number;
#pragma unroll
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const uint64_t slower = axis ? rest / uint64_t(modes[axis].extent) : 0;
      index[axis] = rest - slower * modes[axis].extent;
      offset += index[axis] * modes[axis].stride;
      left *= modes[axis].extent;
      rest = slower;
    }
    left -= number;
  }

  SDFG_MMA_DEVICE int64_t stride() const { return modes[Rank - 1].stride; }
  SDFG_MMA_DEVICE bool stays_in_line(int count) const { return index[Rank - 1] + count <= modes[Rank - 1].extent; }

  SDFG_MMA_DEVICE bool advance() {
    if (left <= 1) return false;
    --left;
    bool carries = true;
#pragma unroll
    for (int axis = Rank - 1; axis >= 0; --axis) {
      if (!carries) continue;
      offset += modes[axis].stride;
      carries = axis && ++index[axis] == modes[axis].extent;
      if (carries) index[axis] = 0, offset -= modes[axis].extent * modes[axis].stride;
    }
    return true;
  }
};

template <class... Modes>
SDFG_MMA_DEVICE Cursor<sizeof...(Modes)> cursor(int64_t number, Modes... modes) { return {number, modes...}; }

template <class T, int Count>
constexpr int run_width = Count * sizeof(T) < 16 ? Count : 16 / sizeof(T);

template <int Count, class T, int Rank>
SDFG_MMA_DEVICE bool is_vector(const T *first, const Cursor<Rank> &at) {
  const bool aligned = reinterpret_cast<uintptr_t>(first) % (run_width<T, Count> * sizeof(T)) == 0;
  return Count > 1 && at.stride() == 1 && at.stays_in_line(Count) && aligned;
}

// Past the end it repeats the last element, so that no tasklet meets a value that the program has not.
template <int Count, int Spacing, class T, int Rank>
SDFG_MMA_DEVICE void load_run(T *values, const T *base, Cursor<Rank> at) {
  constexpr int width = run_width<T, Count>;
  const T *first = base + at.offset;
  if (is_vector<Count>(first, at)) {
#pragma unroll
    for (int start = 0; start < Count; start += width) {
      const auto vector = load<width>(first + start);
#pragma unroll
      for (int i = 0; i < width; ++i) values[(start + i) * Spacing] = vector.values[i];
    }
  } else if (at.stride() == 0 && (Rank == 1 || at.stays_in_line(Count))) {
    const T value = *first;
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i * Spacing] = value;
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i, at.advance()) values[i * Spacing] = base[at.offset];
  }
}

// In PTX, or the compiler would take the vector apart to share the stores of the slow path.
template <class T, int Count>
SDFG_MMA_DEVICE void store_global(T *to, const Vector<T, Count> &vector) {
  if constexpr (sizeof vector < 8) store(to, vector);
  else {
    uint32_t words[4];
    memcpy(words, &vector, sizeof vector);
    const size_t address = __cvta_generic_to_global(to);
    if constexpr (sizeof vector == 8)
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]) : "memory");
    else
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                   ::"l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  }
}

template <int Count, int Spacing, class T, int Rank>
SDFG_MMA_DEVICE void store_run(T *base, const T *values, Cursor<Rank> at) {
  constexpr int width = run_width<T, Count>;
  T *first = base + at.offset;
  if (is_vector<Count>(first, at)) {
#pragma unroll
    for (int start = 0; start < Count; start += width) {
      Vector<T, width> vector;
#pragma unroll
      for (int i = 0; i < width; ++i) vector.values[i] = values[(start + i) * Spacing];
      store_global(first + start, vector);
    }
  } else {
    bool inside = true;
#pragma unroll
    for (int i = 0; i < Count; ++i, inside = at.advance())
      if (inside) base[at.offset] = values[i * Spacing];
  }
}

}  // namespace sdfg_mma
