// TMA descriptors of 16-bit arrays, whose boxes are swizzled in lines of 32, 64 or 128 bytes.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace gemm_dispatch::hopper {

struct Dimension {
  int64_t size, stride;  // in elements
  int box;
};

// The first dimension is the contiguous one. An empty array gets a map that must not be used.
CUtensorMap tensor_map(const void* base, std::initializer_list<Dimension> dimensions);

}  // namespace gemm_dispatch::hopper
