// Softmax, log-softmax or softmin as a differentiable operation.
#pragma once

#include <c10/util/strides.h>

#include "call.h"
#include "node.h"

namespace fused_act {

// In the order of fused_act._core.softmax.
enum class SoftmaxForm { kSoftmax, kLogSoftmax, kSoftmin };

class SoftmaxOperation {
 public:
  static constexpr auto kName = "FusedSoftmax";
  static constexpr size_t kInputs = 1;
  static constexpr size_t kSaved = 1;

  // The output's type is the input's or, if the kernels can widen, its wide form.
  SoftmaxOperation(const Kernels& kernels, SoftmaxForm form, int64_t dim, DType input_dtype,
                   DType dtype)
      : kernels_(kernels), form_(form), dim_(dim), input_dtype_(input_dtype), dtype_(dtype) {}

  at::Tensor forward(const Tensors<1>& inputs, Tensors<1>* saved, const at::Tensor&) const {
    at::Tensor output = run(Pass::kForward, inputs[0], {});
    if (saved) *saved = {output};
    return output;
  }

  Tensors<1> backward(const at::Tensor& grad, const Tensors<1>& saved, const Request<1>&) const {
    const at::Tensor& output = saved[0];
    const bool intact = output.sizes() == grad.sizes() && output.dtype() == grad.dtype() &&
                        grad.scalar_type() == torch_dtype(dtype_);
    if (intact && output.device() == grad.device() && kernels_can_differentiate(grad, saved)) {
      return {run(Pass::kBackward, output, grad)};
    }
    if (form_ == SoftmaxForm::kLogSoftmax)
      return {at::_log_softmax_backward_data(grad, output, dim_, output.scalar_type())};
    const at::Tensor result = at::_softmax_backward_data(grad, output, dim_, output.scalar_type());
    return {form_ == SoftmaxForm::kSoftmin ? -result : result};
  }

 private:
  at::Tensor run(Pass pass, const at::Tensor& given, const at::Tensor& given_grad) const {
    const KernelScope scope(given.device());
    SoftmaxLaunch launch;
    const at::Tensor input = readable(given, launch.input_is_transposed);
    const at::IntArrayRef sizes = input.sizes();
    const at::ScalarType type = torch_dtype(pass == Pass::kForward ? dtype_ : input_dtype_);
    at::Tensor output =
        allocate(sizes, c10::contiguous_strides(sizes), input.options().dtype(type));
    if (input.numel() == 0) return output;

    launch.pass = pass;
    launch.dtype = dtype_;
    launch.input_dtype = input_dtype_;
    launch.logarithm = form_ == SoftmaxForm::kLogSoftmax;
    launch.sign = form_ == SoftmaxForm::kSoftmin ? -1 : 1;
    launch.length = sizes.empty() ? 1 : sizes[dim_];
    launch.outer = c10::multiply_integers(sizes.slice(0, dim_));
    launch.inner = input.numel() / (launch.outer * launch.length);
    launch.input = input.const_data_ptr();
    launch.output = output.mutable_data_ptr();
    at::Tensor grad, workspace;
    if (given_grad.defined()) {
      grad = readable(given_grad, launch.grad_is_transposed);
      launch.grad = grad.const_data_ptr();
    }
    if (const int64_t bytes = kernels_.workspace_bytes(launch)) {
      workspace = allocate(bytes, input.options().dtype(at::kByte));
      launch.workspace = workspace.mutable_data_ptr();
    }
    kernels_.run(launch, current_stream(input.device()));
    return output;
  }

  at::Tensor readable(const at::Tensor& given, bool& is_transposed) const {
    const at::Tensor tensor = materialized(given);
    if (tensor.is_contiguous()) return tensor;
    const bool fits_the_cache = tensor.size(dim_) <= 4096;  // As a block of lines.
    is_transposed =
        kernels_.gathers() && fits_the_cache && tensor.movedim(dim_, -1).is_contiguous();
    return is_transposed ? tensor : tensor.contiguous();
  }

  const Kernels& kernels_;
  SoftmaxForm form_;
  int64_t dim_;
  DType input_dtype_, dtype_;
};

inline at::Tensor apply_softmax(const Kernels& kernels, SoftmaxForm form, at::Tensor input,
                                int64_t dim, bool widens) {
  const auto dtype_of = [](const at::Tensor& tensor) {
    return *kernel_dtype(tensor.scalar_type());
  };
  const DType dtype = widens ? wide(dtype_of(input)) : dtype_of(input);
  if (widens && !kernels.widens_softmax()) input = input.to(torch_dtype(dtype));
  return run_recorded(SoftmaxOperation(kernels, form, dim, dtype_of(input), dtype), {input});
}

}  // namespace fused_act
