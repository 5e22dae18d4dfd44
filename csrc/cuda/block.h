// The block of every kernel but softmax's longest.
#pragma once

#include "../kernel/gpu_plan.h"
#include "device.cuh"

namespace fused_act::cuda {

constexpr int kThreadBits = 8;
constexpr int kThreads = 1 << kThreadBits;
constexpr int kWarps = kThreads / 32;

// A block shares a tile that sums by column. Otherwise each warp has its own.
inline Cut cut_for(const Launch& launch) {
  return {sums_by_column(launch) ? kWarps : 1, kMultiprocessors};
}

inline int64_t blocks_for(const Plan& plan) {
  return ceil_div<int64_t>(plan.tiles(), kWarps / plan.turns);
}

}  // namespace fused_act::cuda
