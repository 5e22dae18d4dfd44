// Batch or group norm, a residual and an activation as one differentiable operation.
#pragma once

#include "formula.h"
#include "layout.h"
#include "node.h"

namespace fused_act {

struct NormSettings {
  bool training;
  double momentum;
  double eps;
  int64_t groups = 0;  // For group norm, which is always in training and takes no residual.
};

// `running_mean` and `running_var` may be undefined in training. Without `kernels`, plain ops
// compute and save the same things.
at::Tensor norm_act(const Kernels* kernels, const Formula& formula, NormSettings settings,
                    const at::Tensor& input, const at::Tensor& running_mean,
                    const at::Tensor& running_var, const at::Tensor& weight, const at::Tensor& bias,
                    const at::Tensor& residual);

}  // namespace fused_act
