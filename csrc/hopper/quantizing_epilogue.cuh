// A layer's first GEMM writes its activations as fp8_block. A tile's 128 gates and 128 ups make one
// block of each row, so the consumers meet in shared memory, and then take whole rows.
#pragma once

#include "hopper/epilogue.cuh"
#include "quant/narrow.cuh"

namespace gemm_dispatch::hopper {

template <class T, class Tiling, class Columns>
class QuantizingEpilogue {
  static constexpr int kBlock = quant::kFp8Block, kThreads = 2 * kWarpgroup;
  static_assert(Tiling::kCols == 2 * kBlock && Columns::kOutputs == 1);
  using Terms = typename Bias<T, Tiling>::Terms;

 public:
  static constexpr bool kHasStorer = false;

  struct Storage {
    uint4 rows[Tiling::kRows][kBlock / 8 + 1];  // one more spreads a column over the banks
  };

  QuantizingEpilogue(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : bias_(shape, operands),
        row_weights_(operands),
        columns_(columns),
        type_(shape),
        values_(static_cast<uint8_t*>(operands.out)),
        scales_(operands.out_scales),
        cols_(shape.n / 2),
        has_power_scales_(shape.w_quantization.has_power_scales) {}

  __device__ __forceinline__ void prefetch_descriptors() const {}

  __device__ __forceinline__ Terms prefetch(const Tile& tile, Seat seat) const {
    row_weights_.prefetch(tile, seat);
    return bias_.fetch(tile, seat, columns_);
  }

  template <class Cursor>
  __device__ __forceinline__ void write(const Tile& tile, TileSums<Tiling>& sums, const Terms& bias,
                                        Seat seat, Storage& storage, Cursor&) const {
    sync_consumers<Tiling>();  // the last tile has been read
    GD_UNROLL
    for (int unit = 0; unit < Tiling::kUnits; unit += 4) {
      if (unit > 0 && unit * kRowUnit >= tile.rows) break;
      row_weights_.apply(tile, seat, sums, unit, 4);
      bias_.add(bias, sums, unit, 4);
      GD_UNROLL
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        // Lanes past the tile's last row put their zeros in its padding.
        const int row = unit * kRowUnit + seat.lane;
        const int vector = (seat.consumer * Tiling::kSlabs + slab) * 4 + seat.warp;
        round_and_transpose(sums.unit(slab, unit), Tiling::kUnits - unit, columns_, type_,
                            row < Tiling::kRows ? &storage.rows[row][vector]
                                                : &storage.rows[seat.lane % 16][kBlock / 8]);
      }
    }
    sync_consumers<Tiling>();
    type_.with([&](auto element) { quantize_rows<decltype(element)>(tile, seat, storage); });
  }

 private:
  // Eight lanes take a row.
  template <class Element>
  __device__ __forceinline__ void quantize_rows(const Tile& tile, Seat seat,
                                                const Storage& storage) const {
    const int thread = seat.consumer * kWarpgroup + seat.thread(), part = thread % 8;
    const int block = tile.first_col / Tiling::kCols, blocks = ceil_div(cols_, kBlock);
    GD_UNROLL
    for (int top = 0; top < Tiling::kRows; top += kThreads / 8) {
      if (top >= tile.rows) break;
      const int row = top + thread / 8;
      const uint4* from = storage.rows[lesser(row, tile.rows - 1)];
      const uint4 a = from[part], b = from[part + 8];
      using Share = quant::Fp8Share<NativeOf<Element>, 8>;
      const uint32_t pairs[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      const float scale = Share::block_scale(pairs, has_power_scales_);
      const Share share(pairs, scale);
      if (row >= tile.rows) continue;

      const int64_t out_row = tile.first_row + row;
      if (part == 0) scales_[out_row * blocks + block] = scale;
      GD_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int col = block * kBlock + 8 * (part + 8 * i);
        const uint2 narrowed{share.words[2 * i], share.words[2 * i + 1]};
        if (col < cols_) *reinterpret_cast<uint2*>(values_ + out_row * cols_ + col) = narrowed;
      }
    }
  }

  Bias<T, Tiling> bias_;
  RowWeights<T, Tiling, Columns> row_weights_;
  Columns columns_;
  ResultType<T> type_;
  uint8_t* values_;  // contiguous, as are the scales
  float* scales_;
  int cols_;
  bool has_power_scales_;
};

}  // namespace gemm_dispatch::hopper
