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
void add_up(const Launch& launch, const Tiling& tiling, const Slab& slab, const S* by_tile) {
  const Box& box = launch.box;
  const int64_t slots = channels_per_tile(box, tiling, slab.channels);
  c10::SmallBuffer<double, 1024> totals(slab.channels);
  for (int which = 0; which < launch.sum_count(); ++which) {
    std::fill(totals.begin(), totals.end(), 0.0);
    for (int64_t tile = 0; tile < tiling.tiles(); ++tile) {
      const S* sums = by_tile + (tile * launch.sum_count() + which) * slots;
      const int64_t column = tile % tiling.column_tiles * tiling.tile_columns;
      const int64_t first = column / box.inner % slab.channels;
      const int64_t before_wrap = std::min(slots, slab.channels - first);
      for (int64_t i = 0; i < before_wrap; ++i) totals[first + i] += sums[i];
      for (int64_t i = before_wrap; i < slots; ++i) totals[i - before_wrap] += sums[i];
    }
    S* const row =
        static_cast<S*>(launch.partials) + (which * box.samples + slab.sample) * box.channels;
    std::copy(totals.begin(), totals.end(), row + slab.first_channel);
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
  const int64_t slots = channels_per_tile(box, tiling, box.channels);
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
      const Slab whole = {sample, 0, channels};
      if (owns_channels) {
        const int64_t first = tile * tiling.tile_columns;
        runner.run(whole, tile, static_cast<S*>(launch.partials) + sample * channels + first,
                   std::min(slots, channels - first), launch.box.samples * channels);
      } else {
        runner.run(whole, tile, sums + task * sums_per_tile, slots, slots);
      }
    }
  });
  for (int64_t sample = 0; sums_per_tile > 0 && sample < box.samples; ++sample)
    add_up(launch, tiling, {sample, 0, box.channels}, sums + sample * tiles * sums_per_tile);
}

template <class T, class S>
void run_slab(const Launch& launch, const Slab& slab, const Loops& loops) {
  const Tiling tiling = plan_slab(launch, slab);
  const int64_t slots = channels_per_tile(launch.box, tiling, slab.channels);
  const int64_t sums_per_tile = launch.sum_count() * slots;
  c10::SmallBuffer<S, 1024> by_tile(tiling.tiles() * sums_per_tile);
  TileRunner<T, S> runner(launch, tiling, loops);
  for (int64_t tile = 0; tile < tiling.tiles(); ++tile)
    runner.run(slab, tile, by_tile.data() + tile * sums_per_tile, slots, slots);
  if (sums_per_tile > 0) add_up(launch, tiling, slab, by_tile.data());
}

// Calls `visit` with a value of the launch's element type, and one of its tables' type.
template <class Visit>
void visit_types(const Launch& launch, Visit visit) {
  visit_dtype(launch.dtype, [&](auto element) {
    if (launch.pass == Pass::kMoments) return visit(element, double());
    visit(element, Wide<decltype(element)>());
  });
}

void finish_channels(const ChannelLaunch& step, int64_t begin, int64_t end, const Loops& loops) {
  if (step.group == 0) return loops.finish_channels(step, begin, end);
  for (int64_t group = begin / step.group; group < end / step.group; ++group)
    finish_group(step, group);
}

}  // namespace

void CpuKernels::run(const Launch& launch, Stream) const {
  visit_types(launch, [&]<class T, class S>(T, S) { run_tiles<T, S>(launch, loops_); });
}

void CpuKernels::run(const ChannelLaunch& launch, Stream) const {
  const int64_t group = std::max<int64_t>(launch.group, 1);
  const int64_t grain = launch.group > 0 ? ceil_div<int64_t>(512, group) : 1024;
  parallel_for(launch.channels / group, grain, [&](int64_t begin, int64_t end) {
    finish_channels(launch, begin * group, end * group, loops_);
  });
}

bool CpuKernels::run_in_slabs(const Launch& summing, const ChannelLaunch& step,
                              const Launch& applying) const {
  const Box& box = summing.box;
  const auto channels_of = [&](const Launch& launch) {
    return channels_per_slab(launch.box, std::max<int64_t>(step.group, 1), at::get_num_threads());
  };
  const int64_t channels = channels_of(summing);
  if (channels == 0 || channels != channels_of(applying)) return false;
  const int64_t per_sample = ceil_div(box.channels, channels);
  const int64_t grain = std::max<int64_t>(1, kElementsPerThread * per_sample / box.size);
  parallel_for(box.samples * per_sample, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % per_sample * channels;
      const Slab slab = {task / per_sample, first, std::min(channels, box.channels - first)};
      const auto run_pass = [&](const Launch& launch) {
        visit_types(launch, [&]<class T, class S>(T, S) { run_slab<T, S>(launch, slab, loops_); });
      };
      const int64_t among_all = slab.sample * box.channels + first;
      run_pass(summing);
      finish_channels(step, among_all, among_all + slab.channels, loops_);
      run_pass(applying);
    }
  });
  return true;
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
