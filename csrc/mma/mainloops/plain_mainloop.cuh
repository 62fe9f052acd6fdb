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

  // Calls `meanwhile` with 0 and 1 among its instructions. ptxas moves no read up past that.
  template <int kBands, class Stage, class Meanwhile>
  __device__ __forceinline__ void multiply(const Call&, const Stage& stage, int, Sums* sums,
                                           Meanwhile meanwhile) const {
    uint32_t w[2][Tiling::kSlabs][4], x[2][kBands][4];
    const auto read = [&](int slice) {
      this->w_.read(stage.w, slice, w[slice % 2]);
      GD_UNROLL
      for (int band = 0; band < kBands; ++band)
        this->x_.read(stage.x, band, slice, x[slice % 2][band]);
    };
    read(0);
    GD_UNROLL
    for (int slice = 0; slice < Tiling::kSlices; ++slice) {
      if (slice + 1 < Tiling::kSlices) read(slice + 1);
      if (slice < 2) meanwhile(slice);
      GD_UNROLL
      for (int band = 0; band < kBands; ++band)
        sums[band].template add<T>(w[slice % 2], x[slice % 2][band]);
    }
  }
};

}  // namespace gemm_dispatch::mma
