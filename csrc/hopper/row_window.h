// A copy must stop at the end of its group, but TMA only clips at the end of a dimension. So rows
// get two dimensions with the same stride: a window as high as the box, and the row at which the
// window ends. A box that starts `height - n` rows into the window then covers exactly n rows:
//
//             |<-- window, ending at first + n -->|
//   rows ...  . . . . . . . . . . . . | first ... | clipped: zeros in, nothing out |
//                                     |<------------------ box ------------------->|
#pragma once

#include "common/gemm.h"
#include "hopper/tensor_map.h"

namespace gemm_dispatch::hopper {

template <int kHeight>
struct RowWindow {
  // Its coordinates are (column, start, end, batch).
  static CUtensorMap map(const void* array, const Strides& strides, int batches, int rows, int cols,
                         int box_cols) {
    return tensor_map(static_cast<const uint16_t*>(array) - kHeight * strides.row,
                      {{cols, 1, box_cols},
                       {kHeight, strides.row, kHeight},
                       {rows + 1, strides.row, 1},
                       {batches, strides.group, 1}});
  }

  // Covers the rows from `first` on, but no more than `rows` of them.
  GD_HOST_DEVICE RowWindow(int first, int rows)
      : start(kHeight - lesser(rows, kHeight)), end(first + lesser(rows, kHeight)) {}

  int start, end;
};

}  // namespace gemm_dispatch::hopper
