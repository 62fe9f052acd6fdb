// The epilogue of a wide tile. A quad holds whole rows of it, so a layer's first GEMM can find its
// scales and write its activations as fp8_block with no help from other warps.
#pragma once

#include "hopper/epilogue.cuh"
#include "quant/narrow.cuh"

namespace gemm_dispatch::hopper {

template <class T, class Tiling, class Columns, bool kQuantizes>
class WideEpilogue {
  // A buffer has 64 bytes of each of a consumer's rows. To TMA, two fp8 are one element.
  static constexpr int kBoxCols = 32, kVectors = kBoxCols / 8;
  static constexpr int kColsPerElement = 2 / Columns::kOutputs * (kQuantizes ? 2 : 1);
  static constexpr int kBoxes = Tiling::kCols / kColsPerElement / kBoxCols;
  template <class Element>
  using Share = quant::Fp8Share<NativeOf<Element>, 4>;
  using Line = uint16_t[kBoxCols];
  using Cursor = RingCursor<Tiling::kStoreBuffers>;

 public:
  static constexpr bool kHasStorer = true;

  struct alignas(1024) Storage {
    Line buffers[Tiling::kConsumers][Tiling::kStoreBuffers][kSlab];
  };

  struct Nothing {};

  WideEpilogue(const GemmShape& shape, const GemmOperands& operands, const Columns& columns)
      : out_(RowWindow<kSlab>::map(
            operands.out, kQuantizes ? Strides{0, shape.n / kColsPerElement, 1} : shape.out,
            shape.batches(), shape.rows, shape.n / kColsPerElement, kBoxCols)),
        bias_(shape, operands),
        row_weights_(operands),
        columns_(columns),
        type_(shape),
        scales_(operands.out_scales),
        blocks_(shape.n / Tiling::kCols),
        has_power_scales_(shape.w_quantization.has_power_scales) {}

  __device__ __forceinline__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&out_);
  }

  __device__ __forceinline__ Nothing prefetch(const Tile& tile, Seat seat) const {
    row_weights_.prefetch(tile, seat);
    return {};
  }

  __device__ __forceinline__ void write(const Tile& tile, TileSums<Tiling>& sums, Nothing,
                                        Seat seat, Storage& storage, Cursor& cursor) const {
    if (!has_rows(tile, seat.consumer)) return;
    if constexpr (Columns::kActivates) row_weights_.apply_wide(tile, seat, sums);
    bias_.add_wide(tile, seat, columns_, sums);
    if constexpr (!Columns::kActivates) row_weights_.apply_wide(tile, seat, sums);
    if constexpr (Columns::kActivates) columns_.activate(sums.at[0], sums.at[1]);
    type_.with([&](auto element) {
      using Element = decltype(element);
      if constexpr (kQuantizes) {
        const Share<Element> rows[] = {quantized<Element>(tile, sums, seat, 0),
                                       quantized<Element>(tile, sums, seat, 1)};
        fill(seat, storage, cursor,
             [&](int box, Line* lines) { place<Element>(rows, box, seat.lane, lines); });
      } else {
        fill(seat, storage, cursor,
             [&](int box, Line* lines) { round<Element>(sums, box, seat.lane, lines); });
      }
    });
  }

  __device__ __forceinline__ void store(const Tile& tile, int consumer, Storage& storage,
                                        Cursor& cursor) const {
    if (!has_rows(tile, consumer)) return;
    send_buffers(out_, tile, storage.buffers[consumer], cursor, kBoxes, [&](int box) {
      return Corner{consumer * kSlab, tile.first_col / kColsPerElement + box * kBoxCols};
    });
  }

 private:
  __device__ __forceinline__ static bool has_rows(const Tile& tile, int consumer) {
    return consumer * kSlab < tile.rows;
  }

  // `write` gets each box, and the warp's lines of its buffer.
  template <class Write>
  __device__ __forceinline__ static void fill(Seat seat, Storage& storage, Cursor& cursor,
                                              Write write) {
    GD_UNROLL
    for (int box = 0; box < kBoxes; ++box, cursor.advance()) {
      cursor.await_emptied();
      write(box, storage.buffers[seat.consumer][cursor.slot()] + seat.warp * 16);
      cute::tma_store_fence();
      arrive_as_warp(cursor.filled(), seat.lane);
    }
  }

  __device__ __forceinline__ static uint16_t* vector_at(Line* lines, int row, int vector) {
    return lines[row] + 8 * (vector ^ row / 2 % kVectors);
  }

  template <class Element>
  __device__ __forceinline__ static void round(TileSums<Tiling>& sums, int box, int lane,
                                               Line* lines) {
    constexpr int kPerSlab = Tiling::kCols / 2 / kBoxCols;
    const float* units = sums.unit(box / kPerSlab, box % kPerSlab * kVectors);
    GD_UNROLL
    for (int unit = 0; unit < kVectors; unit += 2) {
      const auto pair = [&](int i) {
        return rounded_pair<Element>(units + unit * kSumsPerUnit + 2 * i);
      };
      auto* to = reinterpret_cast<cute::uint128_t*>(vector_at(lines, lane % 16, unit + lane / 16));
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3), *to);
    }
  }

  // One of a thread's rows, whose scale it writes.
  template <class Element>
  __device__ __forceinline__ Share<Element> quantized(const Tile& tile, TileSums<Tiling>& sums,
                                                      Seat seat, int which) const {
    uint32_t pairs[2 * Share<Element>::kWords];
    GD_UNROLL
    for (int unit = 0; unit < 2 * Share<Element>::kWords; ++unit)
      pairs[unit] = rounded_pair<Element>(sums.unit(0, unit) + 2 * which);
    const float scale = Share<Element>::block_scale(pairs, has_power_scales_);
    const int block = tile.first_col / Tiling::kCols;
    if (seat.lane % 4 == 0 && seat.row(which) < tile.rows && block < blocks_) {
      scales_[int64_t(tile.first_row + seat.row(which)) * blocks_ + block] = scale;
    }
    return {pairs, scale};
  }

  // A word holds a lane's two columns of each of two units.
  template <class Element>
  __device__ __forceinline__ static void place(const Share<Element> (&rows)[2], int box, int lane,
                                               Line* lines) {
    GD_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      const uint32_t word = rows[i % 2].words[box * kVectors + i / 2];
      uint16_t* to = vector_at(lines, i % 2 * 8 + lane / 4, i / 2) + lane % 4;
      to[0] = word, to[4] = word >> 16;
    }
  }

  CUtensorMap out_;
  Bias<T, Tiling> bias_;
  RowWeights<T, Tiling, Columns> row_weights_;
  Columns columns_;
  ResultType<T> type_;
  float* scales_;  // contiguous, as are the values
  int blocks_;
  bool has_power_scales_;
};

}  // namespace gemm_dispatch::hopper
