#include "seed.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/DeviceGuard.h>

#ifdef FA_TORCH_HAS_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

#include "layout.h"

namespace fused_act {

DrawnSeed draw_seed(at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  if (device.is_cpu()) {
    const std::lock_guard<std::mutex> lock(generator.mutex());
    return {{generator.get<at::CPUGeneratorImpl>()->random64()}};
  }
#ifdef FA_TORCH_HAS_CUDA
  const std::lock_guard<std::mutex> lock(generator.mutex());
  // 4 is the least that an offset can advance by.
  const at::PhiloxCudaState state = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(4);
  if (!state.captured_) return {{state.seed_.val + state.offset_.val * Seed::kOffsetWeight}};
  return {{state.offset_intragraph_ * Seed::kOffsetWeight, state.seed_.ptr, state.offset_.ptr}};
#else
  // On ROCm, which this file is not built against, that takes a launch.
  const at::Tensor drawn = allocate(2, at::device(device).dtype(at::kLong)).random_();
  return {{0, drawn.const_data_ptr<int64_t>(), drawn.const_data_ptr<int64_t>() + 1}, drawn};
#endif
}

at::Tensor draw_seed_tensor(at::Device device) {
  const c10::DeviceGuard guard(device);
  const auto [seed, memory] = draw_seed(device);
  const at::TensorOptions options = at::device(device).dtype(at::kLong);
  if (!seed.generator_seed) return at::full({1}, int64_t(seed.value), options);
  const auto at_address = [&](const int64_t* address) {
    return at::from_blob(const_cast<int64_t*>(address), {1}, options);
  };
  return at_address(seed.generator_offset)
      .mul(int64_t(Seed::kOffsetWeight))
      .add(at_address(seed.generator_seed))
      .add(int64_t(seed.value));
}

}  // namespace fused_act
