// Launch plans: pure functions of the shape.
#pragma once

#include "../tiling.h"

namespace fused_act::cuda {

// Elementwise passes. A tile is one warp wide, and a thread walks down one pack of its columns.

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

struct Plan {
  GpuTiling tiling;
  bool block_per_tile;  // Its warps then take turns at the rows; otherwise each has its own tile.
  bool dense;           // No operand has gaps, or is one value repeated.
  int64_t pieces;
  int64_t partials;  // In each array of sums.
  int64_t blocks;
};

inline bool is_dense(const Launch& launch) {
  const auto repeated = [](const Operand& operand) { return operand.repeated; };
  return launch.box.row == 0 && std::none_of(launch.operands, launch.operands + kSlots, repeated);
}

inline Plan plan(const Launch& launch) {
  const Box& box = launch.box;
  const GpuTiling tiling = tile_for_gpu(launch, 1);
  const bool sums = launch.sum_count() > 0;
  const bool block_per_tile = sums && !sums_by_plane(box, tiling) && tiling.tile_rows >= kWarps;
  const Partials partials = tile_partials(box, tiling);
  return {tiling,
          block_per_tile,
          is_dense(launch),
          partials.pieces,
          partials.groups * box.channels * partials.pieces,
          block_per_tile ? tiling.tiles() : ceil_div<int64_t>(tiling.tiles(), kWarps)};
}

// Softmax. A group of threads holds a chunk of one line in registers; most lines are one chunk.

constexpr int kMostSoftmaxThreads = 1024;

// How many packs, or single elements, a thread holds: 32 registers' worth.
FA_INLINE constexpr int softmax_slots(DType dtype, Pass pass, bool packed) {
  const int bytes = pass == Pass::kForward ? size_of(wide(dtype)) : 2 * size_of(dtype);
  return packed ? 16 / bytes : dtype == DType::kFloat64 ? 8 : 16;
}

struct SoftmaxPlan {
  bool packed;    // Rows, read in the tensor's aligned packs of 8. Otherwise, element by element.
  int low, high;  // The bits of the thread index that tell a group's threads apart.
  int threads;
  int64_t lines;
  int64_t chunks;
  int64_t blocks;
};

inline int ceil_log2(int64_t n) { return n <= 1 ? 0 : 64 - __builtin_clzll(n - 1); }

inline SoftmaxPlan plan(const SoftmaxLaunch& launch) {
  SoftmaxPlan plan{};
  plan.packed = launch.inner == 1 && launch.length >= 16;
  plan.lines = launch.outer * launch.inner;
  // A row that starts inside a pack can touch one more.
  const int64_t slots = !plan.packed        ? launch.length
                        : launch.length % 8 ? launch.length / 8 + 2
                                            : launch.length / 8;
  const int64_t threads =
      ceil_div<int64_t>(slots, softmax_slots(launch.dtype, launch.pass, plan.packed));
  // Neighbouring threads take neighbouring lines where those are neighbours in memory.
  const int line_bits = plan.packed ? 0 : std::min(5, ceil_log2(launch.inner));
  int group_bits = ceil_log2(threads);
  if (line_bits + group_bits > 10) group_bits = 8 - line_bits;
  const int block_bits = std::max(8, line_bits + group_bits);
  plan.low = plan.packed ? 0 : block_bits - group_bits;
  plan.high = plan.low + group_bits;
  plan.threads = 1 << block_bits;
  plan.chunks = ceil_div<int64_t>(threads, 1 << group_bits);
  plan.blocks = ceil_div<int64_t>(plan.lines, plan.threads >> group_bits) * plan.chunks;
  return plan;
}

}  // namespace fused_act::cuda
