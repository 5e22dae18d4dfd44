// The pipeline over one run, and the choice of loop for a launch.
#pragma once

#include "common_backwards.h"
#include "moments_loop.h"
#include "run_io.h"

namespace fused_act::cpu {
namespace {

// How a loop differs from the usual one for its features.
enum class Variant { kUsual, kEveryFeature, kGappedInput };

template <class Act, class T, Pass kPass, Features kPossible, Variant kVariant = Variant::kUsual>
void pipeline_loop(const Launch& launch, const Run& run) {
  // Rounding is most of the work where an activation only selects among its input and constants.
  constexpr bool kLone = kPossible == kLoneFeatures;
  constexpr bool kExact = kLone && Act::kShape == Shape::kRectified && std::is_same_v<T, BFloat16>;
  using Io = std::conditional_t<kVariant == Variant::kGappedInput, GappedIo<T>, RunIo<T, kExact>>;
  Scalars<Wide<T>> scalars = launch.scalars.as<Wide<T>>();
  if (kExact) scalars.b = T(scalars.b);
  const Pipeline<Act, Io, kPossible> pipeline(
      kVariant == Variant::kEveryFeature ? kPossible : launch.features, scalars);
  for (Io io(run); io.has_row(); io.next_row()) {
    for (; io.has_pack(); io.next_pack()) pipeline.template run<kPass>(io);
  }
}

template <class Act, class T, Features... kEach>
RunLoop find_backward_loop([[maybe_unused]] Features features, FeatureList<kEach...>) {
  RunLoop loop = nullptr;
  ((loop = features == kEach ? pipeline_loop<Act, T, Pass::kBackward, kEach, Variant::kEveryFeature>
                             : loop),
   ...);
  return loop;
}

template <class Act, class T>
RunLoop choose_pipeline_loop(const Launch& launch) {
  if (launch.pass == Pass::kSecond) return pipeline_loop<Act, T, Pass::kSecond, kSecondFeatures>;
  if (reads_across_gaps(launch)) {
    if constexpr (!kIsSmooth<Act>) {  // So little work that testing for features would show.
      if (!launch.features) return pipeline_loop<Act, T, Pass::kForward, 0, Variant::kGappedInput>;
    }
    return pipeline_loop<Act, T, Pass::kForward, kGappedFeatures, Variant::kGappedInput>;
  }
  if constexpr (sizeof(T) < 8) {
    if (launch.pass == Pass::kBackward) {
      const RunLoop own = find_backward_loop<Act, T>(launch.features, kCommonBackwards<Act>);
      if (own) return own;
    }
  }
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
