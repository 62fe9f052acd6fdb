// A store must stop at the end of its group, but TMA only clips at the end of a dimension. So rows
// get two dimensions with the same stride: a very tall window, and the row at which the window
// ends. A box that starts n rows before that end then covers exactly n rows:
//
//   rows   ... window ... | first ... first + n - 1 | clipped                        |
//                         |<------------------------ box -------------------------->|
//
// The window's height has to come off the address again. Moving the base down would do, but TMA
// faults on a base that is not mapped. So a third dimension subtracts it, by wrapping round 2^64.
#pragma once

#include "common/gemm.h"
#include "hopper/tensor_map.h"

namespace gemm_dispatch::hopper {

template <int kBoxRows>
struct RowWindow {
  static constexpr int kHeight = 1 << 30;

  // Its coordinates are (column, start, end, wrap, batch). The row stride is below 2^33.
  static CUtensorMap map(const void* array, const Strides& strides, int batches, int rows, int cols,
                         int box_cols) {
    constexpr int64_t kWrap = int64_t(1) << 33;  // elements: kHeight of these are 2^64 bytes
    return tensor_map(array, 2,
                      {{cols, 1, box_cols},
                       {kHeight, strides.row, kBoxRows},
                       {rows + 1, strides.row, 1},
                       {kHeight + 1, kWrap - strides.row, 1},
                       {batches, strides.group, 1}});
  }

  // Covers the rows from `first` on, but no more than `rows` of them.
  GD_HOST_DEVICE RowWindow(int first, int rows) : start(kHeight - rows), end(first + rows) {}

  int start, end, wrap = kHeight;
};

}  // namespace gemm_dispatch::hopper
