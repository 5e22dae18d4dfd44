#include "layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <numeric>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace fused_act {
namespace {

// The first write to a large fresh allocation costs more in page faults than the kernel does.
void advise_huge_pages([[maybe_unused]] const at::Tensor& tensor) {
#ifdef __linux__
  if (tensor.nbytes() < 4 << 20) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first_page = begin / page * page;
  madvise(reinterpret_cast<void*>(first_page), begin + tensor.nbytes() - first_page, MADV_HUGEPAGE);
#endif
}

// glibc serves an aligned request only from a larger block, and before 2.39 a freed block rarely
// merges with the slivers around it. Without some room, the next layer's result would not fit where
// an output of its size was dropped, and the process would grow as if that had been kept.
at::Tensor with_room_to_align(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) {
  constexpr size_t kRoom = 256;
  const size_t itemsize = c10::elementSize(type);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, itemsize);
  at::Tensor tensor = at::detail::empty_cpu({int64_t((bytes + kRoom) / itemsize)}, type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  tensor.storage().set_nbytes(bytes);
  return tensor;
}

// By a saved-tensor hook. A small block finds a place in any case.
bool may_be_dropped(at::IntArrayRef sizes) {
  return c10::multiply_integers(sizes) >= 1 << 16 &&
         !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

constexpr at::ScalarType kTorchDTypes[] = {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16};

}  // namespace

std::optional<DType> kernel_dtype(at::ScalarType type) {
  const auto found = std::find(std::begin(kTorchDTypes), std::end(kTorchDTypes), type);
  if (found == std::end(kTorchDTypes)) return std::nullopt;
  return DType(found - kTorchDTypes);
}

at::ScalarType torch_dtype(DType dtype) { return kTorchDTypes[int(dtype)]; }

at::Tensor materialized(const at::Tensor& tensor) {
  if (tensor._is_zerotensor()) return at::zeros({}, tensor.options()).expand(tensor.sizes());
  return tensor.is_neg() ? tensor.resolve_neg() : tensor;
}

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options) {
  const at::ScalarType type = options.dtype().toScalarType();
  if (options.device().is_cuda()) {
    return at::detail::empty_strided_generic(sizes, strides,
                                             at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                             c10::DispatchKeySet(c10::DispatchKey::CUDA), type);
  }
  at::Tensor tensor = may_be_dropped(sizes)
                          ? with_room_to_align(sizes, strides, type)
                          : at::Tensor(at::detail::empty_strided_cpu(sizes, strides, type));
  advise_huge_pages(tensor);
  return tensor;
}

Layout::Layout(const at::Tensor& like)
    : sizes_(like.sizes()),
      strides_(like.strides()),
      options_(like.options()),
      dtype_(kernel_dtype(like.scalar_type()).value()),
      size_(like.numel()) {
  if (!like.is_non_overlapping_and_dense()) {
    const auto dense = at::infer_dense_strides(like.sizes(), like.strides());
    strides_.assign(dense.begin(), dense.end());
  }
}

Box Layout::box(int64_t channel_dim) const {
  const int64_t channels = sizes_[channel_dim];
  return {size_, channels, channels == 1 ? size_ : strides_[channel_dim]};
}

at::Tensor Layout::empty_mask() const {
  return allocate(ceil_div<int64_t>(size_, 8), options_.dtype(at::kByte));
}

bool Layout::is_dense(const at::Tensor& tensor) const {
  const at::IntArrayRef strides = tensor.strides();
  for (size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] > 1 && strides[dim] != strides_[dim]) return false;
  }
  return true;
}

std::optional<Rows> Layout::rows(const at::Tensor& tensor) const {
  const at::IntArrayRef strides = tensor.strides();
  // The innermost dimension that leaves the order counts the rows.
  int64_t length = size_, row_stride = size_;
  for (size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] > 1 && strides[dim] != strides_[dim] && strides_[dim] < length) {
      length = strides_[dim];
      row_stride = strides[dim];
    }
  }
  if (length < kShortestRow) return std::nullopt;
  for (size_t dim = 0; dim < sizes_.size(); ++dim) {
    const bool outer = sizes_[dim] > 1 && strides_[dim] >= length;
    if (outer && strides[dim] != strides_[dim] / length * row_stride) return std::nullopt;
  }
  return Rows{length, row_stride - length};
}

std::optional<Strides> Layout::strides_to_gather(const at::Tensor& tensor) const {
  at::DimVector order;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (sizes_[dim] > 1) order.push_back(dim);
  }
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return strides_[a] < strides_[b]; });
  Strides strides;
  Strides::Dimension* last = strides.dimensions;
  for (const int64_t dim : order) {
    if (last->size == 1) {
      *last = {sizes_[dim], tensor.stride(dim)};
    } else if (tensor.stride(dim) == last->size * last->stride) {
      last->size *= sizes_[dim];
    } else {
      if (++last == std::end(strides.dimensions)) return std::nullopt;
      *last = {sizes_[dim], tensor.stride(dim)};
    }
  }
  // Each stretch pays to find its address, and a transposition is better done in blocks.
  const auto [row, step] = strides.dimensions[0];
  const int64_t stretch = step == 1 ? row * strides.dimensions[1].size : row;
  if (stretch < 32 || step > 8) return std::nullopt;
  return strides;
}

at::Tensor Layout::densified(const at::Tensor& tensor) const {
  return is_dense(tensor) ? tensor : empty().copy_(tensor);
}

}  // namespace fused_act
