#include "../kernel/groups.h"
#include "kernels.h"
#include "softmax.cuh"

namespace fused_act::cuda {
namespace {

// Adds every `stride`th of the channel's partial sums, from `first` on.
template <class S>
FA_DEVICE void add_partials(double (&totals)[2], const ChannelLaunch& launch, int64_t channel,
                            int first, int stride) {
  const Sums& sums = launch.sums;
  const int pieces = int(sums.shape.pieces), count = int(sums.shape.per_channel());
  const int64_t in_sample = channel < sums.channels ? channel : channel % sums.channels;
  const S* partials = static_cast<const S*>(sums.data) + (channel - in_sample) * count;
  const S* second_partials = partials + count * launch.channels;
  for (int i = first; i < count; i += stride) {
    const int64_t at = (i / pieces * sums.channels + in_sample) * pieces + i % pieces;
    totals[0] += partials[at];
    if (sums.count == 2) totals[1] += second_partials[at];
  }
}

struct ChannelArguments {
  ChannelLaunch launch;
  int channel_bits;
};

// The low bits of the thread index choose a channel, and the threads that share one take turns.
__global__ void __launch_bounds__(kThreads, 4)
    channels_kernel(const __grid_constant__ ChannelArguments arguments) {
  const auto& [launch, channel_bits] = arguments;
  const int64_t channel = (int64_t(blockIdx.x) << channel_bits) + threadIdx.x % (1 << channel_bits);
  const int turn = threadIdx.x >> channel_bits, turns = kThreads >> channel_bits;
  double totals[2] = {};
  if (channel < launch.channels && launch.sums.data) {
    if (launch.sums.dtype == DType::kFloat64) {
      add_partials<double>(totals, launch, channel, turn, turns);
    } else {
      add_partials<float>(totals, launch, channel, turn, turns);
    }
  }
  all_reduce<kThreads>(totals, channel_bits, kThreadBits, Add());
  if (channel < launch.channels && turn == 0)
    finish(launch, OneChannel{channel}, totals[0], totals[1]);
}

// One thread for each group, and one warp for each block, to spread the few that there are.
__global__ void __launch_bounds__(32) groups_kernel(const __grid_constant__ ChannelLaunch launch) {
  const int64_t group = int64_t(blockIdx.x) * 32 + threadIdx.x;
  if (group * launch.group < launch.channels) finish_group(launch, group);
}

class CudaKernels final : public Kernels {
 public:
  bool widens_softmax() const override { return true; }

  Partials partials(const Launch& launch) const override {
    return tile_partials(launch.box, tile_for_gpu(launch, cut_for(launch)));
  }

  void run(const Launch& launch, Stream stream) const override {
    visit_dtype(launch.dtype,
                [&](auto element) { run_elementwise<decltype(element)>(launch, stream); });
  }

  void run(const ChannelLaunch& launch, Stream stream) const override {
    if (launch.group > 0)
      return start(groups_kernel, ceil_div(launch.channels, 32 * launch.group), 32, stream, launch);
    // Each thread adds up about two partial sums.
    const int bits = std::max(0, kThreadBits - ceil_log2(launch.sums.shape.per_channel() / 2));
    start(channels_kernel, ceil_div<int64_t>(launch.channels, 1 << bits), kThreads, stream,
          {launch, bits});
  }

  int64_t workspace_bytes(const SoftmaxLaunch& launch) const override {
    const SoftmaxPlan planned = plan(launch);
    const int64_t shares = planned.shares.value;
    return shares == 1 ? 0 : planned.lines * shares * 2 * size_of(wide(launch.dtype));
  }

  void run(const SoftmaxLaunch& launch, Stream stream) const override {
    visit_dtype(launch.input_dtype,
                [&](auto element) { run_softmax<decltype(element)>(launch, stream); });
  }
};

}  // namespace

const Kernels& kernels() {
  static const CudaKernels instance;
  return instance;
}

bool supports_current_device() { return runs_on_current_device(channels_kernel); }

}  // namespace fused_act::cuda
