// What a program keeps from call to call, so that a warm call neither allocates nor encodes.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

// An emulated and a real library may share a process.
#pragma GCC visibility push(hidden)
namespace sdfg_mma {

struct Kept;

struct MapKey {
  int64_t fields[14];  // the address, element and box, and five strides and extents
};

// The caller's allocator. Mirrored in runtime/pools.py.
struct Pool {
  void *(*take)(int64_t bytes);  // null if it has nothing to give
  void (*release)(void *memory);
  int (*is_orphan)(void *memory);  // whether the stream that it was taken for has died
  int deaths;                      // of streams, so far
};

void use_pool(const Pool *pool);

Kept *start_keeping();
void stop_keeping(Kept *kept);

const CUtensorMap *known_map(Kept *kept, const MapKey &key);
void keep_map(Kept *kept, const MapKey &key, const CUtensorMap &map);

// A program's work takes turns on a stream, so a buffer is free for the next user at once. Null: out of memory.
void *workspace(Kept *kept, cudaStream_t stream, int slot, int64_t bytes);
void *borrow(Kept *kept, cudaStream_t stream, int64_t bytes);
void give_back(Kept *kept, cudaStream_t stream, const void *memory);

// The front of the residues' workspace holds operands that a loop does not change, from one pass to the next.
// `hold` returns the owner's offset, or -1 if all would take more than `limit`.
int64_t hold(Kept *kept, cudaStream_t stream, int owner, int64_t bytes, int64_t limit);
int64_t held_bytes(Kept *kept, cudaStream_t stream);
// Whether the owner has yet to write its bytes, which it then must.
bool must_fill(Kept *kept, cudaStream_t stream, int owner);
void release_holds(Kept *kept, cudaStream_t stream);

// Pinned memory in which kernels report bad data. Null if nobody watches it, or if there is no memory.
int *fault_flag(Kept *kept);
// The watcher finds it at `*place`, once it exists, and frees it.
void report_faults_to(Kept *kept, int **place);
void free_fault_flag(int *flag);

// The driver, unlike the runtime, binds no context to a new thread by itself.
cudaError_t bind_context();

int sm_count();

// Returns the thread's mode before.
int exchange_capture_mode(int mode);

// Null if the driver lacks it. Looking it up spares us linking libcuda, which a machine that builds may not have.
void *driver_function(const char *name);

}  // namespace sdfg_mma
#pragma GCC visibility pop
