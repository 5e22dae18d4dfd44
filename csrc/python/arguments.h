// Reads a call's Python arguments. Anything unusual declines the call, and Python then either
// reports the mistake or sends the call elsewhere.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "../ops/eager.h"
#include "../ops/formula.h"
#include "../ops/layout.h"
#include "backends.h"

namespace fused_act {

// `with torch.device(...)` and `set_default_device` are modes too, but only affect factories.
// Our own only look on.
inline bool is_watched_by_a_mode() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  if (!at::impl::torch_function_mode_enabled()) return false;
  static const py::handle device_mode =
      py::object(py::module_::import("torch.utils._device").attr("DeviceContext")).release();
  for (int64_t i = 0; i < Modes::stack_len(); ++i) {
    PyObject* mode = Modes::get_stack_at(i)->ptr(getPyInterpreter());
    if (!py::type::handle_of(mode).is(device_mode) && !py::hasattr(mode, "fused_act_onlooker"))
      return true;
  }
  return false;
}

// From the name of each record to its functor's position in `Activations`, and that name again.
// fused_act._core.extension fills it.
inline py::handle kernel_ids;

template <size_t N>
std::array<py::handle, N> tuple_items(py::handle tuple) {
  TORCH_CHECK_TYPE(PyTuple_Check(tuple.ptr()) && PyTuple_GET_SIZE(tuple.ptr()) == N,
                   "expected a tuple of ", N, " items");
  std::array<py::handle, N> items;
  for (size_t i = 0; i < N; ++i) items[i] = PyTuple_GET_ITEM(tuple.ptr(), i);
  return items;
}

class Arguments {
 public:
  Arguments() : accepted_(thread_is_eager() && !is_watched_by_a_mode()) {}

  bool accepted() const { return accepted_; }
  bool require(bool condition) { return accepted_ = accepted_ && condition; }

  // Undefined for None.
  at::Tensor eager_tensor(py::handle value) {
    if (value.is_none() || !require(THPVariable_CheckExact(value.ptr()))) return {};
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    return require(is_eager(tensor)) ? tensor : at::Tensor();
  }

  at::Tensor input(py::handle value) {
    at::Tensor tensor = eager_tensor(value);
    require(tensor.defined() && kernel_dtype(tensor.scalar_type()));
    return tensor;
  }

  // An optional operand with the input's shape, dtype and device.
  at::Tensor like(const at::Tensor& input, py::handle value) {
    at::Tensor tensor = eager_tensor(value);
    if (tensor.defined()) {
      require(tensor.sizes() == input.sizes() && tensor.dtype() == input.dtype() &&
              tensor.device() == input.device());
    }
    return tensor;
  }

  // An optional operand with one element for each index of the input along `dim`.
  at::Tensor along(const at::Tensor& input, int64_t dim, py::handle value) {
    at::Tensor tensor = eager_tensor(value);
    if (tensor.defined()) {
      require(dim < input.dim() && tensor.dim() == 1 && tensor.size(0) == input.size(dim) &&
              kernel_dtype(tensor.scalar_type()) && tensor.device() == input.device());
    }
    return tensor;
  }

  // Wrapped to be non-negative. A tensor without dimensions has dimension 0, as in torch.
  int64_t dim(const at::Tensor& input, py::handle value) {
    if (!require(PyIndex_Check(value.ptr()) && !is_tensor(value))) return 0;
    const int64_t dims = std::max<int64_t>(input.dim(), 1);
    const int64_t dim = PyNumber_AsSsize_t(value.ptr(), nullptr);
    require(-dims <= dim && dim < dims);
    return dim < 0 ? dim + dims : dim;
  }

  double number(py::handle value) {
    if (PyFloat_Check(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
    if (!require(!is_tensor(value))) return 0;
    const double number = PyFloat_AsDouble(value.ptr());
    if (!require(!PyErr_Occurred())) PyErr_Clear();
    return number;
  }

  bool flag(py::handle value) {
    if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
    return py::bool_(py::reinterpret_borrow<py::object>(value));
  }

  // From a fused_act._core.activation.Activation. Learned parameters go to `learned`.
  Formula formula(py::handle activation, at::Tensor* learned = nullptr) {
    const auto fields = tuple_items<4>(activation);
    PyObject* known = PyDict_GetItem(kernel_ids.ptr(), fields[0].ptr());
    TORCH_CHECK_VALUE(known, "unknown activation");
    const auto [id, name] = tuple_items<2>(known);
    Formula formula = {{int(PyLong_AsLong(id.ptr()))}};
    formula.name = PyUnicode_AsUTF8(name.ptr());
    if (const int count = formula.traits().learned) {
      for (int i = 0; i < count && require(learned); ++i) learned[i] = input(fields[1 + i]);
      return formula;
    }
    formula.a = number(fields[1]);
    formula.b = number(fields[2]);
    formula.c = number(fields[3]);
    // Of CELU with a negative alpha. The kernels' exponential takes no positive argument.
    require(formula.c >= 0);
    return formula;
  }

  const Kernels* kernels(py::handle backend, const at::Tensor& input) {
    const Kernels* kernels =
        accepted_ ? find_kernels(backend_of(backend), input.device()) : nullptr;
    require(kernels);
    return kernels;
  }

  // A checkpoint's recomputation has to save what its first run did, though the back end may have
  // changed in between. So where hooks see what is saved, plain ops stand in for kernels (null).
  const Kernels* kernels_or_plain(py::handle backend, const at::Tensor& input) {
    const bool plain =
        backend_of(backend) == Backend::kTorch && at::SavedTensorDefaultHooks::get_hooks();
    return plain ? nullptr : kernels(backend, input);
  }

  // For a call that is one op in torch. A Triton launch takes the host a few microseconds longer,
  // which stays hidden only behind a kernel that moves 32 MiB. Hooks rule it out, as above.
  bool torch_is_sooner(py::handle backend, const Kernels* kernels, const at::Tensor& input) const {
    return is_triton(kernels) && backend_of(backend) == Backend::kAuto &&
           input.numel() * input.itemsize() < 16 << 20 && !at::SavedTensorDefaultHooks::get_hooks();
  }

 private:
  static Backend backend_of(py::handle value) { return Backend(PyLong_AsLong(value.ptr())); }

  static bool is_tensor(py::handle value) {
    return !PyLong_Check(value.ptr()) && THPVariable_Check(value.ptr());
  }

  bool accepted_;
};

}  // namespace fused_act
