// CUDA's failures, as exceptions.
#pragma once

#include <cuda_runtime.h>
#ifdef __ILUVATAR__
#undef __noinline__  // old CUDA headers define it, which breaks GCC 12's <memory>
#endif

#include <stdexcept>
#include <string>

namespace gemm_dispatch {

struct CudaError : std::runtime_error {
  CudaError(cudaError_t status, const std::string& action)
      : std::runtime_error(action + " failed: " + cudaGetErrorString(status)), status(status) {}

  cudaError_t status;
};

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed too
  throw CudaError(status, action);
}

}  // namespace gemm_dispatch
