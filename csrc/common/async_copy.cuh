// cp.async: copies to shared memory that a thread commits in groups, and awaits later.
#pragma once

#include <cstdint>

namespace gemm_dispatch {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// If it is wanted, writes kBytes, which is 4, 8 or 16: so many `bytes` of `from`, and then zeros.
// Under an `if`, each copy would be a branch, and find its address from scratch.
template <int kBytes>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, int bytes,
                                           bool is_wanted) {
#define GD_COPY(cache)                                                                   \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %4, 0; @wanted cp.async." cache \
               ".shared.global.L2::128B [%0], [%1], %2, %3; }" ::"r"(to),                \
               "l"(from), "n"(kBytes), "r"(bytes), "r"(int(is_wanted)))
  if constexpr (kBytes == 16) {
    GD_COPY("cg");
  } else {  // only whole vectors can pass L1 by
    GD_COPY("ca");
  }
#undef GD_COPY
}

// The same with no condition, and no hint to L2.
template <int kBytes>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, int bytes) {
#define GD_COPY(cache)                                                                      \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), \
               "n"(kBytes), "r"(bytes))
  if constexpr (kBytes == 16) {
    GD_COPY("cg");
  } else {
    GD_COPY("ca");
  }
#undef GD_COPY
}

// If they are wanted, 16 bytes that all exist. A size that is not a constant costs six
// instructions. On a miss, L2 fetches kFetched bytes.
template <int kFetched>
__device__ __forceinline__ void copy_vector_async(uint32_t to, const void* from, bool is_wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0;"
      "@wanted cp.async.cg.shared.global.L2::%2B [%0], [%1], 16; }" ::"r"(to),
      "l"(from), "n"(kFetched), "r"(int(is_wanted)));
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until no more than the thread's last kPending groups are on their way.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A thread must outlive its copies.
__device__ __forceinline__ void drain_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace gemm_dispatch
