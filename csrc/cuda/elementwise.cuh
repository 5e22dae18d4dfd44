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
  using ThreadStrip = Strip<kPossible == kLoneFeatures>;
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

  FA_DEVICE void fetch(Fetched& fetched, const Place& place) const {
    if (place.left <= 0) return;
    const auto fetch_operand = [&](Slot slot) {
      const Operand& operand = launch_.operands[slot];
      if (operand.data) strip_.load(fetched.operands[slot], operand, place);
    };
    if (kReadsOperands) fetch_operand(kInput);
    if (kReadsOperands && kPossible & kWithResidual) fetch_operand(kResidual);
    if (kPossible & kWithGate) fetch_operand(kGate);
    if (!kBackward) return;
    fetch_operand(kGrad);
    if (has(kWithPassed)) fetched.masks[kPassed] = launch_.masks[kPassed][place.index >> 3];
    if (has(kWithPositive)) fetched.masks[kPositive] = launch_.masks[kPositive][place.index >> 3];
  }

  FA_DEVICE void enter(const Fetched& fetched, const Place& place) {
    fetched_ = fetched;
    place_ = place;
  }

  FA_DEVICE void finish() {
    if (!kBackward || !has(kWantSums)) return;
    strip_.write_sums(sums_[0], launch_.partials, 0);
    if (has(kWithNorm)) strip_.write_sums(sums_[1], launch_.partials, 1);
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
    strip_.store(packed, launch_.operands[slot], place_);
  }

  FA_DEVICE S table(Table table, int lane) const { return tables_[table][lane]; }

  FA_DEVICE Bits draw_kept() const {
    return draw_kept_byte(seed_, place_.index >> 3, launch_.drop_below);
  }
  FA_DEVICE Bits load_mask(Mask mask) const { return fetched_.masks[mask]; }
  FA_DEVICE void store_mask(Mask mask, Bits bits) const {
    launch_.masks[mask][place_.index >> 3] = uint8_t(bits);
  }

  FA_DEVICE void accumulate(int which, const Values& values) {
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      if (strip_.live(place_) >> lane & 1) sums_[which][lane] += values[lane];
    }
  }

 private:
  FA_DEVICE bool has(Features any) const { return launch_.features & kPossible & any; }

  const Launch& launch_;
  const ThreadStrip& strip_;
  uint64_t seed_ = 0;
  S tables_[kTables][kPack];
  S sums_[2][kPack] = {};
  Fetched fetched_;
  Place place_;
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
  if (kPossible == kLoneFeatures) return light ? 5 : 4;
  if (kPossible == kUngatedFeatures) return light ? 4 : 2;
  return light ? 3 : 2;
}();

template <class Act, class T, Pass kPass, Features kPossible>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Act, T, kPass, kPossible>)
    pipeline_kernel(const __grid_constant__ Launch launch, const __grid_constant__ Plan plan,
                    const Scalars<Wide<T>> scalars) {
  using Io = ThreadIo<Act, T, kPass, kPossible>;
  constexpr int kBatch = kPacksInFlight<T>;
  const typename Io::ThreadStrip strip(launch.box, plan);
  if (strip.outside()) return;
  const Pipeline<Act, Io, kPossible> pipeline(launch.features, scalars);
  Io io(launch, strip);
  FA_NO_UNROLL
  for (Place place = strip.first(); place.left > 0;) {
    typename Io::Fetched fetched[kBatch];
    io.fetch(fetched[0], place);
    if (kBatch == 2) io.fetch(fetched[kBatch - 1], strip.next(place));
    // Not unrolled, so that the formula is compiled once.
    FA_NO_UNROLL
    for (int i = 0; i < kBatch && place.left > 0; ++i, place = strip.next(place)) {
      io.enter(fetched[0], place);
      if constexpr (kPass == Pass::kForward) {
        pipeline.forward(io);
      } else {
        pipeline.backward(io);
      }
      fetched[0] = fetched[kBatch - 1];
    }
  }
  io.finish();
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    moments_kernel(const __grid_constant__ Launch launch, const __grid_constant__ Plan plan) {
  constexpr int kBatch = 2 * kPacksInFlight<T>;
  const Strip<false> strip(launch.box, plan);
  if (strip.outside()) return;
  double center[kPack], sums[kPack] = {}, squares[kPack] = {};
  load_table<T, true>(center, launch.tables[kCenter], strip.channels());
  for (Place place = strip.first(); place.left > 0;) {
    Packed<T> packs[kBatch];
    Place ahead = place;
    FA_UNROLL
    for (int i = 0; i < kBatch; ++i, ahead = strip.next(ahead)) {
      if (ahead.left > 0) strip.load(packs[i], launch.operands[kInput], ahead);
    }
    FA_UNROLL
    for (int i = 0; i < kBatch; ++i, place = strip.next(place)) {
      const uint32_t live = place.left > 0 ? strip.live(place) : 0;
      FA_UNROLL
      for (int lane = 0; lane < kPack; ++lane) {
        if (!(live >> lane & 1)) continue;
        const double offset = packs[i][lane] - center[lane];
        sums[lane] += offset;
        squares[lane] = std::fma(offset, offset, squares[lane]);
      }
    }
  }
  strip.write_sums(sums, launch.partials, 0);
  strip.write_sums(squares, launch.partials, 1);
}

template <class Act, class T>
auto choose_kernel(const Launch& launch) {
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
