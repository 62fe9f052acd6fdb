// A decode step's scheduler covers every choice once, and keeps a token's choices in one block.
#include "hopper/pair_scheduler.h"

#include <set>

#include "hopper/tilings.h"
#include "routings.h"

namespace gemm_dispatch::testing {
namespace {

constexpr int kExperts = 5;

template <class Tiling>
void check(int tokens, int top_k, int n) {
  const Routing label{"ids from -2 to past the last expert", Grouping::kUniform, 0, {}};
  std::vector<int32_t> ids(tokens * top_k);
  for (size_t pair = 0; pair < ids.size(); ++pair) ids[pair] = int(pair * 7 % 9) - 2;
  moe::ChoicesShape choices{};
  choices.tokens = tokens, choices.top_k = top_k, choices.experts = kExperts;
  choices.ids_token_stride = top_k, choices.ids_slot_stride = 1;
  GemmShape shape{};
  shape.n = n, shape.k = Tiling::kDepth + 8;
  const hopper::PairScheduler<Tiling, true> scheduler(shape,
                                                      {choices, ids.data(), nullptr, nullptr});
  typename decltype(scheduler)::Storage storage;

  const int blocks = scheduler.blocks_per_choice();
  EXPECT(label, blocks == tokens * ceil_div(n, Tiling::kCols));
  EXPECT(label, scheduler.size() == blocks * top_k);
  std::set<std::pair<int, int>> tokens_and_cols;
  for (int block = 0; block < blocks; ++block) {
    const Tile first = scheduler.tile({}, block, 0);
    EXPECT(label, first.batch < tokens && first.first_col < n);
    EXPECT(label, first.first_col % Tiling::kCols == 0);
    EXPECT(label, tokens_and_cols.insert({first.batch, first.first_col}).second);

    for (int choice = 0; choice < top_k; ++choice) {
      const Tile tile = scheduler.tile({}, block + choice * blocks, 0);
      const int id = ids[first.batch * top_k + choice];
      const bool is_valid = 0 <= id && id < kExperts;
      EXPECT(label, tile.batch == first.batch && tile.first_col == first.first_col);
      EXPECT(label, tile.first_row == choice && tile.rows == 1 && tile.is_tail == !is_valid);
      EXPECT(label, is_valid ? tile.group == id && tile.steps == 2 : tile.steps == 0);

      int announced = 0;
      scheduler.prepare(storage, nullptr, block, choice, [&](int group, int first_col) {
        EXPECT(label, group == id && first_col == first.first_col);
        ++announced;
      });
      EXPECT(label, announced == is_valid);
    }
    scheduler.prepare(storage, nullptr, block, top_k, [&](int, int) { EXPECT(label, false); });
  }
}

template <class Tiling>
void check_all(Tiling) {
  for (const int tokens : {1, 3, 8}) {
    for (const int top_k : {1, 2, 10}) {
      for (const int n : {8, 64, 200}) check<Tiling>(tokens, top_k, n);
    }
  }
}

}  // namespace
}  // namespace gemm_dispatch::testing

int main() {
  using namespace gemm_dispatch;
  hopper::for_each_tiling([](auto tiling) {
    if constexpr ((tiling.kUses & (hopper::kPairs | hopper::kWeightedSum)) != 0)
      testing::check_all(tiling);
  });
}
