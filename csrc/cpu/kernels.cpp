#include "kernels.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/util/SmallBuffer.h>

#include "../channels.h"
#include "tile.h"

namespace fused_act::cpu {
namespace {

// Less than this is not worth waking a thread for.
constexpr int64_t kElementsPerThread = 16384;

bool needs_buffers(const Launch& launch) {
  const auto repeated = [](const Operand& operand) { return operand.repeated; };
  return launch.pass == Pass::kMoments || launch.box.row != 0 ||
         launch.features & (kWithBias | kWithNorm | kWithDropout | kWantSums) ||
         std::any_of(launch.operands, launch.operands + kSlots, repeated);
}

Tiling plan(const Launch& launch) {
  if (!needs_buffers(launch)) return tile(launch.box, kElementsPerThread, kPack);
  const bool many_tables = launch.pass == Pass::kMoments || launch.features & kWithNorm;
  const int64_t columns = kBufferedColumns / (many_tables ? 2 : 1);
  Box box = launch.box;
  box.row = 0;  // A run finds its own gaps, so they need not break up the order of the tiles.
  Tiling tiling = tile(box, columns, narrowest_width(box, kPack) <= columns ? kPack : 8);
  // Taller tiles spread the cost of the tables; small tensors still need several tiles.
  const int64_t wanted = std::clamp<int64_t>(tiling.tiles() / 16, 8, 64);
  // Threads take equal numbers of tiles, so the last row of them must not be much shorter.
  const int64_t row_tiles = std::max<int64_t>(1, (tiling.rows + wanted / 2) / wanted);
  tiling.set_tile_rows(ceil_div(tiling.rows, row_tiles));
  return tiling;
}

// Adds the tiles' sums in a fixed order, so the result is the same with any number of threads.
template <class S>
void add_up(const Launch& launch, const Tiling& tiling, const S* by_tile) {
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
              static_cast<S*>(launch.partials) + which * box.channels);
  }
}

template <class T, class S>
void run_tiles(const Launch& launch, const Loops& loops) {
  const Tiling tiling = plan(launch);
  const int64_t sums_per_tile = launch.sum_count() * channels_per_tile(launch.box, tiling);
  c10::SmallBuffer<S, 1024> by_tile(tiling.tiles() * sums_per_tile);
  const int64_t grain = std::max<int64_t>(1, kElementsPerThread * tiling.tiles() / launch.box.size);
  at::parallel_for(0, tiling.tiles(), grain, [&](int64_t begin, int64_t end) {
    TileRunner<T, S> runner(launch, tiling, loops);
    for (int64_t tile = begin; tile < end; ++tile) {
      runner.run(tile, by_tile.data() + tile * sums_per_tile);
    }
  });
  if (sums_per_tile > 0) add_up(launch, tiling, by_tile.data());
}

}  // namespace

void CpuKernels::run(const Launch& launch, Queue) const {
  visit_dtype(launch.dtype, [&](auto element) {
    using T = decltype(element);
    if (launch.pass == Pass::kMoments) return run_tiles<T, double>(launch, loops_);
    run_tiles<T, Wide<T>>(launch, loops_);
  });
}

void CpuKernels::run(const ChannelLaunch& launch, Queue) const {
  at::parallel_for(0, launch.channels, 256, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      finish_channel(launch, channel, add_partials(launch, channel, 0, 1));
    }
  });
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
