// The scalar part of an elementwise call, and what it implies for backward.
#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <string_view>

#include "../kernel/launch.h"
#include "../math/activations.h"

namespace fused_act {

struct ActivationTraits {
  const char* name;
  Shape shape;
  FromOutput from_output;
  bool is_common;
  int learned;
};

template <class... Members>
constexpr std::array<ActivationTraits, sizeof...(Members)> traits_of(ActivationList<Members...>) {
  return {{{Members::kName, Members::kShape, Members::kFromOutput, Members::kIsCommon,
            Members::kLearned}...}};
}

inline constexpr auto kActivationTraits = traits_of(Activations());

// An activation with its parameters. Learned ones are tensors, and are not here.
struct BoundActivation {
  int activation = 0;
  double a = 0, b = 0, c = 0;
  const char* name = "identity";  // Of its record in Python.
};

struct Formula : BoundActivation {
  // Of the bias and the learned parameters. Negative if one value serves every element.
  int64_t channel_dim = -1;
  double gain = 1;
  std::optional<double> clamp;
  double dropout = 0;
  bool sigmoid_gate = false;

  const ActivationTraits& traits() const { return kActivationTraits.at(activation); }

  bool is_piecewise_linear() const {
    return traits().shape != Shape::kSmooth && traits().shape != Shape::kSmoothRectified;
  }

  template <class Act>
  bool is() const {
    return std::string_view(traits().name) == Act::kName;
  }

  bool is_relu() const { return is<Threshold>() && a == 0 && b == 0; }

  // Those that the scalars imply.
  Features features() const {
    return (gain != 1 ? kWithGain : 0) | (clamp ? kWithClamp : 0) |
           (dropout > 0 ? kWithDropout : 0) | (sigmoid_gate ? kWithSigmoidGate : 0) |
           (traits().learned ? kWithLearned : 0);
  }

  // A launch with the scalars and their features filled in.
  Launch launch(DType dtype, const Box& box) const {
    Launch launch;
    launch.dtype = dtype;
    launch.box = box;
    launch.activation = activation;
    launch.is_common = traits().is_common;
    launch.scalars = {a, b, c, gain, clamp.value_or(0), dropout < 1 ? 1 / (1 - dropout) : 0};
    launch.drop_below = uint32_t(dropout * 65536 + 0.5);
    launch.features = features();
    return launch;
  }

  // The fewest masks that tell a piecewise-linear chain's cases apart.
  Features saving_masks() const {
    const Shape shape = traits().shape;
    const bool zeroes = shape == Shape::kRectified || clamp || dropout > 0;
    return kFromMasks | (zeroes && shape != Shape::kFlat ? kWithPassed : 0) |
           (shape == Shape::kLeaky ? kWithPositive : 0);
  }

  // What a chain keeps for backward. Without kFromMasks or kFromOutput, that is its operands.
  Features saving(bool gated, bool skips, bool inplace) const {
    if (is_piecewise_linear() && !gated) return saving_masks();
    const FromOutput rule = traits().from_output;
    const bool invertible = rule == FromOutput::kAlways ||
                            (rule == FromOutput::kIfAIsOne && a == 1) ||
                            (rule == FromOutput::kInPlaceIfPositiveA && inplace && a > 0);
    const bool ends_with_activation = !gated && !skips && gain == 1 && !clamp;
    if (dropout > 0) return kWithPassed;
    return invertible && ends_with_activation ? kFromOutput : 0;
  }
};

// The features that only concern what is saved, and so are off when nothing is.
constexpr Features kSavingFeatures = kFromMasks | kFromOutput | kWithPassed | kWithPositive;

}  // namespace fused_act
