// A strip's channels: the table entries that it reads, and the sums that it leaves.
//
//   plane = column / inner,   channel = plane % channels
#pragma once

#include "strip.cuh"

namespace fused_act::cuda {

// Lanes outside the matrix get a valid channel too.
template <class Index>
class LaneChannels {
 public:
  FA_DEVICE LaneChannels(const Plan& plan, Index column, int64_t first_channel)
      : consecutive_(plan.consecutive_channels), first_channel_(first_channel) {
    Index in_plane = plan.inner.remainder(column);
    channels_[0] = plan.channels.remainder(plan.inner.quotient(column));
    if (consecutive_) return;
    FA_UNROLL
    for (int lane = 1; lane < kPack; ++lane) {
      const bool starts_plane = ++in_plane == Index(plan.inner.value);
      if (starts_plane) in_plane = 0;
      const Index next = channels_[lane - 1] + starts_plane;
      channels_[lane] = next == Index(plan.channels.value) ? 0 : next;
    }
  }

  template <class Stored, class S>
  FA_DEVICE void load(S (&values)[kPack], const PerChannel& table) const {
    const Stored* entries = static_cast<const Stored*>(table.data) + first_channel_;
    if (consecutive_) {
      Packed<Stored> packed;
      packed.load_whole(entries + channels_[0]);
      FA_UNROLL
      for (int lane = 0; lane < kPack; ++lane) values[lane] = packed[lane];
    } else {
      FA_UNROLL
      for (int lane = 0; lane < kPack; ++lane) {
        const Index channel = channels_[lane];
        values[lane] = Wide<Stored>(sizeof(Index) == 4 ? *advanced(entries, channel, sizeof(Stored))
                                                       : entries[channel]);
      }
    }
  }

 private:
  bool consecutive_;
  int64_t first_channel_;  // The sample's, in the tables.
  Index channels_[kPack];
};

// Adds values across a tile, by column or by plane, and writes the totals where `tile_partials`
// says. Each total has one writer, which finds it in one of its lanes.
template <class Index>
class TileSums {
 public:
  template <class AnyStrip>
  FA_DEVICE TileSums(const Plan& plan, const AnyStrip& strip) : plan_(plan) {
    if (plan.turns > 1) {
      lane_ = threadIdx.x / 32;
      column_ = strip.column() + lane_;
      writes_ = column_ < Index(plan.tiling.width);
      place_ = int64_t(strip.row_tile()) * Index(plan.tiling.width) + column_;
      return;
    }
    // The warp's first lane stands for the first plane, and its last lane for any second one.
    const Index plane = plan.inner.quotient(strip.tile_column());
    const Index plane_start = plane * Index(plan.inner.value);
    const Index plane_end = plane_start + Index(plan.inner.value);
    const Index tile_end = strip.tile_column() + Index(plan.tiling.tile_columns);
    in_first_plane_ = strip.column() < plane_end ? first_lanes(plane_end - strip.column()) : 0;
    const bool is_first = threadIdx.x % 32 == 0, is_last = threadIdx.x % 32 == 31;
    lane_ = is_first ? 0 : kPack - 1;
    column_ = strip.column() + lane_;
    writes_ = is_first || (is_last && plane_end < tile_end && plane_end < Index(plan.tiling.width));
    const Index piece = strip.column_tile() - plan.tile_columns.quotient(plane_start);
    place_ = (int64_t(strip.row_tile()) * Index(plan.planes) + plane) * Index(plan.pieces) +
             (is_first ? piece : Index(plan.pieces));
    pads_ = is_first && plane_end <= tile_end && piece + 1 < Index(plan.pieces);
  }

  // Gives every lane the total of its column or plane. The whole tile must call it.
  template <class S>
  FA_DEVICE void add(S (&values)[kPack]) const {
    if (plan_.turns > 1) return add_across_warps(values);
    S sides[2] = {};
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      sides[0] += in_first_plane_ >> lane & 1 ? values[lane] : 0;
      sides[1] += in_first_plane_ >> lane & 1 ? 0 : values[lane];
    }
    all_reduce<kThreads>(sides, 0, 5, Add());
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane)
      values[lane] = in_first_plane_ >> lane & 1 ? sides[0] : sides[1];
  }

  FA_DEVICE bool writes() const { return writes_; }
  FA_DEVICE Index own_channel() const {
    return plan_.channels.remainder(plan_.inner.quotient(column_));
  }
  template <class S>
  FA_DEVICE S own(const S (&totals)[kPack]) const {
    S total = totals[0];
    FA_UNROLL
    for (int lane = 1; lane < kPack; ++lane) total = lane == lane_ ? totals[lane] : total;
    return total;
  }

  template <class S>
  FA_DEVICE void write(const Launch& launch, int which, S total) const {
    S* to = static_cast<S*>(launch.partials) + which * plan_.partials + place_;
    if (writes_) to[0] = total;
    if (pads_) to[1] = 0;
  }

 private:
  const Plan& plan_;
  int64_t place_;
  Index column_;
  int lane_;
  uint32_t in_first_plane_ = 0;
  bool writes_, pads_ = false;
};

}  // namespace fused_act::cuda
