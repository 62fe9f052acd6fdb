// Groups a decode step's pairs by expert. It is so little work that every block does all of it,
// which spares the step a launch.
#pragma once

#include "moe/choices.h"

namespace gemm_dispatch::gemv {

// One reading of an expert's weights, for a few of the pairs that chose it.
struct alignas(8) Visit {
  int expert;
  uint16_t first, rows;  // its pairs
};

class Visits {
  static constexpr int kPairBits = 6, kTeam = 8;  // threads for each pair

 public:
  static constexpr int kMostPairs = 1 << kPairBits, kMostExperts = (1 << (31 - kPairBits)) - 1;
  static constexpr int kMostRows = 8, kThreads = kTeam * kMostPairs;

  struct alignas(8) Pair {
    float weight;
    uint8_t token, slot;
  };

  // Where a pair's sums are. An invalid pair has no visit.
  struct alignas(4) Place {
    int16_t visit, row;
  };

  // For a whole block of kThreads. Returns how many visits there are.
  __device__ __forceinline__ int find(const moe::Choices& choices, Divisor top_k) {
    const int pairs = choices.shape.tokens * top_k, pair = threadIdx.x / kTeam;
    const int token = pair / top_k, slot = pair - token * top_k;
    const bool leads = threadIdx.x % kTeam == 0;
    const int expert = pair < pairs ? choices.expert(token, slot) : -1;
    const float weight = pair < pairs ? choices.weight(token, slot) : 0;
    const unsigned key = unsigned(expert) << kPairBits | pair;  // the invalid ones sort last
    if (leads) reinterpret_cast<unsigned*>(keys_)[pair] = key, opens_visit_[pair] = false;
    __syncthreads();

    int position = 0, first = 0, end = 0;  // of the pair, and of its expert's pairs
    const unsigned least = key >> kPairBits << kPairBits, most = least + kMostPairs - 1;
    GD_KEEP_LOOP
    for (int i = threadIdx.x % kTeam; expert >= 0 && 4 * i < pairs; i += kTeam) {
      const uint4 four = keys_[i];
      for (const unsigned other : {four.x, four.y, four.z, four.w}) {
        position += other < key, first += other < least, end += other <= most;
      }
    }
    position = of_team(position), first = of_team(first), end = of_team(end);
    const int row = (position - first) % kMostRows;
    if (leads && expert >= 0) opens_visit_[position] = row == 0;
    __syncthreads();

    int count = 0, visit = -1;
    GD_UNROLL
    for (int start = 0; start < kMostPairs; start += 32) {
      const unsigned opened = __ballot_sync(~0u, opens_visit_[start + threadIdx.x % 32]);
      count += __popc(opened);
      if (position >= start) visit += __popc(opened << greater(start + 31 - position, 0));
    }
    if (leads) places[pair] = {int16_t(expert < 0 ? -1 : visit), int16_t(row)};
    if (leads && expert >= 0) {
      ordered_[position] = {weight, uint8_t(token), uint8_t(slot)};
      const int rows = lesser(end - position, kMostRows);
      if (row == 0) at[visit] = {expert, uint16_t(position), uint16_t(rows)};
    }
    __syncthreads();
    return count;
  }

  __device__ __forceinline__ Pair pair(Visit visit, int row) const {
    return ordered_[visit.first + row];
  }

  Visit at[kMostPairs];
  Place places[kMostPairs];

 private:
  __device__ __forceinline__ static int of_team(int share) {
    GD_UNROLL
    for (int apart = 1; apart < kTeam; apart *= 2) share += __shfl_xor_sync(~0u, share, apart);
    return share;
  }

  Pair ordered_[kMostPairs];  // by expert
  uint4 keys_[kMostPairs / 4];
  bool opens_visit_[kMostPairs];
};

}  // namespace gemm_dispatch::gemv
