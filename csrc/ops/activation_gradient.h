// Backward through an activation and its gate, as a differentiable operation whose own backward is
// the pipeline's double backward. Higher derivatives run on plain ops.
#pragma once

#include "elementwise.h"
#include "plain.h"

namespace fused_act {

class ActivationGradient {
  friend class KernelDerivative;

 public:
  static constexpr auto kName = "FusedActDerivative";
  enum : size_t { kMain, kItsGate, kItsGrad, kInputs };
  static constexpr size_t kSaved = kInputs;
  using Inputs = Tensors<kInputs>;

  // `features` may have kFromOutput, where the main input is the output, and kOfGate.
  static at::Tensor apply(const Kernels* kernels, const Formula& formula, Features features,
                          const Layout& layout, const Inputs& inputs) {
    features |= inputs[kItsGate].defined() ? kWithGate : 0;
    return run_recorded(ActivationGradient(kernels, formula, features, layout), inputs);
  }

  at::Tensor forward(const Inputs& inputs, Inputs* saved, const at::Tensor&) const {
    if (saved) *saved = inputs;
    const bool of_gate = features_ & kOfGate;
    const KernelScope scope(layout_.options().device());
    at::Tensor output = layout_.empty();
    if (!kernels_) {
      const Elementwise::Saved operands = {inputs[kMain], {}, inputs[kItsGate]};
      return output.copy_(plain::backward(formula_, features_, layout_, inputs[kItsGrad], operands,
                                          {}, of_gate, nullptr)[of_gate]);
    }
    Call call = prepare(Pass::kBackward, inputs);
    call.launch.features = (call.launch.features & ~kOfGate) | (of_gate ? kWantGate : kWantInput);
    call.write(of_gate ? kGradGate : kOutput, output);
    call.run();
    return output;
  }

  Inputs backward(const at::Tensor& upstream, const Inputs& saved,
                  const Request<kInputs>& request) const {
    auto wants = request.wants;
    // The gradient of a gate that only multiplies does not depend on it.
    if (features_ & kOfGate && !formula_.sigmoid_gate) wants[kItsGate] = false;
    Inputs grads;
    if (!kernels_ || !kernels_can_differentiate(upstream, saved)) {
      return plain::double_backward(formula_, features_, upstream, saved, wants);
    }
    const KernelScope scope(layout_.options().device());
    Call call = prepare(Pass::kDoubleBackward, saved);
    call.read(kUpstream, upstream);
    const auto offer = [&](size_t input, Slot slot, Feature feature) {
      if (!wants[input]) return;
      call.write(slot, grads[input] = layout_.empty());
      call.launch.features |= feature;
    };
    offer(kMain, kOutput, kWantInput);
    offer(kItsGate, kGradGate, kWantGate);
    offer(kItsGrad, kGradGrad, kWantGrad);
    call.run();
    return grads;
  }

 private:
  ActivationGradient(const Kernels* kernels, const Formula& formula, Features features,
                     const Layout& layout)
      : kernels_(kernels), formula_(formula), features_(features), layout_(layout) {}

  Call prepare(Pass pass, const Inputs& inputs) const {
    Call call(*kernels_, layout_, formula_.launch(layout_.dtype(), layout_.box()), pass);
    call.launch.features |= features_;
    call.read(kInput, inputs[kMain]);
    call.read(kGate, inputs[kItsGate]);
    call.read(kGrad, inputs[kItsGrad]);
    return call;
  }

  const Kernels* kernels_;
  Formula formula_;
  Features features_;
  Layout layout_;
};

// For the plain ops: a chain's smooth activation, where they take its other steps themselves.
class KernelDerivative {
 public:
  KernelDerivative(const Kernels* kernels, const Formula& chain, Features features)
      : kernels_(kernels),
        formula_{static_cast<const BoundActivation&>(chain)},
        features_(features & kFromOutput) {}

  at::Tensor backward(const at::Tensor& grad, const at::Tensor& at) const {
    if (!kernels_can_read(grad, at))
      return plain::backward(formula_, features_, Layout(at), grad, Elementwise::Saved{at}, {},
                             false, nullptr)[0];
    return ActivationGradient::apply(kernels_, formula_, features_, Layout(at), {at, {}, grad});
  }

  // The gradients of `at` and of `grad`.
  std::pair<at::Tensor, at::Tensor> double_backward(const at::Tensor& upstream,
                                                    const at::Tensor& grad,
                                                    const at::Tensor& at) const {
    const auto grads = ActivationGradient(kernels_, formula_, features_, Layout(at))
                           .backward(upstream, {at, {}, grad}, {{true, false, true}, {}});
    return {grads[ActivationGradient::kMain], grads[ActivationGradient::kItsGrad]};
  }

 private:
  const Kernels* kernels_;
  Formula formula_;
  Features features_;
};

}  // namespace fused_act
