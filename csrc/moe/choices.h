// A router's choices: for each token, `top_k` experts and their weights. Choice j of token t is
// pair t * top_k + j.
#pragma once

#include "common/gemm.h"
#ifdef __CUDACC__
#include "common/device.cuh"
#endif

namespace gemm_dispatch::moe {

// What is known when a call is planned. Strides are in elements.
struct ChoicesShape {
  int tokens, top_k, experts;
  int64_t ids_token_stride, ids_slot_stride, weights_token_stride, weights_slot_stride;
  bool ids_are_int64;
  DType weights_dtype;
  bool has_map, map_is_int64;
  int64_t map_size, map_stride;
};

struct Choices {
  ChoicesShape shape;
  const void* ids;
  const void* weights;
  const void* map;

  // The local expert, or -1 for an id that is out of range before or after the map.
  GD_HOST_DEVICE int expert(int token, int slot) const {
    int64_t id = integer(ids, token * shape.ids_token_stride + slot * shape.ids_slot_stride,
                         shape.ids_are_int64);
    if (shape.has_map) {
      const bool is_mapped = 0 <= id && id < shape.map_size;
      id = is_mapped ? integer(map, id * shape.map_stride, shape.map_is_int64) : -1;
    }
    return 0 <= id && id < shape.experts ? int(id) : -1;
  }

#ifdef __CUDACC__
  // Null weights are ones.
  __device__ __forceinline__ float weight(int token, int slot) const {
    if (!weights) return 1;
    const int64_t at = token * shape.weights_token_stride + slot * shape.weights_slot_stride;
    return load_as_float(weights, shape.weights_dtype, at);
  }
#endif

 private:
  GD_HOST_DEVICE static int64_t integer(const void* array, int64_t at, bool is_int64) {
    return is_int64 ? static_cast<const int64_t*>(array)[at]
                    : static_cast<const int32_t*>(array)[at];
  }
};

}  // namespace gemm_dispatch::moe
