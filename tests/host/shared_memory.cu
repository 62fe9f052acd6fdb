// The host sizes mma's launches by its own idea of a struct, which each card's code must share.
// On its own this prints the host's sizes. With those in on_host.h, it holds a card to them.
#include <cstdio>

#include "mma/instances/plan.cuh"

using namespace gemm_dispatch;
using namespace gemm_dispatch::mma;

template <class Tiling, Format... kFormats>
constexpr size_t kFp8Bytes[] = {sizeof(Shared<Fp8Mainloop<Tiling, kFormats>>)...};

template <MainloopKind kKind, int... kTile>
constexpr size_t bytes_of(int format) {
  if constexpr (kKind == MainloopKind::kFp8) {
    return kFp8Bytes<Tiling<1, kTile...>, Format::kFp8Block, Format::kFp8, Format::kInt4Fp8,
                     Format::kMxfp4Fp8>[format];
  } else if constexpr (kKind == MainloopKind::kNibble) {
    return sizeof(Shared<PackedMainloop<Tiling<2, kTile...>, __half, Format::kInt4Zp>>);
  } else if constexpr (kKind == MainloopKind::kBf12) {
    return sizeof(Shared<PackedMainloop<Tiling<2, kTile...>, __nv_bfloat16, Format::kBf12>>);
  } else {
    return sizeof(Shared<PlainMainloop<Tiling<2, kTile...>, __half, RowMajorWeights>>);
  }
}

constexpr size_t kBytes[] = {
#define TILE(kind, ...)                                                                       \
  bytes_of<MainloopKind::kind, __VA_ARGS__>(0), bytes_of<MainloopKind::kind, __VA_ARGS__>(1), \
      bytes_of<MainloopKind::kind, __VA_ARGS__>(2), bytes_of<MainloopKind::kind, __VA_ARGS__>(3),
#include "../../gemm_dispatch/backends/mma/tiles.def"
};

#if __has_include("on_host.h")
constexpr size_t kOnHost[] = {
#include "on_host.h"
};

constexpr bool agrees(size_t from = 0) {
  return from == std::size(kBytes) || (kBytes[from] == kOnHost[from] && agrees(from + 1));
}
static_assert(agrees(), "this card's shared memory is not what the host launches it with");
#endif

int main() {
  for (size_t bytes : kBytes) printf("%zu,\n", bytes);
}
