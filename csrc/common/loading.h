// Brings kernels onto the card. The driver does that at a kernel's first use, with memory that
// torch's allocator may be holding, and a load that runs out of it can spoil the kernel for good.
// So no load starts without room to spare.
#pragma once

#include "common/errors.h"

// After the CUDA headers: see errors.h.
#include <map>
#include <mutex>
#include <utility>

namespace gemm_dispatch {

// Has the host's allocator give its unused memory back to the driver.
inline void (*release_cached_memory)() = [] {};

inline void require_room_to_load(const char* action) {
  constexpr size_t kRoom = 32 << 20;  // several times the largest file's code
  const auto has_room = [] {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "reading the free memory");
    return free >= kRoom;
  };
  if (has_room()) return;
  release_cached_memory();
  if (!has_room()) throw CudaError(cudaErrorMemoryAllocation, action);
}

// For the current device. It must come before any other use of `kernel`.
inline const cudaFuncAttributes& load_kernel(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, cudaFuncAttributes> loaded;
  int device = 0;
  check(cudaGetDevice(&device), "reading the device");
  if (const std::lock_guard lock(mutex); loaded.count({device, kernel}))
    return loaded[{device, kernel}];

  require_room_to_load("finding 32 MB free to load a kernel");
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const std::lock_guard lock(mutex);
  return loaded.try_emplace({device, kernel}, attributes).first->second;
}

template <class... Arguments>
void load_kernel(void (*kernel)(Arguments...)) {
  load_kernel(reinterpret_cast<const void*>(kernel));
}

}  // namespace gemm_dispatch
