// The kernels that are compiled for each activation and dtype.
//
// Loads in flight take registers for every operand that a kernel might read. So the usual chains
// have kernels whose operands are fixed, and the general ones serve the rest.
#pragma once

#include "../kernel/pipeline.h"
#include "block.h"

namespace fused_act::cuda {

struct Variant {
  Pass pass;
  Form form;
  Features required;
  Features optional;
  // The blocks that must fit on a multiprocessor: 4 to 1 leave a thread 64, 80, 128 and 255
  // registers. With 0 the kernel is not compiled.
  int blocks;

  FA_INLINE constexpr Features possible() const { return required | optional; }

  FA_INLINE constexpr int bytes_in_flight() const {
    return blocks > 3 ? kBytesInFlight : 3 * kBytesInFlight / blocks;
  }

  bool serves(const Launch& launch, Form launch_form) const {
    return launch.pass == pass && launch_form <= form && !(required & ~launch.features) &&
           !(launch.features & ~possible());
  }
};

constexpr int kVariants = 26;

// The first that serves a launch is taken.
template <class Act, class T>
FA_INLINE constexpr Variant variant(int index) {
  constexpr Pass kForward = Pass::kForward, kBackward = Pass::kBackward;
  constexpr Form kFlat = Form::kFlat, kAligned = Form::kAligned, kAny = Form::kAny;
  constexpr bool kSmooth = kIsSmooth<Act>, kLeaky = Act::kShape == Shape::kLeaky;
  // What a piecewise-linear chain saves, and what a smooth one does that has no dropout.
  constexpr Features kSaving = kSmooth ? kFromOutput : kFromMasks | kWithPassed | kWithPositive;
  constexpr Features kScaled = kSaving | kWithBias | kWithGain | kWithClamp;
  constexpr Features kDropout = kWithDropout | kWithPassed;
  constexpr Features kGated = kWithBias | kWithSigmoidGate | kDropout;
  constexpr Features kWants = kWantInput | kWantSums, kMaskedNorm = kWithNorm | kFromMasks;
  // A residual before a smooth activation, or a gate after another, is rare. So is fp64.
  constexpr int kNotDouble = sizeof(T) < 8, kIfFixed = Act::kLearned == 0;
  constexpr int kAll = kNotDouble && Act::kIsCommon, kIfLearned = kNotDouble && !kIfFixed;
  constexpr int kIfSmooth = kAll && kSmooth, kIfLinear = kAll && !kSmooth;
  constexpr int kGeneral = 1 + (kNotDouble && kIfFixed),
                kIfIdentity = kAll && Act::kShape == Shape::kLinear;
  constexpr Features kReplayed = kWithDropout | kKeptFromMask;
  constexpr Variant kTable[kVariants] = {
      {kForward, kFlat, 0, kSaving, (2 + 2 * kNotDouble) * kIfFixed},
      {kBackward, kFlat, kWantInput, kSaving, (2 + (kSmooth ? 1 : 2) * kNotDouble) * kIfFixed},

      {kForward, kAligned, kWithLearned, kWithBias, 2 * kIfLearned},
      {kBackward, kAligned, kWithLearned, kLearnedFeatures, (3 - Act::kLearned) * kIfLearned},

      {kForward, kAligned, 0, kScaled, 3 * kAll},
      {kForward, kAligned, kWithDropout, kSaving | kWithBias | kDropout, 3 * kAll},
      {kForward, kAligned, kWithDropout | kWithSkip, kSaving | kWithBias, 3 * kIfIdentity},
      {kForward, kAligned, kReplayed, kWithBias, 3 * (kIfSmooth || kIfIdentity)},
      {kForward, kAligned, kWithResidual, kSaving | kWithBias, 3 * kIfLinear},
      {kBackward, kAligned, 0, kScaled | kDropout | kWants, (kSmooth || kLeaky ? 2 : 3) * kAll},

      {kForward, kAligned, kWithGate, 0, 3 * kIfSmooth},
      {kBackward, kAligned, kWithGate, kWantInput | kWantGate, 2 * kIfSmooth},
      {kForward, kAligned, kWithGate, kGated, 3 * kIfSmooth},
      {kForward, kAligned, kWithGate | kReplayed, kWithBias, 3 * kIfSmooth},
      {kBackward, kAligned, kWithGate, kGated | kWants | kWantGate, 2 * kIfSmooth},

      {kForward, kAligned, kWithNorm, 0, 3 * kAll},
      {kBackward, kAligned, kWithNorm | kWantSums, 0, 2 * kAll},
      {kBackward, kAligned, kWithNorm | kWantInput, kThroughStatistics, 2 * kAll},
      {kForward, kAligned, kWithNorm | kWithResidual, kSaving, 2 * kIfLinear},
      {kBackward, kAligned, kMaskedNorm | kWantSums, kSaving | kWantResidual, 2 * kIfLinear},
      {kBackward, kAligned, kMaskedNorm | kWantInput, kSaving | kWantResidual | kThroughStatistics,
       (kLeaky && sizeof(T) == 4 ? 1 : 2) * kIfLinear},

      {kForward, kAny, 0, kChainFeatures, kGeneral},
      {kBackward, kAny, 0, kChainFeatures, kGeneral},
      {kForward, kAny, kWithNorm, kNormFeatures, kGeneral * kIfFixed},
      {kBackward, kAny, kWithNorm, kNormFeatures, (1 + (sizeof(T) == 2)) * kIfFixed},
      {Pass::kDoubleBackward, kAny, 0, kDoubleBackwardFeatures, kGeneral * kIfFixed},
  };
  return kTable[index];
}

}  // namespace fused_act::cuda
