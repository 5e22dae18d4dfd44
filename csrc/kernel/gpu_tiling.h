// The tiles of tiling.h as the CUDA and Triton kernels take them.
#pragma once

#include "tiling.h"

namespace fused_act {

inline int ceil_log2(int64_t n) { return n <= 1 ? 0 : 64 - __builtin_clzll(n - 1); }

// With this many lines, softmax gives each long one to a single block, whose second read of it
// comes from the L2 cache. Fewer are spread over many blocks.
constexpr int kFewestWholeLines = 128;

// Where many blocks share a line, they summarise it in one launch and apply the result in another.
enum class Stage { kWhole, kSummarise, kApply };

// A GPU covers a tile in steps of a warp's width: 32 packs of 8.
constexpr int kStepColumns = 256;

// By Little's law, 3 TB/s at a loaded latency of 1.4 µs is 32 KB in flight for each of an H100's
// 132 multiprocessors, and an H200 needs 48. That is 64 bytes for each of 768 threads.
constexpr int kBytesInFlight = 64;

// Tiles are cut for an H100 on every GPU, so that sums have the same bits on all. The emulators ask
// for one multiprocessor, which gives their small tensors the tall tiles of large ones.
constexpr int kH100Multiprocessors = 132;

struct Cut {
  int turns;  // The warps that share a tile, and take turns at its steps.
  int multiprocessors;
};

struct GpuTiling : Tiling {
  int steps_per_row;  // More than 1 where a tile is one row, and walks along a plane.
  // In the tiles before this one, every pack of every operand is whole and 16-byte aligned.
  int64_t aligned_tiles;

  int64_t step_stride() const { return steps_per_row > 1 ? kStepColumns : width; }
};

// Tiles leave one sum for each column or, where planes are at least a step wide, one for each of
// the one or two planes that they touch.
FA_INLINE bool sums_by_plane(const Box& box) { return box.inner >= kStepColumns; }

inline bool sums_by_column(const Launch& launch) {
  return launch.sum_count() > 0 && !sums_by_plane(launch.box);
}

// How many steps a warp takes. It pays once to find its channels and to add up its sums, which
// favours many; but the last wave of warps leaves the GPU partly idle, which favours few.
struct Height {
  int64_t warps_per_multiprocessor;
  int64_t fewest;
  int64_t usual;  // Reached once the GPU is full.
  int64_t most;
  int64_t waves;  // Beyond `usual`, warps grow only while this many waves of them are left.

  // A power of two, which divides into batches of loads, and usually divides the rows.
  int64_t steps(int64_t all_steps, int multiprocessors) const {
    const int64_t resident_warps = warps_per_multiprocessor * multiprocessors;
    const int64_t filling = std::min(usual, ceil_div(all_steps, resident_warps));
    const int64_t wanted = std::max(filling, all_steps / (waves * resident_warps));
    return int64_t(1) << ceil_log2(std::clamp(wanted, fewest, most));
  }
};

constexpr Height kFlatHeight = {32, 1, 4, 16, 4};
constexpr Height kChannelHeight = {16, 1, 8, 16, 8};
constexpr Height kPlaneSumHeight = {16, 4, 16, 32, 8};
constexpr Height kColumnSumHeight = {16, 4, 16, 128, 4};

// Threads store 32-bit and 64-bit packs in pairs, and no edge or gap may part those.
inline int64_t alignment_unit(DType dtype) { return size_of(dtype) > 2 ? 16 : 8; }

// Only the tensor's last pack can be short. A second launch for its row of tiles costs about as
// much as 8,192 elements on each multiprocessor.
inline int64_t count_aligned_tiles(const Launch& launch, const Tiling& tiling, Cut cut) {
  const int64_t unit = alignment_unit(launch.dtype);
  const auto is_aligned = [&](const Operand& operand) {
    return reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 &&
           operand.gap * size_of(launch.dtype) % 16 == 0;
  };
  if (launch.box.row % unit || !std::all_of(launch.operands, launch.operands + kSlots, is_aligned))
    return 0;
  if (launch.box.size % unit == 0) return launch.box.samples * tiling.tiles();
  if (launch.box.samples > 1) return 0;
  return launch.box.size < 8192 * cut.multiprocessors ? 0 : tiling.tiles() - tiling.column_tiles;
}

inline GpuTiling tile_for_gpu(const Launch& launch, Cut cut) {
  const Box& box = launch.box;
  // Every step is full, as long as that leaves rows to walk down.
  const bool has_rows_to_spare = box.size / narrowest_width(box, kStepColumns) >= 64;
  Tiling tiling =
      tile(box, kStepColumns, has_rows_to_spare ? kStepColumns : alignment_unit(launch.dtype));
  const Height height = sums_by_column(launch)        ? kColumnSumHeight
                        : launch.sum_count() > 0      ? kPlaneSumHeight
                        : box.channels > 1 || box.row ? kChannelHeight
                                                      : kFlatHeight;
  const int64_t steps = height.steps(box.samples * tiling.tiles(), cut.multiprocessors) * cut.turns;
  // With a batch of one or two there are few rows, but a tile can walk along a large plane.
  int64_t along_plane =
      box.row || box.inner % kStepColumns ? 1 : std::gcd(box.inner / kStepColumns, 16);
  if (tiling.rows < std::min(steps, along_plane)) {
    tiling = tile(box, along_plane * kStepColumns, kStepColumns);
  } else {
    along_plane = 1;
    tiling.set_tile_rows(steps);
  }
  return {tiling, int(along_plane), count_aligned_tiles(launch, tiling, cut)};
}

// A plane that touches a tile fewer than it might leaves 0 as its last piece.
inline Partials tile_partials(const Box& box, const Tiling& tiling) {
  const int64_t groups = tiling.row_tiles * (tiling.width / (box.channels * box.inner));
  if (!sums_by_plane(box)) return {groups, box.inner};
  const bool straddles = box.inner % tiling.tile_columns != 0;
  return {groups, ceil_div(box.inner, tiling.tile_columns) + straddles};
}

// n / value as a multiplication (Granlund and Montgomery, 1994): a GPU has no integer divider.
struct Divisor {
  int64_t value = 1;
  uint32_t multiplier = 1;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t value) : value(value), shift(ceil_log2(value)) {
    if (shift < 32) multiplier = uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1);
  }

  // Both numbers must be under 2^31.
  FA_INLINE uint32_t quotient(uint32_t n) const {
    return (uint32_t(wide_product(n, multiplier) >> 32) + n) >> shift;
  }
  FA_INLINE int64_t quotient(int64_t n) const {
    return (n | value) >> 31 ? n / value : quotient(uint32_t(n));
  }
  template <class Index>
  FA_INLINE Index remainder(Index n) const {
    return n - quotient(n) * Index(value);
  }
};

}  // namespace fused_act
