#include "replay.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include "../ops/node.h"

namespace fused_act {
namespace {

const RecordedNode& our_node(py::handle grad_fn) {
  using torch::autograd::THPCppFunction;
  const RecordedNode* node = nullptr;
  if (torch::autograd::THPCppFunction_Check(grad_fn.ptr())) {
    node = dynamic_cast<const RecordedNode*>(
        reinterpret_cast<THPCppFunction*>(grad_fn.ptr())->cdata.get());
  }
  TORCH_CHECK_TYPE(node, "expected one of fused_act's autograd nodes");
  return *node;
}

// What the pack hook made of a saved tensor. False if there was no hook.
py::object packed(const RecordedNode& node, size_t position) {
  const auto hooked = node.saved_variable(position).retrieve_unpack_hook_data();
  if (!hooked) return py::bool_(false);
  return py::reinterpret_borrow<py::object>(hooked->second.ptr(getPyInterpreter()));
}

at::Tensor run_replay(const Replay& replay, const py::args& operands) {
  TORCH_CHECK_TYPE(operands.size() == replay.sources.size(), "expected ", replay.sources.size(),
                   " operands");
  std::vector<at::Tensor> tensors;
  for (const py::handle operand : operands) {
    tensors.push_back(operand.is_none() ? at::Tensor() : operand.cast<at::Tensor>());
  }
  const py::gil_scoped_release release;
  return replay.run(tensors);
}

// A function, its operands, and the output's version. An operand is None, what was packed, or the
// position of an input that the node did not save.
py::object find_replay(py::handle grad_fn) {
  const RecordedNode& node = our_node(grad_fn);
  std::optional<Replay> replay = node.replay();
  if (!replay) return py::none();
  py::list operands;
  for (const auto [kind, position] : replay->sources) {
    operands.append(kind == Replay::Source::kSaved  ? packed(node, position)
                    : kind == Replay::Source::kEdge ? py::object(py::int_(position))
                                                    : py::object(py::none()));
  }
  return py::make_tuple(std::move(*replay), operands, node.output_version);
}

// A function of the output, and what was packed of the mask that it gives.
py::object find_mask_replay(py::handle grad_fn) {
  const RecordedNode& node = our_node(grad_fn);
  std::optional<MaskReplay> replay = node.mask_replay();
  if (!replay) return py::none();
  py::object mask = packed(node, replay->position);
  return py::make_tuple(std::move(*replay), mask);
}

}  // namespace

void export_replays(py::module_& m) {
  py::class_<Replay>(m, "Replay").def("__call__", torch::wrap_pybind_function(run_replay));
  py::class_<MaskReplay>(m, "MaskReplay")
      .def("__call__",
           torch::wrap_pybind_function_no_gil(
               [](const MaskReplay& replay, const at::Tensor& y) { return replay.run(y); }));
  m.def("replay", torch::wrap_pybind_function(find_replay));
  m.def("mask_replay", torch::wrap_pybind_function(find_mask_replay));
}

}  // namespace fused_act
