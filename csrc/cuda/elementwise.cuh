// The pipeline's kernel, and batch norm's statistics.
#pragma once

#include "../philox.h"
#include "../pipeline.h"
#include "kernels.h"
#include "strip.cuh"

namespace fused_act::cuda {

// The pipeline's view of one thread. It works on packs that were fetched earlier.
template <class Act, class T, Pass kPass, Features kPossible>
class ThreadIo {
  static constexpr bool kBackward = kPass == Pass::kBackward;
  static constexpr bool kNorm = kPossible & kWithNorm;
  static constexpr bool kReadsOperands = !(kBackward && kOnlyMasks<Act, kPossible>);

 public:
  using Lanes = ThreadLanes<T>;
  using S = Wide<T>;
  using Values = Pack<S, kPack>;
  using ThreadStrip = Strip<T, kPossible == kLoneFeatures>;
  static constexpr int kVectors = kPack;

  struct Fetched {
    Packed<T> operands[kFirstWritten];
    Bits masks[kMasks];
  };

  FA_DEVICE ThreadIo(const Launch& launch, const ThreadStrip& strip)
      : launch_(launch), strip_(strip) {
    if (has(kWithDropout) && !kBackward && launch.seed) seed_ = *launch.seed;
    if (!kReadsOperands || !has(kWithBias | kWithNorm)) return;
    const LaneChannels channels = strip.channels();
    FA_UNROLL
    for (int table = 0; table < kTables; ++table) {
      const bool possible = table == kBias || (kNorm && (kBackward || table < kGradTilt));
      if (possible && launch.tables[table].data) {
        load_table<T, !kNorm>(tables_[table], launch.tables[table], channels);
      }
    }
  }

  FA_DEVICE void fetch(Fetched& fetched, int step) const {
    strip_.at_step(step, [&](auto whole) { fetch_as<decltype(whole)::value>(fetched, step); });
  }

  FA_DEVICE void enter(const Fetched& fetched, int step) {
    fetched_ = fetched;
    step_ = step;
  }

  FA_DEVICE void finish() {
    if (!kBackward || !has(kWantSums)) return;
    strip_.write_sums(sums(0), launch_.partials, 0);
    if (has(kWithNorm)) strip_.write_sums(sums(1), launch_.partials, 1);
  }

  FA_DEVICE Values load(Slot slot) const {
    Values values;
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) values[lane] = fetched_.operands[slot][lane];
    return values;
  }
  FA_DEVICE void store(Slot slot, const Values& values) const {
    Packed<T> packed;
    packed.assign(values.vectors);
    strip_.store(packed, slot, step_);
  }

  FA_DEVICE S table(Table table, int lane) const { return tables_[table][lane]; }

  FA_DEVICE Bits draw_kept() const {
    return draw_kept_byte(seed_, strip_.mask_byte(step_), launch_.drop_below);
  }
  FA_DEVICE Bits load_mask(Mask mask) const { return fetched_.masks[mask]; }
  FA_DEVICE void store_mask(Mask which, Bits bits) const { *mask(which, step_) = uint8_t(bits); }

  FA_DEVICE void accumulate(int which, const Values& values) {
    strip_.each_live_lane(step_, [&](int lane) { sums(which)[lane] += values[lane]; });
  }

 private:
  FA_DEVICE bool has(Features any) const { return launch_.features & kPossible & any; }

  // No pass has both sums and the line's two tables, so they share registers.
  FA_DEVICE auto& sums(int which) { return tables_[kGradTilt + which]; }

  template <bool kWhole>
  FA_DEVICE void fetch_as(Fetched& fetched, int step) const {
    const auto fetch_operand = [&](Slot slot) {
      strip_.template load<kWhole>(fetched.operands[slot], slot, step);
    };
    if (kReadsOperands && (!kBackward || kNorm || kIsSmooth<Act> || !has(kFromMasks)))
      fetch_operand(kInput);
    if (kReadsOperands && has(kWithResidual)) fetch_operand(kResidual);
    if (has(kWithGate)) fetch_operand(kGate);
    if (kPass == Pass::kSecond) fetch_operand(kUpstream);
    if (kPass == Pass::kForward) return;
    fetch_operand(kGrad);
    if (has(kWithPassed)) fetched.masks[kPassed] = *mask(kPassed, step);
    if (Act::kShape == Shape::kLeaky && has(kWithPositive))
      fetched.masks[kPositive] = *mask(kPositive, step);
  }

  FA_DEVICE uint8_t* mask(Mask mask, int step) const {
    return launch_.masks[mask] + strip_.mask_byte(step);
  }

  const Launch& launch_;
  const ThreadStrip& strip_;
  uint64_t seed_ = 0;
  S tables_[kTables][kPack] = {};

  Fetched fetched_;
  int step_;
};

// Memory only runs at full speed with 32 bytes or more in flight for each thread.
template <class T>
constexpr int kPacksInFlight = sizeof(T) == 2 ? 2 : 1;

// The blocks that must fit on a multiprocessor: the fewer streams a kernel reads, the more threads
// it needs to keep as many bytes in flight.
template <class Act, class T, Pass kPass, Features kPossible>
constexpr int kResidentBlocks = [] {
  const bool light = kPass == Pass::kForward || kOnlyMasks<Act, kPossible>;
  if (sizeof(T) == 8) return 1;
  const bool reads_two_masks = kPass == Pass::kBackward && Act::kShape == Shape::kLeaky;
  if (kPossible == kLoneFeatures) return (light ? 5 : 4) - (sizeof(T) == 4);
  if (kPossible == kUngatedFeatures && !reads_two_masks) return light ? 4 : 2;
  return light ? 3 : 2;
}();

template <class Act, class T, Pass kPass, Features kPossible>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Act, T, kPass, kPossible>)
    pipeline_kernel(const __grid_constant__ Launch launch, const __grid_constant__ Plan plan,
                    const Scalars<Wide<T>> scalars) {
  using Io = ThreadIo<Act, T, kPass, kPossible>;
  constexpr int kBatch = kPacksInFlight<T>;
  const typename Io::ThreadStrip strip(launch, plan);
  if (strip.outside()) return;
  const Pipeline<Act, Io, kPossible> pipeline(launch.features, scalars);
  Io io(launch, strip);
  FA_NO_UNROLL
  for (int step = 0; step < strip.steps();) {
    typename Io::Fetched fetched[kBatch];
    FA_UNROLL
    for (int i = 0; i < kBatch; ++i) io.fetch(fetched[i], step + i);
    const int end = step + kBatch < strip.steps() ? step + kBatch : strip.steps();
    // Not unrolled, so that the formula is compiled once.
    FA_NO_UNROLL
    for (; step < end; ++step) {
      io.enter(fetched[0], step);
      pipeline.template run<kPass>(io);
      fetched[0] = fetched[kBatch - 1];
    }
  }
  io.finish();
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    moments_kernel(const __grid_constant__ Launch launch, const __grid_constant__ Plan plan) {
  constexpr int kBatch = 2 * kPacksInFlight<T>;
  const Strip<T, false> strip(launch, plan);
  if (strip.outside()) return;
  double center[kPack], sums[kPack] = {}, squares[kPack] = {};
  load_table<T, true>(center, launch.tables[kCenter], strip.channels());
  for (int step = 0; step < strip.steps(); step += kBatch) {
    Packed<T> packs[kBatch];
    FA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      strip.at_step(step + i, [&](auto whole) {
        strip.template load<decltype(whole)::value>(packs[i], kInput, step + i);
      });
    }
    FA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (step + i >= strip.steps()) break;
      strip.each_live_lane(step + i, [&](int lane) {
        const double offset = packs[i][lane] - center[lane];
        sums[lane] += offset;
        squares[lane] = std::fma(offset, offset, squares[lane]);
      });
    }
  }
  strip.write_sums(sums, launch.partials, 0);
  strip.write_sums(squares, launch.partials, 1);
}

template <class Act, class T>
auto choose_kernel(const Launch& launch) {
  if (launch.pass == Pass::kSecond) return pipeline_kernel<Act, T, Pass::kSecond, kSecondFeatures>;
  // The lone kernels address dense operands only, so ask for a feature that they lack.
  const Features features = launch.features | (is_dense(launch) ? 0 : kWithResidual);
  return visit_feature_set<T>(features, [&](auto possible) {
    constexpr Features kPossible = decltype(possible)::value;
    return launch.pass == Pass::kForward ? pipeline_kernel<Act, T, Pass::kForward, kPossible>
                                         : pipeline_kernel<Act, T, Pass::kBackward, kPossible>;
  });
}

template <class T>
void run_elementwise(const Launch& launch, Queue queue) {
  const Plan planned = plan(launch);
  if (launch.pass == Pass::kMoments) {
    return start(moments_kernel<T>, planned.blocks, kThreads, queue, launch, planned);
  }
  Activations::visit(launch.activation, [&](auto activation) {
    const auto kernel = choose_kernel<decltype(activation), T>(launch);
    start(kernel, planned.blocks, kThreads, queue, launch, planned, launch.scalars.as<Wide<T>>());
  });
}

}  // namespace fused_act::cuda
