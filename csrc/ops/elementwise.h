// The elementwise formula as a differentiable operation: what it saves, and how it is launched.
#pragma once

#include "call.h"
#include "formula.h"
#include "node.h"

namespace fused_act {

class Elementwise {
 public:
  static constexpr auto kName = "FusedAct";
  // What is saved has the inputs' positions, up to the skip, and then the masks. The output stands
  // at kMain.
  enum : size_t { kMain, kItsBias, kItsGate, kItsResidual, kItsA, kItsB, kItsSkip, kInputs };
  enum : size_t { kItsPassed = kItsSkip, kItsPositive, kSaved };
  using Inputs = Tensors<kInputs>;
  using Saved = Tensors<kSaved>;

  // Without `kernels`, plain ops compute and save the same things. With `halves_dim`, the main
  // input holds the gate and then the activation's input along that dimension.
  Elementwise(const Kernels* kernels, const Formula& formula, const Inputs& inputs,
              bool inplace = false, std::optional<int64_t> halves_dim = {});

  at::Tensor forward(const Inputs& inputs, Saved* saved, const at::Tensor& into) const;
  Inputs backward(const at::Tensor& grad, const Saved& saved,
                  const Request<kInputs>& request) const;

  Inputs kernel_backward(const at::Tensor& grad, const Saved& saved,
                         const std::array<bool, kInputs>& wants) const;

  bool saves_operands() const { return !(features_ & (kFromMasks | kFromOutput)); }

  friend std::optional<Replay> replay_of(const Elementwise& operation);
  friend std::optional<MaskReplay> mask_replay_of(const Elementwise& operation);

 private:
  template <class Array>
  Array split(Array tensors) const;
  Launch launch(Features features) const;
  Call forward_call(const Inputs& operands, Features features, const at::Tensor& output) const;
  void read_operands(Call& call, const at::Tensor* operands) const;
  at::Tensor bias_gradient(const Call& call, const PartialSums& partial) const;
  void sum_for_learned(Call& call, const std::array<bool, kInputs>& wants, Inputs& grads) const;
  Inputs recorded_backward(const at::Tensor& grad, const Saved& saved,
                           const Request<kInputs>& request) const;
  Tensors<4> recorded_gradients(const at::Tensor& grad, const Saved& saved,
                                const Request<kInputs>& request) const;

  const Kernels* kernels_;
  Formula formula_;
  std::optional<int64_t> halves_dim_;
  Layout layout_;
  Features features_;  // Without kWithSkip, which is of no concern to backward.
  bool skips_;
  bool learns_two_tensors_;
  at::ScalarType bias_type_ = at::ScalarType::Undefined;
};

// The first half along `dim`, times the activation of the second.
at::Tensor apply_to_halves(const Kernels* kernels, const Formula& formula, const at::Tensor& input,
                           int64_t dim);

// Checks an in-place write before making it, and protects what it would destroy.
at::Tensor apply_in_place(const Kernels* kernels, const Formula& formula,
                          Elementwise::Inputs inputs);

}  // namespace fused_act
