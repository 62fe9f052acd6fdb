// Loaders carry one thread's share of each slice of an operand from global to shared memory, and
// need nothing to be aligned. For each tile the kernel calls `seek`, then alternates:
//
//   fetch(rows, depth)   requests the next slice; what lies past `rows` or `depth` counts as zero
//   publish(slice)       decodes it into shared memory
#pragma once

#include "common/device.cuh"
#include "hgemm/tiling.cuh"
#include "quant/formats.h"
#include "quant/scales.cuh"

namespace gemm_dispatch::hgemm {

// x or w.
struct Source {
  const void* values;
  Strides strides;
  const void *scales, *extra;
  Quantization quantization;
  int block_rows;  // how many rows share a scale: one, or a whole number of tiles
};

// One thread's items of a slice that is kAcross of them deep. Neighbouring threads take items that
// are neighbours in global memory, whichever way the operand is stored.
template <class Side, class Tile, int kAcross>
struct Share {
  static constexpr int kSize = Side::kSize * kAcross / Tile::kThreads;
  static_assert(Tile::kThreads % Side::kSize == 0 && Tile::kThreads % kAcross == 0 && kSize > 0);

  __device__ explicit Share(const Strides& strides) {
    const int thread = threadIdx.x;
    const bool along_k = strides.col <= strides.row || strides.row == 0;
    first_row = along_k ? thread / kAcross : thread % Side::kSize;
    first_item = along_k ? thread % kAcross : thread / Side::kSize;
    row_step = along_k ? Tile::kThreads / kAcross : 0;
    item_step = along_k ? 0 : Tile::kThreads / Side::kSize;
  }

  __device__ int row(int i) const { return first_row + i * row_step; }
  __device__ int item(int i) const { return first_item + i * item_step; }

  int first_row, first_item, row_step, item_step;
};

// An item is one element.
template <class T, class Side, class Tile>
class PlainLoader {
  using Items = Share<Side, Tile, Tile::kDepth>;

 public:
  using Cell = float;
  static constexpr int kStep = Tile::kDepth;  // values of K in a slice

  __device__ explicit PlainLoader(const Source& source) : source_(source), items_(source.strides) {}

  __device__ void seek(int group, int first_row) {
    first_ = static_cast<const T*>(source_.values) +
             source_.strides.at(group, first_row + items_.first_row, items_.first_item);
  }

  __device__ void fetch(int rows, int depth) {
    const T* at = first_;
    const int64_t step = source_.strides.at(0, items_.row_step, items_.item_step);
    GD_UNROLL
    for (int i = 0; i < Items::kSize; ++i, at += step) {
      fetched_[i] = items_.row(i) < rows && items_.item(i) < depth ? *at : round_to<T>(0.f);
    }
    first_ += kStep * source_.strides.col;
  }

  __device__ void publish(Slice<Cell, Side, Tile::kDepth>& slice) const {
    GD_UNROLL
    for (int i = 0; i < Items::kSize; ++i) {
      slice.write(items_.item(i), items_.row(i), to_float(fetched_[i]));
    }
  }

 private:
  const Source source_;
  const Items items_;
  const T* first_;
  T fetched_[Items::kSize];
};

// An item is four int8 of a row, which stay as they are, in one cell.
template <class Side, class Tile>
class Int8Loader {
  using Items = Share<Side, Tile, Tile::kDepth>;

 public:
  using Cell = int;
  static constexpr int kStep = 4 * Tile::kDepth;

  __device__ explicit Int8Loader(const Source& source) : source_(source), items_(source.strides) {}

  __device__ void seek(int group, int first_row) {
    first_ = static_cast<const uint8_t*>(source_.values) +
             source_.strides.at(group, first_row + items_.first_row, 4 * items_.first_item);
  }

  __device__ void fetch(int rows, int depth) {
    const Strides& strides = source_.strides;
    const uint8_t* at = first_;
    const int64_t step = strides.at(0, items_.row_step, 4 * items_.item_step);
    const bool is_aligned = (reinterpret_cast<uintptr_t>(first_) | strides.row) % 4 == 0;
    if (strides.col == 1 && is_aligned && depth >= kStep) {
      GD_UNROLL
      for (int i = 0; i < Items::kSize; ++i, at += step) {
        fetched_[i] = items_.row(i) < rows ? *reinterpret_cast<const uint32_t*>(at) : 0;
      }
    } else {
      GD_UNROLL
      for (int i = 0; i < Items::kSize; ++i, at += step) {
        const int left = items_.row(i) < rows ? depth - 4 * items_.item(i) : 0;
        const uint8_t* byte = at;
        fetched_[i] = 0;
        GD_UNROLL
        for (int j = 0; j < 4; ++j, byte += strides.col) {
          fetched_[i] |= uint32_t(j < left ? *byte : 0) << 8 * j;
        }
      }
    }
    first_ += kStep * strides.col;
  }

  __device__ void publish(Slice<Cell, Side, Tile::kDepth>& slice) const {
    GD_UNROLL
    for (int i = 0; i < Items::kSize; ++i) slice.write(items_.item(i), items_.row(i), fetched_[i]);
  }

 private:
  const Source source_;
  const Items items_;
  const uint8_t* first_;
  uint32_t fetched_[Items::kSize];
};

// An item is four fp8 or packed values of a row, with their scale and any third part, which become
// four cells. They are decoded only when they are published, so that a fetch waits for nothing.
template <class T, class Side, class Tile, bool kHasFp8Inputs>
class DecodingLoader {
  using Items = Share<Side, Tile, Tile::kDepth / 4>;

 public:
  using Cell = float;
  static constexpr int kStep = Tile::kDepth;
  static_assert(kStep % 16 == 0, "nibbles must lie alike in every slice");

  __device__ explicit DecodingLoader(const Source& source)
      : source_(source), items_(source.strides) {}

  __device__ void seek(int group, int first_row) {
    const int row = first_row + items_.first_row;
    first_row_ = static_cast<const uint8_t*>(source_.values) + source_.strides.at(group, row, 0);
    first_scale_ = source_.quantization.scales.at(group, row / source_.block_rows, 0);
    first_extra_ = source_.quantization.extra.at(group, row, 0);
    k_ = 0;
  }

  __device__ void fetch(int rows, int depth) {
    const Strides &strides = source_.strides, &scales = source_.quantization.scales;
    const bool is_fp8 = quant::is_fp8(format());
    if (!is_fp8) depth = (depth + 3) & ~3;  // a pack's padding decodes to 0; a zero byte may not
    const int first_k = k_ + 4 * items_.first_item;
    // Packs are stored along K, so a thread's items differ only by row.
    const uint8_t* at = first_row_ + (is_fp8 ? first_k * strides.col : nibble_of(first_k) / 2);
    const int64_t step = strides.at(0, items_.row_step, 4 * items_.item_step);
    const Strides& extra = source_.quantization.extra;
    const int shift = __ffs(source_.quantization.group_size) - 1;
    const bool has_zeros = format() == Format::kInt4Zp;
    GD_UNROLL
    for (int i = 0; i < Items::kSize; ++i, at += step) {
      const int left = items_.row(i) < rows ? depth - 4 * items_.item(i) : 0;
      if (is_bf12()) {  // its bits lie apart, so this one does wait
        uint64_t four = 0;
        GD_KEEP_LOOP
        for (int j = 0; j < lesser(left, 4); ++j)
          four |= uint64_t(quant::e4m7_at(first_row_ + i * step, first_k + j)) << 16 * j;
        GD_UNROLL
        for (int j = 0; j < 4; ++j) bytes_[i][j] = uint16_t(four >> 16 * j);
      } else {
        GD_UNROLL
        for (int j = 0; j < 4; ++j) {
          bytes_[i][j] = j < left ? at[is_fp8 ? j * strides.col : nibble_of(j) / 2] : 0;
        }
      }
      const int row = source_.block_rows == 1 ? i * items_.row_step : 0;
      const int block = (k_ + 4 * items_.item(i)) >> shift;
      scales_[i] = extras_[i] = 0;
      if (left <= 0) continue;
      scales_[i] = quant::scale_bits(source_.scales, scales_dtype(),
                                     first_scale_ + scales.at(0, row, block));
      if (!source_.extra) continue;
      extras_[i] = quant::scale_bits(source_.extra, has_zeros ? DType::kE8m0 : DType::kFloat32,
                                     first_extra_ + extra.at(0, row, has_zeros ? block : 0));
    }
    k_ += kStep;
  }

  __device__ void publish(Slice<Cell, Side, Tile::kDepth>& slice) const {
    GD_UNROLL
    for (int i = 0; i < Items::kSize; ++i) {
      const int k = 4 * items_.item(i);
      const float scale = decode_scale(scales_[i], extras_[i]);
      GD_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int shift = 4 * ((nibble_of(k) + nibble_of(j)) % 2);
        slice.write(k + j, items_.row(i), decode(bytes_[i][j], shift, scale, extras_[i]));
      }
    }
  }

 private:
  // In either order an item's four nibbles lie as a row's first four do.
  __device__ static constexpr int nibble_of(int k) {
    return kHasFp8Inputs ? quant::nibble_for_fp8_of(k) : quant::nibble_of(k);
  }

  __device__ Format format() const { return source_.quantization.format; }

  __device__ bool is_bf12() const { return !kHasFp8Inputs && format() == Format::kBf12; }

  __device__ DType scales_dtype() const { return source_.quantization.scales_dtype; }

  __device__ float decode_scale(uint32_t bits, uint32_t extra) const {
    if (format() == Format::kNvfp4) return decode_e4m3(bits) * float_with_bits(extra);
    if (is_bf12() || format() == (kHasFp8Inputs ? Format::kMxfp4Fp8 : Format::kMxfp4))
      return decode_e8m0(bits);
    return quant::scale_from(bits, scales_dtype());
  }

  __device__ float decode(uint32_t byte, int shift, float scale, uint32_t extra) const {
    if (quant::is_fp8(format())) return decode_e4m3(byte) * scale;
    const uint32_t nibble = byte >> shift & 0xf;
    const auto rounded = [](float value) { return to_float(round_to<T>(value)); };
    if constexpr (kHasFp8Inputs) {
      return format() == Format::kMxfp4Fp8 ? decode_e2m1(nibble) * scale
                                           : decode_int4(nibble) * rounded(scale);
    }
    if (is_bf12()) return rounded(decode_e4m7(byte) * scale);
    if (format() == Format::kNvfp4) return decode_e2m1(nibble) * scale;
    const float value = format() == Format::kMxfp4  ? decode_e2m1(nibble)
                        : format() == Format::kInt4 ? decode_int4(nibble)
                                                    : decode_int4(nibble, extra);
    return rounded(value * rounded(scale));
  }

  const Source source_;
  const Items items_;
  const uint8_t* first_row_;
  int64_t first_scale_, first_extra_;
  int k_;
  uint32_t bytes_[Items::kSize][4], scales_[Items::kSize], extras_[Items::kSize];
};

}  // namespace gemm_dispatch::hgemm
