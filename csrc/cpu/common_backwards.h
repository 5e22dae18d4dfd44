// The backward passes that get a loop of their own, with no feature left to test. That saves these
// a tenth to a quarter of their time; forward passes and lone activations gain nothing from it.
#pragma once

#include "../kernel/launch.h"
#include "../math/activations.h"

namespace fused_act::cpu {
namespace {

template <Features... kEach>
using FeatureList = std::integer_sequence<Features, kEach...>;

constexpr Features kNormSums = kWithNorm | kWantSums;
constexpr Features kNormGradient = kWithNorm | kWantInput | kThroughStatistics;
constexpr Features kAfterResidual = kFromMasks | kWithPassed;
constexpr Features kGated = kWithGate | kWantInput | kWantGate;

template <class Act>
constexpr FeatureList<> kCommonBackwards{};
template <>
constexpr FeatureList<kNormSums, kNormGradient, kNormSums | kAfterResidual | kWantResidual,
                      kNormGradient | kAfterResidual>
    kCommonBackwards<Threshold>{};
template <>
constexpr FeatureList<kNormSums, kNormGradient> kCommonBackwards<Hardtanh>{};
template <>
constexpr FeatureList<kNormSums, kNormGradient> kCommonBackwards<Identity>{};
template <>
constexpr FeatureList<kNormSums, kNormGradient> kCommonBackwards<LeakyRelu>{};
template <>
constexpr FeatureList<kNormSums | kWantResidual, kGated> kCommonBackwards<Silu>{};
template <>
constexpr FeatureList<kNormSums | kWantResidual> kCommonBackwards<Hardswish>{};
template <>
constexpr FeatureList<kGated> kCommonBackwards<Sigmoid>{};
template <>
constexpr FeatureList<kGated> kCommonBackwards<Gelu>{};
template <>
constexpr FeatureList<kGated> kCommonBackwards<GeluTanh>{};
template <>
constexpr FeatureList<kGated | kWithSigmoidGate> kCommonBackwards<Tanh>{};

}  // namespace
}  // namespace fused_act::cpu
