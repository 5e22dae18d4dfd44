// The size of a CPU tile. Where there are sums, it does not depend on the thread count.
#pragma once

#include "../kernel/tiling.h"
#include "loops.h"

namespace fused_act::cpu {

// Less than this is not worth waking a thread for.
constexpr int64_t kElementsPerThread = 16384;

// A tile's tables and sums share this many entries.
constexpr int kSharedEntries = 16384;
// The most that goes through a buffer at once: the buffers have to stay in the L1 cache.
constexpr int kBufferedColumns = kRepeatedLength;

// With a pack between them, they stay off powers of two, and so out of one another's cache sets.
inline int64_t entries_per_table(const Launch& launch) {
  const auto is_used = [](const PerChannel& table) { return table.data; };
  const int64_t tables =
      launch.sum_count() + std::count_if(launch.tables, launch.tables + kTables, is_used);
  return (kSharedEntries / kPack / std::max<int64_t>(tables, 1) - 2) * kPack;
}

// Whether a table gives each plane one pack of entries, and not one entry for each column.
inline bool has_compact_tables(const Box& box) { return box.inner >= kPack; }

// Whether the matrix's rows can be the operands' own, which leaves no gap inside one.
inline bool follows_strided_rows(const Box& box) {
  return box.row % kPack == 0 && box.row >= box.channels * box.inner;
}

// What the matrix's width is a multiple of. A row that ends inside a pack sends that pack through
// a buffer, which only a long row can afford.
inline int64_t width_unit(const Launch& launch, const Box& box) {
  const auto has_rows = [&](int64_t rows, int64_t unit) {
    return box.size >= rows * narrowest_width(box, unit);
  };
  if (narrowest_width(box, 8) < 2048) return has_rows(4, kPack) ? kPack : 8;
  // Each extra period costs a set of sums. Only a pass that writes bits needs rows of whole bytes.
  const bool writes_bits = launch.pass == Pass::kForward && has_bits(launch);
  return writes_bits || has_rows(32, 8) || narrowest_width(box, 1) < 1024 ? 8 : 1;
}

struct Columns {
  int64_t fewest, most;
};

// The prefetcher wants a tile's rows whole. But each tile pays to fill its tables, so small tensors
// get narrow and tall ones.
inline Columns limits_of_tables(const Launch& launch, const Box& box) {
  if (!has_channels(launch)) return {kBufferedColumns, kWidestTile};
  const int64_t entries = entries_per_table(launch);
  if (has_compact_tables(box)) {
    const int64_t planes = entries / kPack - 3;  // Two may be cut, and one is padding.
    return {4096, std::min<int64_t>(kWidestTile, planes * box.inner / kPack * kPack)};
  }
  const int64_t whole_row =
      ceil_div<int64_t>(narrowest_width(box, width_unit(launch, box)), kPack) * kPack;
  if (whole_row <= 1024) return {1024, entries};
  return {box.size < 1 << 20 ? 512 : whole_row > entries ? 2048 : whole_row, entries};
}

// The hardware's prefetcher loses its way among rows of under two pages and among many streams.
// While the operands are in the cache, that costs less than the instructions would. One with gaps
// falls out of it sooner.
inline bool prefetches(const Launch& launch) {
  const bool has_short_rows = launch.box.row * size_of(launch.dtype) < 8192;
  int64_t streams = 0;
  for (const Operand& operand : launch.operands) {
    if (operand.data && !operand.repeated) streams += operand.gap > 0 && has_short_rows ? 3 : 1;
  }
  return streams > 3 && streams * launch.box.size * size_of(launch.dtype) >= 16 << 20;
}

// It also starts afresh on each row of a narrow tile. Few rows would waste too much past the last.
inline bool prefetches_next_row(const Launch& launch, const Tiling& tiling) {
  const Box& box = launch.box;
  return tiling.column_tiles > 1 && has_channels(launch) && !has_compact_tables(box) &&
         tiling.rows >= 32 && box.size * size_of(launch.dtype) >= 2 << 20;
}

// A tile's last packs are run after all its others, so it has to stay in the cache.
inline Tiling plan_overlapping_rows(const Box& box) {
  Tiling tiling = {box.row, box.size / box.row, box.row, 1, 1, 1};
  tiling.set_tile_rows(ceil_div(kElementsPerThread, box.row));
  return tiling;
}

inline int64_t tile_area(const Box& box) {
  return std::clamp<int64_t>(box.size / 16, kElementsPerThread / 2, 1 << 17);
}

inline Columns column_limits(const Launch& launch, const Box& box) {
  const auto [fewest, most] = limits_of_tables(launch, box);
  const bool is_buffered =
      box.row != launch.box.row || has_repeated_operand(launch) || gathers(launch);
  return {fewest, is_buffered ? std::min<int64_t>(most, kBufferedColumns) : most};
}

inline Tiling plan(const Launch& launch, int threads) {
  Box box = launch.box;
  if (overlaps_last_pack(launch)) return plan_overlapping_rows(box);
  if (!follows_strided_rows(box)) box.row = 0;  // Then a run finds its own gaps.
  const int64_t area = tile_area(box);
  const int64_t narrowest = narrowest_width(box, kPack), unit = width_unit(launch, box);
  const auto [fewest, most] = column_limits(launch, box);
  const int64_t rows = std::clamp<int64_t>(box.size / narrowest_width(box, unit), 1, 32);
  int64_t columns = std::min(std::max(area / rows, fewest), most);
  if (box.row) columns = std::min(columns, box.row);
  Tiling tiling = tile(box, columns / kPack * kPack, narrowest <= columns ? kPack : unit);
  // Threads take equal numbers of tiles, so the last ones must not be much smaller.
  const int64_t even_count =
      tiling.column_tiles == 1 ? 1 : ceil_div<int64_t>(tiling.column_tiles, 2) * 2;
  tiling.tile_columns = ceil_div(tiling.width, even_count * kPack) * kPack;
  tiling.column_tiles = ceil_div(tiling.width, tiling.tile_columns);
  const bool is_flat = !has_channels(launch) && tiling.column_tiles == 1;
  const int64_t row_tiles = is_flat ? std::clamp<int64_t>(box.size / kElementsPerThread, 1, threads)
                                    : ceil_div(tiling.rows * tiling.tile_columns, area);
  tiling.set_tile_rows(ceil_div(tiling.rows, row_tiles));
  return tiling;
}

}  // namespace fused_act::cpu
