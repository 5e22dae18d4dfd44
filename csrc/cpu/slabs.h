// A slab holds all the elements of some channels. One thread takes it through all of a norm's
// steps, so the second pass reads from the cache what the first has fetched.
#pragma once

#include "plan.h"

namespace fused_act::cpu {

struct Slab {
  int64_t sample, first_channel, channels;

  // A matrix's row may hold all the channels several times over.
  int64_t columns(const Box& box, const Tiling& tiling) const {
    return channels == box.channels ? tiling.width : channels * box.inner;
  }
};

// Four operands of this many elements fit in an L2 cache.
constexpr int64_t kSlabElements = 1 << 15;
// The prefetcher starts afresh on each of a slab's rows.
constexpr int64_t kNarrowestSlab = 1024;

// The channels of each slab, or 0 if slabs would be too few or too large. `group` channels share
// their statistics.
inline int64_t channels_per_slab(const Box& box, int64_t group, int threads) {
  // A whole sample has the usual tiles, so only here can the thread count leave the sums' order
  // alone.
  if (box.samples > 1)
    return box.samples % threads == 0 || box.samples > 4 * threads ? box.channels : 0;
  const int64_t width = box.channels * box.inner, rows = box.size / width;
  const bool has_whole_rows = (rows == 1 || width % 8 == 0) && (box.row == 0 || box.row == width);
  if (!has_compact_tables(box) || !has_whole_rows) return 0;
  const int64_t unit = std::lcm(group * box.inner, kPack);
  const int64_t units = std::max(std::min(tile_area(box), kSlabElements) / (rows * unit),
                                 ceil_div(kNarrowestSlab, unit));
  const int64_t largest = std::max(tile_area(box), std::min<int64_t>(box.size / 64, 1 << 20));
  return units * unit * rows <= largest ? units * unit / box.inner : 0;
}

inline Tiling plan_slab(const Launch& launch, const Slab& slab) {
  const Box& box = launch.box;
  if (slab.channels == box.channels) return plan(launch, 1);
  const int64_t width = box.channels * box.inner, columns = slab.channels * box.inner;
  const int64_t most = column_limits(launch, box).most;
  Tiling tiling = {width, box.size / width};
  tiling.tile_columns = ceil_div(columns, ceil_div(columns, most) * kPack) * kPack;
  tiling.column_tiles = ceil_div(columns, tiling.tile_columns);
  tiling.set_tile_rows(ceil_div(tile_area(box), tiling.tile_columns));
  return tiling;
}

}  // namespace fused_act::cpu
