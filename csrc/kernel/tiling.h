// How every back end cuts a box into independent pieces of work.
//
// The elements are read as a matrix whose width is a whole number of channel periods, of strided
// rows and of mask bytes. Down a column, then, the channel is fixed and every address advances by a
// constant, whatever the shape; and a tile holds whole mask bytes. The cut depends on the shape
// alone, which makes sums reproducible.
#pragma once

#include <algorithm>
#include <numeric>

#include "launch.h"

namespace fused_act {

struct Tiling {
  int64_t width;
  int64_t rows;  // The last may be short.
  int64_t tile_columns;
  int64_t tile_rows;
  int64_t column_tiles;
  int64_t row_tiles;

  FA_INLINE int64_t tiles() const { return column_tiles * row_tiles; }

  void set_tile_rows(int64_t wanted) {
    tile_rows = std::min(wanted, rows);
    row_tiles = ceil_div(rows, tile_rows);
  }
};

// The narrowest width that is a multiple of `unit`. With masks, that is a multiple of 8.
inline int64_t narrowest_width(const Box& box, int64_t unit) {
  return std::lcm(std::max(box.channels * box.inner, box.row), unit);
}

// Tiles of one row each, `columns` wide.
inline Tiling tile(const Box& box, int64_t columns, int64_t unit) {
  int64_t width = narrowest_width(box, unit);
  if (width <= columns) width *= columns / width;
  width = std::min(width, box.size);
  const int64_t rows = ceil_div(box.size, width);
  return {width, rows, columns, 1, ceil_div(width, columns), rows};
}

}  // namespace fused_act
