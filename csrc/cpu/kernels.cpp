#include "kernels.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/util/SmallBuffer.h>

#include "../kernel/groups.h"
#include "parallel.h"
#include "tile.h"

namespace fused_act::cpu {
namespace {

// Adds the tiles' sums in a fixed order, so the result is the same with any number of threads.
template <class S>
void add_up(const Launch& launch, const Tiling& tiling, int64_t sample, const S* by_tile) {
  const Box& box = launch.box;
  const int64_t slots = channels_per_tile(box, tiling);
  c10::SmallBuffer<double, 1024> totals(box.channels);
  for (int which = 0; which < launch.sum_count(); ++which) {
    std::fill(totals.begin(), totals.end(), 0.0);
    for (int64_t tile = 0; tile < tiling.tiles(); ++tile) {
      const S* sums = by_tile + (tile * launch.sum_count() + which) * slots;
      const int64_t column = tile % tiling.column_tiles * tiling.tile_columns;
      const int64_t first = column / box.inner % box.channels;
      const int64_t before_wrap = std::min(slots, box.channels - first);
      for (int64_t i = 0; i < before_wrap; ++i) totals[first + i] += sums[i];
      for (int64_t i = before_wrap; i < slots; ++i) totals[i - before_wrap] += sums[i];
    }
    std::copy(totals.begin(), totals.end(),
              static_cast<S*>(launch.partials) + (which * box.samples + sample) * box.channels);
  }
}

void prefetch(const Launch& launch) {
  for (size_t at = 0; at < sizeof(Launch); at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(&launch) + at);
}

template <class T, class S>
void run_tiles(const Launch& launch, const Loops& loops) {
  const Tiling tiling = plan(launch, at::get_num_threads());
  const Box& box = launch.box;
  const int64_t slots = channels_per_tile(box, tiling);
  // A tile that has its channels to itself leaves nothing to add up.
  const bool owns_channels =
      launch.sum_count() > 0 && tiling.row_tiles == 1 && tiling.width == box.channels;
  const int64_t sums_per_tile = owns_channels ? 0 : launch.sum_count() * slots;
  const int64_t tiles = tiling.tiles();
  c10::SmallBuffer<S, 1024> by_tile(box.samples * tiles * sums_per_tile);
  const int64_t grain = std::max<int64_t>(1, kElementsPerThread * tiles / box.size);
  S* const sums = by_tile.data();
  // By value: each pointer that another core has to follow costs it a cache miss.
  parallel_for(box.samples * tiles, grain, [=, &loops](int64_t begin, int64_t end) {
    if (begin > 0) prefetch(launch);
    TileRunner<T, S> runner(launch, tiling, loops);
    const int64_t channels = launch.box.channels;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sample = task < tiles ? 0 : task / tiles, tile = task - sample * tiles;
      if (owns_channels) {
        const int64_t first = tile * tiling.tile_columns;
        runner.run(sample, tile, static_cast<S*>(launch.partials) + sample * channels + first,
                   std::min(slots, channels - first), launch.box.samples * channels);
      } else {
        runner.run(sample, tile, sums + task * sums_per_tile, slots, slots);
      }
    }
  });
  for (int64_t sample = 0; sums_per_tile > 0 && sample < box.samples; ++sample)
    add_up(launch, tiling, sample, sums + sample * tiles * sums_per_tile);
}

}  // namespace

void CpuKernels::run(const Launch& launch, Stream) const {
  visit_dtype(launch.dtype, [&](auto element) {
    using T = decltype(element);
    if (launch.pass == Pass::kMoments) return run_tiles<T, double>(launch, loops_);
    run_tiles<T, Wide<T>>(launch, loops_);
  });
}

void CpuKernels::run(const ChannelLaunch& launch, Stream) const {
  if (launch.group > 0) {
    const auto finish_groups = [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) finish_group(launch, group);
    };
    return parallel_for(launch.channels / launch.group, ceil_div<int64_t>(512, launch.group),
                        finish_groups);
  }
  parallel_for(launch.channels, 1024,
               [&](int64_t begin, int64_t end) { loops_.finish_channels(launch, begin, end); });
}

const std::vector<CpuKernels>& usable_kernels() {
  static const auto usable = [] {
    std::vector<CpuKernels> kernels = {CpuKernels(kPortableLoops)};
#ifdef __x86_64__
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX2" || capability == "AVX512") kernels.emplace_back(kAvx2Loops);
    if (capability == "AVX512") kernels.emplace_back(kAvx512Loops);
#endif
    return kernels;
  }();
  return usable;
}

}  // namespace fused_act::cpu
