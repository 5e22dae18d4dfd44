// The passes that get a loop of their own, with no feature left to test. On AVX2 that saves a light
// one a tenth to a quarter of its time, and a smooth one about a tenth.
#pragma once

#include "../kernel/launch.h"
#include "../math/activations.h"

namespace fused_act::cpu {
namespace {

template <Features... kEach>
using FeatureList = std::integer_sequence<Features, kEach...>;

constexpr Features kPassedMask = kFromMasks | kWithPassed;
constexpr Features kPositiveMask = kFromMasks | kWithPositive;

// An activation with so little arithmetic that every test in its loop shows.
template <class Act>
constexpr bool kIsLight = Act::kShape != Shape::kSmooth && Act::kLearned == 0;

template <class Act>
constexpr Features kLoneMask = Act::kShape == Shape::kRectified ? kPassedMask
                               : Act::kShape == Shape::kLeaky   ? kPositiveMask
                                                                : 0;

// A mask hides which rectifier wrote it.
template <class Act>
constexpr bool kBorrowsThresholdsBackward =
    Act::kShape == Shape::kRectified && !std::is_same_v<Act, Threshold>;

// Of a light activation alone. Inference and recomputation write no mask.
template <class Act>
constexpr FeatureList<0, kLoneMask<Act>> kLoneForwards{};
template <class Act>
constexpr std::conditional_t<kBorrowsThresholdsBackward<Act>, FeatureList<>,
                             FeatureList<kLoneMask<Act> | kWantInput>>
    kLoneBackwards{};

template <class Act>
constexpr FeatureList<> kCommonForwards{};
template <>
constexpr FeatureList<kWithNorm, kWithNorm | kWithResidual, kWithNorm | kWithResidual | kPassedMask,
                      kWithResidual, kWithResidual | kPassedMask, kWithBias,
                      kWithBias | kPassedMask>
    kCommonForwards<Threshold>{};
template <>
constexpr FeatureList<kWithNorm, kWithBias | kPositiveMask, kWithBias | kWithGain,
                      kWithBias | kWithGain | kPositiveMask>
    kCommonForwards<LeakyRelu>{};
template <>
constexpr FeatureList<kWithNorm> kCommonForwards<Hardtanh>{};
template <>
constexpr FeatureList<kWithNorm> kCommonForwards<Identity>{};
template <>
constexpr FeatureList<kWithNorm> kCommonForwards<Hardswish>{};
template <>
constexpr FeatureList<kWithNorm, kWithGate> kCommonForwards<Silu>{};
template <>
constexpr FeatureList<kWithGate> kCommonForwards<Sigmoid>{};
template <>
constexpr FeatureList<kWithBias> kCommonForwards<Gelu>{};
template <>
constexpr FeatureList<kWithGate | kWithSigmoidGate> kCommonForwards<Tanh>{};

constexpr Features kNormSums = kWithNorm | kWantSums;
constexpr Features kNormGradient = kWithNorm | kWantInput | kThroughStatistics;
constexpr Features kInputAndBias = kWantInput | kWantSums;
constexpr Features kGated = kWithGate | kWantInput | kWantGate;

template <class Act>
constexpr FeatureList<> kCommonBackwards{};
template <>
constexpr FeatureList<kNormSums, kNormGradient, kNormSums | kPassedMask | kWantResidual,
                      kNormGradient | kPassedMask, kPassedMask | kInputAndBias>
    kCommonBackwards<Threshold>{};
template <>
constexpr FeatureList<kNormSums, kNormGradient, kPositiveMask | kInputAndBias,
                      kPositiveMask | kWithGain | kInputAndBias>
    kCommonBackwards<LeakyRelu>{};
template <>
constexpr FeatureList<kNormSums, kNormGradient> kCommonBackwards<Hardtanh>{};
template <>
constexpr FeatureList<kNormSums, kNormGradient> kCommonBackwards<Identity>{};
template <>
constexpr FeatureList<kNormSums | kWantResidual, kNormSums, kNormGradient, kGated>
    kCommonBackwards<Silu>{};
template <>
constexpr FeatureList<kNormSums | kWantResidual> kCommonBackwards<Hardswish>{};
template <>
constexpr FeatureList<kGated> kCommonBackwards<Sigmoid>{};
template <>
constexpr FeatureList<kGated, kWithBias | kInputAndBias> kCommonBackwards<Gelu>{};
template <>
constexpr FeatureList<kGated> kCommonBackwards<GeluTanh>{};
template <>
constexpr FeatureList<kGated | kWithSigmoidGate> kCommonBackwards<Tanh>{};

}  // namespace
}  // namespace fused_act::cpu
