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
    const int rows = rows_below < tiling_.tile_rows - turn ? rows_below : tiling_.tile_rows - turn;
    const int steps = shared ? ceil_div(rows, kWarps) : rows;
    first_ = {row * tiling_.width + column(), 0, steps};
    index_step_ = turns * tiling_.width;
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

  // Each lane's channel. Lanes outside the matrix get a valid one too.
  FA_DEVICE void channels(int64_t (&channels)[kPack]) const {
    const int64_t plane = column() / box_.inner;
    int64_t channel = plane % box_.channels, next_plane = (plane + 1) * box_.inner - column();
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      if (lane == next_plane) {
        next_plane += box_.inner;
        channel = channel + 1 == box_.channels ? 0 : channel + 1;
      }
      channels[lane] = channel;
    }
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
  FA_DEVICE int64_t tile_column() const { return int64_t(column_tile_) * kTileColumns; }
  FA_DEVICE int64_t column() const { return tile_column() + threadIdx.x % 32 * kPack; }
  FA_DEVICE Gap gap(const Operand& operand) const { return {before_gap_, kFlat ? 0 : operand.gap}; }

  template <class T>
  FA_DEVICE T* address(const Operand& operand, const Place& place) const {
    T* data = static_cast<T*>(operand.data);
    if (kFlat) return data + place.index;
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
    partials[column_tile_ - plane * box_.inner / kTileColumns] = sides[0];
    if (next_plane < tile_column() + kTileColumns && next_plane < tiling_.width) {
      partials[plan_.pieces] = sides[1];
    }
  }

  const Box& box_;
  const Plan& plan_;
  const Tiling& tiling_;
  Place first_;
  uint32_t row_tile_, column_tile_, lanes_, last_lanes_;
  int before_gap_ = kPack;
  int64_t index_step_, gaps_step_ = 0;
};

// A table's entries for the lanes' channels. It holds T or the type that T is computed in.
template <class T, class S>
FA_DEVICE void load_table(S (&values)[kPack], const PerChannel& table,
                          const int64_t (&channels)[kPack]) {
  FA_UNROLL
  for (int lane = 0; lane < kPack; ++lane) {
    const int64_t at = channels[lane] * table.stride;
    values[lane] = sizeof(T) == 2 && table.dtype == kDTypeOf<T>
                       ? Wide<T>(static_cast<const T*>(table.data)[at])
                       : static_cast<const Wide<T>*>(table.data)[at];
  }
}

}  // namespace fused_act::cuda
