// Records an operation in the autograd graph, at the cost of one of torch's own nodes.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <array>

#include "compiled_autograd.h"
#include "eager.h"
#include "replay.h"

namespace fused_act {

using torch::autograd::Edge;

template <size_t N>
using Tensors = std::array<at::Tensor, N>;

// What backward is asked for.
template <size_t N>
struct Request {
  std::array<bool, N> wants;
  // An edge to a tensor of the input's shape. A gradient that depends on the input only through a
  // mask is tied to it, so that differentiating again gives zeros, as in torch, and not an error.
  Edge anchor;
};

template <size_t N>
Tensors<N> only_wanted(Tensors<N> grads, const std::array<bool, N>& wants) {
  for (size_t i = 0; i < N; ++i) {
    if (!wants[i]) grads[i].reset();
  }
  return grads;
}

// Gives a fresh tensor the history of `anchor`.
inline at::Tensor attached(at::Tensor tensor, const Edge& anchor) {
  if (anchor.is_valid()) torch::autograd::impl::set_gradient_edge(tensor, anchor);
  return tensor;
}

// The state that kernels run in: their device is current, and helper ops leave no trace.
class KernelScope {
 public:
  explicit KernelScope(at::Device device) {
    if (!device.is_cpu()) device_.reset_device(device);
  }

 private:
  c10::OptionalDeviceGuard device_;
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
};

class RecordedNode : public torch::autograd::Node {
 public:
  virtual const torch::autograd::SavedVariable& saved_variable(size_t position) const = 0;
  virtual std::optional<Replay> replay() const = 0;
  virtual std::optional<MaskReplay> mask_replay() const = 0;

  uint32_t output_version = 0;
};

// An Operation has kName, kInputs and kSaved, and
//   Tensor forward(const Tensors<kInputs>&, Tensors<kSaved>* saved_or_null, const Tensor& into)
//   Tensors<kInputs> backward(const Tensor& grad, const Tensors<kSaved>&, const Request<kInputs>&)
// Its first input is the main one. Its fourth, or else its last, has that shape too.
template <class Operation>
class BackwardNode final : public RecordedNode {
  using Variables = torch::autograd::variable_list;
  using Saved = Tensors<Operation::kSaved>;
  using Boxed = std::pair<Operation, Edge>;

 public:
  explicit BackwardNode(Operation operation) : operation(std::move(operation)) {}

  std::string name() const override { return std::string(Operation::kName) + "Backward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : saved) variable.reset_data();
    box_.reset();
  }

  const torch::autograd::SavedVariable& saved_variable(size_t position) const override {
    return saved.at(position);
  }
  std::optional<Replay> replay() const override { return replay_of(operation); }
  std::optional<MaskReplay> mask_replay() const override { return mask_replay_of(operation); }

  void compiled_args(compiled_autograd::dynamo::CompiledNodeArgs& inputs) const override {
    box_ = compiled_autograd::boxed(Boxed{operation, anchor()});
    inputs.collect(box_);
    for (const auto& variable : saved) inputs.collect(variable, /*is_output=*/true);
  }

  Variables apply_with_saved(const Variables& grads,
                             compiled_autograd::dynamo::SwapSavedVariables& tracer) override {
    tracer.before(box_);
    for (auto& variable : saved) tracer.before(variable);
    const Saved tensors = unpacked();
    compiled_autograd::dynamo::PackedArgs arguments;
    arguments.pack(box_);
    arguments.pack(Variables(tensors.begin(), tensors.end()));
    const auto backward = [wants = wanted()](const Variables& grads,
                                             const std::vector<c10::IValue>& packed) {
      compiled_autograd::dynamo::PackedArgs arguments(packed);
      const auto box = arguments.unpack<at::Tensor>();
      Saved tensors;
      std::copy_n(arguments.unpack<Variables>().begin(), tensors.size(), tensors.begin());
      const auto& [operation, anchor] = compiled_autograd::unboxed<Boxed>(box);
      return run(operation, grads[0], tensors, {wants, anchor});
    };
    Variables results =
        compiled_autograd::call(*this, tracer, backward, grads, std::move(arguments).vec());
    tracer.after(box_);
    for (auto& variable : saved) tracer.after(variable);
    return results;
  }

  const Operation operation;
  std::array<torch::autograd::SavedVariable, Operation::kSaved> saved;

 private:
  Variables apply(Variables&& grads) override {
    if (!grads[0].defined()) return Variables(Operation::kInputs);
    const std::lock_guard<std::mutex> lock(mutex_);
    return run(operation, grads[0], unpacked(), {wanted(), anchor()});
  }

  Edge anchor() const {
    return next_edge(next_edge(0).is_valid() ? 0 : std::min<size_t>(3, num_outputs() - 1));
  }

  static Variables run(const Operation& operation, const at::Tensor& grad, const Saved& tensors,
                       const Request<Operation::kInputs>& request) {
    if (!grad.defined()) return Variables(Operation::kInputs);
    auto results = operation.backward(grad, tensors, request);
    return Variables(std::make_move_iterator(results.begin()),
                     std::make_move_iterator(results.end()));
  }

  Saved unpacked() {
    Saved tensors;
    const auto self = getptr();
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = saved[i].unpack(self);
    return tensors;
  }

  std::array<bool, Operation::kInputs> wanted() const {
    std::array<bool, Operation::kInputs> wants;
    for (size_t i = 0; i < wants.size(); ++i) wants[i] = task_should_compute_output(i);
    return wants;
  }

  mutable at::Tensor box_;
};

// Nodes are held by std::shared_ptr in torch 2.11, and by c10::intrusive_ptr in newer releases.
template <class Node, class Pointer = decltype(Edge::function), class Argument>
auto make_node(Argument&& argument) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::shared_ptr<Node>(new Node(std::forward<Argument>(argument)),
                                 [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(std::forward<Argument>(argument));
  }
}

inline bool needs_grad(at::TensorList inputs) {
  const auto requires_grad = [](const at::Tensor& t) { return t.defined() && t.requires_grad(); };
  return at::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), requires_grad);
}

// Runs `operation`, into `overwritten` if that is defined. The caller has checked that it may.
template <class Operation>
at::Tensor run_recorded(Operation operation, const Tensors<Operation::kInputs>& inputs,
                        const at::Tensor& overwritten = {}) {
  RECORD_FUNCTION(Operation::kName, c10::ArrayRef<const c10::IValue>());
  const auto forward = [&](const Operation& ready, Tensors<Operation::kSaved>* saved) {
    // First, because it refuses an inference tensor.
    if (overwritten.defined()) torch::autograd::increment_version(overwritten);
    return ready.forward(inputs, saved, overwritten);
  };
  if (!needs_grad(inputs)) return forward(operation, nullptr);

  const auto node = make_node<BackwardNode<Operation>>(std::move(operation));
  torch::autograd::edge_list edges;
  edges.reserve(inputs.size());
  for (const at::Tensor& given : inputs) {
    // An in-place view's first edge must be its own, though the operation may read a copy.
    const at::Tensor& input = edges.empty() && overwritten.defined() ? overwritten : given;
    edges.push_back(input.defined() ? torch::autograd::impl::gradient_edge(input) : Edge());
  }
  node->set_next_edges(std::move(edges));
  Tensors<Operation::kSaved> saved;
  at::Tensor output = forward(node->operation, &saved);
  if (overwritten.defined()) {
    torch::autograd::rebase_history(output, node);
  } else {
    torch::autograd::set_history(output, node);
  }
  node->output_version = output._version();
  for (size_t i = 0; i < saved.size(); ++i) {
    if (!saved[i].defined()) continue;
    const bool is_output = saved[i].is_same(output);
    node->saved[i] =
        torch::autograd::SavedVariable(saved[i], is_output, is_output && output.is_view());
  }
  return output;
}

}  // namespace fused_act
