// The part of softmax's lines that one thread holds, and how it is loaded and stored.
#pragma once

#include "lanes.cuh"
#include "packed.cuh"
#include "softmax_plan.h"

namespace fused_act::cuda {

// `Packed`'s interface for one element.
template <class T>
struct Single {
  FA_DEVICE void load(const T* from, uint32_t) { element = *from; }
  FA_DEVICE void store(T* to, uint32_t) const { *to = element; }
  FA_DEVICE Wide<T> operator[](int) const { return Wide<T>(element); }
  FA_DEVICE void assign(const Wide<T> (&values)[1]) { element = T(values[0]); }
  T element;
};

// The threads of a group take turns at a chunk's slots.
template <class T, Pass kPass, Holding kHolding, bool kInRounds>
class LineShare {
  static constexpr bool kAsRows = kHolding == Holding::kRowPack;

 public:
  static constexpr int kSlotCount = softmax_slots(kDTypeOf<T>, kPass, kHolding, kInRounds);
  static constexpr int kLanes = softmax_lanes(kDTypeOf<T>, kHolding);
  // Lane i of a slot belongs to the thread's line i % kLines.
  static constexpr int kLines = kAsRows ? 1 : kLanes;

  template <class Element>
  using Stored = std::conditional_t<(kLanes > 1), Packed<Element, kLanes>, Single<Element>>;

  FA_DEVICE LineShare(const SoftmaxLaunch& launch, const SoftmaxPlan& plan) {
    const int group_bits = plan.high - plan.low;
    const int member = threadIdx.x >> plan.low & ((1 << group_bits) - 1);
    const int group = threadIdx.x >> plan.high << plan.low | (threadIdx.x & ((1 << plan.low) - 1));
    const uint32_t line_block = plan.shares.quotient(uint32_t(blockIdx.x));
    const uint32_t chunk = plan.shares.remainder(uint32_t(blockIdx.x));
    const int64_t line = int64_t(line_block) * uint32_t(plan.threads >> group_bits) + group;
    const int64_t slot = int64_t(chunk) * uint32_t(kSlotCount << group_bits) + member;
    const bool real = line < plan.lines;
    summary_ = real ? line * plan.shares.value : 0;
    own_summary_ = real && member == 0 ? summary_ + chunk : -1;
    if constexpr (kAsRows) {
      const int64_t begin = line * launch.length;
      first_ = (begin & -kLanes) + slot * kLanes;
      skipped_ = slot == 0 ? int(begin - first_) : 0;
      left_ = real ? begin + launch.length - first_ : 0;
      step_ = kLanes << group_bits;
    } else {
      const int64_t outer = plan.inner.quotient(line);
      first_ = (outer * (launch.length - 1) + slot) * launch.inner + line * kLanes;
      left_ = real ? launch.length - slot : 0;
      step_ = 1 << group_bits;
      stride_ = launch.inner << group_bits;
    }
  }

  FA_DEVICE LineShare in_round(int round) const {
    LineShare moved = *this;
    moved.first_ += round * (kSlotCount * stride());
    moved.left_ -= int64_t(round) * (kSlotCount * step_);
    if (round > 0) moved.skipped_ = 0;
    return moved;
  }

  FA_DEVICE uint32_t live(int slot) const {
    if constexpr (!kAsRows) return first_lanes<kLanes>(kLanes);
    return first_lanes<kLanes>(left_in_chunk() - slot * step_) &
           (slot == 0 ? ~0u << skipped_ : ~0u);
  }

  template <class Visit>
  FA_DEVICE void each_slot(Visit visit) const {
    FA_UNROLL
    for (int slot = 0; slot < kSlotCount; ++slot) {
      if (slot * step_ >= left_in_chunk()) return;
      visit(slot);
    }
  }

  // `visit` takes a slot and a lane.
  template <class Visit>
  FA_DEVICE void each_element(Visit visit) const {
    each_slot([&](int slot) {
      FA_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) visit(slot, lane);
    });
  }

  template <class Element>
  FA_DEVICE void load(Stored<Element> (&stored)[kSlotCount], const void* tensor) const {
    const Element* from = static_cast<const Element*>(tensor) + first_;
    each_slot([&](int slot) { stored[slot].load(from + slot * stride(), live(slot)); });
  }

  // `value` takes a slot and a lane.
  template <class Element, class Value>
  FA_DEVICE void store(void* tensor, Value value) const {
    Element* to = static_cast<Element*>(tensor) + first_;
    each_slot([&](int slot) {
      Wide<T> values[kLanes];
      FA_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = value(slot, lane);
      Stored<Element> result;
      result.assign(values);
      result.store(to + slot * stride(), live(slot));
    });
  }

  // Where the workspace has the line's merged summary, and this chunk's own: -1 if another thread
  // writes that.
  FA_DEVICE int64_t merged_summary() const { return summary_; }
  FA_DEVICE int64_t own_summary() const { return own_summary_; }

 private:
  FA_DEVICE int64_t stride() const { return kAsRows ? step_ : stride_; }
  FA_DEVICE int left_in_chunk() const {
    return left_ < 0 ? 0 : left_ < kSlotCount * step_ ? int(left_) : kSlotCount * step_;
  }

  int64_t first_, stride_ = 0;  // In the tensor: of the first slot, and from one to the next.
  int64_t left_;                // In the line: elements from the first slot on.
  int step_;                    // And from one slot to the next.
  int skipped_ = 0;             // The first slot's lanes that belong to the line before.
  int64_t summary_, own_summary_;
};

}  // namespace fused_act::cuda
