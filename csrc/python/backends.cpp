#include "backends.h"

#include <c10/core/DeviceGuard.h>

#include <map>

#include "../cpu/kernels.h"
#include "../cuda/kernels.h"

namespace fused_act {
namespace {

const Kernels* substitute = nullptr;

const Kernels* cuda_kernels([[maybe_unused]] c10::Device device) {
#ifdef FA_WITH_CUDA
  static std::map<c10::DeviceIndex, bool> supported;
  auto found = supported.find(device.index());
  if (found == supported.end()) {
    const c10::DeviceGuard guard(device);
    found = supported.emplace(device.index(), cuda::supports_current_device()).first;
  }
  if (found->second) return &cuda::kernels();
#endif
  return nullptr;
}

const Kernels* cpp_kernels(c10::Device device) {
  if (device.is_cuda()) return cuda_kernels(device);
  if (!device.is_cpu()) return nullptr;
  return substitute ? substitute : &cpu::kernels();
}

}  // namespace

const Kernels* find_kernels(Backend backend, c10::Device device) {
  if (backend == Backend::kTorch) return nullptr;
  if (backend == Backend::kTriton) return triton_kernels(device);
  const Kernels* kernels = cpp_kernels(device);
  return kernels || backend == Backend::kCpp ? kernels : triton_kernels(device);
}

void substitute_cpu_kernels(const Kernels* kernels) { substitute = kernels; }

}  // namespace fused_act
