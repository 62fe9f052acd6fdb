// x and weights of one type that tensor cores take as it is: __half, __nv_bfloat16 or int8_t.
#pragma once

#include "mma/mainloops/inputs.cuh"

namespace gemm_dispatch::mma {

template <class Tiling_, class T, template <class, int> class Weights>
class PlainMainloop : public Inputs<Rows<Tiling_, T>, Weights<Tiling_, 8 * sizeof(T)>> {
 public:
  using Tiling = Tiling_;
  using X = T;
  using Sums = BandSums<std::conditional_t<sizeof(T) == 1, int, float>, Tiling::kSlabs>;
  static constexpr Format kFormat = sizeof(T) == 1 ? Format::kInt8 : Format::kPlain;

  template <int kBands, class Stage>
  __device__ __forceinline__ void multiply(const Call&, const Stage& stage, int, Sums* sums) const {
    GD_UNROLL
    for (int slice = 0; slice < Tiling::kSlices; ++slice) {
      uint32_t w[Tiling::kSlabs][4], x[4];
      this->w_.read(stage.w, slice, w);
      GD_UNROLL
      for (int band = 0; band < kBands; ++band) {
        this->x_.read(stage.x, band, slice, x);
        sums[band].template add<T>(w, x);
      }
    }
  }
};

}  // namespace gemm_dispatch::mma
