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

// The narrowest width that is a multiple of `unit`, itself a multiple of 8.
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

// A GPU wants every tile full and aligned, as long as that leaves it rows to walk down.
inline Tiling tile_for_gpu(const Box& box, int64_t columns) {
  return tile(box, columns, box.size / narrowest_width(box, columns) >= 64 ? columns : 8);
}

// GPU tiles leave one sum for each column or, where planes are at least a tile wide, one for each
// of the one or two planes that they touch.
FA_INLINE bool sums_by_plane(const Box& box, const Tiling& tiling) {
  return box.inner >= tiling.tile_columns;
}

// Sums by column are traffic of their own, which tall tiles keep small.
inline int64_t rows_to_sum(const Box& box, const Tiling& tiling) {
  return sums_by_plane(box, tiling) ? 8 : std::clamp<int64_t>(tiling.tiles() / 2048, 32, 256);
}

inline Partials tile_partials(const Box& box, const Tiling& tiling) {
  const int64_t groups = tiling.row_tiles * (tiling.width / (box.channels * box.inner));
  if (!sums_by_plane(box, tiling)) return {groups, box.inner, false};
  const bool straddles = box.inner % tiling.tile_columns != 0;
  return {groups, ceil_div(box.inner, tiling.tile_columns) + straddles, straddles};
}

}  // namespace fused_act
