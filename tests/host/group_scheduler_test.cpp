// The scheduler gives every output, and every step of K, to exactly one block.
#include <map>
#include <set>

#include "hopper/panels.h"
#include "hopper/tilings.h"
#include "mma/tilings.h"
#include "routings.h"

namespace gemm_dispatch::testing {
namespace {

constexpr int kClusters = 33;

GemmShape sparing(int percent, GemmShape shape) {
  shape.spared_percent = percent;
  return shape;
}

template <class Tiling>
class Schedule {
 public:
  Schedule(const Routing& routing, int n, int k, Cluster cluster, int spared_percent = 0)
      : memory_(routing.memory()),
        scheduler_(sparing(spared_percent, routing.shape(n, k)),
                   {nullptr, nullptr, nullptr, memory_.data()}, cluster, kClusters) {
    std::memset(&table_, 0x7f, sizeof table_);  // shared memory starts out as garbage
    scheduler_.prepare(table_, HostScan{}, 0, 0, [](int, int) {});
  }

  template <class Wanted>
  void report_early_tiles(int cluster, Wanted wanted) {
    scheduler_.prepare(table_, HostScan{}, cluster, 0, wanted);
  }

  int64_t max_size() const { return scheduler_.max_size(); }
  int size() const { return scheduler_.size(table_); }
  Tile tile(int index, int rank) const { return scheduler_.tile(table_, index, rank); }

 private:
  std::vector<int32_t> memory_;
  hopper::PanelScheduler<Tiling> scheduler_;
  typename GroupScheduler<Tiling>::Storage table_;
};

template <class Tiling>
void check_every_tile(const Routing& routing, int n, int k, Cluster cluster,
                      int spared_percent = 0) {
  const Schedule<Tiling> schedule(routing, n, k, cluster, spared_percent);
  const std::vector<Span> spans = routing.spans();
  EXPECT(routing, schedule.size() <= schedule.max_size());

  std::map<std::pair<int, int>, std::vector<Span>> rows_by_group_and_col;
  for (int index = 0; index < schedule.size(); ++index) {
    const Tile first = schedule.tile(index, 0);
    EXPECT(routing, 0 < first.rows && first.rows <= Tiling::kRows);
    if (spared_percent > 0) {  // the panels come in order, and the last is a whole one too
      const int panel = index / (schedule.size() / ceil_div(n, hopper::kPanelCols));
      EXPECT(routing, first.first_col / hopper::kPanelCols == panel);
    } else {
      EXPECT(routing, first.first_col < n);
    }
    EXPECT(routing, first.is_tail == (first.group == routing.groups()));
    EXPECT(routing, first.batch == (routing.shape().is_ragged() ? 0 : first.group));

    // The blocks of a cluster wait for each other, so they must agree on the rows and the steps.
    const int all_steps = first.is_tail ? 0 : ceil_div(k, Tiling::kDepth);
    int next_step = 0;
    for (int rank = 0; rank < cluster.size(); ++rank) {
      const Tile tile = schedule.tile(index, rank);
      EXPECT(routing, tile.group == first.group && tile.first_row == first.first_row &&
                          tile.rows == first.rows);
      if (cluster.k_split > 1) {
        EXPECT(routing, tile.first_col == first.first_col && tile.first_step == next_step);
      } else {
        EXPECT(routing, tile.first_step == 0 && tile.steps == all_steps);
      }
      next_step = tile.first_step + tile.steps;
      if (tile.first_col < n && (cluster.k_split == 1 || rank == 0)) {
        rows_by_group_and_col[{tile.group, tile.first_col}].push_back(
            {tile.first_row, tile.first_row + tile.rows});
      }
    }
    EXPECT(routing, next_step == all_steps);
  }

  for (int group = 0; group < int(spans.size()); ++group) {
    for (int col = 0; col < n; col += Tiling::kCols) {
      EXPECT(routing, covers_once(rows_by_group_and_col[{group, col}], spans[group]));
      rows_by_group_and_col.erase({group, col});
    }
  }
  EXPECT(routing, rows_by_group_and_col.empty());
}

template <class Tiling>
void check_samples(const Routing& routing) {
  const int n = 3 * Tiling::kCols;
  const Schedule<Tiling> schedule(routing, n, 64, {1, 1});
  const std::vector<Span> spans = routing.spans();
  for (int64_t sample = 0; sample <= 5000; ++sample) {
    const Tile tile = schedule.tile(int((schedule.size() - 1) * sample / 5000), 0);
    const Span span = spans.at(tile.group);
    EXPECT(routing, 0 < tile.rows && tile.rows <= Tiling::kRows && tile.first_col < n);
    EXPECT(routing,
           span.first <= tile.first_row && int64_t(tile.first_row) + tile.rows <= span.end);
    if (sample == 5000) EXPECT(routing, tile.first_row + tile.rows == routing.rows);
  }
}

// A wrong guess costs only time, but it must name weights that exist, and no tile twice.
template <class Tiling>
std::set<std::pair<int, int>> guesses(const Routing& routing, int n) {
  Schedule<Tiling> schedule(routing, n, 512, {1, 1});
  std::set<std::pair<int, int>> seen;
  for (int cluster = 0; cluster < kClusters; ++cluster) {
    schedule.report_early_tiles(cluster, [&](int group, int first_col) {
      EXPECT(routing, 0 <= group && group < routing.groups() && first_col < n);
      EXPECT(routing, seen.insert({group, first_col}).second);
    });
  }
  return seen;
}

template <class Tiling>
void check_all(Tiling) {
  constexpr int kCols = Tiling::kCols, kDepth = Tiling::kDepth;
  for (const Routing& routing : small_routings()) {
    check_every_tile<Tiling>(routing, 8, 0, {1, 1});
    check_every_tile<Tiling>(routing, 2 * kCols + 8, 3 * kDepth + 8, {2, 1});
    check_every_tile<Tiling>(routing, 2 * kCols, 2 * kDepth + 8, {1, 4});
    for (int multicast = 1; multicast <= 2 && multicast * kCols <= hopper::kPanelCols; ++multicast)
      check_every_tile<Tiling>(routing, hopper::kPanelCols + 64, 8, {multicast, 1}, 10);
    guesses<Tiling>(routing, 3 * kCols);
  }
  for (const Routing& routing : huge_routings()) check_samples<Tiling>(routing);

  const std::set<std::pair<int, int>> one_wave{{1, 0}, {1, kCols}, {3, 0}, {3, kCols}};
  for (const Routing& routing : {Routing{"one wave", Grouping::kCounts, 2, {0, 1, 0, 1}},
                                 Routing{"one wave", Grouping::kOffsets, 2, {0, 1, 1, 2}}}) {
    EXPECT(routing, guesses<Tiling>(routing, 2 * kCols) == one_wave);
  }
}

template <class Tiling>
void check_without_clusters(Tiling) {
  for (const Routing& routing : small_routings())
    check_every_tile<Tiling>(routing, Tiling::kCols + 1, Tiling::kDepth + 1, {1, 1});
}

void check_divisors() {
  const Routing none{"no routing", Grouping::kUniform, 0, {}};
  constexpr int kMax = std::numeric_limits<int>::max();
  for (const int divisor : {1, 2, 3, 7, 112, 641, 65535, 65537, (1 << 30) + 1, kMax}) {
    const int last = kMax / divisor * divisor;
    for (const int dividend : {0, divisor - 1, divisor, last - 1, last, kMax}) {
      EXPECT(none, dividend / Divisor(divisor) == dividend / divisor);
    }
  }
}

}  // namespace
}  // namespace gemm_dispatch::testing

int main() {
  using namespace gemm_dispatch;
  testing::check_divisors();
  hopper::for_each_tiling([](auto tiling) { testing::check_all(tiling); });
  const auto check_alone = [](auto tiling) { testing::check_without_clusters(tiling); };
  mma::for_each_tiling<mma::MainloopKind::kPlain, 2>(check_alone);
  mma::for_each_tiling<mma::MainloopKind::kNibble, 2>(check_alone);
  mma::for_each_tiling<mma::MainloopKind::kFp8, 1>(check_alone);
}
