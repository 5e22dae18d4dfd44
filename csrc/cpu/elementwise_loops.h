// The pipeline over one run, and the choice of loop for a launch.
#pragma once

#include "common_passes.h"
#include "moments_loop.h"
#include "run_io.h"

namespace fused_act::cpu {
namespace {

// How a loop differs from the usual one for its features.
enum class Variant {
  kUsual,
  kEveryFeature,  // It tests for none.
  kNoTests,       // Nor for prefetching, which would cost a light pass up to a fifth on AVX2.
  kGappedInput,
  kCompact,  // Unrolled less.
};

// Rounding is most of the work where an activation only selects among its input and constants.
template <class Act, class T>
constexpr bool kSkipsRounding = Act::kSelects && std::is_same_v<T, BFloat16>;

template <class Act, class T, Pass kPass, Features kPossible, Variant kVariant = Variant::kUsual>
void pipeline_loop(const Launch& launch, const Run& run) {
  constexpr bool kExact = !(kPossible & ~kLoneFeatures) && kSkipsRounding<Act, T>;
  using Io = std::conditional_t<
      kVariant == Variant::kGappedInput, GappedIo<T>,
      RunIo<T, kExact, kVariant == Variant::kCompact ? 2 : 4, kVariant != Variant::kNoTests>>;
  constexpr bool kHasEvery = kVariant == Variant::kEveryFeature || kVariant == Variant::kNoTests;
  Scalars<Wide<T>> scalars = launch.scalars.as<Wide<T>>();
  if (kExact && std::is_same_v<Act, Threshold>) scalars.b = T(scalars.b);
  const Pipeline<Act, Io, kPossible> pipeline(kHasEvery ? kPossible : launch.features, scalars);
  for (Io io(run); io.has_row(); io.next_row()) {
    for (; io.has_pack(); io.next_pack()) pipeline.template run<kPass>(io);
  }
}

// Null unless the lists have the launch's very features.
template <class Act, class T, Variant kVariant, Features... kForward, Features... kBackward>
RunLoop find_own_loop(const Launch& launch, FeatureList<kForward...>, FeatureList<kBackward...>) {
  RunLoop loop = nullptr;
  if (launch.pass == Pass::kForward) {
    ((loop = launch.features == kForward ? pipeline_loop<Act, T, Pass::kForward, kForward, kVariant>
                                         : loop),
     ...);
  } else {
    ((loop = launch.features == kBackward
                 ? pipeline_loop<Act, T, Pass::kBackward, kBackward, kVariant>
                 : loop),
     ...);
  }
  return loop;
}

// Every x86 processor of the last decade has AVX2, so there the portable loops need only be right.
#if defined(__x86_64__) && FA_VECTOR_BYTES == 16
constexpr bool kIsTuned = false;
#else
constexpr bool kIsTuned = true;
#endif

// Null unless the set holds the launch's features.
template <class Act, class T, Features kSet, Variant kVariant = Variant::kUsual>
RunLoop loop_for(const Launch& launch) {
  if (launch.features & ~kSet) return nullptr;
  return launch.pass == Pass::kForward ? pipeline_loop<Act, T, Pass::kForward, kSet, kVariant>
                                       : pipeline_loop<Act, T, Pass::kBackward, kSet, kVariant>;
}

template <class Act, class T>
RunLoop choose_lone_loop(const Launch& launch, bool prefetches) {
  if constexpr (Act::kLearned > 0) {
    return loop_for<Act, T, kLearnedFeatures>(launch);
  } else {
    // Hardtanh compares with its limits unrounded, and also returns them.
    const auto is_exact = [](double limit) { return float(T(limit)) == float(limit); };
    const bool rounds = std::is_same_v<Act, Hardtanh> && kSkipsRounding<Act, T> &&
                        !(is_exact(launch.scalars.a) && is_exact(launch.scalars.b));
    if (rounds) return nullptr;
    if constexpr (kIsLight<Act>) {
      const RunLoop own =
          find_own_loop<Act, T, Variant::kNoTests>(launch, kLoneForwards<Act>, kLoneBackwards<Act>);
      if (own && !prefetches) return own;
    }
    return loop_for<Act, T, kLoneFeatures>(launch);
  }
}

template <class Act, class T>
RunLoop choose_common_loop(const Launch& launch, bool prefetches) {
  constexpr auto kForwards = kCommonForwards<Act>;
  constexpr auto kBackwards = kCommonBackwards<Act>;
  if constexpr (kIsLight<Act>) {
    if (!prefetches) return find_own_loop<Act, T, Variant::kNoTests>(launch, kForwards, kBackwards);
  }
  return find_own_loop<Act, T, Variant::kEveryFeature>(launch, kForwards, kBackwards);
}

// The loop with the fewest features to test. Only common activations and dtypes have them all.
template <class Act, class T>
RunLoop choose_pipeline_loop(const Launch& launch, bool prefetches) {
  constexpr bool kIsUsualType = std::is_same_v<T, float> || std::is_same_v<T, BFloat16>;
  constexpr bool kIsCommonest = std::is_same_v<Act, Threshold> || std::is_same_v<Act, Silu>;
  constexpr bool kHasAll =
      kIsTuned && (kIsUsualType ? Act::kIsCommon : kIsCommonest && std::is_same_v<T, Half>);
  if constexpr (Act::kLearned == 0) {
    constexpr Variant kVariant =
        kIsTuned && kIsSmooth<Act> && Act::kIsCommon ? Variant::kUsual : Variant::kCompact;
    if (launch.pass == Pass::kDoubleBackward)
      return pipeline_loop<Act, T, Pass::kDoubleBackward, kDoubleBackwardFeatures, kVariant>;
  }
  if constexpr (Act::kIsCommon) {
    if (reads_across_gaps(launch)) {
      if constexpr (kIsTuned && !kIsSmooth<Act>) {  // So little work that any test would show.
        if (!launch.features)
          return pipeline_loop<Act, T, Pass::kForward, 0, Variant::kGappedInput>;
      }
      return pipeline_loop<Act, T, Pass::kForward, kGappedFeatures, Variant::kGappedInput>;
    }
  }
  if constexpr (kBorrowsThresholdsBackward<Act>) {
    if (launch.pass == Pass::kBackward && launch.features & kFromMasks)
      return choose_pipeline_loop<Threshold, T>(launch, prefetches);
  }
  if constexpr (kIsTuned) {
    if (const RunLoop loop = choose_lone_loop<Act, T>(launch, prefetches)) return loop;
  }
  if constexpr (kHasAll) {
    if (const RunLoop loop = choose_common_loop<Act, T>(launch, prefetches)) return loop;
    if (const RunLoop loop = loop_for<Act, T, kUngatedFeatures>(launch)) return loop;
    if (const RunLoop loop = loop_for<Act, T, kChainFeatures>(launch)) return loop;
    return loop_for<Act, T, kNormFeatures>(launch);
  } else {
    return loop_for<Act, T, kChainFeatures | (Act::kLearned ? 0 : kNormFeatures),
                    Variant::kCompact>(launch);
  }
}

RunLoop choose_run_loop(const Launch& launch, bool prefetches) {
  return visit_dtype(launch.dtype, [&](auto element) {
    using T = decltype(element);
    RunLoop loop = moments_loop<T>;
    if (launch.pass == Pass::kMoments) return loop;
    Activations::visit(launch.activation, [&](auto activation) {
      loop = choose_pipeline_loop<decltype(activation), T>(launch, prefetches);
    });
    return loop;
  });
}

}  // namespace
}  // namespace fused_act::cpu
