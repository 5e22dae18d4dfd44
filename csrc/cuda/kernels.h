// The CUDA back end. Its caller has made the tensors' device current.
#pragma once

#include "../kernel/launch.h"

namespace fused_act::cuda {

const Kernels& kernels();

// False if the build's architectures leave this GPU out.
bool supports_current_device();

template <class T>
void run_elementwise(const Launch& launch, Stream stream);

}  // namespace fused_act::cuda
