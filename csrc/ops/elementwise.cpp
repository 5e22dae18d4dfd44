#include "elementwise.h"

#include <ATen/MemoryOverlap.h>

#include "masked_gradient.h"
#include "plain.h"
#include "seed.h"
#include "slope_gradient.h"

namespace fused_act {
namespace {

// One split, whose backward is one `cat`. That of two slices would fill and add two whole tensors.
std::vector<at::Tensor> halves(const at::Tensor& whole, int64_t dim) {
  const int64_t length = whole.size(dim) / 2;
  return whole.split_with_sizes({length, length}, dim);
}

Features choose_saving(const Formula& formula, bool gated, bool skips, bool inplace) {
  if (formula.is_piecewise_linear() && !gated) return formula.saving_masks();
  const FromOutput rule = formula.traits().from_output;
  const bool invertible = rule == FromOutput::kAlways ||
                          (rule == FromOutput::kInPlaceIfPositiveA && inplace && formula.a > 0);
  const bool ends_with_activation = !gated && !skips && formula.gain == 1 && !formula.clamp;
  if (formula.dropout > 0) return kWithPassed;
  return invertible && ends_with_activation ? kFromOutput : 0;
}

}  // namespace

Elementwise::Elementwise(const Kernels* kernels, const Formula& formula, const Inputs& inputs,
                         bool inplace, std::optional<int64_t> halves_dim)
    : kernels_(kernels),
      formula_(formula),
      halves_dim_(halves_dim),
      layout_(halves_dim ? halves(inputs[kMain].tensor_data(), *halves_dim)[1] : inputs[kMain]),
      skips_(inputs[kItsSkip].defined()) {
  if (inputs[kItsBias].defined()) bias_type_ = inputs[kItsBias].scalar_type();
  const bool gated = halves_dim || inputs[kItsGate].defined();
  features_ = choose_saving(formula, gated, skips_, inplace) | (gated ? kWithGate : 0) |
              (inputs[kItsBias].defined() ? kWithBias : 0) |
              (inputs[kItsResidual].defined() ? kWithResidual : 0);
}

template <class Array>
Array Elementwise::split(Array tensors) const {
  if (!halves_dim_) return tensors;
  const std::vector<at::Tensor> parts = halves(tensors[kMain], *halves_dim_);
  tensors[kItsGate] = parts[0];
  tensors[kMain] = parts[1];
  return tensors;
}

Launch Elementwise::launch(Features features) const {
  const Box box = features_ & kWithBias ? layout_.box(formula_.bias_dim) : layout_.box();
  Launch launch = formula_.launch(layout_.dtype(), box);
  launch.features |= features;
  return launch;
}

Call Elementwise::forward_call(const Inputs& operands, Features features,
                               const at::Tensor& output) const {
  Call call(*kernels_, layout_, launch(features | (skips_ ? kWithSkip : 0)), Pass::kForward);
  call.read(kInput, operands[kMain]);
  call.read(kResidual, operands[kItsResidual]);
  call.read(kGate, operands[kItsGate]);
  call.read(kSkip, operands[kItsSkip]);
  call.bias(operands[kItsBias]);
  call.write(kOutput, output);
  return call;
}

at::Tensor Elementwise::forward(const Inputs& inputs, Saved* saved, const at::Tensor& into) const {
  const KernelScope scope(layout_.options().device());
  const Features features = saved ? features_ : features_ & ~kSavingFeatures;
  const Inputs operands = split(inputs);
  at::Tensor output = into.defined() ? into : layout_.empty();
  Tensors<kMasks> masks;
  if (features & kWithPassed) masks[kPassed] = layout_.empty_mask();
  if (features & kWithPositive) masks[kPositive] = layout_.empty_mask();

  if (kernels_) {
    Call call = forward_call(operands, features, output);
    for (const Mask mask : {kPassed, kPositive}) call.mask(mask, masks[mask]);
    DrawnSeed drawn;
    if (formula_.dropout > 0 && formula_.dropout < 1 && layout_.size() > 0) {
      drawn = draw_seed(layout_.options().device());
    }
    call.launch.seed = drawn.seed;
    call.run();
  } else {
    plain::forward(formula_, features, operands, output, masks);
  }

  if (saved) {
    if (saves_operands()) std::copy_n(inputs.begin(), kItsSkip, saved->begin());
    if (features & kFromOutput) (*saved)[kMain] = output;
    std::move(masks.begin(), masks.end(), saved->begin() + kItsPassed);
  }
  return output;
}

std::optional<Replay> replay_of(const Elementwise& operation) {
  using E = Elementwise;
  using Source = Replay::Source;
  const Formula& formula = operation.formula_;
  const Features features = operation.features_;
  const bool drops = formula.dropout > 0;
  // The mask may also clear what the activation or the clamp cut off, which is not always 0.
  const Shape shape = formula.traits().shape;
  const bool clears_only_zeros =
      !formula.clamp && (shape == Shape::kLinear || shape == Shape::kLeaky || formula.is_relu());
  if (!operation.kernels_ || (drops && features & kFromMasks && !clears_only_zeros))
    return std::nullopt;

  const Source::Kind operand = operation.saves_operands() ? Source::kSaved : Source::kEdge;
  const auto source = [](bool is_present, Source::Kind kind, size_t position) {
    return Source{is_present ? kind : Source::kAbsent, position};
  };
  const auto run = [operation, drops](const std::vector<at::Tensor>& tensors) {
    const KernelScope scope(operation.layout_.options().device());
    E::Inputs inputs;
    std::copy_n(tensors.begin(), E::kInputs, inputs.begin());
    const Features wanted = (operation.features_ & ~kSavingFeatures) | (drops ? kKeptFromMask : 0);
    at::Tensor output = operation.layout_.empty();
    Call call = operation.forward_call(operation.split(inputs), wanted, output);
    call.mask(kPassed, tensors.back());
    call.run();
    return output;
  };
  return Replay{
      {source(true, operand, E::kMain), source(features & kWithBias, operand, E::kItsBias),
       source(features & kWithGate && !operation.halves_dim_, operand, E::kItsGate),
       source(features & kWithResidual, operand, E::kItsResidual),
       source(operation.skips_, Source::kEdge, E::kItsSkip),
       source(drops, Source::kSaved, E::kItsPassed)},
      run};
}

std::optional<MaskReplay> mask_replay_of(const Elementwise& operation) {
  if (operation.skips_) return std::nullopt;
  return mask_replay(operation.kernels_, operation.formula_, operation.features_,
                     Elementwise::kItsPassed);
}

Elementwise::Inputs Elementwise::backward(const at::Tensor& grad, const Saved& saved,
                                          const Request<kInputs>& request) const {
  const bool on_kernels = kernels_ && kernels_can_differentiate(grad, saved);
  Inputs grads = on_kernels ? kernel_backward(grad, saved, request.wants)
                            : recorded_backward(grad, saved, request);
  if (request.wants[kItsSkip]) grads[kItsSkip] = grad;
  return grads;
}

at::Tensor Elementwise::bias_gradient(const PartialSums& partial) const {
  if (partial.sums.shape.per_channel() == 1) return partial.memory;
  ChannelLaunch launch;
  launch.channels = layout_.sizes()[formula_.bias_dim];
  launch.sums = partial.sums;
  at::Tensor gradient = allocate(launch.channels, layout_.options().dtype(bias_type_));
  launch.grad_bias = per_channel(gradient);
  kernels_->run(launch, current_queue(gradient.device()));
  return gradient;
}

Elementwise::Inputs Elementwise::kernel_backward(const at::Tensor& grad, const Saved& saved,
                                                 const std::array<bool, kInputs>& wants) const {
  const KernelScope scope(layout_.options().device());

  const Saved operands = split(saved);
  Call call(*kernels_, layout_, launch(features_), Pass::kBackward);
  const bool only_adds = formula_.traits().shape == Shape::kLinear &&
                         !(call.launch.features & ~(kFromMasks | kWithBias | kWithResidual));

  Inputs grads, written;
  if (halves_dim_) {
    grads[kMain] = Layout(saved[kMain]).empty();
    written = split(grads);
  } else {
    if (!only_adds && (wants[kMain] || wants[kItsResidual])) written[kMain] = layout_.empty();
    if (wants[kItsGate]) written[kItsGate] = layout_.empty();
    grads = written;
    if (only_adds) grads[kMain] = grad;
  }
  call.launch.features |= (written[kMain].defined() ? kWantInput : 0) |
                          (written[kItsGate].defined() ? kWantGate : 0) |
                          (wants[kItsBias] ? kWantSums : 0);
  if (call.launch.features & (kWantInput | kWantGate | kWantSums)) {
    call.read(kInput, operands[kMain]);
    call.read(kResidual, operands[kItsResidual]);
    call.read(kGate, operands[kItsGate]);
    call.read(kGrad, grad);
    call.bias(operands[kItsBias]);
    call.mask(kPassed, saved[kItsPassed]);
    call.mask(kPositive, saved[kItsPositive]);
    call.write(kOutput, written[kMain]);
    call.write(kGradGate, written[kItsGate]);
    // Once the masks or the output are saved, the bias and the residual no longer matter.
    if (!saves_operands()) call.launch.features &= ~(kWithBias | kWithResidual);
    if (!(call.launch.features & (kWithBias | kWantSums)))
      call.launch.box.channels = call.launch.box.inner = 1;
    grads[kItsBias] = bias_gradient(call.run());
  }
  if (wants[kItsResidual]) grads[kItsResidual] = grads[kMain];
  if (!wants[kMain]) grads[kMain].reset();
  return grads;
}

// The gradients of the activation's input and of the gate.
Tensors<2> Elementwise::recorded_slopes(const at::Tensor& grad, const Saved& saved,
                                        const Request<kInputs>& request) const {
  const bool records = kernels_can_record(grad, saved);
  const bool sums_unrounded = request.wants[kItsBias] && wide(layout_.dtype()) != layout_.dtype();
  const bool has_masks = features_ & kFromMasks && features_ & (kWithPassed | kWithPositive);
  if (records && has_masks && !sums_unrounded)
    return {MaskedGradient::apply(*this, grad, saved, request.anchor)};
  // The saved tensors' history must extend to their halves, even if no graph is being recorded.
  const Saved operands = [&] {
    const at::AutoGradMode record(true);
    return split(saved);
  }();
  const bool wants_gate = halves_dim_ || request.wants[kItsGate];
  const bool has_second_pass =
      features_ & kFromOutput || !(launch(features_).features & ~kSecondFeatures);
  if (!records || !has_second_pass || sums_unrounded) {
    const KernelSlope alone(kernels_, formula_, features_);
    return plain::backward(formula_, features_, layout_, grad, operands, request.anchor, wants_gate,
                           records ? &alone : nullptr);
  }
  const auto slope = [&](bool wanted, Features which) {
    return !wanted ? at::Tensor()
                   : SlopeGradient::apply(kernels_, formula_, (features_ & kFromOutput) | which,
                                          layout_, {operands[kMain], operands[kItsGate], grad});
  };
  const auto& wants = request.wants;
  return {slope(wants[kMain] || wants[kItsBias] || wants[kItsResidual], 0),
          slope(wants_gate, kOfGate)};
}

Elementwise::Inputs Elementwise::recorded_backward(const at::Tensor& grad, const Saved& saved,
                                                   const Request<kInputs>& request) const {
  const auto [grad_sum, grad_gate] = recorded_slopes(grad, saved, request);
  if (halves_dim_) return {at::cat({grad_gate, grad_sum}, *halves_dim_)};
  Inputs grads = {grad_sum, at::Tensor(), grad_gate, grad_sum};
  if (request.wants[kItsBias]) {
    at::DimVector others;
    for (int64_t dim = 0; dim < grad.dim(); ++dim) {
      if (dim != formula_.bias_dim) others.push_back(dim);
    }
    grads[kItsBias] = others.empty() ? grad_sum : grad_sum.sum(others);
  }
  for (size_t i = 0; i < kInputs; ++i) {
    if (!request.wants[i]) grads[i].reset();
  }
  return grads;
}

at::Tensor apply_to_halves(const Kernels* kernels, const Formula& formula, const at::Tensor& input,
                           int64_t dim) {
  // One copy of the whole, where forward and backward would each copy both halves.
  const auto is_out_of_reach = [&] {
    const at::Tensor one = halves(input.tensor_data(), dim)[0];
    const Layout layout(one);
    const bool gathered = kernels && kernels->gathers() && layout.strides_to_gather(one);
    return !layout.is_dense(one) && !layout.rows(one) && !gathered;
  };
  const bool copies = !input.is_non_overlapping_and_dense() && is_out_of_reach();
  const Elementwise::Inputs inputs = {copies ? input.clone() : input};
  return run_recorded(Elementwise(kernels, formula, inputs, false, dim), inputs);
}

at::Tensor apply_in_place(const Kernels* kernels, const Formula& formula,
                          Elementwise::Inputs inputs) {
  const at::Tensor target = inputs[Elementwise::kMain];
  const bool differentiated = needs_grad(inputs);
  torch::autograd::check_inplace(target, differentiated);
  at::assert_no_internal_overlap(target);
  TORCH_CHECK(!target._is_zerotensor(), "ZeroTensors are immutable");
  Elementwise operation(kernels, formula, inputs, /*inplace=*/true);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool overwritten_too_soon = i == Elementwise::kMain
                                          ? differentiated && operation.saves_operands()
                                          : inputs[i].defined() && inputs[i].is_alias_of(target);
    if (overwritten_too_soon) inputs[i] = inputs[i].clone();
  }
  return run_recorded(std::move(operation), inputs, target);
}

}  // namespace fused_act
