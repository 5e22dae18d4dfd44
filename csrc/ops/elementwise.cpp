#include "elementwise.h"

#include <ATen/MemoryOverlap.h>

#include "activation_gradient.h"
#include "masked_gradient.h"
#include "plain.h"
#include "seed.h"

namespace fused_act {
namespace {

// One split, whose backward is one `cat`. That of two slices would fill and add two whole tensors.
std::vector<at::Tensor> halves(const at::Tensor& whole, int64_t dim) {
  const int64_t length = whole.size(dim) / 2;
  return whole.split_with_sizes({length, length}, dim);
}

}  // namespace

Elementwise::Elementwise(const Kernels* kernels, const Formula& formula, const Inputs& inputs,
                         bool inplace, std::optional<int64_t> halves_dim)
    : kernels_(kernels),
      formula_(formula),
      halves_dim_(halves_dim),
      layout_(halves_dim ? halves(inputs[kMain].tensor_data(), *halves_dim)[1] : inputs[kMain]),
      skips_(inputs[kItsSkip].defined()),
      learns_two_tensors_(inputs[kItsB].defined() && !inputs[kItsB].is_same(inputs[kItsA])) {
  if (inputs[kItsBias].defined()) bias_type_ = inputs[kItsBias].scalar_type();
  const bool gated = halves_dim || inputs[kItsGate].defined();
  features_ = formula.saving(gated, skips_, inplace) | (gated ? kWithGate : 0) |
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
  const Box box = formula_.channel_dim < 0 ? layout_.box() : layout_.box(formula_.channel_dim);
  Launch launch = formula_.launch(layout_.dtype(), box);
  launch.features |= features;
  return launch;
}

// From the inputs or from what was saved, which have the same positions.
void Elementwise::read_operands(Call& call, const at::Tensor* operands) const {
  call.read(kInput, operands[kMain]);
  call.read(kResidual, operands[kItsResidual]);
  call.read(kGate, operands[kItsGate]);
  call.table(kBias, operands[kItsBias]);
  call.table(kLearnedA, operands[kItsA]);
  call.table(kLearnedB, operands[kItsB]);
}

Call Elementwise::forward_call(const Inputs& operands, Features features,
                               const at::Tensor& output) const {
  Call call(*kernels_, layout_, launch(features | (skips_ ? kWithSkip : 0)), Pass::kForward);
  read_operands(call, operands.data());
  call.read(kSkip, operands[kItsSkip]);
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
       source(formula.traits().learned > 0, operand, E::kItsA),
       source(formula.traits().learned > 1, operand, E::kItsB),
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

at::Tensor Elementwise::bias_gradient(const Call& call, const PartialSums& partial) const {
  if (partial.sums.shape.per_channel() == 1) return partial.memory;
  at::Tensor gradient = allocate(call.launch.box.channels, layout_.options().dtype(bias_type_));
  call.add_up(partial, per_channel(gradient));
  return gradient;
}

// A pass has two sums. Three gradients take a second one, which writes nothing else.
void Elementwise::sum_for_learned(Call& call, const std::array<bool, kInputs>& wants,
                                  Inputs& grads) const {
  const auto totals = [&] { return halves(call.added_up(call.run()).memory, 0); };
  if (learns_two_tensors_) call.launch.features |= kSumsApart;
  const std::vector<at::Tensor> sums = totals();
  grads[learns_two_tensors_ ? kItsB : kItsBias] = sums[0];
  grads[kItsA] = sums[1];
  if (!learns_two_tensors_ || !wants[kItsBias]) return;
  call.launch.features &= ~(kSumsApart | kWantInput | kWantGate);
  call.launch.operands[kOutput] = call.launch.operands[kGradGate] = {};
  grads[kItsBias] = totals()[0];
}

Elementwise::Inputs Elementwise::kernel_backward(const at::Tensor& grad, const Saved& saved,
                                                 const std::array<bool, kInputs>& wants) const {
  const KernelScope scope(layout_.options().device());

  const Saved operands = split(saved);
  Call call(*kernels_, layout_, launch(features_), Pass::kBackward);
  const bool only_adds = formula_.traits().shape == Shape::kLinear &&
                         !(call.launch.features & ~(kFromMasks | kWithBias | kWithResidual));

  const bool sums = wants[kItsBias] || wants[kItsA] || wants[kItsB];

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
                          (written[kItsGate].defined() ? kWantGate : 0) | (sums ? kWantSums : 0);
  if (call.launch.features & (kWantInput | kWantGate | kWantSums)) {
    read_operands(call, operands.data());
    call.read(kGrad, grad);
    call.mask(kPassed, saved[kItsPassed]);
    call.mask(kPositive, saved[kItsPositive]);
    call.write(kOutput, written[kMain]);
    call.write(kGradGate, written[kItsGate]);
    // Once the masks or the output are saved, the bias and the residual no longer matter.
    if (!saves_operands()) call.launch.features &= ~(kWithBias | kWithResidual);
    if (!(call.launch.features & (kWithBias | kWithLearned | kWantSums)))
      call.launch.box.channels = call.launch.box.inner = 1;
    if (sums && formula_.traits().learned) {
      sum_for_learned(call, wants, grads);
    } else {
      grads[kItsBias] = bias_gradient(call, call.run());
    }
  }
  if (wants[kItsResidual]) grads[kItsResidual] = grads[kMain];
  return only_wanted(std::move(grads), wants);
}

// The gradients of the activation's input and of the gate, then the terms of a's and of b's.
Tensors<4> Elementwise::recorded_gradients(const at::Tensor& grad, const Saved& saved,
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
  const bool has_double_backward =
      features_ & kFromOutput || !(launch(features_).features & ~kDoubleBackwardFeatures);
  if (!records || !has_double_backward || sums_unrounded) {
    const KernelDerivative alone(kernels_, formula_, features_);
    return plain::backward(formula_, features_, layout_, grad, operands, request.anchor, wants_gate,
                           records && !formula_.traits().learned ? &alone : nullptr,
                           request.wants[kItsA] || request.wants[kItsB]);
  }
  const auto derivative = [&](bool wanted, Features which) {
    return !wanted
               ? at::Tensor()
               : ActivationGradient::apply(kernels_, formula_, (features_ & kFromOutput) | which,
                                           layout_, {operands[kMain], operands[kItsGate], grad});
  };
  const auto& wants = request.wants;
  return {derivative(wants[kMain] || wants[kItsBias] || wants[kItsResidual], 0),
          derivative(wants_gate, kOfGate)};
}

Elementwise::Inputs Elementwise::recorded_backward(const at::Tensor& grad, const Saved& saved,
                                                   const Request<kInputs>& request) const {
  const auto [grad_sum, grad_gate, a_terms, b_terms] = recorded_gradients(grad, saved, request);
  if (halves_dim_) return {at::cat({grad_gate, grad_sum}, *halves_dim_)};
  Inputs grads = only_wanted<kInputs>({grad_sum, grad_sum, grad_gate, grad_sum, a_terms, b_terms},
                                      request.wants);
  at::DimVector others;
  for (int64_t dim = 0; dim < grad.dim(); ++dim) {
    if (dim != formula_.channel_dim) others.push_back(dim);
  }
  for (const size_t i : {kItsBias, kItsA, kItsB}) {
    if (grads[i].defined())
      grads[i] = (others.empty() ? grads[i] : grads[i].sum(others)).reshape(-1);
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
