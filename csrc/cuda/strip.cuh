// One thread's share of a tile: eight columns, down some of its rows.
//
//   element = sample * box.size + row * width + column
//   address = data + element + element / box.row * gap
//
// Tiles are numbered across each row of them, then down a sample, and then by sample.
#pragma once

#include "block.h"
#include "lanes.cuh"
#include "packed.cuh"

namespace fused_act::cuda {

template <class T, Form kForm, bool kHasSamples>
class Strip {
  static constexpr bool kFlat = kForm == Form::kFlat, kAny = kForm == Form::kAny;

 public:
  using Index = std::conditional_t<kAny, int64_t, uint32_t>;

  FA_DEVICE Strip(const Launch& launch, const Plan& plan) : launch_(launch), plan_(plan) {
    // Each warp has a tile to itself, or the block's warps take turns at the rows of one.
    const bool shared = !kFlat && plan.turns > 1;
    const uint32_t warp = threadIdx.x / 32, turn = shared ? warp : 0;
    tile_ = plan.first_tile + (shared ? blockIdx.x : blockIdx.x * kWarps + warp);
    row_tile_ = kFlat ? tile_ : plan.column_tiles.quotient(tile_);
    column_tile_ = kFlat ? 0 : tile_ - row_tile_ * uint32_t(plan.column_tiles.value);
    if (kHasSamples && launch.box.samples > 1) sample_ = plan.row_tiles.quotient(row_tile_);

    // The thread's first pack, and how many lie below it.
    const uint32_t tiles_above = row_tile_ - sample_ * uint32_t(plan.row_tiles.value);
    const Index row = tiles_above * Index(plan.tiling.tile_rows) + turn;
    first_ = (kAny ? row * plan.tiling.width : wide_product(row, plan.tiling.width)) + column();
    first_byte_ = first_ >> 3;
    steps_ = count_steps(row, column(), turn, shared);
    warp_steps_ = sizeof(T) == 2 ? steps_ : count_steps(row, tile_column(), turn, shared);
    find_operands();
  }

  // Only whole warps fall outside the launch.
  FA_DEVICE bool outside() const { return tile_ >= plan_.end_tile; }
  FA_DEVICE int64_t first_channel() const { return sample_ * launch_.box.channels; }
  FA_DEVICE Index row_tile() const { return row_tile_; }
  FA_DEVICE Index column_tile() const { return column_tile_; }
  FA_DEVICE Index tile_column() const { return column_tile_ * Index(plan_.tiling.tile_columns); }
  FA_DEVICE Index column() const { return tile_column() + threadIdx.x % 32 * kPack; }

  FA_DEVICE int steps() const { return steps_; }
  // Wide packs are stored by pairs of threads, so there a thread stays for as long as its warp.
  FA_DEVICE int warp_steps() const { return warp_steps_; }
  FA_DEVICE bool has_step(int step) const { return step < steps_; }

  // From here on, steps count from `steps` further down.
  FA_DEVICE void advance(int steps) {
    steps_ -= steps;
    warp_steps_ -= steps;
    first_ += int64_t(steps) * step_elements();
    first_byte_ = mask_byte(steps);
    FA_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) firsts_[slot] = opaque(address(Slot(slot), steps));
    FA_UNROLL
    for (int mask = 0; mask < kMasks; ++mask) masks_[mask] = opaque(address(Mask(mask), steps));
  }

  // The lanes of a step that are inside the tensor.
  FA_DEVICE uint32_t live(int step) const {
    if (!has_step(step)) return 0;
    return first_lanes(kAny ? launch_.box.size - first_ - step * plan_.step : kPack);
  }

  FA_DEVICE int64_t mask_byte(int step) const {
    return first_byte_ + int64_t(step) * step_mask_bytes();
  }
  FA_DEVICE uint8_t* address(Mask mask, int step) const {
    return at_step(masks_[mask], step, step_mask_bytes());
  }

  // Only for a step that the thread has.
  FA_DEVICE void load(Packed<T>& packed, Slot slot, int step) const {
    if (!kAny) return packed.load_whole(address(slot, step));
    packed.load(address(slot, step), live(step), gap(slot));
  }

  FA_DEVICE void store(const Packed<T>& packed, Slot slot, int step) const {
    if (!kAny || plan_.aligned) return packed.store_in_pairs(address(slot, step), has_step(step));
    packed.store(address(slot, step), live(step), gap(slot));
  }

 private:
  FA_DEVICE int count_steps(Index row, Index column, uint32_t turn, bool shared) const {
    const GpuTiling& tiling = plan_.tiling;
    const Index rows = Index(plan_.whole_rows) + (column < Index(plan_.last_row_width));
    const auto below = std::make_signed_t<Index>(rows - row);
    const int in_tile = int(tiling.tile_rows) - int(turn);
    const int count = column < Index(tiling.width) ? int(below < in_tile ? below : in_tile) : 0;
    if (shared) return (count + kWarps - 1) >> (kThreadBits - 5);
    return kFlat ? count : count * tiling.steps_per_row;
  }

  FA_DEVICE void find_operands() {
    const int64_t element = sample_ * launch_.box.size + first_;
    int64_t gaps = 0;
    if (!kFlat && launch_.box.row) {
      gaps = plan_.row.quotient(first_);
      const int64_t before_gap = (gaps + 1) * launch_.box.row - first_;
      before_gap_ = before_gap < kPack ? int(before_gap) : kPack;
    }
    FA_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const Operand& operand = launch_.operands[slot];
      const int64_t offset = kFlat ? first_ : operand.repeated ? 0 : element + gaps * operand.gap;
      firsts_[slot] = opaque(static_cast<T*>(operand.data) + offset);
    }
    FA_UNROLL
    for (int mask = 0; mask < kMasks; ++mask)
      masks_[mask] = opaque(launch_.masks[mask] + first_byte_);
  }

  FA_DEVICE Index step_elements() const { return kFlat ? kStepColumns : Index(plan_.step); }
  FA_DEVICE Index step_mask_bytes() const {
    return kFlat ? kStepColumns / 8 : Index(plan_.step_mask_bytes);
  }
  FA_DEVICE Gap gap(Slot slot) const { return {before_gap_, launch_.operands[slot].gap}; }
  FA_DEVICE T* address(Slot slot, int step) const {
    return at_step(firsts_[slot], step, kFlat ? kStepColumns * sizeof(T) : plan_.step_bytes[slot]);
  }
  template <class Element>
  static FA_DEVICE Element* at_step(Element* first, int step, Index bytes) {
    if (kForm == Form::kAligned && step > 0) return advanced(first, step, bytes);
    return reinterpret_cast<Element*>(reinterpret_cast<char*>(first) + int64_t(step) * bytes);
  }

  const Launch& launch_;
  const Plan& plan_;
  T* firsts_[kSlots];
  uint8_t* masks_[kMasks];
  int64_t first_, first_byte_;
  uint32_t tile_, row_tile_, column_tile_, sample_ = 0;
  int steps_, warp_steps_, before_gap_ = kPack;
};

}  // namespace fused_act::cuda
