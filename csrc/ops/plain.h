// The kernels' work in plain torch ops, from and to the same saved state: see
// fused_act/_torch/plain.py.
#pragma once

#include <functional>

#include "norm.h"

namespace fused_act {
class KernelDerivative;
}

namespace fused_act::plain {

// The lists of tensors are in the order that the operations define. `derivative` may be null.

void forward(const Formula& formula, Features features, at::TensorList inputs,
             const at::Tensor& output, at::TensorList masks);

// The gradients of the activation's input and of the gate, then the terms of a's and of b's, all
// not yet rounded.
Tensors<4> backward(const Formula& formula, Features features, const Layout& layout,
                    const at::Tensor& grad, at::TensorList saved, const Edge& anchor,
                    bool wants_gate, const KernelDerivative* derivative,
                    bool wants_learned = false);

Tensors<3> double_backward(const Formula& formula, Features features, const at::Tensor& upstream,
                           at::TensorList saved, std::array<bool, 3> wants);

void norm_forward(const Formula& formula, Features features, NormSettings settings,
                  at::TensorList inputs, at::TensorList running, const at::Tensor& output,
                  const at::Tensor& statistics, at::TensorList masks);

Tensors<4> norm_backward(const Formula& formula, Features features, NormSettings settings,
                         const Layout& layout, const at::Tensor& grad, at::TensorList saved,
                         const Edge& anchor, const KernelDerivative* derivative);

Tensors<4> recorded_norm_backward(const Formula& formula, Features features, NormSettings settings,
                                  const Layout& layout, const at::Tensor& grad,
                                  at::TensorList saved, const KernelDerivative* derivative,
                                  const std::function<Tensors<4>()>& unrecorded);

}  // namespace fused_act::plain
