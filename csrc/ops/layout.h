// The memory order of an operation's output, and how other tensors relate to it.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "../kernel/launch.h"

namespace fused_act {

std::optional<DType> kernel_dtype(at::ScalarType type);
at::ScalarType torch_dtype(DType dtype);

// The tensor's values in real memory: no lazy negation, and no zero tensor.
at::Tensor materialized(const at::Tensor& tensor);

// Skips the dispatcher. A GPU must be the current device.
at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options);
inline at::Tensor allocate(int64_t size, at::TensorOptions options) {
  return allocate({size}, {1}, options);
}

// A tensor that is contiguous for `length` elements of the order, then skips `gap`.
struct Rows {
  int64_t length;
  int64_t gap;
};

// That of `empty_like`.
class Layout {
 public:
  explicit Layout(const at::Tensor& like);

  at::IntArrayRef sizes() const { return sizes_; }
  at::IntArrayRef strides() const { return strides_; }
  at::TensorOptions options() const { return options_; }
  DType dtype() const { return dtype_; }
  int64_t size() const { return size_; }

  Box box() const { return {size_}; }
  Box box(int64_t channel_dim) const;

  at::Tensor empty() const { return allocate(sizes_, strides_, options_); }
  at::Tensor empty_mask() const;

  bool is_dense(const at::Tensor& tensor) const;
  std::optional<Rows> rows(const at::Tensor& tensor) const;
  // Nothing where a dense copy would be faster.
  std::optional<Strides> strides_to_gather(const at::Tensor& tensor) const;
  at::Tensor densified(const at::Tensor& tensor) const;

 private:
  at::DimVector sizes_;
  at::DimVector strides_;
  at::TensorOptions options_;
  DType dtype_;
  int64_t size_;
};

}  // namespace fused_act
