// A thread finishes its sums and stores them itself. The usual tile of a plain GEMM is written
// without a loop. Any other loops over its bands, so that the rest of the code is there only once.
#pragma once

#include <optional>

#include "mma/terms.cuh"
#include "moe/gate.h"

namespace gemm_dispatch::mma {

enum class Ending { kNone, kRelu2, kGate };

struct Activator {
  Ending ending;
  moe::Gate gate;

  explicit Activator(std::optional<moe::Activation> activation)
      : ending(!activation                                ? Ending::kNone
               : activation->gating == moe::Gating::kNone ? Ending::kRelu2
                                                          : Ending::kGate),
        gate(activation.value_or(moe::Activation{})) {}
};

template <class Mainloop>
class Epilogue {
  using Tiling = typename Mainloop::Tiling;
  using Sums = typename Mainloop::Sums;
  using X = typename Mainloop::X;
  using Table = typename Terms<Mainloop>::Table;
  static constexpr bool kIsInteger = Mainloop::kFormat == Format::kInt8;

 public:
  __device__ __forceinline__ Epilogue(const Call& call, const Activator& activator,
                                      const Tile& tile, Seat<Tiling> seat)
      : call_(call), activator_(activator), tile_(tile), seat_(seat) {}

  __device__ __forceinline__ void write(const Sums (&sums)[Tiling::kBands],
                                        const Table& table) const {
    if (is_usual()) return write_usual(sums, table);
    GD_KEEP_LOOP
    for (int band = 0; band * seat_.kBandStride < tile_.rows; ++band) {
      Sums own;
      pick<0, Tiling::kBands>(sums, band, own);
      GD_UNROLL
      for (int strip = 0; strip < Tiling::kStrips; ++strip) write_patch(own, table, band, strip);
    }
  }

 private:
  __device__ __forceinline__ bool is_usual() const {
    return activator_.ending == Ending::kNone && size_of(call_.shape.dtype) == 2 &&
           call_.out_alignment >= 2 * kOwnCols && call_.shape.n - tile_.first_col >= Tiling::kCols;
  }

  __device__ __forceinline__ void write_usual(const Sums (&sums)[Tiling::kBands],
                                              const Table& table) const {
    GD_UNROLL
    for (int band = 0; band < Tiling::kBands; ++band) {
      if (band * seat_.kBandStride >= tile_.rows) break;
      Sums own = sums[band];
      GD_UNROLL
      for (int strip = 0; strip < Tiling::kStrips; ++strip) {
        float results[4][kOwnCols];
        finish(own, table, band, strip, results);
        store_in_16_bits<true>(results, band, tile_.first_col + seat_.col(strip), call_.shape.n);
      }
    }
  }

  // Registers have no index. Without the asm the compiler would make one, and put them in memory.
  template <int kFirst, int kCount>
  __device__ __forceinline__ static void pick(const Sums* sums, int band, Sums& picked) {
    if constexpr (kCount == 1) {
      picked = sums[kFirst];
      GD_UNROLL
      for (int i = 0; i < 8 * Tiling::kSlabs; ++i) {
        auto& sum = picked.at(i % 4, i / 4);
        if constexpr (kIsInteger) {
          asm volatile("// band %1" : "+r"(sum) : "n"(kFirst));
        } else {
          asm volatile("// band %1" : "+f"(sum) : "n"(kFirst));
        }
      }
    } else if (band < kFirst + kCount / 2) {
      pick<kFirst, kCount / 2>(sums, band, picked);
    } else {
      pick<kFirst + kCount / 2, kCount - kCount / 2>(sums, band, picked);
    }
  }

  // The thread's four rows by four columns.
  __device__ __forceinline__ void finish(Sums& sums, const Table& table, int band, int strip,
                                         float (&results)[4][kOwnCols]) const {
    GD_UNROLL
    for (int i = 0; i < 4 * kOwnCols; ++i) {
      const int r = i / kOwnCols, c = i % kOwnCols;
      const auto sum = sums.at(r, strip * kOwnCols + c);
      const float result = Terms<Mainloop>::result(sum, table.rows[seat_.row(band, r)],
                                                   table.cols[seat_.col(strip) + c]);
      results[r][c] =
          kIsInteger && call_.shape.dtype == DType::kInt32 ? __int_as_float(sum) : result;
    }
  }

  __device__ __forceinline__ void write_patch(Sums& sums, const Table& table, int band,
                                              int strip) const {
    const int col = tile_.first_col + seat_.col(strip);
    float results[4][kOwnCols];
    finish(sums, table, band, strip, results);
    if (activator_.ending == Ending::kGate) {
      float gated[4][2];
      const bool has_halves = call_.columns.has_halves();
      activator_.gate.with_formula([&](auto formula) {
        GD_UNROLL
        for (int r = 0; r < 4; ++r) {
          const float* four = results[r];
          gated[r][0] = formula(four[0], has_halves ? four[2] : four[1]);
          gated[r][1] = formula(has_halves ? four[1] : four[2], four[3]);
        }
      });
      return store_in_16_bits(gated, band, col / 2, call_.shape.n / 2);
    }
    if (activator_.ending == Ending::kRelu2) {
      GD_UNROLL
      for (int i = 0; i < 4 * kOwnCols; ++i)
        results[i / kOwnCols][i % kOwnCols] =
            moe::relu_squared(results[i / kOwnCols][i % kOwnCols]);
    }
    if (kIsInteger && size_of(call_.shape.dtype) == sizeof(float))
      return store<float>(results, band, col, call_.shape.n);
    store_in_16_bits(results, band, col, call_.shape.n);
  }

  template <bool kIsUsual = false, int kCount>
  __device__ __forceinline__ void store_in_16_bits(const float (&results)[4][kCount], int band,
                                                   int col, int cols) const {
    if constexpr (sizeof(X) == 2) {
      store<X, kIsUsual>(results, band, col, cols);
    } else if (call_.shape.dtype == DType::kFloat16) {
      store<__half, kIsUsual>(results, band, col, cols);
    } else {
      store<__nv_bfloat16, kIsUsual>(results, band, col, cols);
    }
  }

  template <class T, bool kIsUsual = false, int kCount>
  __device__ __forceinline__ void store(const float (&results)[4][kCount], int band, int col,
                                        int cols) const {
    struct alignas(kCount * sizeof(T)) Vector {
      T at[kCount];
    };
    const Strides& strides = call_.shape.out;
    T* first = static_cast<T*>(call_.operands.out) +
               strides.at(tile_.group, tile_.first_row + seat_.row(band, 0), 0) + col;
    const auto for_each_row = [&](auto write) {
      GD_UNROLL
      for (int r = 0; r < 4; ++r) {
        Vector vector;
        GD_UNROLL
        for (int c = 0; c < kCount; ++c) vector.at[c] = round_to<T>(results[r][c]);
        T* to = first + (seat_.row(0, r) - seat_.row(0, 0)) * strides.row;
        write(to, vector, seat_.row(band, r) < tile_.rows);
      }
    };
    if (kIsUsual || (call_.out_alignment >= sizeof(Vector) && cols - col >= kCount)) {
      for_each_row([](T* to, Vector vector, bool exists) {
        if (exists) *reinterpret_cast<Vector*>(to) = vector;
      });
    } else {
      for_each_row([&](T* to, Vector vector, bool exists) {
        GD_UNROLL
        for (int c = 0; c < kCount; ++c) {
          if (exists && c < cols - col) to[c] = vector.at[c];
        }
      });
    }
  }

  const Call& call_;
  const Activator& activator_;
  const Tile tile_;
  const Seat<Tiling> seat_;
};

}  // namespace gemm_dispatch::mma
