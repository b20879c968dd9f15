// What lowered host nodes call. Everything is static: an emulated and a real library may share a process.
#pragma once

#include <cstdint>
#include <cstdio>

#include "kept.h"
#include "sizes.h"
#ifndef SDFG_MMA_LINKS_RUNTIME  // `compile` builds it once for all programs
#include "kept.cpp"
#endif

template <class State>
static sdfg_mma::Kept *sdfg_mma_kept_by(State *state) {
  if (!state->mma_kept) state->mma_kept = sdfg_mma::start_keeping();
  return static_cast<sdfg_mma::Kept *>(state->mma_kept);
}

static thread_local const char *sdfg_mma_complaint = nullptr;  // the first of a call

// An error recorded in the context stops our later launches, and DaCe raises it when the call returns.
template <class Context>
static void sdfg_mma_require_in(Context *context, bool holds, const char *complaint) {
  if (holds || context->lasterror) return;
  sdfg_mma_complaint = complaint;
  std::fprintf(stderr, "sdfg_mma: %s\n", complaint);
  context->record_error(cudaErrorInvalidValue);
}

[[maybe_unused]] static int sdfg_mma_sm_count() { return sdfg_mma::sm_count(); }

// ---- Operands. `sizes` holds a stride and an extent for each dimension: first the line's, then the lines'.

// Whether it can be moved in 16-byte vectors, by cp.async or TMA. A tensor map's dimensions must nest.
template <class T, class... Sizes>
static bool sdfg_mma_aligned(const T *base, int64_t offset, Sizes... sizes) {
  const int64_t size[] = {sizes...};
  bool aligned = size[0] == 1 && size[1] > 0;
  int64_t inside = size[1];
  for (unsigned at = 2; at < sizeof...(sizes); at += 2) {
    const int64_t stride = size[at], extent = size[at + 1], bytes = stride * int64_t(sizeof(T));
    if (extent == 1) continue;
    aligned &= extent > 1 && stride >= inside && bytes % 16 == 0 && bytes < int64_t(1) << 40;
    inside = stride * extent;
  }
  return aligned && reinterpret_cast<uintptr_t>(base + offset) % 16 == 0;
}

template <class State, class T, class... Sizes>
static CUtensorMap sdfg_mma_encode_in(State *state, unsigned line_axis, bool needed, bool to_tf32, unsigned box_lines, unsigned swizzle,
                                      const T *base, int64_t offset, Sizes... sizes) {
  auto *context = state->gpu_context;
  const sdfg_mma::MapKey key{{reinterpret_cast<intptr_t>(base + offset), to_tf32 ? 0 : int(sizeof(T)), box_lines << 3 | line_axis, swizzle, sizes...}};
  if (const CUtensorMap *known = sdfg_mma::known_map(sdfg_mma_kept_by(state), key)) return *known;

  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(sdfg_mma::driver_function("cuTensorMapEncodeTiled"));
  sdfg_mma::bind_context();
  CUtensorMap map{};
  if (!sdfg_mma_aligned(base, offset, sizes...)) {
    sdfg_mma_require_in(context, !needed, "an operand of a TMA load is not aligned; guard it with an AlignmentTest");
    return map;
  }
  constexpr unsigned rank = sizeof...(sizes) / 2;
  const int64_t size[] = {sizes...};
  cuuint64_t extents[rank], step_bytes[rank];
  for (unsigned axis = 0; axis < rank; ++axis) {
    extents[axis] = size[2 * axis + 1];
    const bool has_stride = axis == 0 || extents[axis] > 1;
    step_bytes[axis] = has_stride ? size[2 * axis] * sizeof(T) : (step_bytes[axis - 1] * extents[axis - 1] + 15) / 16 * 16;
  }
  const auto type = to_tf32          ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                    : sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                    : sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                     : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const auto mode = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                    : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                    : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                    : CU_TENSOR_MAP_SWIZZLE_NONE;
  cuuint32_t box[] = {cuuint32_t(swizzle / sizeof(T)), 1, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  box[line_axis] = box_lines;
  const bool encoded = encode && CUDA_SUCCESS == encode(&map, type, rank, const_cast<T *>(base + offset), extents,
                                                        step_bytes + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, mode,
                                                        CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  sdfg_mma_require_in(context, encoded, "the driver could not encode a tensor map; it must support CUDA 12 or later");
  if (encoded) sdfg_mma::keep_map(sdfg_mma_kept_by(state), key, map);
  return map;
}

// ---- GPU memory

struct sdfg_mma_pointer {
  void *memory = nullptr;

  template <class T>
  operator T *() const { return static_cast<T *>(memory); }
};

template <class State>
static sdfg_mma_pointer sdfg_mma_allocated_in(State *state, void *memory) {
  sdfg_mma_require_in(state->gpu_context, memory, "no workspace could be allocated; free some GPU memory");
  return {memory};
}

template <class State>
static sdfg_mma_pointer sdfg_mma_workspace_in(State *state, int slot, int64_t bytes, int64_t skipped = 0) {
  if (bytes <= 0) return {};
  const cudaStream_t stream = state->gpu_context->streams[0];
  char *memory = sdfg_mma_allocated_in(state, sdfg_mma::workspace(sdfg_mma_kept_by(state), stream, slot, bytes));
  return {memory ? memory + skipped : nullptr};
}

// With no bytes asked for, the operand itself.
template <class State, class T>
static sdfg_mma_pointer sdfg_mma_workspace_in(State *state, int slot, int64_t bytes, const T *base, int64_t offset) {
  return bytes == 0 ? sdfg_mma_pointer{const_cast<T *>(base + offset)} : sdfg_mma_workspace_in(state, slot, bytes);
}

template <class State>
static bool sdfg_mma_has_workspace_in(State *state, int slot, int64_t bytes) {
  return bytes > 0 && sdfg_mma::workspace(sdfg_mma_kept_by(state), state->gpu_context->streams[0], slot, bytes);
}

static inline int64_t sdfg_mma_larger(int64_t one, int64_t other) { return one > other ? one : other; }

template <class State>
static sdfg_mma_pointer sdfg_mma_borrow(State *state, int64_t bytes) {
  return sdfg_mma_allocated_in(state, sdfg_mma::borrow(sdfg_mma_kept_by(state), state->gpu_context->streams[0], bytes));
}

template <class State>
static void sdfg_mma_give_back(State *state, const void *memory) {
  sdfg_mma::give_back(sdfg_mma_kept_by(state), state->gpu_context->streams[0], memory);
}

// Python tasklets cannot name DaCe's state.
#define sdfg_mma_require(...) sdfg_mma_require_in(__state->gpu_context, __VA_ARGS__)
#define sdfg_mma_encode_along(...) sdfg_mma_encode_in(__state, __VA_ARGS__)
#define sdfg_mma_encode(...) sdfg_mma_encode_along(1, __VA_ARGS__)
#define sdfg_mma_fault_flag() sdfg_mma::fault_flag(sdfg_mma_kept_by(__state))
#define sdfg_mma_has_workspace(...) sdfg_mma_has_workspace_in(__state, __VA_ARGS__)
#define sdfg_mma_workspace(...) sdfg_mma_workspace_in(__state, __VA_ARGS__)
#define sdfg_mma_hold(...) sdfg_mma::hold(sdfg_mma_kept_by(__state), __state->gpu_context->streams[0], __VA_ARGS__)
#define sdfg_mma_held_bytes() sdfg_mma::held_bytes(sdfg_mma_kept_by(__state), __state->gpu_context->streams[0])
#define sdfg_mma_must_fill(owner) sdfg_mma::must_fill(sdfg_mma_kept_by(__state), __state->gpu_context->streams[0], owner)
#define sdfg_mma_release_holds() sdfg_mma::release_holds(sdfg_mma_kept_by(__state), __state->gpu_context->streams[0])
