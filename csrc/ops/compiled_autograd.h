// Puts an operation's backward into a graph of compiled autograd, as one opaque call.
#pragma once

#include <ATen/ops/from_blob.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace fused_act::compiled_autograd {

namespace dynamo = torch::dynamo::autograd;
using torch::autograd::variable_list;

// The operation travels as an input of the graph, so one graph serves every size and setting.
template <class Value>
at::Tensor boxed(Value value) {
  const auto destroy = [](void* box) { delete static_cast<Value*>(box); };
  return at::from_blob(new Value(std::move(value)), {sizeof(Value)}, destroy,
                       at::TensorOptions(at::kByte));
}

template <class Value>
const Value& unboxed(const at::Tensor& box) {
  return *static_cast<const Value*>(box.const_data_ptr());
}

// Records `backward(grads, arguments)` in the node's place.
inline variable_list call(const torch::autograd::Node& node, dynamo::SwapSavedVariables& tracer,
                          torch::autograd::functional_apply_t backward, const variable_list& grads,
                          const std::vector<c10::IValue>& arguments) {
  std::vector<at::TypePtr> schema;
  for (const c10::IValue& argument : arguments) schema.push_back(argument.type());
  const auto& compiler = dynamo::getPyCompilerInterface();
  const std::string name =
      compiler->bind_function(tracer.get_py_compiler(), node.name(), std::move(backward), schema,
                              /*is_custom_function=*/true, /*is_traceable=*/false);
  using Outputs = std::vector<std::optional<torch::autograd::InputMetadata>>;
  return compiler->call_function(
      tracer.get_py_compiler(), "apply_functional", name, grads, arguments,
      dynamo::IValuePacker<Outputs>::pack(dynamo::get_input_metadata(node.next_edges())));
}

}  // namespace fused_act::compiled_autograd
