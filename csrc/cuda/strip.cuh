// One thread's share of a tile: eight columns, down some of its rows.
#pragma once

#include "lanes.cuh"
#include "packed.cuh"
#include "plan.h"

namespace fused_act::cuda {

// A pack's place: its first element, the gaps before that, and the packs left, counting this one.
struct Place {
  int64_t index;
  int64_t gaps;
  int left;
};

// The channels of a pack's lanes. An offset counts from `first` or, if complemented, from 0.
struct LaneChannels {
  int64_t first;
  bool all_same;
  int offsets[kPack];
};

// kFlat promises dense operands and no channels, which leaves no division to do.
template <bool kFlat>
class Strip {
 public:
  FA_DEVICE Strip(const Box& box, const Plan& plan) : box_(box), plan_(plan), tiling_(plan.tiling) {
    const bool shared = !kFlat && plan.block_per_tile;
    const uint32_t warp = threadIdx.x / 32;
    const uint32_t tile = shared ? blockIdx.x : blockIdx.x * kWarps + warp;
    row_tile_ = kFlat ? tile : tile / uint32_t(tiling_.column_tiles);
    column_tile_ = kFlat ? 0 : tile - row_tile_ * uint32_t(tiling_.column_tiles);
    const int turn = shared ? warp : 0, turns = shared ? kWarps : 1;
    const int64_t row = row_tile_ * tiling_.tile_rows + turn;
    const int64_t rows_below = tiling_.rows - row;
    const bool ends_early = rows_below < tiling_.tile_rows - turn;
    const int tile_steps = ends_early ? int(rows_below) : tiling_.steps - turn;
    const int steps = shared ? ceil_div(tile_steps, kWarps) : tile_steps;
    first_ = {row * tiling_.width + column(), 0, steps};
    index_step_ = turns * tiling_.stride;
    lanes_ = first_lanes(tiling_.width - column());
    last_lanes_ = lanes_ & first_lanes(box.size - first_.index - (steps - 1) * index_step_);
    if (!last_lanes_) {
      first_.left = lanes_ ? steps - 1 : 0;
      last_lanes_ = lanes_;
    }
    if (!kFlat && box.row) {
      const int64_t gaps_per_row = tiling_.width / box.row, gaps_in_row = column() / box.row;
      first_.gaps = row * gaps_per_row + gaps_in_row;
      gaps_step_ = turns * gaps_per_row;
      const int64_t before_gap = (gaps_in_row + 1) * box.row - column();
      before_gap_ = before_gap < kPack ? int(before_gap) : kPack;
    }
  }

  // Only whole warps fall outside the matrix.
  FA_DEVICE bool outside() const { return row_tile_ >= tiling_.row_tiles; }

  FA_DEVICE Place first() const { return first_; }
  FA_DEVICE Place next(const Place& place) const {
    return {place.index + index_step_, place.gaps + gaps_step_, place.left - 1};
  }
  // The pack's lanes that are inside the tensor.
  FA_DEVICE uint32_t live(const Place& place) const {
    return place.left == 1 ? last_lanes_ : lanes_;
  }

  template <class T>
  FA_DEVICE void load(Packed<T>& packed, const Operand& operand, const Place& place) const {
    packed.load(address<T>(operand, place), live(place), gap(operand));
  }
  template <class T>
  FA_DEVICE void store(const Packed<T>& packed, const Operand& operand, const Place& place) const {
    packed.store(address<T>(operand, place), live(place), gap(operand));
  }

  // Lanes outside the matrix get a valid channel too.
  FA_DEVICE LaneChannels channels() const {
    const int64_t plane = column() / box_.inner, in_plane = (plane + 1) * box_.inner - column();
    LaneChannels channels = {plane % box_.channels, in_plane >= kPack, {}};
    const int64_t before_wrap = box_.channels - channels.first;
    if (channels.all_same) return channels;
    // Only the next eight columns matter, so 32 bits do.
    const int inner = box_.inner < kPack ? int(box_.inner) : kPack;
    const int wrap = before_wrap < kPack ? int(before_wrap) : kPack;
    int next_plane = int(in_plane), passed = 0;
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      if (lane == next_plane) {
        next_plane += inner;
        ++passed;
        if (passed >= wrap && passed - wrap == box_.channels) passed = wrap;
      }
      channels.offsets[lane] = passed < wrap ? passed : ~(passed - wrap);
    }
    return channels;
  }

  // Adds the lanes' sums across the tile, and writes them where tile_partials says.
  template <class S>
  FA_DEVICE void write_sums(S (&sums)[kPack], void* all_partials, int which) const {
    S* partials = static_cast<S*>(all_partials) + which * plan_.partials;
    if (sums_by_plane(box_, tiling_)) return write_plane_sums(sums, partials);
    if (plan_.block_per_tile) {
      all_reduce<kThreads>(sums, 5, 8, Add());
      if (threadIdx.x >= 32) return;
    }
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      if (lanes_ >> lane & 1) partials[row_tile_ * tiling_.width + column() + lane] = sums[lane];
    }
  }

 private:
  FA_DEVICE int64_t tile_column() const { return column_tile_ * tiling_.tile_columns; }
  FA_DEVICE int64_t column() const { return tile_column() + threadIdx.x % 32 * kPack; }
  FA_DEVICE Gap gap(const Operand& operand) const { return {before_gap_, kFlat ? 0 : operand.gap}; }

  template <class T>
  FA_DEVICE T* address(const Operand& operand, const Place& place) const {
    T* data = static_cast<T*>(operand.data);
    if (kFlat || plan_.dense) return data + place.index;
    return operand.repeated ? data : data + (place.index + place.gaps * operand.gap);
  }

  template <class S>
  FA_DEVICE void write_plane_sums(const S (&sums)[kPack], S* partials) const {
    const int64_t plane = tile_column() / box_.inner, next_plane = (plane + 1) * box_.inner;
    const uint32_t in_plane = first_lanes(next_plane - column());
    S sides[2] = {};
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      sides[0] += in_plane >> lane & 1 ? sums[lane] : 0;
      sides[1] += in_plane >> lane & 1 ? 0 : sums[lane];
    }
    all_reduce<kThreads>(sides, 0, 5, Add());
    if (threadIdx.x % 32 != 0) return;
    partials += (row_tile_ * (tiling_.width / box_.inner) + plane) * plan_.pieces;
    partials[column_tile_ - plane * box_.inner / tiling_.tile_columns] = sides[0];
    if (next_plane < tile_column() + tiling_.tile_columns && next_plane < tiling_.width) {
      partials[plan_.pieces] = sides[1];
    }
  }

  const Box& box_;
  const Plan& plan_;
  const GpuTiling& tiling_;
  Place first_;
  uint32_t row_tile_, column_tile_, lanes_, last_lanes_;
  int before_gap_ = kPack;
  int64_t index_step_, gaps_step_ = 0;
};

template <class Stored, class S>
FA_DEVICE void load_entries(S (&values)[kPack], const PerChannel& table,
                            const LaneChannels& channels) {
  const Stored* zeroth = static_cast<const Stored*>(table.data);
  const Stored* first = zeroth + channels.first * table.stride;
  values[0] = Wide<Stored>(*first);
  FA_UNROLL
  for (int lane = 1; lane < kPack; ++lane) values[lane] = values[0];
  if (channels.all_same) return;
  FA_UNROLL
  for (int lane = 1; lane < kPack; ++lane) {
    const int offset = channels.offsets[lane];
    values[lane] =
        Wide<Stored>((offset < 0 ? zeroth : first)[(offset < 0 ? ~offset : offset) * table.stride]);
  }
}

// A table holds T, if kMayBeNarrow, or the type that T is computed in.
template <class T, bool kMayBeNarrow, class S>
FA_DEVICE void load_table(S (&values)[kPack], const PerChannel& table,
                          const LaneChannels& channels) {
  if (kMayBeNarrow && sizeof(T) == 2 && table.dtype == kDTypeOf<T>) {
    load_entries<T>(values, table, channels);
  } else {
    load_entries<Wide<T>>(values, table, channels);
  }
}

}  // namespace fused_act::cuda
