// The scalar part of an elementwise call, and what it implies for backward.
#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <string_view>

#include "../math/activations.h"
#include "../kernel/launch.h"

namespace fused_act {

struct ActivationTraits {
  const char* name;
  Shape shape;
  FromOutput from_output;
};

template <class... Members>
constexpr std::array<ActivationTraits, sizeof...(Members)> traits_of(ActivationList<Members...>) {
  return {{{Members::kName, Members::kShape, Members::kFromOutput}...}};
}

inline constexpr auto kActivationTraits = traits_of(Activations());

struct Formula {
  int activation = 0;
  double a = 0;
  double b = 0;
  int64_t bias_dim = -1;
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
           (dropout > 0 ? kWithDropout : 0) | (sigmoid_gate ? kWithSigmoidGate : 0);
  }

  // A launch with the scalars and their features filled in.
  Launch launch(DType dtype, const Box& box) const {
    Launch launch;
    launch.dtype = dtype;
    launch.box = box;
    launch.activation = activation;
    launch.scalars = {a, b, gain, clamp.value_or(0), dropout < 1 ? 1 / (1 - dropout) : 0};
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
};

// The features that only concern what is saved, and so are off when nothing is.
constexpr Features kSavingFeatures = kFromMasks | kFromOutput | kWithPassed | kWithPositive;

}  // namespace fused_act
