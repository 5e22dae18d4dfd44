// Tells the calls that a raw-pointer kernel may serve from those that something is watching.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace fused_act {

// Negation and zero tensors are the only lazy forms here; `Call` resolves them.
inline bool has_only_eager_keys(c10::DispatchKeySet keys) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kEager({Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA,
                                        Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView,
                                        Key::BackendSelect, Key::Negative, Key::ZeroTensor});
  return (keys.raw_repr() & ~kEager.raw_repr()) == 0;
}

// False under tracers, dispatch modes and function transforms.
inline bool thread_is_eager() {
  return has_only_eager_keys(c10::impl::tls_local_dispatch_key_set().included_);
}

inline bool is_eager(const at::Tensor& tensor) {
  return !tensor.defined() ||
         (has_only_eager_keys(tensor.key_set()) && !tensor._fw_grad(/*level=*/0).defined());
}

inline bool kernels_can_read(const at::Tensor& grad, at::TensorList saved) {
  return thread_is_eager() && is_eager(grad) && std::all_of(saved.begin(), saved.end(), is_eager);
}

// A bare kernel records no graph, so it cannot serve a backward that must be differentiable.
inline bool kernels_can_differentiate(const at::Tensor& grad, at::TensorList saved) {
  return !at::GradMode::is_enabled() && kernels_can_read(grad, saved);
}

// Whether such a backward may record our own operations. That must not depend on the back end: a
// checkpoint may be recomputed on another.
inline bool kernels_can_record(const at::Tensor& grad, at::TensorList saved) {
  return at::GradMode::is_enabled() && kernels_can_read(grad, saved);
}

}  // namespace fused_act
