// TMA descriptors of arrays whose elements have 1, 2 or 4 bytes.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cute/arch/copy_sm90_desc.hpp>
#include <initializer_list>

namespace gemm_dispatch::hopper {

struct Dimension {
  int64_t size, stride;  // in elements
  int box;
};

// How a box lands in shared memory. A swizzled one has lines of 32, 64 or 128 bytes.
enum class Box { kSwizzled, kPacked };

// How much L2 fetches when it misses one line of 128 bytes.
enum class Fetch { kLine, kTwoLines };

// What L2 makes room with first.
constexpr auto kEvictNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr auto kEvictFirst = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

// The first dimension is the contiguous one. An empty array gets a map that must not be used.
CUtensorMap tensor_map(const void* base, int element_bytes,
                       std::initializer_list<Dimension> dimensions, Box layout = Box::kSwizzled,
                       Fetch fetch = Fetch::kLine);

// The most bytes, up to 16, that divide an address and two strides of 16-bit elements.
inline int alignment_of(const void* address, int64_t stride, int64_t other_stride) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(address) | 2 * (stride | other_stride) | 16;
  return int(bits & -bits);
}

}  // namespace gemm_dispatch::hopper
