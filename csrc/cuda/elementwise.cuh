// The pipeline's kernel.
#pragma once

#include <stdexcept>

#include "../math/philox.h"
#include "by_channel.cuh"
#include "kernels.h"
#include "moments.cuh"
#include "prefetch.cuh"
#include "variants.h"

namespace fused_act::cuda {

// The pipeline's view of one thread. It works on packs that were fetched earlier.
template <class Act, class T, int kIndex>
class ThreadIo {
  static constexpr Pass kPass = variant<Act, T>(kIndex).pass;
  static constexpr Form kForm = variant<Act, T>(kIndex).form;
  static constexpr Features kRequired = variant<Act, T>(kIndex).required;
  static constexpr Features kPossible = variant<Act, T>(kIndex).possible();
  static constexpr bool kForward = kPass == Pass::kForward, kBackward = kPass == Pass::kBackward;
  static constexpr bool kNorm = kPossible & kWithNorm;
  static constexpr bool kReadsOperands = !(kBackward && kOnlyMasks<Act, kPossible>);

  // The operands that every launch of this kernel reads.
  static constexpr int kStreams = !kForward + kReadsOperands + !!(kRequired & kWithResidual) +
                                  !!(kRequired & kWithGate) + !!(kRequired & kWithSkip);
  static constexpr int kBytes = variant<Act, T>(kIndex).bytes_in_flight();

 public:
  using Lanes = ThreadLanes<T>;
  using S = Wide<T>;
  using Values = Pack<S, kPack>;
  using ThreadStrip = Strip<T, kForm, /*kHasSamples=*/kNorm>;
  using ThreadPipeline = Pipeline<Act, ThreadIo, kPossible>;
  static constexpr int kVectors = kPack;
  static constexpr int kBatch =
      kForm == Form::kAny ? 1 : ceil_div<int>(kBytes, kStreams * sizeof(Packed<T>));

  struct Fetched {
    Packed<T> operands[kFirstWritten];
    Bits masks[kMasks];
  };

  FA_DEVICE ThreadIo(const Launch& launch, const ThreadStrip& strip)
      : launch_(launch), strip_(strip) {}

  // Without a gate, forward finds the mask's bits whether or not it stores them. They come from
  // comparisons that the values need anyway, which a branch would make the compiler repeat.
  FA_DEVICE Features features() const {
    return launch_.features | kRequired | (kForward && !(kPossible & kWithGate) ? kFromMasks : 0);
  }

  FA_DEVICE void fetch(Fetched& fetched, int step) const {
    const auto fetch_operand = [&](Slot slot) { strip_.load(fetched.operands[slot], slot, step); };
    if (kReadsOperands && (!kBackward || kNorm || kIsSmooth<Act> || !has(kFromMasks)))
      fetch_operand(kInput);
    if (kReadsOperands && has(kWithResidual)) fetch_operand(kResidual);
    if (has(kWithGate)) fetch_operand(kGate);
    if (kPass == Pass::kDoubleBackward) fetch_operand(kUpstream);
    if (!kForward || has(kWithSkip)) fetch_operand(kForward ? kSkip : kGrad);
    if (has(kForward ? kKeptFromMask : kWithPassed))
      fetched.masks[kPassed] = *strip_.address(kPassed, step);
    if (!kForward && Act::kShape == Shape::kLeaky && has(kWithPositive))
      fetched.masks[kPositive] = *strip_.address(kPositive, step);
  }

  FA_DEVICE void load_seed_and_tables(const Plan& plan) {
    if (kForward && has(kWithDropout) && !has(kKeptFromMask)) seed_ = launch_.seed.read();
    if (!kReadsOperands || !has(kWithBias | kWithNorm | kWithLearned)) return;
    const LaneChannels channels(plan, strip_.column(), strip_.first_channel());
    FA_UNROLL
    for (int which = 0; which < kTables; ++which) {
      const PerChannel& table = launch_.tables[which];
      if (!reads_table(which)) continue;
      if (!kNorm && sizeof(T) == 2 && table.dtype == kDTypeOf<T>) {
        channels.template load<T>(tables_[which], table);
      } else {
        channels.template load<S>(tables_[which], table);
      }
    }
  }

  FA_DEVICE void enter(const Fetched& fetched, int step) {
    fetched_ = fetched;
    step_ = step;
  }

  FA_DEVICE void write_sums(const Plan& plan) {
    if (!kBackward || !has(kWantSums)) return;
    const TileSums<typename ThreadStrip::Index> tile(plan, strip_);
    FA_UNROLL
    for (int which = 0; which <= (kNorm || Act::kLearned); ++which) {
      tile.add(sums(which));
      tile.write(launch_, which, tile.own(sums(which)));
    }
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
  FA_DEVICE void store_mask(Mask which, Bits bits) const {
    if (strip_.has_step(step_)) *strip_.address(which, step_) = uint8_t(bits);
  }

  FA_DEVICE void accumulate(int which, const Values& values) {
    const uint32_t live = strip_.live(step_);
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      if (live >> lane & 1) sums(which)[lane] += values[lane];
    }
  }

 private:
  FA_DEVICE bool has(Features any) const { return features() & kPossible & any; }

  FA_DEVICE bool reads_table(int which) const {
    if (which >= kGradLinear) return kBackward && has(kThroughStatistics);
    return kNorm || (which == kBias ? has(kWithBias) : which < Act::kLearned);
  }

  // No pass has both sums and the gradient's two tables, so they share registers.
  FA_DEVICE auto& sums(int which) { return tables_[kGradLinear + which]; }

  const Launch& launch_;
  const ThreadStrip& strip_;
  uint64_t seed_ = 0;
  S tables_[kTables][kPack] = {};

  Fetched fetched_;
  int step_;
};

template <class S>
struct PipelineArguments {
  Launch launch;
  Plan plan;
  Scalars<S> scalars;
};

template <class Act, class T, int kIndex>
__global__ void __launch_bounds__(kThreads, variant<Act, T>(kIndex).blocks)
    pipeline_kernel(const __grid_constant__ PipelineArguments<Wide<T>> arguments) {
  using Io = ThreadIo<Act, T, kIndex>;
  using Fetched = typename Io::Fetched;
  const auto& [launch, plan, scalars] = arguments;
  typename Io::ThreadStrip strip(launch, plan);
  if (strip.outside()) return;
  Io io(launch, strip);
  const auto fetch = [&](Fetched& fetched, int step) FA_LAMBDA { io.fetch(fetched, step); };
  Batch<Fetched, Io::kBatch> batch(strip, 0, fetch);
  io.load_seed_and_tables(plan);
  const typename Io::ThreadPipeline pipeline(io.features(), scalars);
  batch.walk(strip, fetch, [&](const Fetched& fetched, int step) FA_LAMBDA {
    io.enter(fetched, step);
    pipeline.template run<variant<Act, T>(kIndex).pass>(io);
  });
  io.write_sums(plan);
}

template <class Act, class T, int kIndex = 0>
void start_pipeline(const Launch& launch, const Plan& plan, Form form, Stream stream) {
  constexpr Variant kVariant = variant<Act, T>(kIndex);
  if constexpr (kVariant.blocks > 0) {
    if (kVariant.serves(launch, form)) {
      return start(pipeline_kernel<Act, T, kIndex>, blocks_for(plan), kThreads, stream,
                   {launch, plan, launch.scalars.as<Wide<T>>()});
    }
  }
  if constexpr (kIndex + 1 < kVariants) {
    start_pipeline<Act, T, kIndex + 1>(launch, plan, form, stream);
  } else {
    throw std::logic_error("fused_act: no CUDA kernel has this launch's features");
  }
}

template <class T>
void run_elementwise(const Launch& launch, Stream stream) {
  each_plan(launch, cut_for(launch), [&](const Plan& plan) {
    const Form form = form_of(launch, plan);
    if (launch.pass == Pass::kMoments) {
      const auto kernel =
          form == Form::kAny ? moments_kernel<T, Form::kAny> : moments_kernel<T, Form::kAligned>;
      return start(kernel, blocks_for(plan), kThreads, stream, {launch, plan});
    }
    Activations::visit(launch.activation, [&](auto activation) {
      start_pipeline<decltype(activation), T>(launch, plan, form, stream);
    });
  });
}

}  // namespace fused_act::cuda
