// The pipeline over one contiguous run.
#pragma once

#include "../pipeline.h"
#include "loops.h"
#include "moments_loop.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

// kExact promises that whatever is stored is a bfloat16 already.
template <class T, bool kPrefetches, bool kExact>
class RunIo {
 public:
  using Lanes = Simd<Wide<T>>;
  using S = typename Lanes::S;
  using V = typename Lanes::V;
  static constexpr int kVectors = std::min(4, kPack / Lanes::kLanes);
  static constexpr int kElements = kVectors * Lanes::kLanes;
  using Values = Pack<V, kVectors>;

  FA_INLINE explicit RunIo(const Run& run) : run_(run), entry_(run.entry) {}

  FA_INLINE bool done() const { return at_ >= run_.count; }
  FA_INLINE void advance() {
    at_ += kElements;
    entry_ = entry_ + kElements == run_.table_length ? 0 : entry_ + kElements;
  }

  FA_INLINE Values load(Slot slot) const {
    if (kPrefetches) prefetch<kElements>(address(slot, 0), run_.ahead);
    Values values;
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) values[i] = Lanes::load(address(slot, i));
    return values;
  }
  FA_INLINE void store(Slot slot, const Values& values) const {
    if (kPrefetches) prefetch<kElements>(address(slot, 0), run_.ahead);
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kExact) {
        Lanes::store_exact(address(slot, i), values[i]);
      } else {
        Lanes::store(address(slot, i), values[i]);
      }
    }
  }

  FA_INLINE V table(Table table, int vector) const {
    return Lanes::load(static_cast<const S*>(run_.tables[table]) + entry_ + vector * Lanes::kLanes);
  }

  FA_INLINE Bits draw_kept() const { return read_bits(run_.kept); }
  FA_INLINE Bits load_mask(Mask mask) const { return read_bits(run_.masks[mask]); }
  FA_INLINE void store_mask(Mask mask, Bits bits) const {
    memcpy(run_.masks[mask] + (at_ >> 3), &bits, kElements / 8);
  }

  FA_INLINE void accumulate(int which, Values values) const {
    if (__builtin_expect(run_.count - at_ < kElements, false)) {
      const Bits live = (Bits(1) << (run_.count - at_)) - 1;
      FA_UNROLL
      for (int i = 0; i < kVectors; ++i) values[i] = Lanes::from_bits(live, i) ? values[i] : V{};
    }
    S* sums = static_cast<S*>(run_.sums[which]) + entry_;
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i, sums += Lanes::kLanes) {
      Lanes::store(sums, Lanes::load(sums) + values[i]);
    }
  }

 private:
  FA_INLINE T* address(Slot slot, int vector) const {
    return static_cast<T*>(run_.operands[slot]) + at_ + vector * Lanes::kLanes;
  }

  FA_INLINE Bits read_bits(const uint8_t* bytes) const {
    Bits bits = 0;
    memcpy(&bits, bytes + (at_ >> 3), kElements / 8);
    return bits;
  }

  const Run run_;  // A copy, which the compiler knows that no store can change.
  int64_t at_ = 0;
  int64_t entry_;
};

template <class Act, class T, Pass kPass, Features kPossible>
void pipeline_loop(const Launch& launch, const Run& run) {
  // Rounding is most of the work where an activation only selects among its input and constants.
  constexpr bool kLone = kPossible == kLoneFeatures;
  constexpr bool kExact = kLone && Act::kShape == Shape::kRectified && std::is_same_v<T, BFloat16>;
  using Io = RunIo<T, !kLone, kExact>;
  Scalars<Wide<T>> scalars = launch.scalars.as<Wide<T>>();
  if (kExact) scalars.b = T(scalars.b);
  const Pipeline<Act, Io, kPossible> pipeline(launch.features, scalars);
  for (Io io(run); !io.done(); io.advance()) {
    if constexpr (kPass == Pass::kForward) {
      pipeline.forward(io);
    } else {
      pipeline.backward(io);
    }
  }
}

template <class Act, class T>
RunLoop choose_pipeline_loop(const Launch& launch) {
  return visit_feature_set<T>(launch.features, [&](auto possible) {
    return launch.pass == Pass::kForward ? pipeline_loop<Act, T, Pass::kForward, possible()>
                                         : pipeline_loop<Act, T, Pass::kBackward, possible()>;
  });
}

RunLoop choose_run_loop(const Launch& launch) {
  return visit_dtype(launch.dtype, [&](auto element) {
    using T = decltype(element);
    RunLoop loop = moments_loop<T>;
    if (launch.pass == Pass::kMoments) return loop;
    Activations::visit(launch.activation, [&](auto activation) {
      loop = choose_pipeline_loop<decltype(activation), T>(launch);
    });
    return loop;
  });
}

}  // namespace
}  // namespace fused_act::cpu
