// The launch plan of an elementwise pass, for CUDA and Triton. A tile is one warp wide, and a
// thread walks down one pack of its columns.
#pragma once

#include "gpu_tiling.h"

namespace fused_act {

// What a kernel may assume of its tiles.
enum class Form {
  kFlat,     // kAligned, and there are no channels or gaps.
  kAligned,  // Packs are whole and aligned; columns, rows and strides fit 31 bits.
  kAny,
};

struct Plan {
  GpuTiling tiling;
  uint32_t first_tile, end_tile;  // Those of this launch.
  bool aligned;                   // They are among the tiling's `aligned_tiles`.
  int turns;
  bool consecutive_channels;  // A pack's eight table entries are one aligned pack too.
  Divisor column_tiles, row_tiles, tile_columns, inner, channels, row;
  int64_t whole_rows, last_row_width;  // size = whole_rows * width + last_row_width
  int64_t step;                        // Elements from one of a thread's packs to the next.
  int64_t step_bytes[kSlots];          // The same in each operand's memory.
  int64_t step_mask_bytes;
  int64_t planes;  // In a row.
  int64_t pieces;
  int64_t partials;  // In each array of sums.

  int64_t tiles() const { return end_tile - first_tile; }
};

inline Plan plan_aligned_tiles(const Launch& launch, Cut cut) {
  const Box& box = launch.box;
  Plan plan{tile_for_gpu(launch, cut)};
  const GpuTiling& tiling = plan.tiling;
  plan.end_tile = uint32_t(tiling.aligned_tiles);
  plan.aligned = true;
  plan.turns = cut.turns;
  plan.consecutive_channels = box.inner == 1 && box.channels % 8 == 0;
  for (const PerChannel& table : launch.tables) {
    plan.consecutive_channels &= reinterpret_cast<uintptr_t>(table.data) % 16 == 0;
  }
  plan.column_tiles = Divisor(tiling.column_tiles);
  if (box.samples > 1) plan.row_tiles = Divisor(tiling.row_tiles);
  plan.tile_columns = Divisor(tiling.tile_columns);
  plan.inner = Divisor(box.inner);
  plan.channels = Divisor(box.channels);
  if (box.row) plan.row = Divisor(box.row);
  plan.whole_rows = box.size / tiling.width;
  plan.last_row_width = box.size % tiling.width;
  plan.step = tiling.step_stride() * cut.turns;
  plan.step_mask_bytes = plan.step / 8;
  for (int slot = 0; slot < kSlots; ++slot) {
    const Operand& operand = launch.operands[slot];
    const int64_t elements = plan.step + (operand.gap ? plan.step / box.row * operand.gap : 0);
    plan.step_bytes[slot] = operand.repeated ? 0 : elements * size_of(launch.dtype);
  }
  const Partials partials = tile_partials(box, tiling);
  plan.planes = tiling.width / box.inner;
  plan.pieces = partials.pieces;
  plan.partials = box.samples * box.channels * partials.per_channel();
  return plan;
}

// Calls `start` with the plan for the aligned tiles, and then with that for the others.
template <class Start>
void each_plan(const Launch& launch, Cut cut, Start start) {
  Plan plan = plan_aligned_tiles(launch, cut);
  if (plan.tiles() > 0) start(plan);
  plan.first_tile = plan.end_tile;
  plan.end_tile = uint32_t(launch.box.samples * plan.tiling.tiles());
  plan.aligned = false;
  if (plan.tiles() > 0) start(plan);
}

// The most that a kernel may assume of this launch.
inline Form form_of(const Launch& launch, const Plan& plan) {
  const auto is_small = [](int64_t n) { return n < int64_t(1) << 30; };
  const bool fits = is_small(plan.tiling.width) && is_small(plan.tiling.rows) &&
                    is_small(plan.step) &&
                    std::all_of(plan.step_bytes, plan.step_bytes + kSlots, is_small);
  if (!plan.aligned || !fits) return Form::kAny;
  const bool is_flat = launch.box.channels * launch.box.inner == 1 && launch.box.row == 0 &&
                       launch.box.samples == 1 && !has_repeated_operand(launch);
  return is_flat ? Form::kFlat : Form::kAligned;
}

}  // namespace fused_act
