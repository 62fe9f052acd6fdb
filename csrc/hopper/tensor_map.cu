#include "hopper/tensor_map.h"

#include "common/context.h"

namespace gemm_dispatch::hopper {
namespace {

constexpr int kMaxRank = 5;

}  // namespace

CUtensorMap tensor_map(const void* base, int element_bytes,
                       std::initializer_list<Dimension> dimensions, Box layout, Fetch fetch) {
  static const auto encode = GD_DRIVER_FUNCTION(cuTensorMapEncodeTiled, 12000);

  CUtensorMap map{};
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t box[kMaxRank], steps[kMaxRank], rank = 0;
  for (const Dimension& dimension : dimensions) {
    if (dimension.size == 0) return map;
    sizes[rank] = dimension.size;
    strides[rank] = dimension.stride * element_bytes;
    box[rank] = dimension.box;
    steps[rank++] = 1;
  }
  const int line_bytes = box[0] * element_bytes;
  const auto swizzle = layout == Box::kPacked ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : line_bytes == 32     ? CU_TENSOR_MAP_SWIZZLE_32B
                       : line_bytes == 64     ? CU_TENSOR_MAP_SWIZZLE_64B
                                              : CU_TENSOR_MAP_SWIZZLE_128B;
  const auto type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                         : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto promotion = fetch == Fetch::kLine ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                               : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  const CUresult status =
      encode(&map, type, rank, const_cast<void*>(base), sizes, strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("encoding a TMA descriptor failed with driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace gemm_dispatch::hopper
