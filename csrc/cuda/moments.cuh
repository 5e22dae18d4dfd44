// A norm's statistics: each tile's sums of x - pivot and of its square, in fp64.
//
// Most GPUs are 32 times slower in fp64, so the elements are summed in their wide type, about the
// mean c of the tile's first step. Then the sums cannot cancel, and with d = c - pivot
//
//   Σ (x - pivot)   = Σ (x - c) + n d
//   Σ (x - pivot)^2 = Σ (x - c)^2 + d (Σ (x - c) + Σ (x - pivot))
#pragma once

#include "by_channel.cuh"
#include "prefetch.cuh"

namespace fused_act::cuda {

struct MomentsArguments {
  Launch launch;
  Plan plan;
};

template <class T, Form kForm>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    moments_kernel(const __grid_constant__ MomentsArguments arguments) {
  using S = Wide<T>;
  const auto& [launch, plan] = arguments;
  using ThreadStrip = Strip<T, kForm, /*kHasSamples=*/true>;
  ThreadStrip strip(launch, plan);
  if (strip.outside()) return;
  const auto fetch = [&](Packed<T>& x, int step) FA_LAMBDA { strip.load(x, kInput, step); };
  Batch<Packed<T>, 2 * kBytesInFlight / sizeof(Packed<T>)> batch(strip, 0, fetch);
  const TileSums<typename ThreadStrip::Index> tile(plan, strip);

  S center[kPack], counts[kPack];
  FA_UNROLL
  for (int lane = 0; lane < kPack; ++lane) {
    const bool live = strip.live(0) >> lane & 1;
    center[lane] = live ? batch.steps[0][lane] : 0;
    counts[lane] = live;
  }
  tile.add(center);
  tile.add(counts);
  FA_UNROLL
  for (int lane = 0; lane < kPack; ++lane) {
    center[lane] *= approximate_reciprocal(std::fmax(float(counts[lane]), 1.f));
  }

  const int steps = strip.steps();
  const uint32_t last_live = strip.live(steps - 1);
  S sums[kPack] = {}, squares[kPack] = {};
  batch.walk(strip, fetch, [&](const Packed<T>& x, int step) FA_LAMBDA {
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      if (!(strip.live(step) >> lane & 1)) continue;
      const S offset = x[lane] - center[lane];
      sums[lane] += offset;
      squares[lane] = std::fma(offset, offset, squares[lane]);
    }
  });

  FA_UNROLL
  for (int lane = 0; lane < kPack; ++lane)
    counts[lane] = steps > 0 ? steps - !(last_live >> lane & 1) : 0;
  tile.add(counts);
  tile.add(sums);
  tile.add(squares);
  if (!tile.writes()) return;
  const PerChannel& pivots = launch.tables[kCenter];
  const int64_t channel = strip.first_channel() + tile.own_channel();
  const S pivot = S(static_cast<const T*>(pivots.data)[channel * pivots.stride]);
  const double shift = double(tile.own(center)) - pivot, sum = tile.own(sums);
  const double shifted_sum = std::fma(double(tile.own(counts)), shift, sum);
  tile.write(launch, 0, shifted_sum);
  tile.write(launch, 1, std::fma(shift, sum + shifted_sum, double(tile.own(squares))));
}

}  // namespace fused_act::cuda
