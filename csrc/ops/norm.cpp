#include "norm.h"

#include "activation_gradient.h"
#include "call.h"
#include "plain.h"

namespace fused_act {
namespace {

at::Tensor materialized_if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? materialized(tensor) : tensor;
}

// Group norm has statistics for each channel of each sample. If the channels are outermost in a
// sample, those are the planes of one box.
Box box_for(const Layout& layout, NormSettings settings) {
  const Box box = layout.box(1);
  if (settings.groups == 0) return box;
  const int64_t samples = layout.sizes()[0], channels = samples * box.channels;
  const int64_t plane = box.size / channels;
  if (box.channels == 1 || box.inner == plane || plane == 1) return {box.size, channels, plane};
  return {box.size / samples, box.channels, box.inner, 0, samples};
}

class NormAct {
 public:
  static constexpr auto kName = "FusedNormAct";
  enum : size_t { kMain, kItsWeight, kItsBias, kItsResidual, kInputs };
  enum : size_t { kItsPassed = kInputs, kItsPositive, kItsStatistics, kSaved };
  using Inputs = Tensors<kInputs>;
  using Saved = Tensors<kSaved>;

  NormAct(const Kernels* kernels, const Formula& formula, NormSettings settings,
          const Inputs& inputs, Tensors<2> running)
      : kernels_(kernels),
        formula_(formula),
        settings_(settings),
        running_(std::move(running)),
        layout_(inputs[kMain]),
        box_(box_for(layout_, settings)),
        channels_(box_.samples * box_.channels) {
    // The input is saved in any case, so masks only pay where they spare saving a residual.
    if (inputs[kItsResidual].defined()) {
      features_ |= kWithResidual | (formula.is_piecewise_linear() ? formula.saving_masks() : 0);
    }
  }

  at::Tensor forward(const Inputs& inputs, Saved* saved, const at::Tensor&) const {
    const KernelScope scope(layout_.options().device());
    const Features features = saved ? features_ : features_ & ~kSavingFeatures;
    at::Tensor output = layout_.empty();
    const at::Tensor statistics = empty_table(kStatistics);
    Tensors<kMasks> masks;
    if (features & kWithPassed) masks[kPassed] = layout_.empty_mask();
    if (features & kWithPositive) masks[kPositive] = layout_.empty_mask();

    if (kernels_) {
      const at::Tensor input = layout_.densified(materialized(inputs[kMain]));
      Call call = forward_call(features, statistics, input, inputs[kItsResidual], output);
      for (const Mask mask : {kPassed, kPositive}) call.mask(mask, masks[mask]);
      run_after_statistics(call, input, inputs, statistics);
    } else {
      plain::norm_forward(formula_, features, settings_, inputs, running_, output, statistics,
                          masks);
    }

    if (saved) {
      *saved = {inputs[kMain],    inputs[kItsWeight],
                inputs[kItsBias], features & kFromMasks ? at::Tensor() : inputs[kItsResidual],
                masks[kPassed],   masks[kPositive],
                statistics};
    }
    return output;
  }

  Inputs backward(const at::Tensor& grad, const Saved& saved,
                  const Request<kInputs>& request) const {
    if (!kernels_ || !kernels_can_differentiate(grad, saved))
      return recorded_backward(grad, saved, request);
    const auto& wants = request.wants;
    const KernelScope scope(layout_.options().device());
    const at::Tensor statistics = conformed_statistics(saved[kItsStatistics]);
    Inputs grads;
    for (const size_t i : {kMain, kItsResidual}) {
      if (wants[i]) grads[i] = layout_.empty();
    }
    const at::Tensor input = addressable(saved[kMain]), upstream = addressable(grad);
    const auto backward_call = [&](Features wanted, const at::Tensor& grad_z) {
      const Features unneeded = features_ & kFromMasks ? kWithResidual : 0;
      Call call = prepare(formula_, Pass::kBackward, (features_ & ~unneeded) | wanted, statistics);
      call.read(kInput, input);
      call.read(kResidual, saved[kItsResidual]);
      call.read(kGrad, upstream);
      call.mask(kPassed, saved[kItsPassed]);
      call.mask(kPositive, saved[kItsPositive]);
      if (wanted & kWantInput) call.write(kOutput, grads[kMain]);
      call.write(kGradResidual, grad_z);
      call.launch.features |= grad_z.defined() ? kWantResidual : 0;
      return call;
    };

    // In training the input's gradient depends on the sums, and so takes two passes.
    const bool two_passes = settings_.training && wants[kMain];
    const bool sums_wanted = two_passes || wants[kItsWeight] || wants[kItsBias];
    // A CPU stores a smooth activation's gradient sooner than it finds it twice. In 16 bits that
    // would round it.
    const bool stores_grad_z = two_passes && layout_.options().device().is_cpu() &&
                               !formula_.is_piecewise_linear() && size_of(layout_.dtype()) > 2;
    const at::Tensor& grad_z = grads[stores_grad_z && !wants[kItsResidual] ? kMain : kItsResidual];
    Call first = backward_call(
        (sums_wanted ? kWantSums : 0) | (wants[kMain] && !two_passes ? kWantInput : 0), grad_z);
    if (!sums_wanted) {
      first.run();
      return grads;
    }
    const auto from_grad_z = [&] {
      Call call = prepare(Formula(), Pass::kBackward, kWithNorm | kWantInput | kThroughStatistics,
                          statistics);
      call.read(kInput, input);
      call.read(kGrad, grad_z);  // Not yet written. It is dense, so this takes no copy.
      call.write(kOutput, grads[kMain]);
      return call;
    };
    std::optional<Call> second;
    if (two_passes)
      second.emplace(stores_grad_z ? from_grad_z()
                                   : backward_call(kWantInput | kThroughStatistics, {}));
    run_backward(first, second ? &*second : nullptr, statistics, saved, wants, grads);
    return grads;
  }

  friend std::optional<Replay> replay_of(const NormAct& operation) {
    using Source = Replay::Source;
    if (!operation.kernels_) return std::nullopt;
    const Features features = operation.features_;
    const Source::Kind residual = !(features & kWithResidual) ? Source::kAbsent
                                  : features & kFromMasks     ? Source::kEdge
                                                              : Source::kSaved;
    const auto run = [operation](const std::vector<at::Tensor>& tensors) {
      const KernelScope scope(operation.layout_.options().device());
      const at::Tensor statistics = operation.conformed_statistics(tensors[1]);
      at::Tensor output = operation.layout_.empty();
      const Features wanted = operation.features_ & ~kSavingFeatures;
      operation.forward_call(wanted, statistics, tensors[0], tensors[2], output).run();
      return output;
    };
    return Replay{
        {{Source::kSaved, kMain}, {Source::kSaved, kItsStatistics}, {residual, kItsResidual}}, run};
  }

  friend std::optional<MaskReplay> mask_replay_of(const NormAct& operation) {
    return mask_replay(operation.kernels_, operation.formula_, operation.features_, kItsPassed);
  }

 private:
  Call forward_call(Features features, const at::Tensor& statistics, const at::Tensor& input,
                    const at::Tensor& residual, const at::Tensor& output) const {
    Call call = prepare(formula_, Pass::kForward, features, statistics);
    call.read(kInput, addressable(input));
    call.read(kResidual, residual);
    call.write(kOutput, output);
    return call;
  }

  // Samples have to be dense.
  at::Tensor addressable(const at::Tensor& tensor) const {
    const bool fits = settings_.groups == 0 || tensor.sizes() != layout_.sizes();
    return fits ? tensor : layout_.densified(materialized(tensor));
  }

  // The first pass's sums give the parameters' gradients, and the second pass's tables.
  void run_backward(Call& first, Call* second, const at::Tensor& statistics, const Saved& saved,
                    const std::array<bool, kInputs>& wants, Inputs& grads) const {
    const bool by_group = settings_.groups > 0;
    const at::Tensor tables = empty_table(by_group ? 4 : 2);
    ChannelLaunch norm = norm_launch(ChannelStep::kNormBackward, statistics);
    norm.grad_linear = per_channel(tables, channels_, 0);
    norm.grad_constant = per_channel(tables, channels_, 1);
    const auto place = [&](size_t input, int64_t row) {
      if (by_group) return per_channel(tables, channels_, row);
      if (wants[input]) grads[input] = allocate(channels_, saved[input].options());
      return per_channel(grads[input]);
    };
    norm.grad_weight = place(kItsWeight, 2);
    norm.grad_bias = place(kItsBias, 3);
    if (second) {
      second->launch.tables[kGradLinear] = norm.grad_linear;
      second->launch.tables[kGradConstant] = norm.grad_constant;
    }
    first.run_then(norm, second);
    if (by_group && (wants[kItsWeight] || wants[kItsBias])) {
      const at::Tensor sums = tables.view({4, -1, norm.parameters}).narrow(0, 2, 2).sum(1);
      if (wants[kItsWeight]) grads[kItsWeight] = sums[0];
      if (wants[kItsBias]) grads[kItsBias] = sums[1];
    }
  }

  // What comes back from saved-tensor hooks need not be what was saved.
  at::Tensor conformed_statistics(const at::Tensor& saved) const {
    TORCH_CHECK(saved.numel() == kStatistics * channels_, "the saved statistics changed size");
    return saved.to(table_options()).contiguous();
  }

  Inputs recorded_backward(const at::Tensor& grad, const Saved& saved,
                           const Request<kInputs>& request) const {
    const KernelDerivative derivative(kernels_, formula_, features_);
    const bool records = kernels_can_record(grad, saved);
    if (records && settings_.training && settings_.groups == 0 && request.wants[kMain] &&
        layout_.size() > 0) {
      return plain::recorded_norm_backward(formula_, features_, settings_, layout_, grad, saved,
                                           &derivative,
                                           [&] { return backward(grad, saved, request); });
    }
    return only_wanted(plain::norm_backward(formula_, features_, settings_, layout_, grad, saved,
                                            request.anchor, records ? &derivative : nullptr),
                       request.wants);
  }

  at::TensorOptions table_options() const {
    return layout_.options().dtype(torch_dtype(wide(layout_.dtype())));
  }
  at::Tensor empty_table(int64_t rows) const { return allocate(rows * channels_, table_options()); }

  Call prepare(const Formula& formula, Pass pass, Features features,
               const at::Tensor& statistics) const {
    Call call(*kernels_, layout_, formula.launch(layout_.dtype(), box_), pass);
    call.launch.features = features;
    call.launch.tables[kCenter] = per_channel(statistics, channels_, kMean);
    call.launch.tables[kScale] = per_channel(statistics, channels_, kNormScale);
    call.launch.tables[kBias] = per_channel(statistics, channels_, kNormShift);
    return call;
  }

  ChannelLaunch norm_launch(ChannelStep step, const at::Tensor& statistics) const {
    ChannelLaunch norm;
    norm.step = step;
    norm.channels = channels_;
    if (settings_.groups > 0) {
      norm.parameters = layout_.sizes()[1];
      norm.group = norm.parameters / settings_.groups;
    }
    norm.count = double(layout_.size()) / channels_;
    norm.momentum = settings_.momentum;
    norm.eps = settings_.eps;
    for (int i = 0; i < kStatistics; ++i)
      norm.statistics[i] = per_channel(statistics, channels_, i);
    return norm;
  }

  void run_after_statistics(Call& forward, const at::Tensor& input, const Inputs& inputs,
                            const at::Tensor& statistics) const {
    const at::Tensor weight = materialized_if_defined(inputs[kItsWeight]);
    const at::Tensor bias = materialized_if_defined(inputs[kItsBias]);
    const bool from_batch = settings_.training && layout_.size() > 0;
    for (const at::Tensor& updated : running_) {
      if (from_batch && updated.defined()) updated.mutable_data_ptr();  // Ends copy-on-write.
    }
    ChannelLaunch norm = norm_launch(ChannelStep::kNormForward, statistics);
    norm.running_mean = per_channel(running_[0]);
    norm.running_var = per_channel(running_[1]);
    norm.weight = per_channel(weight);
    norm.bias = per_channel(bias);
    if (!from_batch) {
      if (channels_ > 0) kernels_->run(norm, current_stream(layout_.options().device()));
      forward.run();
      return;
    }

    // Moments about each channel's first element do not cancel, however large the mean.
    Call moments(*kernels_, layout_, Formula().launch(layout_.dtype(), box_), Pass::kMoments);
    moments.read(kInput, input);
    norm.pivot = {moments.launch.operands[kInput].data, layout_.dtype(), box_.inner};
    at::Tensor pivots;
    if (box_.samples > 1) {
      pivots =
          input.as_strided({box_.samples, box_.channels}, {box_.size, box_.inner}).contiguous();
      norm.pivot = per_channel(pivots.view(-1));
    }
    moments.launch.tables[kCenter] = norm.pivot;
    moments.run_then(norm, &forward);
  }

  const Kernels* kernels_;
  Formula formula_;
  NormSettings settings_;
  Tensors<2> running_;
  Layout layout_;
  Box box_;
  int64_t channels_;  // Of all samples.
  Features features_ = kWithNorm;
};

}  // namespace

at::Tensor norm_act(const Kernels* kernels, const Formula& formula, NormSettings settings,
                    const at::Tensor& input, const at::Tensor& running_mean,
                    const at::Tensor& running_var, const at::Tensor& weight, const at::Tensor& bias,
                    const at::Tensor& residual) {
  const NormAct::Inputs inputs = {input, weight, bias, residual};
  return run_recorded(NormAct(kernels, formula, settings, inputs, {running_mean, running_var}),
                      inputs);
}

}  // namespace fused_act
