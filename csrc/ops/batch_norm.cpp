#include "batch_norm.h"

#include "call.h"
#include "plain.h"
#include "slope_gradient.h"

namespace fused_act {
namespace {

at::Tensor materialized_if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? materialized(tensor) : tensor;
}

class BatchNormAct {
 public:
  static constexpr auto kName = "FusedBatchNormAct";
  enum : size_t { kMain, kItsWeight, kItsBias, kItsResidual, kInputs };
  enum : size_t { kItsPassed = kInputs, kItsPositive, kItsStatistics, kSaved };
  using Inputs = Tensors<kInputs>;
  using Saved = Tensors<kSaved>;

  BatchNormAct(const Kernels* kernels, const Formula& formula, NormSettings settings,
               const Inputs& inputs, Tensors<2> running)
      : kernels_(kernels),
        formula_(formula),
        settings_(settings),
        running_(std::move(running)),
        layout_(inputs[kMain]),
        channels_(inputs[kMain].size(1)) {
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
      compute_statistics(input, inputs, statistics);
      Call call = forward_call(features, statistics, input, inputs[kItsResidual], output);
      for (const Mask mask : {kPassed, kPositive}) call.mask(mask, masks[mask]);
      call.run();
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
    Inputs grads;
    const KernelScope scope(layout_.options().device());
    for (const size_t i : {kMain, kItsResidual}) {
      if (wants[i]) grads[i] = layout_.empty();
    }
    for (const size_t i : {kItsWeight, kItsBias}) {
      if (wants[i]) grads[i] = allocate(channels_, saved[i].options());
    }
    const at::Tensor statistics = conformed_statistics(saved[kItsStatistics]);
    const auto prepare_pass = [&](Features wanted) {
      const Features unneeded = features_ & kFromMasks ? kWithResidual : 0;
      Call call = prepare(Pass::kBackward, (features_ & ~unneeded) | wanted, statistics);
      call.read(kInput, saved[kMain]);
      call.read(kResidual, saved[kItsResidual]);
      call.read(kGrad, grad);
      call.mask(kPassed, saved[kItsPassed]);
      call.mask(kPositive, saved[kItsPositive]);
      if (wanted & kWantInput) call.write(kOutput, grads[kMain]);
      if (wanted & kWantResidual) call.write(kGradResidual, grads[kItsResidual]);
      return call;
    };

    // In training the input's gradient depends on the sums, and so takes a second pass.
    const bool two_passes = settings_.training && wants[kMain];
    const bool sums_wanted = two_passes || wants[kItsWeight] || wants[kItsBias];
    const PartialSums partial =
        prepare_pass((sums_wanted ? kWantSums : 0) | (wants[kItsResidual] ? kWantResidual : 0) |
                     (wants[kMain] && !two_passes ? kWantInput : 0))
            .run();
    if (!sums_wanted) return grads;

    const at::Tensor line = empty_table(2);
    ChannelLaunch norm = norm_launch(ChannelStep::kNormBackward, partial.sums, statistics);
    norm.grad_weight = per_channel(grads[kItsWeight]);
    norm.grad_bias = per_channel(grads[kItsBias]);
    norm.grad_tilt = per_channel(line, channels_, 0);
    norm.grad_shift = per_channel(line, channels_, 1);
    run(norm);
    if (two_passes) {
      Call call = prepare_pass(kWantInput | kThroughStatistics);
      call.launch.tables[kGradTilt] = norm.grad_tilt;
      call.launch.tables[kGradShift] = norm.grad_shift;
      call.run();
    }
    return grads;
  }

  friend std::optional<Replay> replay_of(const BatchNormAct& operation) {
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

  friend std::optional<MaskReplay> mask_replay_of(const BatchNormAct& operation) {
    return mask_replay(operation.kernels_, operation.formula_, operation.features_, kItsPassed);
  }

 private:
  Call forward_call(Features features, const at::Tensor& statistics, const at::Tensor& input,
                    const at::Tensor& residual, const at::Tensor& output) const {
    Call call = prepare(Pass::kForward, features, statistics);
    call.read(kInput, input);
    call.read(kResidual, residual);
    call.write(kOutput, output);
    return call;
  }

  // What comes back from saved-tensor hooks need not be what was saved.
  at::Tensor conformed_statistics(const at::Tensor& saved) const {
    TORCH_CHECK(saved.numel() == kStatistics * channels_, "the saved statistics changed size");
    return saved.to(table_options()).contiguous();
  }

  Inputs recorded_backward(const at::Tensor& grad, const Saved& saved,
                           const Request<kInputs>& request) const {
    const KernelSlope slope(kernels_, formula_, features_);
    const bool records = kernels_can_record(grad, saved);
    if (records && settings_.training && request.wants[kMain] && layout_.size() > 0) {
      return plain::recorded_norm_backward(formula_, features_, settings_, layout_, grad, saved,
                                           &slope, [&] { return backward(grad, saved, request); });
    }
    Inputs grads = plain::norm_backward(formula_, features_, settings_, layout_, grad, saved,
                                        request.anchor, records ? &slope : nullptr);
    for (size_t i = 0; i < kInputs; ++i) {
      if (!request.wants[i]) grads[i].reset();
    }
    return grads;
  }

  at::TensorOptions table_options() const {
    return layout_.options().dtype(torch_dtype(wide(layout_.dtype())));
  }
  at::Tensor empty_table(int64_t rows) const { return allocate(rows * channels_, table_options()); }

  Call prepare(Pass pass, Features features, const at::Tensor& statistics) const {
    Call call(*kernels_, layout_, formula_.launch(layout_.dtype(), layout_.box(1)), pass);
    call.launch.features = features;
    call.launch.tables[kCenter] = per_channel(statistics, channels_, kMean);
    call.launch.tables[kScale] = per_channel(statistics, channels_, kNormScale);
    call.launch.tables[kBias] = per_channel(statistics, channels_, kNormShift);
    return call;
  }

  ChannelLaunch norm_launch(ChannelStep step, const Sums& sums,
                            const at::Tensor& statistics) const {
    ChannelLaunch norm;
    norm.step = step;
    norm.channels = channels_;
    norm.count = double(layout_.size()) / channels_;
    norm.momentum = settings_.momentum;
    norm.eps = settings_.eps;
    norm.sums = sums;
    for (int i = 0; i < kStatistics; ++i)
      norm.statistics[i] = per_channel(statistics, channels_, i);
    return norm;
  }

  void run(const ChannelLaunch& norm) const {
    if (channels_ > 0) kernels_->run(norm, current_queue(layout_.options().device()));
  }

  void compute_statistics(const at::Tensor& input, const Inputs& inputs,
                          const at::Tensor& statistics) const {
    PartialSums moments;
    PerChannel pivot;
    if (settings_.training && layout_.size() > 0) {
      // Moments about each channel's first element do not cancel, however large the mean.
      Call call(*kernels_, layout_, Formula().launch(layout_.dtype(), layout_.box(1)),
                Pass::kMoments);
      call.read(kInput, input);
      pivot = {call.launch.operands[kInput].data, layout_.dtype(), call.launch.box.inner};
      call.launch.tables[kCenter] = pivot;
      moments = call.run();
      for (const at::Tensor& updated : running_) {
        if (updated.defined()) updated.mutable_data_ptr();  // Ends any copy-on-write sharing.
      }
    }
    const at::Tensor weight = materialized_if_defined(inputs[kItsWeight]);
    const at::Tensor bias = materialized_if_defined(inputs[kItsBias]);
    ChannelLaunch norm = norm_launch(ChannelStep::kNormForward, moments.sums, statistics);
    norm.pivot = pivot;
    norm.running_mean = per_channel(running_[0]);
    norm.running_var = per_channel(running_[1]);
    norm.weight = per_channel(weight);
    norm.bias = per_channel(bias);
    run(norm);
  }

  const Kernels* kernels_;
  Formula formula_;
  NormSettings settings_;
  Tensors<2> running_;
  Layout layout_;
  int64_t channels_;
  Features features_ = kWithNorm;
};

}  // namespace

at::Tensor batch_norm_act(const Kernels* kernels, const Formula& formula, NormSettings settings,
                          const at::Tensor& input, const at::Tensor& running_mean,
                          const at::Tensor& running_var, const at::Tensor& weight,
                          const at::Tensor& bias, const at::Tensor& residual) {
  const BatchNormAct::Inputs inputs = {input, weight, bias, residual};
  return run_recorded(BatchNormAct(kernels, formula, settings, inputs, {running_mean, running_var}),
                      inputs);
}

}  // namespace fused_act
