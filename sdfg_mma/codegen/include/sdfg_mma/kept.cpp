// Apart from kept.h, since the standard containers take longer to compile than a program's whole host code.
#include "kept.h"

#include <cstring>
#include <map>
#include <utility>
#include <vector>

#pragma GCC visibility push(hidden)
namespace sdfg_mma {

constexpr size_t MOST_TENSOR_MAPS = 1024, MOST_STREAMS = 8, FAULT_FLAG_BYTES = 64;
constexpr size_t WORKSPACES = 11, PARTS = 3, RESIDUES = 10;  // as in nodes/host.py

inline bool operator<(const MapKey &left, const MapKey &right) { return std::memcmp(&left, &right, sizeof left) < 0; }

static const Pool *pool = nullptr;

void use_pool(const Pool *callers) { pool = callers; }

struct Buffer {
  void *memory = nullptr;
  int64_t bytes = 0;
  bool lent = false, pooled = false;

  // cudaFree waits for the kernels that still use it. A pool hands it only to later work on its stream.
  void release() {
    if (pooled) pool->release(memory);
    else if (memory) cudaFree(memory);
  }
};

// cudaDeviceSynchronize would end any capture that is under way.
static void wait_for_device() {
  void *fence = nullptr;
  if (cudaMalloc(&fence, 1) == cudaSuccess) cudaFree(fence);
  else cudaGetLastError(), cudaDeviceSynchronize();
}

struct Hold {
  int64_t offset;
  bool filled;
};

// What one stream, or one capture of a CUDA graph, works in.
struct StreamMemory {
  std::vector<Buffer> buffers = std::vector<Buffer>(WORKSPACES);  // then the temporaries
  std::vector<Buffer> outgrown;  // a CUDA graph holds their addresses
  std::map<int, Hold> holds;  // by their owners
  int64_t held_bytes = 0;
  cudaStream_t stream = nullptr;
  bool captured = false;
  uint64_t last_use = 0;

  void *grow(Buffer &buffer, int64_t wanted) {
    if (buffer.bytes >= wanted) return buffer.memory;
    Buffer &residues = buffers[RESIDUES];
    // Products can do without residues, so those give way: but not to a reduction's parts, which they need themselves.
    if (!replace(buffer, wanted) && residues.memory && &buffer != &buffers[PARTS]) replace(residues, 0), replace(buffer, wanted);
    return buffer.memory;
  }

  bool replace(Buffer &buffer, int64_t wanted) {
    if (&buffer == &buffers[RESIDUES])
      for (auto &entry : holds) entry.second.filled = false;
    const int mode = exchange_capture_mode(cudaStreamCaptureModeRelaxed);  // any other forbids allocating in a capture
    if (captured) outgrown.push_back(buffer);
    else buffer.release();
    buffer = {wanted && pool && !captured ? pool->take(wanted) : nullptr, wanted};  // a graph outlives its stream
    buffer.pooled = buffer.memory != nullptr;
    if (wanted && !buffer.pooled && cudaMalloc(&buffer.memory, wanted) != cudaSuccess)
      buffer = {}, cudaGetLastError();  // or the caller's next launch would report it as its own
    exchange_capture_mode(mode);
    return buffer.memory != nullptr;
  }

  const Buffer *one_from_the_pool() const {
    for (const auto &buffer : buffers)
      if (buffer.pooled) return &buffer;
    return nullptr;
  }

  ~StreamMemory() {
    const int mode = exchange_capture_mode(cudaStreamCaptureModeRelaxed);
    if (one_from_the_pool()) wait_for_device();  // CuPy's takes a new stream with this one's handle for this one
    for (auto &buffer : buffers) buffer.release();
    for (auto &buffer : outgrown) buffer.release();
    exchange_capture_mode(mode);
  }
};

struct Kept {
  std::map<MapKey, CUtensorMap> tensor_maps;
  std::map<std::pair<bool, unsigned long long>, StreamMemory> memory;  // by a capture's or a stream's id
  uint64_t uses = 0;
  int deaths = 0;
  int **fault_flag = nullptr;

  // Not by handle: a new stream may get that of a destroyed one whose work is still under way.
  StreamMemory &memory_of(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaStreamGetCaptureInfo(stream, &status, &id);
    const bool captured = status != cudaStreamCaptureStatusNone;
    if (!captured) cudaStreamGetId(stream, &id);
    if (!captured && !memory.contains({false, id})) make_room_for(stream);
    StreamMemory &own = memory[{captured, id}];
    own.stream = stream, own.captured = captured, own.last_use = ++uses;
    if (pool && pool->deaths != deaths) drop_orphans(own);
    return own;
  }

  void drop_orphans(const StreamMemory &in_use) {
    deaths = pool->deaths;
    std::erase_if(memory, [&](const auto &entry) {
      const Buffer *buffer = entry.second.one_from_the_pool();
      return &entry.second != &in_use && buffer && pool->is_orphan(buffer->memory);
    });
  }

  // CUDA itself tells nobody that a stream has died. One has if its handle is back; else the longest unused goes.
  void make_room_for(cudaStream_t stream) {
    auto oldest = memory.end();
    size_t streams = 0;
    for (auto at = memory.begin(); at != memory.end(); ++at) {
      if (at->second.captured) continue;
      if (at->second.stream == stream && stream != cudaStreamPerThread) return void(memory.erase(at));
      if (!streams++ || at->second.last_use < oldest->second.last_use) oldest = at;
    }
    if (streams >= MOST_STREAMS) memory.erase(oldest);
  }
};

Kept *start_keeping() { return new Kept; }

void stop_keeping(Kept *kept) { delete kept; }

const CUtensorMap *known_map(Kept *kept, const MapKey &key) {
  const auto found = kept->tensor_maps.find(key);
  return found == kept->tensor_maps.end() ? nullptr : &found->second;
}

void keep_map(Kept *kept, const MapKey &key, const CUtensorMap &map) {
  if (kept->tensor_maps.size() == MOST_TENSOR_MAPS) kept->tensor_maps.clear();
  kept->tensor_maps.emplace(key, map);
}

void *workspace(Kept *kept, cudaStream_t stream, int slot, int64_t bytes) {
  StreamMemory &own = kept->memory_of(stream);
  return own.grow(own.buffers[slot], bytes);
}

// The first free buffer whatever its size, so that a second call finds each as large as it needs it.
void *borrow(Kept *kept, cudaStream_t stream, int64_t bytes) {
  StreamMemory &own = kept->memory_of(stream);
  auto &buffers = own.buffers;
  size_t number = WORKSPACES;
  while (number < buffers.size() && buffers[number].lent) ++number;
  if (number == buffers.size()) buffers.emplace_back();
  void *memory = own.grow(buffers[number], bytes > 0 ? bytes : 1);
  buffers[number].lent = memory != nullptr;
  return memory;
}

void give_back(Kept *kept, cudaStream_t stream, const void *memory) {
  for (auto &buffer : kept->memory_of(stream).buffers) buffer.lent &= buffer.memory != memory;
}

int64_t hold(Kept *kept, cudaStream_t stream, int owner, int64_t bytes, int64_t limit) {
  StreamMemory &own = kept->memory_of(stream);
  if (own.holds.contains(owner)) return own.holds[owner].offset;
  if (bytes <= 0 || own.held_bytes + bytes > limit) return -1;
  own.holds[owner] = {own.held_bytes, false};
  own.held_bytes += bytes;
  return own.holds[owner].offset;
}

int64_t held_bytes(Kept *kept, cudaStream_t stream) { return kept->memory_of(stream).held_bytes; }

bool must_fill(Kept *kept, cudaStream_t stream, int owner) {
  auto &holds = kept->memory_of(stream).holds;
  return !holds.contains(owner) || !std::exchange(holds[owner].filled, true);
}

void release_holds(Kept *kept, cudaStream_t stream) {
  StreamMemory &own = kept->memory_of(stream);
  own.holds.clear(), own.held_bytes = 0;
}

void free_fault_flag(int *flag) { cudaFreeHost(flag); }

int *fault_flag(Kept *kept) {
  if (!kept->fault_flag) return nullptr;
  if (*kept->fault_flag) return *kept->fault_flag;
  const int mode = exchange_capture_mode(cudaStreamCaptureModeRelaxed);
  void *words = nullptr;
  if (cudaHostAlloc(&words, FAULT_FLAG_BYTES, cudaHostAllocMapped) == cudaSuccess) std::memset(words, 0, FAULT_FLAG_BYTES);
  else words = nullptr, cudaGetLastError();
  exchange_capture_mode(mode);
  return *kept->fault_flag = static_cast<int *>(words);
}

void report_faults_to(Kept *kept, int **place) { kept->fault_flag = place; }

cudaError_t bind_context() {
  static const auto current = reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  if (!current) return cudaErrorInsufficientDriver;
  if (const auto error = current(&context); error || context) return cudaError_t(error);
  int device = 0;
  cudaGetDevice(&device);
  return cudaSetDevice(device);
}

int sm_count() {
  int device = 0, count = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

int exchange_capture_mode(int mode) {
  auto exchanged = cudaStreamCaptureMode(mode);
  cudaThreadExchangeStreamCaptureMode(&exchanged);
  return exchanged;
}

void *driver_function(const char *name) {
  void *function = nullptr;
  cudaDriverEntryPointQueryResult status;
#if CUDART_VERSION >= 13000  // a runtime of CUDA 12 that is already loaded may be too old for it
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &status);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &status);
#endif
  return function;
}

}  // namespace sdfg_mma
#pragma GCC visibility pop
