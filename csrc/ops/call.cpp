#include "call.h"

#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace fused_act {
namespace {

bool is_one_value(const at::Tensor& tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != 0) return false;
  }
  return true;
}

// Asking for a mutable pointer would copy a copy-on-write tensor.
void* readable(const at::Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

}  // namespace

Queue current_queue(at::Device device) {
  if (device.is_cpu()) return {};
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return {device.index(), stream.native_handle()};
}

PerChannel per_channel(const at::Tensor& tensor, int64_t channels, int64_t row) {
  if (!tensor.defined()) return {};
  return {static_cast<char*>(readable(tensor)) + row * channels * tensor.itemsize(),
          kernel_dtype(tensor.scalar_type()).value(), tensor.stride(0)};
}

Call::Call(const Layout& layout, const Launch& formula, Pass pass)
    : launch(formula), layout_(layout) {
  launch.pass = pass;
}

// What comes back from saved-tensor hooks, or through `.data`, need not be what was saved.
at::Tensor Call::conformed(const at::Tensor& tensor, at::IntArrayRef sizes) const {
  TORCH_CHECK(tensor.sizes() == sizes && tensor.device() == layout_.options().device(),
              "fused_act expected a tensor of shape ", sizes, " on ", layout_.options().device(),
              ", but got one of shape ", tensor.sizes(), " on ", tensor.device());
  return materialized(tensor);
}

// Row-strided operands are addressed where they lie, if their rows are of one length.
bool Call::place(Slot slot, const at::Tensor& tensor, bool written) {
  Operand& operand = launch.operands[slot];
  if (!layout_.is_dense(tensor)) {
    const std::optional<Rows> rows = layout_.rows(tensor);
    if (!rows || (launch.box.row && launch.box.row != rows->length)) return false;
    if (written && rows->gap < 0) return false;
    launch.box.row = rows->length;
    operand.gap = rows->gap;
  }
  operand.data = written ? tensor.mutable_data_ptr() : readable(tensor);
  return true;
}

void Call::read(Slot slot, const at::Tensor& given) {
  if (!given.defined() || layout_.size() == 0) return;
  at::Tensor tensor = conformed(given, layout_.sizes());
  if (tensor.dtype() != layout_.options().dtype()) tensor = tensor.to(layout_.options().dtype());
  if (layout_.size() > kRepeatedLength && is_one_value(tensor)) {
    tensor = allocate(kRepeatedLength, layout_.options()).fill_(tensor.as_strided({}, {}));
    launch.operands[slot] = {readable(tensor), 0, true};
  } else if (!place(slot, tensor, false)) {
    tensor = layout_.densified(tensor);
    place(slot, tensor, false);
  }
  held_.push_back(std::move(tensor));
}

void Call::write(Slot slot, const at::Tensor& tensor) {
  if (!tensor.defined() || layout_.size() == 0) return;
  if (!tensor.is_neg() && place(slot, tensor, true)) return;
  copies_back_.emplace_back(tensor, layout_.empty());
  place(slot, copies_back_.back().second, true);
}

void Call::bias(const at::Tensor& given) {
  if (!given.defined()) return;
  at::Tensor tensor = conformed(given, launch.box.channels);
  const at::ScalarType wide_type = torch_dtype(wide(launch.dtype));
  if (tensor.scalar_type() != torch_dtype(launch.dtype) && tensor.scalar_type() != wide_type) {
    tensor = tensor.to(wide_type);
  }
  launch.tables[kBias] = per_channel(tensor);
  held_.push_back(std::move(tensor));
}

void Call::mask(Mask mask, const at::Tensor& given) {
  if (!given.defined()) return;
  const int64_t bytes = ceil_div<int64_t>(layout_.size(), 8);
  held_.push_back(conformed(given, bytes).contiguous());
  launch.masks[mask] = const_cast<uint8_t*>(held_.back().const_data_ptr<uint8_t>());
}

PartialSums Call::run(const Kernels& kernels) {
  const int count = launch.sum_count();
  const int64_t channels = launch.box.channels;
  const at::TensorOptions options = layout_.options().dtype(torch_dtype(launch.sum_dtype()));
  at::Tensor sums;
  Partials shape;
  if (layout_.size() == 0) {
    if (count) sums = at::zeros({count * channels}, options);
  } else {
    if (count) {
      shape = kernels.partials(launch);
      sums = allocate(count * channels * shape.per_channel(), options);
      launch.partials = sums.mutable_data_ptr();
    }
    kernels.run(launch, current_queue(options.device()));
    for (const auto& [tensor, result] : copies_back_) tensor.copy_(result);
  }
  if (shape.per_channel() > kMostPartials) {
    sums = sums.view({count, shape.groups, channels, shape.pieces}).sum({1, 3}).view(-1);
    shape = {};
  }
  return {sums, {count ? sums.const_data_ptr() : nullptr, launch.sum_dtype(), count, shape}};
}

}  // namespace fused_act
