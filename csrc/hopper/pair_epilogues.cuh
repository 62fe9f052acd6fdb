// Epilogues for PairScheduler's tiles. One row is too little for TMA, so the threads that hold it
// store it themselves.
#pragma once

#include "hopper/columns.cuh"
#include "moe/choices.h"

namespace gemm_dispatch::hopper {

template <class T, class Tiling, class Columns>
class RowWriter {
  static_assert(Tiling::kConsumers == 1 && Tiling::kSlabs == 1);

 public:
  static constexpr bool kHasStorer = false;

  struct Prefetched {
    typename Bias<T, Tiling>::Terms bias;
    float weight;
  };

  RowWriter(const GemmShape& shape, const GemmOperands& operands, const Columns& columns,
            const moe::Choices& choices)
      : choices_(choices),
        bias_(shape, operands),
        columns_(columns),
        out_(static_cast<T*>(operands.out)),
        strides_(shape.out),
        n_(shape.n) {}

  __device__ __forceinline__ void prefetch_descriptors() const {}

  __device__ __forceinline__ Prefetched prefetch(const Tile& tile, Seat seat) const {
    const float weight = tile.is_tail ? 0 : choices_.weight(tile.batch, tile.first_row);
    return {bias_.fetch(tile, seat, columns_), weight};
  }

 protected:
  // Calls `visit(place in out, place in the tile, value)` for each output that this thread holds.
  template <class Visit>
  __device__ __forceinline__ void for_each_output(const Tile& tile, Seat seat, const float* unit,
                                                  Visit visit) const {
    constexpr int kOutputs = Columns::kOutputs;
    GD_UNROLL
    for (int output = 0; output < kOutputs; ++output) {
      const float value = unit[2 * output];
      const int in_tile = (seat.warp * kOutputs + output) * 8 + seat.lane / 4;
      const int cols = lesser(n_ - tile.first_col, Tiling::kCols) / 2 * kOutputs;
      if (seat.lane % 4 != 0 || in_tile >= cols) continue;
      visit(out_[strides_.at(tile.batch, tile.first_row, tile.first_col / 2 * kOutputs + in_tile)],
            in_tile, value);
    }
  }

  moe::Choices choices_;
  Bias<T, Tiling> bias_;
  Columns columns_;
  T* out_;
  Strides strides_;
  int n_;
};

// Writes each choice's activations. Routing weights, if it is given them, multiply its input.
template <class T, class Tiling, class Columns>
class ActivationEpilogue : public RowWriter<T, Tiling, Columns> {
 public:
  using RowWriter<T, Tiling, Columns>::RowWriter;

  struct Storage {};

  template <class Prefetched, class Cursor>
  __device__ __forceinline__ void write(const Tile& tile, TileSums<Tiling>& sums,
                                        const Prefetched& prefetched, Seat seat, Storage&,
                                        Cursor&) const {
    for (float& sum : sums.at[0]) sum *= prefetched.weight;
    this->bias_.add(prefetched.bias, sums);
    this->columns_.activate(sums.unit(0, 0), 1);
    this->for_each_output(tile, seat, sums.unit(0, 0),
                          [](T& out, int, float value) { out = T(value); });
  }
};

// Sums a token's choices by their routing weights, in fp32, as they pass through one block in
// order.
template <class T, class Tiling>
class WeightedSumEpilogue : public RowWriter<T, Tiling, PlainColumns> {
 public:
  struct Storage {
    float totals[Tiling::kCols];  // each is only ever touched by one thread
  };

  using RowWriter<T, Tiling, PlainColumns>::RowWriter;

  template <class Prefetched, class Cursor>
  __device__ __forceinline__ void write(const Tile& tile, TileSums<Tiling>& sums,
                                        const Prefetched& prefetched, Seat seat, Storage& storage,
                                        Cursor&) const {
    this->bias_.add(prefetched.bias, sums);
    const int choice = tile.first_row;
    this->for_each_output(tile, seat, sums.unit(0, 0), [&](T& out, int col, float value) {
      float& total = storage.totals[col];
      total = (choice == 0 ? 0 : total) + prefetched.weight * value;
      if (choice == this->choices_.shape.top_k - 1) out = T(total);
    });
  }
};

}  // namespace gemm_dispatch::hopper
