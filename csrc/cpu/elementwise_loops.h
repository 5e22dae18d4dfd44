// The pipeline over one contiguous run.
#pragma once

#include "../philox.h"
#include "../pipeline.h"
#include "loops.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

template <class T>
class RunIo {
 public:
  using Lanes = Simd<Wide<T>>;
  using S = typename Lanes::S;
  using V = typename Lanes::V;
  static constexpr int kVectors = std::min(4, kPack / Lanes::kLanes);
  static constexpr int kElements = kVectors * Lanes::kLanes;
  using Values = Pack<V, kVectors>;

  FA_INLINE explicit RunIo(const Run& run) : run_(run) {}

  FA_INLINE bool done() const { return at_ >= run_.count; }
  FA_INLINE void advance() {
    at_ += kElements;
    entry_ = entry_ + kElements == run_.table_length ? 0 : entry_ + kElements;
  }

  FA_INLINE Values load(Slot slot) const {
    Values values;
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) values[i] = Lanes::load(address(slot, i));
    return values;
  }
  FA_INLINE void store(Slot slot, const Values& values) const {
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) Lanes::store(address(slot, i), values[i]);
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

  FA_INLINE void accumulate_moments() const {
    S x[kElements];
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      Lanes::store(x + i * Lanes::kLanes, Lanes::load(address(kInput, i)));
    }
    const double* __restrict center = static_cast<const double*>(run_.tables[kCenter]) + entry_;
    double* __restrict sums = static_cast<double*>(run_.sums[0]) + entry_;
    double* __restrict squares = static_cast<double*>(run_.sums[1]) + entry_;
    const auto add_first = [&](int count) FA_LAMBDA {
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        const double offset = x[i] - center[i];
        sums[i] += offset;
        squares[i] += offset * offset;
      }
    };
    if (run_.count - at_ >= kElements) {
      add_first(kElements);
    } else {
      add_first(int(run_.count - at_));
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
  int64_t entry_ = 0;
};

template <class Act, class T, Pass kPass, Features kPossible>
void pipeline_loop(const Launch& launch, const Run& run) {
  const Pipeline<Act, RunIo<T>, kPossible> pipeline(launch.features, launch.scalars.as<Wide<T>>());
  for (RunIo<T> io(run); !io.done(); io.advance()) {
    if constexpr (kPass == Pass::kForward) {
      pipeline.forward(io);
    } else {
      pipeline.backward(io);
    }
  }
}

template <class T>
void moments_loop(const Launch&, const Run& run) {
  for (RunIo<T> io(run); !io.done(); io.advance()) io.accumulate_moments();
}

RunLoop choose_run_loop(const Launch& launch) {
  return visit_dtype(launch.dtype, [&](auto element) {
    using T = decltype(element);
    RunLoop loop = moments_loop<T>;
    Activations::visit(launch.activation, [&](auto activation) {
      using Act = decltype(activation);
      if (launch.pass == Pass::kForward) loop = pipeline_loop<Act, T, Pass::kForward, ~0u>;
      if (launch.pass == Pass::kBackward) loop = pipeline_loop<Act, T, Pass::kBackward, ~0u>;
    });
    return loop;
  });
}

// A loop of its own, which the compiler vectorises across counters.
void draw_kept(const Launch& launch, int64_t first_byte, int count, uint8_t* bytes) {
  const uint64_t seed = launch.seed ? *launch.seed : 0;
  const uint32_t drop_below = launch.drop_below;
#pragma omp simd
  for (int i = 0; i < count; ++i) bytes[i] = draw_kept_byte(seed, first_byte + i, drop_below);
}

}  // namespace
}  // namespace fused_act::cpu
