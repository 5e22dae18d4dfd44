// Turns a tile into runs, whatever the operands' layout.
#pragma once

#include "copies.h"
#include "slabs.h"
#include "tables.h"

namespace fused_act::cpu {

// Shorter strided rows go through a buffer, many at a time.
constexpr int kShortestRowInPlace = 1024;

// Runs tiles one after another on one thread. T is the element type, and S the tables'.
template <class T, class S>
class TileRunner {
 public:
  TileRunner(const Launch& launch, const Tiling& tiling, const Loops& loops)
      : launch_(launch),
        box_(launch.box),
        tiling_(tiling),
        loops_(loops),
        draws_(launch.features & kWithDropout && !launch.reads_masks()),
        across_gaps_(reads_across_gaps(launch)),
        gaps_inside_(box_.row && box_.row != tiling.width && !across_gaps_),
        by_row_(draws_ || gaps_inside_ || gathers(launch)),
        overlaps_(overlaps_last_pack(launch)),
        prefetches_next_row_(prefetches_next_row(launch, tiling) && !by_row_),
        prefetches_(prefetches(launch) || prefetches_next_row_),
        loop_(loops.elementwise(launch, prefetches_)),
        tables_(launch) {}

  // Leaves each sum for `channels` channels from the tile's first on, and the two `apart`.
  void run(const Slab& slab, int64_t tile, S* sums, int64_t channels, int64_t apart) {
    const int64_t sample = slab.sample, offset = tile % tiling_.column_tiles * tiling_.tile_columns;
    const int64_t column = slab.first_channel * box_.inner + offset;
    const int64_t columns = std::min(tiling_.tile_columns, slab.columns(box_, tiling_) - offset);
    if (has_channels(launch_)) tables_.enter(sample, column, columns);
    const int64_t height = tiling_.tile_rows * tiling_.width;
    const int64_t corner = sample * box_.size + tile / tiling_.column_tiles * height + column;
    const int64_t end = std::min(corner + height, (sample + 1) * box_.size);
    for (int64_t first = corner, rows; first < end; first += rows * tiling_.width) {
      const int64_t count = std::min(columns, end - first);
      rows = by_row_ ? 1 : (end - first - count) / tiling_.width + 1;
      run_rows(first, count, rows);
    }
    for (int i = 0; i < launch_.sum_count(); ++i) tables_.fold_sums(i, sums + i * apart, channels);
  }

 private:
  void run_rows(int64_t first, int64_t count, int64_t rows) {
    if (draws_) loops_.draw_kept(launch_, first / 8, int(ceil_div<int64_t>(count, 8)), kept_);
    const int64_t whole = count / kPack * kPack;
    for (int64_t offset = 0, length; offset < whole; offset += length) {
      length = stretch_length(first + offset, whole - offset);
      run_stretch(first, offset, length, rows);
    }
    if (overlaps_) return run_stretch(first, count - kPack, kPack, rows);
    for (int64_t row = 0; whole < count && row < rows; ++row) {
      run_stretch(first + row * tiling_.width, whole, count - whole, 1);
    }
  }

  // Long rows are read in place, apart from the one pack that holds a gap.
  int64_t stretch_length(int64_t first, int64_t most) const {
    if (!gaps_inside_ || box_.row < kShortestRowInPlace) return most;
    const int64_t before_gap = box_.row - first % box_.row;
    return std::clamp<int64_t>(before_gap / kPack * kPack, kPack, most);
  }

  // Runs `count` elements from `offset` in the tile's row that starts at element `row_start`, and
  // in the rows below. An operand that has a gap there, or ends inside a pack, goes through a
  // buffer; then there is one row.
  void run_stretch(int64_t row_start, int64_t offset, int64_t count, int64_t rows) {
    const int64_t first = row_start + offset;
    const bool partial = count < kPack;
    const int64_t gaps_before = box_.row ? first / box_.row : 0;
    const int64_t before_gap = box_.row ? (gaps_before + 1) * box_.row - first : count;

    Run run;
    run.count = count;
    run.rows = rows;
    run.prefetches = prefetches_;
    run.width = tiling_.width;
    run.before_gap = partial ? kPack : before_gap;
    run.row = box_.row;
    const auto rows_of = [&](const Operand& operand) -> StridedRows<T> {
      T* data = static_cast<T*>(operand.data) + first + gaps_before * operand.gap;
      return {data, before_gap, box_.row, operand.gap, count};
    };
    for (int slot = 0; slot < kSlots; ++slot) {
      const Operand& operand = launch_.operands[slot];
      run.operands[slot] = operand.data;
      run.strides[slot] = 0;
      run.gaps[slot] = operand.gap;
      run.ahead[slot] = 0;
      if (operand.repeated && slot >= kFirstWritten) run.operands[slot] = buffers_[slot];
      if (!operand.data || operand.repeated) continue;
      const bool holds_gap = gaps_inside_ && operand.gap != 0 && before_gap < count;
      if (!partial && !holds_gap && !operand.strides) {
        run.operands[slot] = rows_of(operand).data;
        run.strides[slot] = tiling_.width + (across_gaps_ ? 0 : operand.gap);
        if (prefetches_) run.ahead[slot] = prefetch_distance<T>(box_.row, operand.gap);
        if (prefetches_next_row_) run.ahead[slot] = run.strides[slot];
        continue;
      }
      T* buffer = buffers_[slot];
      run.operands[slot] = buffer;
      if (slot >= kFirstWritten) continue;
      if (partial) std::fill_n(buffer, kPack, T(0));
      if (operand.strides) {
        gather(loops_, static_cast<T*>(operand.data), *operand.strides, first, count, buffer);
      } else {
        gather(loops_, rows_of(operand), buffer);
      }
    }

    uint8_t last_bytes[kMasks][kPack / 8 + 1] = {};
    run.first_bit = first % 8;
    const size_t mask_bytes = ceil_div<int64_t>(run.first_bit + count, 8);
    for (int i = 0; i < kMasks; ++i) {
      if (!launch_.masks[i]) continue;
      run.masks[i] = partial ? last_bytes[i] : launch_.masks[i] + first / 8;
      if (partial && launch_.reads_masks()) {
        memcpy(last_bytes[i], launch_.masks[i] + first / 8, mask_bytes);
      }
    }

    run.kept = kept_ + offset / 8;
    tables_.lend(run, offset);
    loop_(launch_, run);

    for (int slot = kFirstWritten; slot < kSlots; ++slot) {
      if (run.operands[slot] == buffers_[slot] && !launch_.operands[slot].repeated)
        scatter(buffers_[slot], rows_of(launch_.operands[slot]));
    }
    for (int i = 0; i < kMasks; ++i) {
      if (partial && launch_.masks[i] && !launch_.reads_masks()) {
        memcpy(launch_.masks[i] + first / 8, last_bytes[i], mask_bytes);
      }
    }
  }

  const Launch& launch_;
  const Box box_;
  const Tiling tiling_;
  const Loops& loops_;
  const bool draws_;
  const bool across_gaps_;
  const bool gaps_inside_;  // Inside the matrix's rows, and not only between them.
  const bool by_row_;       // The buffers hold one row.
  const bool overlaps_;
  const bool prefetches_next_row_;
  const bool prefetches_;
  const RunLoop loop_;

  TileTables<T, S> tables_;
  alignas(64) T buffers_[kSlots][kBufferedColumns];
  uint8_t kept_[kWidestTile / 8];
};

}  // namespace fused_act::cpu
