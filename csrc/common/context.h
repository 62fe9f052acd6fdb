// The caller's CUDA context, which may be a green one with only some of the multiprocessors.
#pragma once

#include "common/errors.h"
#ifndef __ILUVATAR__
#include <cuda.h>
#endif

namespace gemm_dispatch {

inline int card_multiprocessors(int device) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
        "counting multiprocessors");
  return count;
}

#ifdef __ILUVATAR__

inline void bind_thread_to(int device) { check(cudaSetDevice(device), "selecting the device"); }
inline int multiprocessors_of(cudaStream_t, int on_card) { return on_card; }

#else

// Asking the runtime spares the extension a link to libcuda, which a build machine may not have.
// Null if the driver is older than `version`.
template <class Function>
Function* driver_function(const char* name, int version) {
  int installed = 0;
  check(cudaDriverGetVersion(&installed), "reading the driver's version");
  if (installed < version) return nullptr;
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  return reinterpret_cast<Function*>(function);
}

#define GD_DRIVER_FUNCTION(name, version) driver_function<decltype(name)>(#name, version)

// A thread that has made no CUDA call yet has no context, even when its device is the right one.
// One that has a context keeps it: cudaSetDevice would swap a green one for the primary.
inline void bind_thread_to(int device) {
  static const auto current_context = GD_DRIVER_FUNCTION(cuCtxGetCurrent, 12000);
  CUcontext context = nullptr;
  int current = -1;
  if (current_context && current_context(&context) == CUDA_SUCCESS && context) {
    check(cudaGetDevice(&current), "reading the device");
  }
  if (current != device) check(cudaSetDevice(device), "selecting the device");
}

// How many of the card's a launch on `stream` may use.
inline int multiprocessors_of(cudaStream_t stream, int on_card) {
  static const auto green_context_of = GD_DRIVER_FUNCTION(cuStreamGetGreenCtx, 12040);
  static const auto resource_of = GD_DRIVER_FUNCTION(cuGreenCtxGetDevResource, 12040);
  CUgreenCtx green = nullptr;
  if (green_context_of) check(cudaError_t(green_context_of(stream, &green)), "reading a stream");
  if (!green) return on_card;
  CUdevResource resource{};
  check(cudaError_t(resource_of(green, &resource, CU_DEV_RESOURCE_TYPE_SM)),
        "reading a green context");
  return resource.sm.smCount;
}

#endif

}  // namespace gemm_dispatch
