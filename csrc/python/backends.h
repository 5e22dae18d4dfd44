// Which kernels serve a device. All of these need the GIL.
#pragma once

#include <c10/core/Device.h>

#include "../kernel/launch.h"

namespace fused_act {

// In the order of fused_act._core.backends.NAMES.
enum class Backend { kAuto, kCpp, kTriton, kTorch };

// Null if there are none.
const Kernels* find_kernels(Backend backend, c10::Device device);
const Kernels* triton_kernels(c10::Device device);
bool is_triton(const Kernels* kernels);

// Has other kernels serve CPU tensors, or with null the usual ones again. The tests run each
// instruction set this way, and the CUDA sources compiled for the host.
void substitute_cpu_kernels(const Kernels* kernels);

}  // namespace fused_act
