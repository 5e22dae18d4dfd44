#include "../ops/plain.h"

#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "../ops/activation_gradient.h"

namespace fused_act::plain {
namespace {

constexpr auto kElementwise = "fused_act._torch.plain", kNorm = "fused_act._torch.plain_norm",
               kGroupNorm = "fused_act._torch.plain_group_norm";

template <size_t N = 0, class... Arguments>
Tensors<N> call(const char* module, const char* name, const Formula& f, Features features,
                const Arguments&... arguments) {
  const py::gil_scoped_acquire gil;
  const py::module_ plain = py::module_::import(kElementwise);
  const char* source = features & kFromMasks    ? "masks"
                       : features & kFromOutput ? "output"
                                                : "operands";
  const py::object formula = plain.attr("Formula")(f.name, f.a, f.b, f.c, f.channel_dim, f.gain,
                                                   f.clamp, f.dropout, f.sigmoid_gate, source);
  Tensors<N> results;
  try {
    const py::object returned = py::module_::import(module).attr(name)(formula, arguments...);
    for (size_t i = 0; i < N; ++i) {
      results[i] = returned[py::int_(i)].cast<std::optional<at::Tensor>>().value_or(at::Tensor());
    }
  } catch (const py::error_already_set& error) {
    // The form that the autograd engine can carry between threads.
    PyErr_SetObject(error.type().ptr(), error.value().ptr());
    python_error carried;
    carried.persist();
    throw carried;
  }
  return results;
}

std::function<at::Tensor(at::Tensor)> attach_to(const Edge& anchor) {
  return [anchor](at::Tensor tensor) { return attached(std::move(tensor), anchor); };
}

// A copy, which Python may keep. Without a gate, a piecewise-linear activation's kernels read
// masks.
std::optional<KernelDerivative> if_smooth(const Formula& formula,
                                          const KernelDerivative* derivative) {
  return derivative && !formula.is_piecewise_linear() ? std::optional(*derivative) : std::nullopt;
}

}  // namespace

void forward(const Formula& formula, Features features, at::TensorList inputs,
             const at::Tensor& output, at::TensorList masks) {
  call(kElementwise, "forward", formula, features, inputs.vec(), output, masks.vec());
}

Tensors<4> backward(const Formula& formula, Features features, const Layout& layout,
                    const at::Tensor& grad, at::TensorList saved, const Edge& anchor,
                    bool wants_gate, const KernelDerivative* derivative, bool wants_learned) {
  return call<4>(kElementwise, "backward", formula, features, layout.strides(), attach_to(anchor),
                 grad, saved.vec(), wants_gate, if_smooth(formula, derivative), wants_learned);
}

Tensors<3> double_backward(const Formula& formula, Features features, const at::Tensor& upstream,
                           at::TensorList saved, std::array<bool, 3> wants) {
  return call<3>(kElementwise, "double_backward", formula, features, bool(features & kOfGate),
                 upstream, saved.vec(), wants);
}

void norm_forward(const Formula& formula, Features features, NormSettings settings,
                  at::TensorList inputs, at::TensorList running, const at::Tensor& output,
                  const at::Tensor& statistics, at::TensorList masks) {
  if (settings.groups > 0) {
    call(kGroupNorm, "forward", formula, features, settings.groups, settings.eps, inputs.vec(),
         output, statistics);
    return;
  }
  call(kNorm, "forward", formula, features, settings.training, settings.momentum, settings.eps,
       inputs.vec(), running.vec(), output, statistics, masks.vec());
}

Tensors<4> norm_backward(const Formula& formula, Features features, NormSettings settings,
                         const Layout& layout, const at::Tensor& grad, at::TensorList saved,
                         const Edge& anchor, const KernelDerivative* derivative) {
  if (settings.groups > 0) {
    return call<4>(kGroupNorm, "backward", formula, features, settings.groups, settings.eps, grad,
                   saved.vec(), if_smooth(formula, derivative));
  }
  return call<4>(kNorm, "backward", formula, features, settings.training, settings.eps,
                 layout.strides(), attach_to(anchor), grad, saved.vec(),
                 if_smooth(formula, derivative));
}

Tensors<4> recorded_norm_backward(const Formula& formula, Features features, NormSettings settings,
                                  const Layout& layout, const at::Tensor& grad,
                                  at::TensorList saved, const KernelDerivative* derivative,
                                  const std::function<Tensors<4>()>& unrecorded) {
  return call<4>(kNorm, "recorded_backward", formula, features, settings.eps, layout.strides(),
                 grad, saved.vec(), if_smooth(formula, derivative), unrecorded);
}

}  // namespace fused_act::plain
