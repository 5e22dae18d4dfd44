#include "../normalization.h"
#include "kernels.h"
#include "softmax.cuh"

namespace fused_act::cuda {
namespace {

__global__ void __launch_bounds__(kThreads)
    prepare_norm_kernel(const __grid_constant__ NormLaunch launch) {
  const int64_t channel = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (channel < launch.channels) prepare_norm(launch, channel);
}

class CudaKernels final : public Kernels {
 public:
  Partials partials(const Launch& launch) const override {
    return tile_partials(launch.box, plan(launch).tiling);
  }

  void run(const Launch& launch, Queue queue) const override {
    visit_dtype(launch.dtype,
                [&](auto element) { run_elementwise<decltype(element)>(launch, queue); });
  }

  void run(const NormLaunch& launch, Queue queue) const override {
    start(prepare_norm_kernel, ceil_div<int64_t>(launch.channels, kThreads), kThreads, queue,
          launch);
  }

  int64_t workspace_bytes(const SoftmaxLaunch& launch) const override {
    const SoftmaxPlan planned = plan(launch);
    return planned.chunks == 1 ? 0
                               : planned.lines * planned.chunks * 2 * size_of(wide(launch.dtype));
  }

  void run(const SoftmaxLaunch& launch, Queue queue) const override {
    visit_dtype(launch.dtype, [&](auto element) { run_softmax<decltype(element)>(launch, queue); });
  }
};

}  // namespace

const Kernels& kernels() {
  static const CudaKernels instance;
  return instance;
}

bool supports_current_device() { return runs_on_current_device(prepare_norm_kernel); }

}  // namespace fused_act::cuda
