// Softmax, forward and backward. With s = Σ exp(x - top):
//
//   softmax       y = exp(x - top) / s      dx = y (dy - Σ y dy)
//   log-softmax   y = x - top - log(s)      dx = dy - exp(y) Σ dy
//
// A line that fits one group's registers is read once. A longer one is summarised chunk by chunk,
// and a second read applies the result. One group does that in rounds or, if there are few lines,
// many do it in stages, with a kernel between to merge their summaries.
//
// `In` is the type of x and dx, and T that of y and dy.
#pragma once

#include <cfloat>

#include "../math/elementary.h"
#include "kernels.h"
#include "line_share.cuh"

namespace fused_act::cuda {

struct SoftmaxArguments {
  SoftmaxLaunch launch;
  SoftmaxPlan plan;
  Stage stage;
};

// Forward, the maximum and the sum of exp(x - maximum). Backward, 0 and Σ y dy or Σ dy.
template <class S>
struct Summary {
  S top;
  S sum;
};

// Maxima start finite, so that a chunk that is all -inf adds 0 to its line and not NaN.
template <class S>
constexpr S kLowest = sizeof(S) == 4 ? -FLT_MAX : -DBL_MAX;

struct Larger {
  template <class S>
  FA_INLINE S operator()(S a, S b) const {
    return std::fmax(a, b);
  }
};

#define FA_EACH_LINE(line) \
  FA_UNROLL                \
  for (int line = 0; line < Share::kLines; ++line)

// Both kernels end their first read with the last chunk in registers, and work back from there.
// Column packs and rounds never come in stages.

template <class In, class T, bool kLog, Holding kHolding, bool kInRounds>
__global__ void __launch_bounds__(kMostSoftmaxThreads<T>, 1)
    softmax_forward_kernel(const __grid_constant__ SoftmaxArguments arguments) {
  using S = Wide<T>;
  using M = Math<ThreadLanes<T>>;
  using Share = LineShare<T, Pass::kForward, kHolding, kInRounds>;
  constexpr int kLines = Share::kLines;
  const SoftmaxLaunch& launch = arguments.launch;
  const SoftmaxPlan& plan = arguments.plan;
  const Stage stage =
      kHolding == Holding::kColumnPack || kInRounds ? Stage::kWhole : arguments.stage;
  Summary<S>* summaries = static_cast<Summary<S>*>(launch.workspace);
  const Share whole(launch, plan);
  const int last = kInRounds ? plan.rounds - 1 : 0;

  const S sign = kLog ? 1 : launch.sign;
  S values[Share::kSlotCount][Share::kLanes], top[kLines], summed_top[kLines], sum[kLines] = {};
  FA_EACH_LINE(line) top[line] = summed_top[line] = kLowest<S>;
  const auto read = [&](const Share& share) {
    typename Share::template Stored<In> x[Share::kSlotCount];
    share.template load<In>(x, launch.input);
    share.each_element([&](int slot, int lane) {
      values[slot][lane] = share.live(slot) >> lane & 1 ? x[slot][lane] * sign : S(-INFINITY);
      top[lane % kLines] = Larger()(top[lane % kLines], values[slot][lane]);
    });
  };
  const auto exponentiate = [&](const Share& share) {
    if (kInRounds) FA_EACH_LINE(line) {
        sum[line] *= M::exp(summed_top[line] - top[line]);
        summed_top[line] = top[line];
      }
    share.each_element([&](int slot, int lane) {
      const S shifted = values[slot][lane] - top[lane % kLines], e = M::exp(shifted);
      sum[lane % kLines] += e;
      values[slot][lane] = kLog ? shifted : e;
    });
  };

  for (int round = 0; round < last; ++round) {
    read(whole.in_round(round));
    exponentiate(whole.in_round(round));
  }
  read(whole.in_round(last));
  if (stage == Stage::kApply) {
    top[0] = summaries[whole.merged_summary()].top;
  } else {
    all_reduce<kMostSoftmaxThreads<T>>(top, plan.low, plan.high, Larger());
  }
  exponentiate(whole.in_round(last));
  if (stage == Stage::kApply) {
    sum[0] = summaries[whole.merged_summary()].sum;
  } else {
    all_reduce<kMostSoftmaxThreads<T>>(sum, plan.low, plan.high, Add());
  }
  if (stage == Stage::kSummarise) {
    if (whole.own_summary() >= 0) summaries[whole.own_summary()] = {top[0], sum[0]};
    return;
  }
  S factor[kLines];
  FA_EACH_LINE(line) factor[line] = kLog ? std::log(sum[line]) : M::divide(1, sum[line]);
  for (int round = last;; --round) {
    whole.in_round(round).template store<T>(launch.output, [&](int slot, int lane) {
      const S value = values[slot][lane];
      return kLog ? value - factor[lane % kLines] : value * factor[lane % kLines];
    });
    if (round == 0) break;
    read(whole.in_round(round - 1));
    exponentiate(whole.in_round(round - 1));
  }
}

#undef FA_EACH_LINE

template <class In, class T, bool kLog, Holding kHolding, bool kInRounds>
__global__ void __launch_bounds__(kMostSoftmaxThreads<T>, 1)
    softmax_backward_kernel(const __grid_constant__ SoftmaxArguments arguments) {
  using S = Wide<T>;
  using Share = LineShare<T, Pass::kBackward, kHolding, kInRounds>;
  constexpr int kLines = Share::kLines;
  const SoftmaxLaunch& launch = arguments.launch;
  const SoftmaxPlan& plan = arguments.plan;
  const Stage stage =
      kHolding == Holding::kColumnPack || kInRounds ? Stage::kWhole : arguments.stage;
  Summary<S>* summaries = static_cast<Summary<S>*>(launch.workspace);
  const Share whole(launch, plan);
  const int last = kInRounds ? plan.rounds - 1 : 0;

  typename Share::template Stored<T> y[Share::kSlotCount], grad[Share::kSlotCount];
  const auto read = [&](int round) {
    whole.in_round(round).template load<T>(y, launch.input);
    whole.in_round(round).template load<T>(grad, launch.grad);
  };
  const S sign = launch.sign;
  S dot[kLines] = {};
  for (int round = 0; round <= last; ++round) {
    read(round);
    whole.in_round(round).each_element([&](int slot, int lane) {
      dot[lane % kLines] =
          std::fma(kLog ? S(1) : y[slot][lane], grad[slot][lane], dot[lane % kLines]);
    });
  }
  if (stage == Stage::kApply) {
    dot[0] = summaries[whole.merged_summary()].sum;
  } else {
    all_reduce<kMostSoftmaxThreads<T>>(dot, plan.low, plan.high, Add());
  }
  if (stage == Stage::kSummarise) {
    if (whole.own_summary() >= 0) summaries[whole.own_summary()] = {0, dot[0]};
    return;
  }
  for (int round = last;; --round) {
    whole.in_round(round).template store<In>(launch.output, [&](int slot, int lane) {
      const S sum = dot[lane % kLines];
      if constexpr (kLog)
        return std::fma(Math<ThreadLanes<T>>::exp(y[slot][lane]), -sum, grad[slot][lane]);
      return y[slot][lane] * std::fma(grad[slot][lane], sign, sum * -sign);
    });
    if (round == 0) break;
    read(round - 1);
  }
}

// One warp for each line, whose merged summary replaces its first.
template <class S>
__global__ void __launch_bounds__(kThreads)
    merge_summaries_kernel(const __grid_constant__ SoftmaxArguments arguments) {
  const int64_t line = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  if (line >= arguments.plan.lines) return;
  const int64_t chunks = arguments.plan.shares.value;
  Summary<S>* summaries = static_cast<Summary<S>*>(arguments.launch.workspace) + line * chunks;
  S top[] = {kLowest<S>}, sum[] = {0};
  for (int64_t i = threadIdx.x % 32; i < chunks; i += 32)
    top[0] = Larger()(top[0], summaries[i].top);
  all_reduce<kThreads>(top, 0, 5, Larger());
  for (int64_t i = threadIdx.x % 32; i < chunks; i += 32) {
    sum[0] += summaries[i].sum * Math<ThreadLanes<S>>::exp(summaries[i].top - top[0]);
  }
  all_reduce<kThreads>(sum, 0, 5, Add());
  if (threadIdx.x % 32 == 0) summaries[0] = {top[0], sum[0]};
}

template <class In, class T, Holding kHolding, bool kInRounds = false>
auto softmax_kernel(const SoftmaxLaunch& launch) {
  if (launch.pass == Pass::kForward) {
    return launch.logarithm ? softmax_forward_kernel<In, T, true, kHolding, kInRounds>
                            : softmax_forward_kernel<In, T, false, kHolding, kInRounds>;
  }
  return launch.logarithm ? softmax_backward_kernel<In, T, true, kHolding, kInRounds>
                          : softmax_backward_kernel<In, T, false, kHolding, kInRounds>;
}

template <class In, class T>
auto choose_softmax_kernel(const SoftmaxLaunch& launch, const SoftmaxPlan& plan) {
  if (plan.holding == Holding::kColumnPack)
    return softmax_kernel<In, T, Holding::kColumnPack>(launch);
  if (plan.holding == Holding::kRowPack) {
    return plan.rounds > 1 ? softmax_kernel<In, T, Holding::kRowPack, true>(launch)
                           : softmax_kernel<In, T, Holding::kRowPack>(launch);
  }
  return plan.rounds > 1 ? softmax_kernel<In, T, Holding::kElement, true>(launch)
                         : softmax_kernel<In, T, Holding::kElement>(launch);
}

template <class In>
void run_softmax(const SoftmaxLaunch& launch, Stream stream) {
  const SoftmaxPlan planned = plan(launch);
  const auto kernel = launch.dtype == launch.input_dtype
                          ? choose_softmax_kernel<In, In>(launch, planned)
                          : choose_softmax_kernel<In, Wide<In>>(launch, planned);
  const auto run_stage = [&](Stage stage) {
    start(kernel, planned.blocks, planned.threads, stream, {launch, planned, stage});
  };
  if (planned.shares.value == 1) return run_stage(Stage::kWhole);
  run_stage(Stage::kSummarise);
  start(merge_summaries_kernel<Wide<In>>, ceil_div<int64_t>(planned.lines, kWarps), kThreads,
        stream, {launch, planned});
  run_stage(Stage::kApply);
}

}  // namespace fused_act::cuda
