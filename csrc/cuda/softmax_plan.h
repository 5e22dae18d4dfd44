// Softmax's launch plan. A group of threads holds a chunk of a line in registers; most lines are
// one chunk.
#pragma once

#include "block.h"

namespace fused_act::cuda {

// The largest block, which leaves a thread 64 registers, or 128 for fp64's exponential.
FA_INLINE constexpr int softmax_block_bits(DType dtype) {
  return dtype == DType::kFloat64 ? 9 : 10;
}
template <class T>
constexpr int kMostSoftmaxThreads = 1 << softmax_block_bits(kDTypeOf<T>);

// The block that takes a longer line in rounds.
constexpr int kRoundBits = 9;

// What one of a thread's slots holds.
enum class Holding {
  kRowPack,     // 16 bytes of one line, cut at the tensor's own multiples of 16.
  kColumnPack,  // 16 bytes across neighbouring lines, one element of each.
  kElement,
};

FA_INLINE constexpr int softmax_lanes(DType dtype, Holding holding) {
  return holding == Holding::kElement ? 1 : 16 / size_of(dtype);
}

// How many slots a thread has: 32 registers' worth, or half that in rounds.
FA_INLINE constexpr int softmax_slots(DType dtype, Pass pass, Holding holding, bool in_rounds) {
  const int bytes = pass == Pass::kForward ? size_of(wide(dtype)) : 2 * size_of(dtype);
  const int lanes = softmax_lanes(dtype, holding);
  const int slots = lanes > 1 ? 128 / (bytes * lanes) : bytes > 4 ? 8 : 16;
  return in_rounds ? slots / 2 : slots;
}

struct SoftmaxPlan {
  Holding holding;
  int low, high;  // The bits of the thread index that tell a group's threads apart.
  int threads;
  int64_t lines;  // With column packs, this and `inner` count packs of lines.
  Divisor inner;
  int rounds;      // The chunks that a group takes one after another.
  Divisor shares;  // The groups that a line is spread over.
  int64_t blocks;
};

inline SoftmaxPlan plan(const SoftmaxLaunch& launch, Holding holding) {
  SoftmaxPlan plan{holding};
  const int lanes = softmax_lanes(launch.dtype, holding);
  const int64_t inner = launch.inner / (holding == Holding::kColumnPack ? lanes : 1);
  plan.inner = Divisor(inner);
  plan.lines = launch.outer * inner;
  // A row that starts inside a pack can touch one more.
  const int64_t slots = holding != Holding::kRowPack
                            ? launch.length
                            : launch.length / lanes + (launch.length % lanes ? 2 : 0);
  const auto threads = [&](bool in_rounds) {
    return ceil_div<int64_t>(slots, softmax_slots(launch.dtype, launch.pass, holding, in_rounds));
  };
  // Neighbouring threads take lines that are neighbours in memory: 32 elements, or 64 bytes.
  const int line_bits = std::min(holding == Holding::kElement ? 5 : 2, ceil_log2(inner));
  int group_bits = ceil_log2(threads(false));
  const bool fits = line_bits + group_bits <= softmax_block_bits(launch.dtype);
  const bool in_rounds = !fits && plan.lines >> line_bits >= kFewestWholeLines;
  if (!fits) group_bits = (in_rounds ? kRoundBits : kThreadBits) - line_bits;
  // A group stays inside a warp if it can, and then needs no barrier.
  plan.low = holding == Holding::kRowPack ? 0 : std::max(line_bits, 5 - group_bits);
  plan.high = plan.low + group_bits;
  plan.threads = 1 << std::max(kThreadBits, plan.high);
  const int64_t chunks = ceil_div<int64_t>(threads(in_rounds), 1 << group_bits);
  plan.rounds = in_rounds ? int(chunks) : 1;
  plan.shares = Divisor(chunks / plan.rounds);
  plan.blocks = ceil_div<int64_t>(plan.lines, plan.threads >> group_bits) * plan.shares.value;
  return plan;
}

inline SoftmaxPlan plan(const SoftmaxLaunch& launch) {
  if (launch.inner == 1 && launch.length >= 16) return plan(launch, Holding::kRowPack);
  if (launch.inner % softmax_lanes(launch.dtype, Holding::kColumnPack) == 0) {
    const SoftmaxPlan columns = plan(launch, Holding::kColumnPack);
    if (columns.rounds == 1 && columns.shares.value == 1) return columns;
  }
  return plan(launch, Holding::kElement);
}

}  // namespace fused_act::cuda
