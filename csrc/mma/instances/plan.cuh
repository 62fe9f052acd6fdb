// Binds a mainloop and one of its tiles to a shape.
#pragma once

#include "mma/instances.h"
#include "mma/kernel.cuh"
#include "mma/mainloops/fp8_mainloop.cuh"
#include "mma/mainloops/packed_mainloop.cuh"
#include "mma/mainloops/plain_mainloop.cuh"

namespace gemm_dispatch::mma {

inline int alignment_of(const void* address, Strides strides, int element_bytes) {
  const Strides bytes = strides.times(element_bytes);
  const uintptr_t all = reinterpret_cast<uintptr_t>(address) | bytes.group |
                        (strides.col == 1 ? bytes.row : bytes.col) | kChunk;
  return int(all & -all);
}

template <class Mainloop>
class MmaPlan final : public Plan {
  using Tiling = typename Mainloop::Tiling;

 public:
  explicit MmaPlan(const Request& request)
      : launch_({reinterpret_cast<const void*>(mma_kernel<Mainloop>), Tiling::kThreads,
                 sizeof(Shared<Mainloop>)},
                request.shape.device),
        shape_(request.shape),
        columns_(shape_.n,
                 request.activation && request.activation->gating == moe::Gating::kHalves),
        activator_(request.activation),
        most_tiles_(GroupScheduler<Tiling>(shape_, {}, kAlone, 1).max_size()) {}

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    constexpr int kXBytes = sizeof(typename Mainloop::X);
    constexpr int kWBytes = Mainloop::kFormat == Format::kPlain ? kXBytes : 1;
    const Call call{shape_,
                    operands,
                    columns_,
                    alignment_of(operands.x, shape_.x, kXBytes),
                    alignment_of(operands.w, shape_.w, kWBytes),
                    alignment_of(operands.out, shape_.out, size_of(shape_.dtype))};
    const int blocks = launch_.clusters(stream, most_tiles_);
    launch_(blocks, stream, Params<Tiling>{call, activator_, {shape_, operands, kAlone, blocks}});
  }

 private:
  PersistentLaunch launch_;
  GemmShape shape_;
  Columns columns_;
  Activator activator_;
  int64_t most_tiles_;
};

template <class T, Format kFormat>
constexpr MainloopKind kMainloopFor = std::is_same_v<T, E4m3>       ? MainloopKind::kFp8
                                      : quant::has_nibbles(kFormat) ? MainloopKind::kNibble
                                      : kFormat == Format::kBf12    ? MainloopKind::kBf12
                                                                    : MainloopKind::kPlain;

template <class T, Format kFormat, class Tiling>
std::unique_ptr<Plan> plan_tile(const Request& request) {
  if constexpr (kMainloopFor<T, kFormat> == MainloopKind::kFp8) {
    return std::make_unique<MmaPlan<Fp8Mainloop<Tiling, kFormat>>>(request);
  } else if constexpr (quant::is_packed(kFormat)) {
    return std::make_unique<MmaPlan<PackedMainloop<Tiling, T, kFormat>>>(request);
  } else if (request.shape.w.col == 1) {
    return std::make_unique<MmaPlan<PlainMainloop<Tiling, T, RowMajorWeights>>>(request);
  } else {
    return std::make_unique<MmaPlan<PlainMainloop<Tiling, T, ColumnMajorWeights>>>(request);
  }
}

// For an x of type T.
template <class T, Format kFormat>
std::unique_ptr<Plan> plan_listed(const Request& request) {
  std::unique_ptr<Plan> plan;
  for_each_tiling<kMainloopFor<T, kFormat>, sizeof(T)>([&](auto tiling) {
    if (tiling.kRows == request.rows && tiling.kCols == request.cols)
      plan = plan_tile<T, kFormat, decltype(tiling)>(request);
  });
  if (plan) return plan;
  throw std::invalid_argument("mma has no tile of " + std::to_string(request.rows) + " x " +
                              std::to_string(request.cols) + " for this format");
}

template <Format kWeights>
std::unique_ptr<Plan> plan_format(const Request& request) {
  if constexpr (kWeights == Format::kInt8) {
    return plan_listed<int8_t, kWeights>(request);
  } else if constexpr (quant::takes_fp8(kWeights)) {
    return plan_listed<E4m3, kWeights>(request);
  } else if (request.shape.dtype == DType::kBFloat16) {
    return plan_listed<__nv_bfloat16, kWeights>(request);
  } else if constexpr (quant::takes_fp16(kWeights)) {
    return plan_listed<__half, kWeights>(request);
  } else {
    throw std::invalid_argument("mma takes these weights only with bfloat16");
  }
}

}  // namespace gemm_dispatch::mma
