// Piecewise-linear chains on the CPU as registered operators, which is the form that torch.compile
// can call. fused_act/_core/operators.py gives them their shapes and their derivative.
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "../cpu/kernels.h"
#include "elementwise.h"

namespace fused_act {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

Formula checked_formula(const at::Tensor& tensor, int64_t kernel, double a, double b, double gain,
                        std::optional<double> clamp, std::optional<int64_t> bias_dim) {
  const Formula formula = {{int(kernel), a, b}, bias_dim.value_or(-1), gain, clamp};
  const Shape shape = formula.traits().shape;
  TORCH_CHECK(shape == Shape::kRectified || shape == Shape::kLeaky, formula.traits().name,
              " does not save masks");
  TORCH_CHECK(kernel_dtype(tensor.scalar_type()), "there is no kernel for ", tensor.scalar_type());
  TORCH_CHECK_INDEX(!bias_dim || (*bias_dim >= 0 && *bias_dim < tensor.dim()), "bias_dim ",
                    formula.channel_dim, " is out of range");
  return formula;
}

// A mask that is not needed is empty.
std::tuple<at::Tensor, at::Tensor, at::Tensor> masked_forward(
    const at::Tensor& input, const OptionalTensor& bias, const OptionalTensor& residual,
    int64_t kernel, double a, double b, double gain, std::optional<double> clamp,
    std::optional<int64_t> bias_dim) {
  TORCH_CHECK(bias.has_value() == bias_dim.has_value(), "bias and bias_dim go together");
  const Elementwise::Inputs inputs = {input, bias.value_or(at::Tensor()), at::Tensor(),
                                      residual.value_or(at::Tensor())};
  const Formula formula = checked_formula(input, kernel, a, b, gain, clamp, bias_dim);
  Elementwise::Saved saved;
  const at::Tensor output =
      Elementwise(&cpu::kernels(), formula, inputs).forward(inputs, &saved, {});
  const auto mask = [&](size_t i) {
    return saved[i].defined() ? saved[i] : allocate(0, input.options().dtype(at::kByte));
  };
  return {output, mask(Elementwise::kItsPassed), mask(Elementwise::kItsPositive)};
}

// `strides` are the output's. Without `bias_dim`, the bias's gradient is empty.
std::tuple<at::Tensor, at::Tensor> masked_backward(const at::Tensor& grad, const at::Tensor& passed,
                                                   const at::Tensor& positive,
                                                   at::IntArrayRef strides, int64_t kernel,
                                                   double a, double b, double gain,
                                                   std::optional<double> clamp,
                                                   std::optional<int64_t> bias_dim) {
  const Formula formula = checked_formula(grad, kernel, a, b, gain, clamp, bias_dim);
  // Only the layout of the input, and the presence of the bias, matter now.
  const Elementwise::Inputs inputs = {at::empty_strided(grad.sizes(), strides, grad.options()),
                                      bias_dim ? grad : at::Tensor()};
  Elementwise::Saved saved;
  if (formula.saving_masks() & kWithPassed) saved[Elementwise::kItsPassed] = passed;
  if (formula.saving_masks() & kWithPositive) saved[Elementwise::kItsPositive] = positive;
  const Elementwise operation(&cpu::kernels(), formula, inputs);
  const auto grads = operation.kernel_backward(grad, saved, {true, bias_dim.has_value()});
  const at::ScalarType wide_type = torch_dtype(wide(*kernel_dtype(grad.scalar_type())));
  return {grads[Elementwise::kMain],
          bias_dim ? grads[Elementwise::kItsBias] : allocate(0, grad.options().dtype(wide_type))};
}

TORCH_LIBRARY(fused_act, m) {
  const std::string formula =
      "int kernel, float a, float b, float gain, float? clamp, int? bias_dim";
  m.set_python_module("fused_act._core.operators");
  m.def(("masked_forward(Tensor input, Tensor? bias, Tensor? residual, " + formula +
         ") -> (Tensor, Tensor, Tensor)")
            .c_str(),
        {at::Tag::pt2_compliant_tag});
  m.def(("masked_backward(Tensor grad, Tensor passed, Tensor positive, SymInt[] strides, " +
         formula + ") -> (Tensor, Tensor)")
            .c_str(),
        {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(fused_act, CPU, m) {
  m.impl("masked_forward", masked_forward);
  m.impl("masked_backward", masked_backward);
}

}  // namespace
}  // namespace fused_act
