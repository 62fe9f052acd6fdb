// Routings, honest and lying, and the checks that the host tests of every scheduler share.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "common/row_tiles.h"

// Stops the test, naming the routing at fault.
#define EXPECT(routing, condition) \
  ((condition) ? void() : gemm_dispatch::testing::fail(routing, #condition, __FILE__, __LINE__))

namespace gemm_dispatch::testing {

constexpr int kMaxRows = std::numeric_limits<int>::max() - 65535;  // the most that an op accepts

// Rows [first, end).
struct Span {
  int64_t first, end;
};

struct Routing {
  std::string name;
  Grouping grouping;
  int rows;
  std::vector<int64_t> entries;  // uniform groups use only how many there are
  bool is_int64 = false;
  int stride = 1;

  int groups() const { return int(entries.size()); }

  GemmShape shape(int n = 1, int k = 1) const {
    GemmShape shape{};
    shape.groups = groups();
    shape.rows = rows;
    shape.n = n;
    shape.k = k;
    shape.grouping = grouping;
    shape.counts_are_int64 = is_int64;
    shape.counts_stride = stride;
    return shape;
  }

  // The entries as a kernel gets them, with no slack for a stray read to hide in.
  std::vector<int32_t> memory() const {
    if (entries.empty() || grouping == Grouping::kUniform) return {};
    const size_t words = is_int64 ? 2 : 1;
    std::vector<int32_t> memory(((entries.size() - 1) * stride + 1) * words, 0x55555555);
    for (size_t g = 0; g < entries.size(); ++g) {
      std::memcpy(&memory[g * stride * words], &entries[g], words * sizeof(int32_t));
    }
    return memory;
  }

  // The rows that each group must get, and last the tail's, worked out the slow and obvious way.
  std::vector<Span> spans() const {
    if (grouping == Grouping::kUniform) return std::vector<Span>(entries.size(), {0, rows});
    std::vector<Span> spans;
    if (grouping == Grouping::kMasked) {
      for (const int64_t entry : entries) spans.push_back({0, std::clamp<int64_t>(entry, 0, rows)});
      return spans;
    }
    int64_t first = 0;
    for (const int64_t entry : entries) {
      const int64_t end = grouping == Grouping::kOffsets
                              ? std::clamp<int64_t>(entry, first, rows)
                              : first + std::clamp<int64_t>(entry, 0, rows - first);
      spans.push_back({std::exchange(first, end), end});
    }
    spans.push_back({first, rows});
    return spans;
  }
};

[[noreturn]] inline void fail(const Routing& routing, const char* condition, const char* file,
                              int line) {
  const char* groupings[] = {"uniform", "counts", "offsets", "masked"};
  std::fprintf(stderr, "%s:%d: expected %s\n  for %s (%d %s, int%d, stride %d, %d rows)\n", file,
               line, condition, routing.name.c_str(), routing.groups(),
               groupings[int(routing.grouping)], routing.is_int64 ? 64 : 32, routing.stride,
               routing.rows);
  std::exit(EXIT_FAILURE);
}

// Whether `pieces`, in any order, cover `whole` exactly once, with none of them empty.
inline bool covers_once(std::vector<Span> pieces, Span whole) {
  std::sort(pieces.begin(), pieces.end(), [](Span a, Span b) { return a.first < b.first; });
  for (const Span piece : pieces) {
    if (piece.first != whole.first || piece.end <= piece.first) return false;
    whole.first = piece.end;
  }
  return whole.first == whole.end;
}

// Stands in for a block's scan. It combines in a tree, as they do, so it goes wrong if `combine`
// is not associative.
struct HostScan {
  template <class Value, class Combine>
  void operator()(int* totals, Value value, Combine combine) const {
    for (int c = 0; c < kRowTileChunks; ++c) totals[c] = value(c);
    for (int reach = 1; reach < kRowTileChunks; reach *= 2) {
      for (int c = kRowTileChunks - 1; c >= reach; --c) {
        totals[c] = combine(totals[c - reach], totals[c]);
      }
    }
  }
};

// Adds `entries` as counts and as offsets, in every format that can hold them.
inline void add_lying(std::vector<Routing>& all, const std::string& name, int rows,
                      const std::vector<int64_t>& entries) {
  const bool fits_int32 =
      std::all_of(entries.begin(), entries.end(), [](int64_t e) { return e == int32_t(e); });
  for (const Grouping grouping : {Grouping::kCounts, Grouping::kOffsets}) {
    const int stride = 1 + int(all.size() % 3);
    all.push_back({name, grouping, rows, entries, true, stride});
    if (fits_int32) all.push_back({name, grouping, rows, entries, false, stride});
  }
}

// Adds groups of these sizes, then `tail` rows, as counts and as their running sums.
inline void add_honest(std::vector<Routing>& all, const std::string& name,
                       std::vector<int64_t> sizes, int tail) {
  const int rows = int(std::accumulate(sizes.begin(), sizes.end(), int64_t(tail)));
  const bool is_int64 = all.size() / 2 % 2;
  all.push_back({name, Grouping::kCounts, rows, sizes, is_int64});
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  all.push_back({name, Grouping::kOffsets, rows, sizes, !is_int64});
}

// Small enough to visit every tile.
inline std::vector<Routing> small_routings() {
  using Int32 = std::numeric_limits<int32_t>;
  using Int64 = std::numeric_limits<int64_t>;
  std::vector<Routing> all;
  add_honest(all, "no groups", {}, 300);
  add_honest(all, "idle groups", {0, 0, 0}, 1);
  add_honest(all, "empty groups", {0, 3, 0, 0, 5, 0}, 0);
  add_honest(all, "one row", {1}, 0);
  add_honest(all, "whole tiles", {256, 512, 256}, 256);
  add_honest(all, "one tall group", {1, 9001, 7}, 3500);
  std::vector<int64_t> every_size(531);
  std::iota(every_size.begin(), every_size.end(), 0);
  add_honest(all, "every size", every_size, 0);

  add_lying(all, "negative, then too many", 16, {-5, 4, Int32::max()});
  add_lying(all, "sums that wrap", 1000, std::vector<int64_t>(700, Int32::max()));
  add_lying(all, "extremes", 16, {Int32::min(), 9, 2, -1, 11});
  add_lying(all, "high words", 16, {5 - (1LL << 32), Int64::min(), 2, (1LL << 32) + 1});
  add_lying(all, "the sign bit of the low word", 16, {3, 1LL << 31, Int64::max()});

  std::mt19937 random(0);
  for (const int groups : {1, 2, 31, 33, 128, 255, 256, 257, 511, 513, 769, 4097}) {
    std::vector<int64_t> skewed(groups), noise(groups), last(groups);
    for (int64_t& size : skewed) size = 600 / (1 + random() % groups) * (random() % 2);
    for (int64_t& entry : noise) entry = int(random() % 90) - 30;
    last.back() = 70;
    add_honest(all, "skewed", skewed, 1 + int(random() % 40));
    add_honest(all, "one row each", std::vector<int64_t>(groups, 1), 0);
    add_honest(all, "all in the last group", last, 0);
    add_lying(all, "noise", 10 * groups, noise);
  }
  for (size_t i = 0, unmasked = all.size(); i < unmasked; ++i) {
    if (all[i].grouping != Grouping::kCounts) continue;
    Routing masked = all[i];
    masked.grouping = Grouping::kMasked;
    masked.rows = std::min(masked.rows, 300);
    all.push_back(masked);
  }
  for (const int rows : {1, 8, 257, 3500}) {
    all.push_back({"a batch", Grouping::kUniform, rows, std::vector<int64_t>(5)});
  }
  return all;
}

// Where 32-bit arithmetic would overflow. There are millions of tiles, so sample them.
inline std::vector<Routing> huge_routings() {
  std::vector<Routing> all;
  add_honest(all, "one huge group", {1, kMaxRows - 2, 1}, 0);
  add_honest(all, "a huge tail", {5, 0}, kMaxRows - 5);
  add_honest(all, "many large groups", std::vector<int64_t>(600, kMaxRows / 600), kMaxRows % 600);
  add_lying(all, "huge sums that wrap", kMaxRows, std::vector<int64_t>(600, kMaxRows - 1));
  all.push_back({"a huge batch", Grouping::kUniform, kMaxRows, std::vector<int64_t>(2)});
  return all;
}

}  // namespace gemm_dispatch::testing
