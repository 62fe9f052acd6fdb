#pragma once

namespace gemm_dispatch {

// Hides where an address or an index came from, which saves registers in two ways. The compiler
// cannot remake it at every step from parts that it keeps, nor work out what follows from it
// before a loop and keep that.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

}  // namespace gemm_dispatch
