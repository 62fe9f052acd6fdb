#pragma once

namespace gemm_dispatch {

// Of a 32-lane warp in its block. Through a shuffle the compiler knows that lanes agree, and keeps
// what follows in uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

}  // namespace gemm_dispatch
