// The few device functions that lowered blocks call. Whatever depends on a layout is generated instead.
#pragma once
#ifdef __CUDACC__

#include "forms.cuh"
#include "reductions.cuh"
#include "residues.cuh"
#include "rows.cuh"
#include "runs.cuh"
#include "sizes.h"
#include "values.cuh"

namespace sdfg_mma {

// ---- addresses

SDFG_MMA_DEVICE uint32_t shared_address(const void *pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

template <class T>
SDFG_MMA_DEVICE T &at_byte(T *tile, unsigned offset) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return *reinterpret_cast<T *>(reinterpret_cast<Byte *>(tile) + offset);
}

// Keeps the compiler from taking a sum apart, and holding each term in a register.
SDFG_MMA_DEVICE uint32_t whole(uint32_t sum) {
  asm("" : "+r"(sum));
  return sum;
}

// NVRTC gives shared pointers 64 bits, and ptxas then works out each one anew in a loop. This way it keeps `origin`.
SDFG_MMA_DEVICE uint32_t shared_address(const void *origin, const void *pointer) {
  return whole(shared_address(origin)) + (shared_address(pointer) - shared_address(origin));
}

// Hidden from the compiler, which would rather multiply each line's address out anew.
template <class T>
SDFG_MMA_DEVICE T *advanced(T *pointer, int64_t elements) {
  uint64_t address = __cvta_generic_to_global(pointer);
  asm("add.s64 %0, %0, %1;" : "+l"(address) : "l"(elements * int64_t(sizeof(T))));
  return static_cast<T *>(__cvta_global_to_generic(address));
}

// Adds in 32 bits, so that a K loop advances a descriptor with one instruction. In a cluster the upper bits of an
// address number the block. Masking them in `origin` lets all descriptors with that origin share the work.
SDFG_MMA_DEVICE uint64_t descriptor(uint64_t bits, const void *origin, const void *tiles, unsigned vectors) {
  const uint32_t start = shared_address(origin), distance = shared_address(tiles) - start;
  const uint32_t low = uint32_t(bits) + ((start & 0x3FFFF) >> 4) + (distance >> 4) + vectors;
  return bits >> 32 << 32 | low;
}

// The same place in another block of the cluster.
template <class T>
SDFG_MMA_DEVICE T *in_block(T *own, unsigned rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

// ---- indices

SDFG_MMA_DEVICE void report_fault(volatile int *flag, int fault) {
  if (!flag) __trap();  // nobody would hear of it
  flag[fault] = 1;
}

// A negative index counts from the end. -1 for one that lies outside.
template <class T>
SDFG_MMA_DEVICE int64_t checked_index(T given, int64_t extent, int *flag, int fault) {
  const int64_t index = int64_t(given) + (T(-1) < T(0) && int64_t(given) < 0 ? extent : 0);
  if (index >= 0 && index < extent) return index;
  report_fault(flag, fault);
  return -1;
}

// ---- copies

// Where a TMA load for the block alone lands. Only the cluster's spelling is older than sm_100; sm_120 emulates it.
#if __CUDA_ARCH__ >= 1000
#define SDFG_MMA_OWN_SHARED "shared::cta"
#else
#define SDFG_MMA_OWN_SHARED "shared::cluster"
#endif

// Reads `bytes` of the 16, and fills the rest with zeros.
SDFG_MMA_DEVICE void copy_async(uint32_t to, const void *from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

SDFG_MMA_DEVICE void copy_async(uint32_t to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same for GPUs without cp.async.
template <class T>
SDFG_MMA_DEVICE void copy_now(T *to, const T *from, int bytes = 16) {
  constexpr int count = 16 / sizeof(T);
  Vector<T, count> vector;
  if (bytes == 16) vector = load<count>(from);
  else for (int i = 0; i < count; ++i) vector.values[i] = i * int(sizeof(T)) < bytes ? from[i] : convert<T>(0);
  store(to, vector);
}

template <bool Asynchronous, class T>
SDFG_MMA_DEVICE void copy_element(T *to, const T *from) {
  if constexpr (Asynchronous && sizeof(T) >= 4 && alignof(T) == sizeof(T))
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(sizeof(T))
                 : "memory");
  else *to = *from;
}

// In vectors, if both ends start on one.
template <bool Asynchronous, int Count, int Threads, class T>
SDFG_MMA_DEVICE void copy_span(T *to, const T *from, unsigned lane) {
  constexpr int width = 16 / sizeof(T);
  const bool aligned = (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 == 0;
  const int in_vectors = aligned ? Count / width * width : 0;
#pragma unroll 4
  for (int at = lane * width; at < in_vectors; at += Threads * width) {
    if constexpr (Asynchronous) copy_async(shared_address(to + at), from + at);
    else *reinterpret_cast<uint4 *>(to + at) = *reinterpret_cast<const uint4 *>(from + at);
  }
#pragma unroll 2
  for (int at = in_vectors + lane; at < Count; at += Threads) copy_element<Asynchronous>(to + at, from + at);
}

// ---- mbarriers, each by its shared address

SDFG_MMA_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

SDFG_MMA_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile("{\n.reg .pred done;\nretry:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra retry;\n}"
               ::"r"(barrier), "r"(parity) : "memory");
}

SDFG_MMA_DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

SDFG_MMA_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the same barrier in another block of the cluster.
SDFG_MMA_DEVICE void barrier_arrive(uint32_t barrier, unsigned block) {
  asm volatile("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}"
               ::"r"(barrier), "r"(block) : "memory");
}

// ---- threads

SDFG_MMA_DEVICE int elect() {
  int elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}" : "=r"(elected));
  return elected;
}

}  // namespace sdfg_mma
#endif
