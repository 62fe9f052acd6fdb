// TMA descriptors of 8-bit and 16-bit arrays.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace gemm_dispatch::hopper {

struct Dimension {
  int64_t size, stride;  // in elements
  int box;
};

// How a box lands in shared memory. A swizzled one has lines of 32, 64 or 128 bytes.
enum class Box { kSwizzled, kPacked };

// The first dimension is the contiguous one. An empty array gets a map that must not be used.
CUtensorMap tensor_map(const void* base, int element_bytes,
                       std::initializer_list<Dimension> dimensions, Box layout = Box::kSwizzled);

}  // namespace gemm_dispatch::hopper
