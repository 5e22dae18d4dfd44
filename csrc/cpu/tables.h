// A tile's values and sums by channel, laid out so that any pack's are one stretch of entries.
//
// Short planes have an entry for each column, as far as it takes to repeat. A long plane has one
// pack of them, so a pack that straddles two planes reads the end of one and the start of the next.
#pragma once

#include <utility>

#include "plan.h"

namespace fused_act::cpu {

// How many of a slab's `channels` a tile can touch. It leaves that many sums, from its first on.
inline int64_t channels_per_tile(const Box& box, const Tiling& tiling, int64_t channels) {
  return std::min(channels, (tiling.tile_columns + box.inner - 2) / box.inner + 1);
}

// T is the element type, and S the entries'.
template <class T, class S>
class TileTables {
 public:
  explicit TileTables(const Launch& launch) : launch_(launch), box_(launch.box) {
    if (!has_channels(launch)) return;
    const int64_t pitch = entries_per_table(launch) + kPack;
    S* next = shared_;
    for (int i = 0; i < kTables; ++i) {
      if (launch.tables[i].data) tables_[i] = std::exchange(next, next + pitch);
    }
    for (int i = 0; i < launch.sum_count(); ++i) sums_[i] = std::exchange(next, next + pitch);
  }

  void enter(int64_t sample, int64_t column, int64_t columns) {
    if (column != column_ || sample != sample_) {
      sample_ = sample;
      column_ = column;
      has_compact_tables(box_) ? lay_out_by_plane(columns) : lay_out_by_column(columns);
      for (int i = 0; i < kTables; ++i) fill(launch_.tables[i], tables_[i]);
    }
    for (int i = 0; i < launch_.sum_count(); ++i) std::fill_n(sums_[i], padded_length_, S(0));
  }

  // For a run that starts `offset` columns into the tile.
  void lend(Run& run, int64_t offset) {
    run.entries = entries_ + offset / kPack;
    for (int i = 0; i < kTables; ++i) run.tables[i] = tables_[i];
    for (int i = 0; i < 2; ++i) run.sums[i] = sums_[i];
  }

  void fold_sums(int which, S* by_channel, int64_t channels) const {
    const S* sums = sums_[which];
    std::fill_n(by_channel, channels, S(0));
    each_stretch(0, channels, [&](int64_t entry, int64_t count, int64_t channel) FA_LAMBDA {
      if (box_.inner > 1) {
        S sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < count; ++i) sum += sums[entry + i];
        by_channel[channel] += sum;
      } else {
        for (int64_t i = 0; i < count; ++i) by_channel[channel + i] += sums[entry + i];
      }
    });
  }

 private:
  int64_t columns_in_first_plane() const { return box_.inner - column_ % box_.inner; }

  void lay_out_by_plane(int64_t columns) {
    int64_t plane_end = columns_in_first_plane(), entry_end = kPack;
    length_ = (ceil_div(std::max<int64_t>(columns - plane_end, 0), box_.inner) + 1) * kPack;
    padded_length_ = length_ + kPack;
    const int64_t packs = ceil_div<int64_t>(columns, kPack);
    for (int64_t pack = 0; pack < packs; plane_end += box_.inner, entry_end += kPack) {
      const int64_t whole = std::min(plane_end / kPack, packs);
      std::fill(entries_ + pack, entries_ + std::max(whole, pack), uint16_t(entry_end - kPack));
      pack = std::max(whole, pack);
      const int64_t left = plane_end - pack * kPack;
      if (pack < packs && left > 0) entries_[pack++] = entry_end - left;
    }
  }

  void lay_out_by_column(int64_t columns) {
    const int64_t period = std::lcm(box_.channels * box_.inner, kPack);
    padded_length_ = std::min(period, ceil_div<int64_t>(columns, kPack) * kPack);
    length_ = std::min(padded_length_, columns);
    first_plane_ = columns_in_first_plane();
    plane_ = box_.inner;
    for (int64_t at = 0, entry = 0; at < columns; at += kPack) {
      entries_[at / kPack] = entry;
      entry = entry + kPack == period ? 0 : entry + kPack;
    }
  }

  // Calls `visit(entry, count, channel)` over a table, for stretches that hold one channel or, when
  // the channels are innermost, consecutive ones.
  template <class Visit>
  void each_stretch(int64_t channel, int64_t channels, Visit visit) const {
    if (has_compact_tables(box_)) {  // With a constant count, `visit` needs no loop.
      for (int64_t entry = 0, length = length_; entry < length; entry += kPack) {
        visit(entry, kPack, channel);
        if (++channel == channels) channel = 0;
      }
      return;
    }
    int64_t left_in_plane = first_plane_;
    for (int64_t entry = 0, count; entry < length_; entry += count) {
      count = std::min(box_.inner == 1 ? channels - channel : left_in_plane, length_ - entry);
      visit(entry, count, channel);
      channel = box_.inner == 1 || channel + 1 == channels ? 0 : channel + 1;
      left_in_plane = plane_;
    }
  }

  void fill(const PerChannel& values, S* table) const {
    if (!values.data) return;
    if (values.dtype == kDTypeOf<T>) {
      fill(static_cast<const T*>(values.data), values.stride, table);
    } else {
      fill(static_cast<const Wide<T>*>(values.data), values.stride, table);
    }
    std::fill(table + length_, table + padded_length_, S(0));
  }

  template <class Stored>
  void fill(const Stored* values, int64_t stride, S* table) const {
    const int64_t first = column_ / box_.inner % box_.channels;
    values += sample_ * box_.channels * stride;
    each_stretch(first, box_.channels,
                 [&](int64_t entry, int64_t count, int64_t channel) FA_LAMBDA {
                   if (box_.inner > 1) {
                     std::fill_n(table + entry, count, S(values[channel * stride]));
                   } else if (stride == 1) {
                     std::copy_n(values + channel, count, table + entry);
                   } else {
                     for (int64_t i = 0; i < count; ++i)
                       table[entry + i] = S(values[(channel + i) * stride]);
                   }
                 });
  }

  const Launch& launch_;
  const Box box_;

  int64_t sample_ = 0, column_ = -1;
  // In entries. Only lanes past the tile's last column reach the padding.
  int64_t first_plane_ = 0, plane_ = 0, length_ = 0, padded_length_ = 0;
  uint16_t entries_[kWidestTile / kPack];

  S* tables_[kTables] = {};
  S* sums_[2] = {};
  alignas(64) S shared_[kSharedEntries];
};

}  // namespace fused_act::cpu
