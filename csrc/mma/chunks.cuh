// Moves a panel's chunks: in from global memory, and on to the tensor cores.
#pragma once

#include "common/async_copy.cuh"
#include "mma/layout.h"
#include "mma/seat.cuh"

namespace gemm_dispatch::mma {

// The address so many lines and chunks from a thread's `place` in a panel.
template <class Panel>
__device__ __forceinline__ uint32_t address_in(const Panel& panel, int place, int lines,
                                               int chunks) {
  return Panel::moved(shared_address(&panel) + place, lines, chunks);
}

template <class T>
__device__ __forceinline__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Lane t of quad q gets word t of the chunks that lanes q, 8 + q, 16 + q and 24 + q name.
__device__ __forceinline__ void read_chunks(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

// How many of a chunk's bytes exist, when so many elements are left from its first on.
template <int kElementBytes>
__device__ __forceinline__ int bytes_within(int left) {
  return greater(lesser(left, kChunk / kElementBytes), 0) * kElementBytes;
}

struct Source {
  const uint8_t* address;
  int bytes;       // past the end of K come zeros: stale bits could be a NaN
  bool is_wanted;  // rows and columns that do not exist may be anything, since nobody stores them
};

// The three ways to copy a chunk. The first is for a step that meets neither the end of K nor that
// of N. It is short enough to run among the tensor cores' instructions, and so cannot be branched
// round: its sources are not wanted unless it `is_due`.
template <int kFetched = 128>
struct Interior {
  static constexpr bool kMeetsEdges = false;
  bool is_due;

  __device__ __forceinline__ void operator()(uint32_t to, Source from) const {
    copy_vector_async<kFetched>(to, from.address, from.is_wanted);
  }
};

struct AtEdges {
  static constexpr bool kMeetsEdges = true, is_due = true;
};

struct WholeChunks : AtEdges {
  __device__ __forceinline__ void operator()(uint32_t to, Source from) const {
    copy_async<kChunk>(to, from.address, from.bytes, from.is_wanted);
  }
};

// For a source of less `alignment`. cp.async takes no fewer than 4 bytes.
struct Pieces : AtEdges {
  int alignment;

  __device__ __forceinline__ void operator()(uint32_t to, Source from) const {
    if (!from.is_wanted) return;
    const int width = alignment < 4 ? 1 : alignment;
    int left = from.bytes;
    GD_KEEP_LOOP
    do {
      const int bytes = greater(lesser(left, width), 0);
      copy_async<8>(to, from.address, bytes, width == 8);
      copy_async<4>(to, from.address, bytes, width == 4);
      if (width == 1) shared_at<uint8_t>(to) = bytes ? *from.address : 0;
      to += width, from.address += width, left -= width;
    } while (to % kChunk);
  }
};

template <class Use>
__device__ __forceinline__ void with_copier(int alignment, Use use) {
  if (alignment == kChunk) {
    use(WholeChunks{});
  } else {
    use(Pieces{{}, alignment});
  }
}

// A thread's share of a panel: the same chunk of every few lines.
template <class Panel, int kThreads>
struct Share {
  static constexpr int kStride = kThreads / Panel::kChunks, kPasses = Panel::kLines / kStride;
  static_assert(kPasses * kThreads == Panel::kLines * Panel::kChunks);

  unsigned thread;

  __device__ __forceinline__ int chunk() const { return thread % Panel::kChunks; }
  __device__ __forceinline__ int first_line() const { return thread / Panel::kChunks; }

  __device__ __forceinline__ uint32_t in(const Panel& panel, int pass) const {
    return address_in(panel, Panel::offset(first_line(), chunk()), pass * kStride, 0);
  }
};

}  // namespace gemm_dispatch::mma
