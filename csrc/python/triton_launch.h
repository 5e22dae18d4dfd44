// One launch of a Triton kernel.
//
// Triton's own look-up of a compiled kernel outlasts most kernels, and it wants a tensor for each
// pointer. So only the first launch of each kind goes that way; later ones pass plain integers to
// the kernel that it found.
#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <unordered_map>

#include "../ops/layout.h"

namespace fused_act {

class TritonLaunch {
 public:
  // `kernel` names a function of fused_act/_triton/launchers.py. Its arguments follow, in order.
  TritonLaunch(const char* kernel, int warps, Stream stream)
      : kernel_(kernel), warps_(warps), stream_(stream), key_(kernel) {
    specialise(warps);
    specialise(stream.device);
  }

  void pointer(const void* data, at::ScalarType type) {
    const auto address = reinterpret_cast<intptr_t>(data);
    arguments_.push_back({data ? Argument::kPointer : Argument::kNone, address, type});
    specialise(data ? 2 * int(type) + (address % 16 == 0) : -1);
  }
  void pointer(const void* data, DType dtype) { pointer(data, torch_dtype(dtype)); }

  // The kernel must list these under `do_not_specialize`, and give them types.
  void integers(std::initializer_list<int64_t> values) {
    for (const int64_t value : values) arguments_.push_back({Argument::kInteger, value});
  }
  void reals(std::initializer_list<double> values) {
    for (const double value : values)
      arguments_.push_back({Argument::kReal, bits_as<int64_t>(value)});
  }
  void constants(std::initializer_list<int64_t> values) {
    integers(values);
    for (const int64_t value : values) specialise(int(value));
  }

  void start(int64_t programs) const {
    const py::gil_scoped_acquire gil;
    static auto& compiled = *new std::unordered_map<std::string, py::object>;
    if (const auto found = compiled.find(key_); found != compiled.end()) {
      static const py::handle stream_keyword = py::str("stream").release();
      const py::object run = found->second[py::make_tuple(programs, 1, 1)];
      py::dict keywords;
      keywords[stream_keyword] = reinterpret_cast<uintptr_t>(stream_.handle);
      PyObject* result = PyObject_Call(run.ptr(), values(false).ptr(), keywords.ptr());
      if (!result) throw py::error_already_set();
      Py_DECREF(result);
      return;
    }
    const py::object launcher = py::module_::import("fused_act._triton.launchers").attr(kernel_);
    py::object kernel = launcher(programs, warps_, values(true));
    if (!kernel.is_none()) compiled.emplace(key_, std::move(kernel));  // The interpreter has none.
  }

 private:
  struct Argument {
    enum { kNone, kPointer, kInteger, kReal } kind;
    int64_t bits;
    at::ScalarType type;
  };

  void specialise(int value) { key_.append(reinterpret_cast<const char*>(&value), sizeof(value)); }

  py::tuple values(bool with_tensors) const {
    py::tuple values(arguments_.size());
    for (size_t i = 0; i < arguments_.size(); ++i) {
      PyTuple_SET_ITEM(values.ptr(), i, value(arguments_[i], with_tensors).release().ptr());
    }
    return values;
  }

  py::object value(const Argument& argument, bool as_tensor) const {
    if (argument.kind == Argument::kNone) return py::none();
    if (argument.kind == Argument::kReal) return py::float_(bits_as<double>(argument.bits));
    if (argument.kind == Argument::kInteger || !as_tensor) return py::int_(argument.bits);
    // Only the address and the type count: see `_start` in launchers.py.
    const auto device =
        stream_.device < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, stream_.device);
    return py::cast(at::for_blob(reinterpret_cast<void*>(argument.bits), {1})
                        .options(at::TensorOptions(argument.type).device(device))
                        .target_device(device)
                        .make_tensor());
  }

  const char* kernel_;
  int warps_;
  Stream stream_;
  std::string key_;  // All that Triton specialises on.
  c10::SmallVector<Argument, 64> arguments_;
};

}  // namespace fused_act
