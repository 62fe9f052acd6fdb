// Finds cuBLAS at run time. Linking it would tie the extension to one torch version.
#pragma once

#include <cublas_v2.h>

#include "common/plan.h"

// CoreX imitates cuBLAS 10: no compute types, no caller's workspace and no cuBLASLt.
#if CUBLAS_VER_MAJOR >= 11 && !defined(__ILUVATAR__)
#define GD_MODERN_CUBLAS
#endif

namespace gemm_dispatch::cublas {

// Throws if cuBLAS is not loaded, or if neither it nor a library that it links has `name`.
void* find_symbol(const char* name);

// Declares a member that points to the function of the same name.
#define GD_CUBLAS_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_symbol(#name))

void check_status(cublasStatus_t status, const char* function);

// cuBLAS allocates when it first meets a device or a kernel. That touches no captured stream, but
// it invalidates a capture unless the thread has said so.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "relaxing capture"); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace gemm_dispatch::cublas
