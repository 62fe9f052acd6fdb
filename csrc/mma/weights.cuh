// A tile's weights, in either layout. `read` gives a thread its words of two neighbouring chunks
// along K, for each slab. In a slab, quad q has two of the strip's columns 4 q to 4 q + 3, and so
// can store its results without passing them round.
#pragma once

#include "mma/call.cuh"
#include "mma/chunks.cuh"
#include "quant/widen.cuh"

namespace gemm_dispatch::mma {

// Stored [N, K]. Each of bf12's planes has a panel, as if it were nibbles.
template <class Tiling, int kBits>
class RowMajorWeights {
  static constexpr bool kHasBales = kBits == quant::value_bits(Format::kBf12);
  static constexpr int kPlanes = kHasBales ? quant::kPlanes : 1;
  using Plane = std::conditional_t<kHasBales, PlanePanel<Tiling>, RowMajorPanel<Tiling, kBits>>;

 public:
  struct Stage {
    Plane planes[kPlanes];
  };

  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat<Tiling> seat) {
    const unsigned lane = seat.thread % 32;
    place_ = kHasBales
                 ? Plane::offset(seat.col(0), lane % 4 / 2) + lane % 2 * sizeof(uint2)
                 : Plane::offset(seat.first_col() + lane % 8 * kOwnCols + lane / 8 % 2, lane / 16);
    own_ = {seat.thread};
    const int col = tile.first_col + own_.first_line();
    cols_left_ = call.shape.n - col;
    start_ = static_cast<const uint8_t*>(call.operands.w) +
             (first_chunk() * kPlanes + own_.chunk() - first_chunk()) * kChunk +
             call.shape.w.at(tile.group, call.columns.source(col), 0) * kElementBytes;
  }

  template <class Copy>
  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step, Copy copy) const {
    const int left =
        call.shape.k - step * Tiling::kDepth - first_chunk() * (8 * kPlanes * kChunk / kBits);
    // Packs and bales come whole.
    const int bytes = kBits % 8 ? (left > 0) * kChunk : bytes_within<kElementBytes>(left);
    const uint8_t* from = opaque(start_ + int64_t(step) * kPlanes * Plane::kChunks * kChunk);
    const int64_t stride = call.columns.source(Own::kStride) * call.shape.w.row * kElementBytes;
    GD_UNROLL
    for (int pass = 0; pass < Own::kPasses; ++pass, from = opaque(from + stride)) {
      const bool is_wanted = Copy::kMeetsEdges ? pass * Own::kStride < cols_left_ : copy.is_due;
      GD_UNROLL
      for (int i = 0; i < kPlanes; ++i)
        copy(own_.in(stage.planes[i], pass), {from + i * quant::kPlaneBytes, bytes, is_wanted});
    }
  }

  __device__ __forceinline__ void read(const Stage& stage, int pair,
                                       uint32_t (&w)[Tiling::kSlabs][4]) const {
    GD_UNROLL
    for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
      read_chunks(address_in(stage.planes[0], place_, slab / 2 * kStrip + slab % 2 * 2, 2 * pair),
                  w[slab]);
    }
  }

  __device__ __forceinline__ void read(const Stage& stage, int bale,
                                       quant::PlaneWords (&w)[Tiling::kSlabs][4]) const {
    static_assert(Tiling::kStrips == 1);
    GD_UNROLL
    for (int i = 0; i < kOwnCols * kPlanes; ++i) {
      const int col = i / kPlanes, plane = i % kPlanes;
      const uint2 both = shared_at<uint2>(address_in(stage.planes[plane], place_, col, 2 * bale));
      w[col / 2][col % 2].at[plane] = both.x, w[col / 2][2 + col % 2].at[plane] = both.y;
    }
  }

 private:
  using Own = Share<Plane, Tiling::kThreads>;
  static constexpr int kElementBytes = kBits == 16 ? 2 : 1;
  static_assert(Own::kStride % kOwnCols == 0 && quant::kPackBytes == kChunk);

  // The thread's own chunk of a plane, or the first of its bale.
  __device__ __forceinline__ int first_chunk() const { return own_.chunk() & ~int(kHasBales); }

  Own own_;
  int place_, cols_left_;
  const uint8_t* start_;
};

// Stored [K, N], in 8 or 16 bits. A thread reads its four columns at each of a word's k, and
// transposes them in registers.
template <class Tiling, int kBits>
class ColumnMajorWeights {
  static constexpr int kBytes = kBits / 8, kWordDepth = 4 / kBytes;

 public:
  using Stage = ColumnMajorPanel<Tiling, kBytes>;

  __device__ __forceinline__ void seek(const Call& call, const Tile& tile, Seat<Tiling> seat) {
    const unsigned byte = seat.col(0) * kBytes;
    place_ = Stage::offset(seat.thread % 4 * kWordDepth, byte / kChunk) + byte % kChunk;
    own_ = {seat.thread};
    const int col = tile.first_col + own_.chunk() * (kChunk / kBytes);
    bytes_ = bytes_within<kBytes>(call.shape.n - col);
    start_ = static_cast<const uint8_t*>(call.operands.w) +
             call.shape.w.at(tile.group, col, own_.first_line()) * kBytes;
  }

  template <class Copy>
  __device__ __forceinline__ void load(const Call& call, Stage& stage, int step, Copy copy) const {
    const int first_k = step * Tiling::kDepth, left = call.shape.k - first_k - own_.first_line();
    const int64_t stride = call.shape.w.col * kBytes;
    const uint8_t* from = opaque(start_ + first_k * stride);
    GD_UNROLL
    for (int pass = 0; pass < Own::kPasses; ++pass, from = opaque(from + Own::kStride * stride)) {
      copy(own_.in(stage, pass), {from, pass * Own::kStride < left ? bytes_ : 0, copy.is_due});
    }
  }

  __device__ __forceinline__ void read(const Stage& stage, int pair,
                                       uint32_t (&w)[Tiling::kSlabs][4]) const {
    GD_UNROLL
    for (int i = 0; i < 2 * Tiling::kStrips; ++i) {
      const int strip = i / 2, second = i % 2, first_k = (2 * pair + second) * kChunk / kBytes;
      uint32_t words[kOwnCols];
      transpose(words, [&](int k) {
        return address_in(stage, place_, first_k + k, strip * kStrip * kBytes / kChunk);
      });
      GD_UNROLL
      for (int col = 0; col < kOwnCols; ++col)
        w[2 * strip + col / 2][2 * second + col % 2] = words[col];
    }
  }

 private:
  using Own = Share<Stage, Tiling::kThreads>;

  template <class AddressOf>
  __device__ __forceinline__ static void transpose(uint32_t (&words)[kOwnCols], AddressOf at) {
    uint2 near, far;  // the first and second half of a word's k, with 16 bits for each column
    if constexpr (kBytes == 2) {
      near = shared_at<uint2>(at(0)), far = shared_at<uint2>(at(1));
    } else {
      const auto zipped = [&](int k) {
        const uint32_t a = shared_at<uint32_t>(at(k));
        const uint32_t b = shared_at<uint32_t>(at(k + 1));
        return uint2{__byte_perm(a, b, 0x5140), __byte_perm(a, b, 0x7362)};
      };
      near = zipped(0), far = zipped(2);
    }
    words[0] = __byte_perm(near.x, far.x, 0x5410), words[1] = __byte_perm(near.x, far.x, 0x7632);
    words[2] = __byte_perm(near.y, far.y, 0x5410), words[3] = __byte_perm(near.y, far.y, 0x7632);
  }

  Own own_;
  int place_, bytes_;
  const uint8_t* start_;
};

}  // namespace gemm_dispatch::mma
