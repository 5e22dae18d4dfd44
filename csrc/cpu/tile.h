// Turns a tile into contiguous runs, whatever the operands' layout.
#pragma once

#include "../tiling.h"
#include "loops.h"

namespace fused_act::cpu {

// The most columns in a tile that needs buffers: they have to stay in the L1 cache.
constexpr int kBufferedColumns = kRepeatedLength;

// Shorter strided rows go through a buffer, many at a time.
constexpr int kShortestRowInPlace = 256;

// How many channels a tile can touch. It leaves that many sums, from its first channel on.
inline int64_t channels_per_tile(const Box& box, const Tiling& tiling) {
  return std::min(box.channels, (tiling.tile_columns + box.inner - 2) / box.inner + 1);
}

// Runs tiles one after another on one thread. T is the element type, and S the tables'.
template <class T, class S>
class TileRunner {
 public:
  TileRunner(const Launch& launch, const Tiling& tiling, const Loops& loops)
      : launch_(launch), box_(launch.box), tiling_(tiling), loops_(loops) {
    loop_ = loops.elementwise(launch);
  }

  // `sums` has room for `sum_count()` times `channels_per_tile`.
  void run(int64_t tile, S* sums) {
    const int64_t column = tile % tiling_.column_tiles * tiling_.tile_columns;
    if (column != column_) enter_columns(column);
    for (int i = 0; i < launch_.sum_count(); ++i) std::fill_n(sums_[i], table_length_, S(0));
    const int64_t first_row = tile / tiling_.column_tiles * tiling_.tile_rows;
    for (int64_t row = first_row; row < first_row + tiling_.tile_rows; ++row) {
      const int64_t first = row * tiling_.width + column;
      const int64_t count = std::min(columns_, box_.size - first);
      if (count <= 0) break;
      if (launch_.pass == Pass::kForward && launch_.features & kWithDropout) {
        loops_.draw_kept(launch_, first / 8, int(ceil_div<int64_t>(count, 8)), kept_);
      }
      const int64_t whole = count / kPack * kPack;
      for (int64_t offset = 0, length; offset < whole; offset += length) {
        length = stretch_length(first + offset, whole - offset);
        run_stretch(first, offset, length);
      }
      if (whole < count) run_stretch(first, whole, count - whole);
    }
    const int64_t slots = channels_per_tile(box_, tiling_);
    for (int i = 0; i < launch_.sum_count(); ++i) fold(sums_[i], sums + i * slots, slots);
  }

 private:
  // Spells each table out by column, as far as it takes to repeat.
  void enter_columns(int64_t column) {
    column_ = column;
    columns_ = std::min(tiling_.tile_columns, tiling_.width - column);
    const bool one_plane = column % box_.inner + columns_ <= box_.inner;
    const int64_t period = one_plane ? 1 : box_.channels * box_.inner;
    table_length_ = std::min(std::lcm(period, kPack), ceil_div<int64_t>(columns_, kPack) * kPack);
    entries_ = std::min(table_length_, columns_);
    for (int i = 0; i < kTables; ++i) {
      const PerChannel& table = launch_.tables[i];
      if (!table.data) continue;
      if (table.dtype == kDTypeOf<T>) {
        spell_out(static_cast<const T*>(table.data), table.stride, tables_[i]);
      } else {
        spell_out(static_cast<const Wide<T>*>(table.data), table.stride, tables_[i]);
      }
    }
  }

  // Calls `visit(entry, count, channel)` over the table, for stretches that hold one channel or,
  // when the channels are innermost, consecutive ones.
  template <class Visit>
  void each_stretch(int64_t channel, int64_t channels, Visit visit) const {
    int64_t left_in_plane = box_.inner - column_ % box_.inner;
    for (int64_t entry = 0, count; entry < entries_; entry += count) {
      count = std::min(box_.inner == 1 ? channels - channel : left_in_plane, entries_ - entry);
      visit(entry, count, channel);
      channel = box_.inner == 1 || channel + 1 == channels ? 0 : channel + 1;
      left_in_plane = box_.inner;
    }
  }

  template <class Stored>
  void spell_out(const Stored* values, int64_t stride, S* table) const {
    const int64_t first = column_ / box_.inner % box_.channels;
    each_stretch(first, box_.channels, [&](int64_t entry, int64_t count, int64_t channel) {
      if (box_.inner > 1) {
        std::fill_n(table + entry, count, S(values[channel * stride]));
      } else if (stride == 1) {
        std::copy_n(values + channel, count, table + entry);
      } else {
        for (int64_t i = 0; i < count; ++i) table[entry + i] = S(values[(channel + i) * stride]);
      }
    });
    std::fill(table + entries_, table + table_length_, S(0));
  }

  void fold(const S* by_column, S* by_channel, int64_t slots) const {
    std::fill_n(by_channel, slots, S(0));
    each_stretch(0, slots, [&](int64_t entry, int64_t count, int64_t slot) {
      if (box_.inner > 1) {
        S sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < count; ++i) sum += by_column[entry + i];
        by_channel[slot] += sum;
      } else {
        for (int64_t i = 0; i < count; ++i) by_channel[slot + i] += by_column[entry + i];
      }
    });
  }

  // Long rows are read in place, apart from the one pack that holds a gap.
  int64_t stretch_length(int64_t first, int64_t most) const {
    if (box_.row < kShortestRowInPlace) return most;
    const int64_t before_gap = box_.row - first % box_.row;
    return std::clamp<int64_t>(before_gap / kPack * kPack, kPack, most);
  }

  // Runs `count` elements from `offset` in the tile's row that starts at element `row_start`. An
  // operand that has a gap there, or ends inside a pack, goes through a buffer.
  void run_stretch(int64_t row_start, int64_t offset, int64_t count) {
    const int64_t first = row_start + offset;
    const bool partial = count < kPack;
    const int64_t gaps_before = box_.row ? first / box_.row : 0;
    const int64_t before_gap = box_.row ? (gaps_before + 1) * box_.row - first : count;

    Run run;
    run.count = count;
    // The processor cannot guess where a tile's next row starts.
    run.ahead = tiling_.column_tiles > 1 && tiling_.tile_rows > 1 && !box_.row ? tiling_.width : 0;
    T* scattered[kSlots] = {};
    for (int slot = 0; slot < kSlots; ++slot) {
      const Operand& operand = launch_.operands[slot];
      run.operands[slot] = operand.data;
      if (!operand.data || operand.repeated) continue;
      T* data = static_cast<T*>(operand.data) + first + gaps_before * operand.gap;
      const bool buffered = partial || (operand.gap != 0 && before_gap < count);
      run.operands[slot] = buffered ? buffers_[slot] : static_cast<void*>(data);
      if (!buffered) continue;
      if (slot >= kFirstWritten) {
        scattered[slot] = data;
        continue;
      }
      if (partial) memset(buffers_[slot], 0, kPack * sizeof(T));
      each_piece(slot, data, before_gap, count,
                 [](void* buffer, T* piece, size_t bytes) { memcpy(buffer, piece, bytes); });
    }

    uint8_t last_bytes[kMasks][kPack / 8] = {};
    const size_t mask_bytes = ceil_div<int64_t>(count, 8);
    for (int i = 0; i < kMasks; ++i) {
      if (!launch_.masks[i]) continue;
      run.masks[i] = partial ? last_bytes[i] : launch_.masks[i] + first / 8;
      if (partial && launch_.pass == Pass::kBackward) {
        memcpy(last_bytes[i], launch_.masks[i] + first / 8, mask_bytes);
      }
    }

    run.entry = offset == 0 ? 0 : offset % table_length_;
    run.kept = kept_ + (launch_.features & kWithDropout ? offset / 8 : 0);
    run.table_length = table_length_;
    for (int i = 0; i < kTables; ++i) run.tables[i] = tables_[i];
    for (int i = 0; i < 2; ++i) run.sums[i] = sums_[i];
    loop_(launch_, run);

    for (int slot = kFirstWritten; slot < kSlots; ++slot) {
      if (!scattered[slot]) continue;
      each_piece(slot, scattered[slot], before_gap, count,
                 [](void* buffer, T* piece, size_t bytes) {
                   memcpy(static_cast<void*>(piece), buffer, bytes);
                 });
    }
    for (int i = 0; i < kMasks; ++i) {
      if (partial && launch_.masks[i] && launch_.pass == Pass::kForward) {
        memcpy(launch_.masks[i] + first / 8, last_bytes[i], mask_bytes);
      }
    }
  }

  // Pairs each gapless piece of an operand with its place in the operand's buffer.
  template <class Copy>
  void each_piece(int slot, T* data, int64_t before_gap, int64_t count, Copy copy) {
    for (int64_t at = 0, gaps = 0, piece; at < count; at += piece, ++gaps) {
      piece = std::min(gaps == 0 ? before_gap : box_.row, count - at);
      copy(buffers_[slot] + at * sizeof(T), data + at + gaps * launch_.operands[slot].gap,
           piece * sizeof(T));
    }
  }

  const Launch& launch_;
  const Box box_;
  const Tiling tiling_;
  const Loops& loops_;
  RunLoop loop_;

  int64_t column_ = -1;
  int64_t columns_ = 0;
  int64_t table_length_ = 0;
  int64_t entries_ = 0;  // Those of `table_length_` that stand for a column.

  // One cache line longer than a power of two, so that they do not compete for the same sets.
  static constexpr int kPadded = kBufferedColumns + 64 / sizeof(S);
  alignas(64) S tables_[kTables][kPadded];
  alignas(64) S sums_[2][kPadded];
  alignas(64) char buffers_[kSlots][kBufferedColumns * sizeof(T)];
  uint8_t kept_[kBufferedColumns / 8] = {};
};

}  // namespace fused_act::cpu
