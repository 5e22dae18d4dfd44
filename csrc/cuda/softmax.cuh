// Softmax, forward and backward.
//
// A line that fits one group's registers is read once. A longer one is summarised chunk by chunk,
// and a second read applies the result. One group does that in rounds or, if there are few lines,
// many do it in stages, with a kernel between to merge their summaries.
#pragma once

#include <cfloat>

#include "../elementary.h"
#include "lanes.cuh"
#include "packed.cuh"
#include "plan.h"

namespace fused_act::cuda {

enum class Stage { kWhole, kSummarise, kApply };

// Forward, the maximum and the sum of exp(x - maximum). Backward, 0 and the sum of y * grad.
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

template <class S, class Combine>
FA_DEVICE S across_group(S value, int low, int high, Combine combine) {
  S values[] = {value};
  all_reduce<kMostSoftmaxThreads>(values, low, high, combine);
  return values[0];
}

// `Packed`'s interface for one element.
template <class T>
struct Single {
  FA_DEVICE void load(const T* from, uint32_t) { element = *from; }
  FA_DEVICE void store(T* to, uint32_t) const { *to = element; }
  FA_DEVICE Wide<T> operator[](int) const { return Wide<T>(element); }
  FA_DEVICE void assign(const Wide<T> (&values)[1]) { element = T(values[0]); }
  T element;
};

// Where one thread's slots lie in the tensor.
template <int kSlotCount, int kLanes>
class LineShare {
 public:
  FA_DEVICE LineShare(const SoftmaxLaunch& launch, const SoftmaxPlan& plan) {
    const int group_bits = plan.high - plan.low;
    const int member = threadIdx.x >> plan.low & ((1 << group_bits) - 1);
    const int group = kLanes > 1 ? threadIdx.x >> plan.high : threadIdx.x & ((1 << plan.low) - 1);
    const uint32_t line_block = blockIdx.x / uint32_t(plan.shares);
    const uint32_t chunk = blockIdx.x - line_block * uint32_t(plan.shares);
    const int64_t line = int64_t(line_block) * (plan.threads >> group_bits) + group;
    const int64_t slot = (int64_t(chunk) * kSlotCount << group_bits) + member;
    const bool real = line < plan.lines;
    summary_ = real ? line * plan.shares : 0;
    own_summary_ = real && member == 0 ? summary_ + chunk : -1;
    step_ = kLanes << group_bits;
    if constexpr (kLanes > 1) {
      const int64_t begin = line * launch.length;
      first_ = begin / kLanes * kLanes + slot * kLanes;
      skipped_ = slot == 0 ? int(begin - first_) : 0;
      left_ = real ? begin + launch.length - first_ : 0;
    } else {
      const int64_t outer = line / launch.inner;
      first_ = (outer * (launch.length - 1) + slot) * launch.inner + line;
      left_ = real ? launch.length - slot : 0;
      spacing_ = launch.inner;
    }
  }

  FA_DEVICE LineShare in_round(int round) const {
    LineShare moved = *this;
    const int64_t ahead = int64_t(round) * (kSlotCount * step_);
    moved.first_ += ahead * spacing_;
    moved.left_ -= ahead;
    if (round > 0) moved.skipped_ = 0;
    return moved;
  }

  FA_DEVICE int64_t offset(int slot) const { return first_ + slot * step_ * spacing_; }
  FA_DEVICE uint32_t live(int slot) const {
    if constexpr (kLanes == 1) return slot * step_ < left_in_chunk();
    return first_lanes<kLanes>(left_in_chunk() - slot * step_) &
           (slot == 0 ? ~0u << skipped_ : ~0u);
  }

  // The merged summary replaces the line's first.
  template <class S>
  FA_DEVICE Summary<S> merged(const SoftmaxLaunch& launch) const {
    return static_cast<const Summary<S>*>(launch.workspace)[summary_];
  }
  template <class S>
  FA_DEVICE void publish(const SoftmaxLaunch& launch, Summary<S> summary) const {
    if (own_summary_ >= 0) static_cast<Summary<S>*>(launch.workspace)[own_summary_] = summary;
  }

 private:
  FA_DEVICE int left_in_chunk() const {
    return left_ < 0 ? 0 : left_ < kSlotCount * step_ ? int(left_) : kSlotCount * step_;
  }

  int64_t first_, left_, summary_, own_summary_, spacing_ = 1;
  int step_, skipped_ = 0;
};

#define FA_EACH_SLOT(slot)                      \
  FA_UNROLL                                     \
  for (int slot = 0; slot < kSlotCount; ++slot) \
    if (share.live(slot))
#define FA_EACH_LANE(lane) \
  FA_UNROLL                \
  for (int lane = 0; lane < kLanes; ++lane)

// The part of a chunk that one thread holds.
template <class T, Pass kPass, bool kPacked, bool kInRounds>
struct Slots {
  using S = Wide<T>;

  static constexpr int kSlotCount = softmax_slots(kDTypeOf<T>, kPass, kPacked, kInRounds);
  static constexpr int kLanes = softmax_lanes(kDTypeOf<T>, kPacked);
  using Stored = std::conditional_t<kPacked, Packed<T, kLanes>, Single<T>>;
  using Share = LineShare<kSlotCount, kLanes>;

  static FA_DEVICE void load(Stored (&stored)[kSlotCount], const void* from, const Share& share) {
    FA_EACH_SLOT(slot)
    stored[slot].load(static_cast<const T*>(from) + share.offset(slot), share.live(slot));
  }

  // `value` takes a slot and a lane.
  template <class Value>
  static FA_DEVICE void store(void* to, const Share& share, Value value) {
    FA_EACH_SLOT(slot) {
      S values[kLanes];
      FA_EACH_LANE(lane) values[lane] = value(slot, lane);
      Stored result;
      result.assign(values);
      result.store(static_cast<T*>(to) + share.offset(slot), share.live(slot));
    }
  }
};

// Both kernels end their first read with the last chunk in registers, and work back from there.

template <class T, bool kPacked, bool kInRounds>
__global__ void __launch_bounds__(kMostSoftmaxThreads)
    softmax_forward_kernel(const __grid_constant__ SoftmaxLaunch launch,
                           const __grid_constant__ SoftmaxPlan plan, const Stage stage) {
  using S = Wide<T>;
  using Own = Slots<T, Pass::kForward, kPacked, kInRounds>;
  using Share = typename Own::Share;
  constexpr int kSlotCount = Own::kSlotCount, kLanes = Own::kLanes;
  const Share whole(launch, plan);
  const int last = kInRounds ? plan.rounds - 1 : 0;

  S values[kSlotCount][kLanes];
  Summary<S> summary = {kLowest<S>, 0};
  const auto read = [&](const Share& share) {
    typename Own::Stored stored[kSlotCount];
    Own::load(stored, launch.input, share);
    S top = summary.top;
    FA_EACH_SLOT(slot) {
      FA_EACH_LANE(lane) {
        values[slot][lane] = share.live(slot) >> lane & 1 ? stored[slot][lane] : S(-INFINITY);
        top = Larger()(top, values[slot][lane]);
      }
    }
    return top;
  };
  const auto exponentiate = [&](const Share& share, S top) {
    using M = Math<ThreadLanes<T>>;
    summary = {top, kInRounds ? summary.sum * M::exp(summary.top - top) : 0};
    FA_EACH_SLOT(slot) {
      FA_EACH_LANE(lane) summary.sum += values[slot][lane] = M::exp(values[slot][lane] - top);
    }
  };

  for (int round = 0; round < last; ++round) {
    exponentiate(whole.in_round(round), read(whole.in_round(round)));
  }
  const S own_top = read(whole.in_round(last));
  const S top = stage == Stage::kApply ? whole.template merged<S>(launch).top
                                       : across_group(own_top, plan.low, plan.high, Larger());
  exponentiate(whole.in_round(last), top);
  const S sum = stage == Stage::kApply ? whole.template merged<S>(launch).sum
                                       : across_group(summary.sum, plan.low, plan.high, Add());
  if (stage == Stage::kSummarise) return whole.publish(launch, Summary<S>{top, sum});
  const S scale = 1 / sum;
  for (int round = last;; --round) {
    Own::store(launch.output, whole.in_round(round),
               [&](int slot, int lane) { return values[slot][lane] * scale; });
    if (round == 0) break;
    read(whole.in_round(round - 1));
    exponentiate(whole.in_round(round - 1), top);
  }
}

template <class T, bool kPacked, bool kInRounds>
__global__ void __launch_bounds__(kMostSoftmaxThreads)
    softmax_backward_kernel(const __grid_constant__ SoftmaxLaunch launch,
                            const __grid_constant__ SoftmaxPlan plan, const Stage stage) {
  using S = Wide<T>;
  using Own = Slots<T, Pass::kBackward, kPacked, kInRounds>;
  constexpr int kSlotCount = Own::kSlotCount, kLanes = Own::kLanes;
  const typename Own::Share whole(launch, plan);
  const int last = kInRounds ? plan.rounds - 1 : 0;

  typename Own::Stored y[kSlotCount], grad[kSlotCount];
  const auto read = [&](int round) {
    Own::load(y, launch.input, whole.in_round(round));
    Own::load(grad, launch.grad, whole.in_round(round));
  };
  S dot = 0;
  for (int round = 0; round <= last; ++round) {
    read(round);
    const auto share = whole.in_round(round);
    FA_EACH_SLOT(slot) { FA_EACH_LANE(lane) dot = std::fma(y[slot][lane], grad[slot][lane], dot); }
  }
  dot = stage == Stage::kApply ? whole.template merged<S>(launch).sum
                               : across_group(dot, plan.low, plan.high, Add());
  if (stage == Stage::kSummarise) return whole.publish(launch, Summary<S>{0, dot});
  for (int round = last;; --round) {
    Own::store(launch.output, whole.in_round(round),
               [&](int slot, int lane) { return y[slot][lane] * (grad[slot][lane] - dot); });
    if (round == 0) break;
    read(round - 1);
  }
}

#undef FA_EACH_SLOT
#undef FA_EACH_LANE

// One warp for each line.
template <class S>
__global__ void __launch_bounds__(kThreads)
    merge_summaries_kernel(Summary<S>* summaries, const int64_t lines, const int64_t chunks) {
  const int64_t line = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  if (line >= lines) return;
  summaries += line * chunks;
  S top = kLowest<S>, sum = 0;
  for (int64_t i = threadIdx.x % 32; i < chunks; i += 32) top = Larger()(top, summaries[i].top);
  top = across_group(top, 0, 5, Larger());
  for (int64_t i = threadIdx.x % 32; i < chunks; i += 32) {
    sum += summaries[i].sum * Math<ThreadLanes<S>>::exp(summaries[i].top - top);
  }
  sum = across_group(sum, 0, 5, Add());
  if (threadIdx.x % 32 == 0) summaries[0] = {top, sum};
}

template <class T, bool kPacked>
auto choose_softmax_kernel(Pass pass, const SoftmaxPlan& plan) {
  if (pass == Pass::kForward) {
    return plan.rounds > 1 ? softmax_forward_kernel<T, kPacked, true>
                           : softmax_forward_kernel<T, kPacked, false>;
  }
  return plan.rounds > 1 ? softmax_backward_kernel<T, kPacked, true>
                         : softmax_backward_kernel<T, kPacked, false>;
}

template <class T>
void run_softmax(const SoftmaxLaunch& launch, Queue queue) {
  const SoftmaxPlan planned = plan(launch);
  const auto kernel = planned.packed ? choose_softmax_kernel<T, true>(launch.pass, planned)
                                     : choose_softmax_kernel<T, false>(launch.pass, planned);
  const auto run_stage = [&](Stage stage) {
    start(kernel, planned.blocks, planned.threads, queue, launch, planned, stage);
  };
  if (planned.shares == 1) return run_stage(Stage::kWhole);
  run_stage(Stage::kSummarise);
  start(merge_summaries_kernel<Wide<T>>, ceil_div<int64_t>(planned.lines, kWarps), kThreads, queue,
        static_cast<Summary<Wide<T>>*>(launch.workspace), planned.lines, planned.shares);
  run_stage(Stage::kApply);
}

}  // namespace fused_act::cuda
