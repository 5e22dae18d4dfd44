// Takes dropout's seed from a device's default generator.
#pragma once

#include <ATen/core/Tensor.h>

#include "../kernel/launch.h"

namespace fused_act {

struct DrawnSeed {
  Seed seed;
  at::Tensor memory;  // What `seed` points into, if that is not the generator's own.
};

// The device must be current.
DrawnSeed draw_seed(at::Device device);

// The same number in one int64, for plain ops.
at::Tensor draw_seed_tensor(at::Device device);

}  // namespace fused_act
