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

at::Tensor repeat(const at::Tensor& one_value) {
  at::Tensor copies = allocate(kRepeatedLength, one_value.options());
  if (!copies.is_cpu()) return copies.fill_(one_value.as_strided({}, {}));
  // Here `fill_` would take as long as a pass over 2^16 elements.
  visit_dtype(*kernel_dtype(copies.scalar_type()), [&](auto element) {
    using T = decltype(element);
    std::fill_n(copies.mutable_data_ptr<T>(), kRepeatedLength, *one_value.const_data_ptr<T>());
  });
  return copies;
}

}  // namespace

Stream current_stream(at::Device device) {
  if (device.is_cpu()) return {};
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return {device.index(), stream.native_handle()};
}

PerChannel per_channel(const at::Tensor& tensor, int64_t channels, int64_t row) {
  if (!tensor.defined()) return {};
  return {static_cast<char*>(readable(tensor)) + row * channels * tensor.itemsize(),
          kernel_dtype(tensor.scalar_type()).value(), tensor.stride(0)};
}

Call::Call(const Kernels& kernels, const Layout& layout, const Launch& formula, Pass pass)
    : launch(formula), kernels_(kernels), layout_(layout) {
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

void Call::bind_read(Slot slot, const at::Tensor& given) {
  if (layout_.size() == 0) return;
  at::Tensor tensor = conformed(given, layout_.sizes());
  if (tensor.dtype() != layout_.options().dtype()) tensor = tensor.to(layout_.options().dtype());
  if (!place(slot, tensor, false)) {
    const bool repeated = is_one_value(tensor);
    if (!repeated && kernels_.gathers()) strides_[slot] = layout_.strides_to_gather(tensor);
    if (!strides_[slot]) tensor = repeated ? repeat(tensor) : layout_.densified(tensor);
    launch.operands[slot] = {readable(tensor), 0, repeated};
  }
  held_.push_back(std::move(tensor));
}

void Call::bind_written(Slot slot, const at::Tensor& tensor) {
  if (layout_.size() == 0) return;
  if (!tensor.is_neg() && place(slot, tensor, true)) return;
  copies_back_.emplace_back(tensor, layout_.empty());
  place(slot, copies_back_.back().second, true);
}

void Call::bind_table(Table table, const at::Tensor& given) {
  at::Tensor tensor = conformed(given, launch.box.channels).contiguous();
  const at::ScalarType wide_type = torch_dtype(wide(launch.dtype));
  if (tensor.scalar_type() != torch_dtype(launch.dtype) && tensor.scalar_type() != wide_type) {
    tensor = tensor.to(wide_type);
  }
  launch.tables[table] = per_channel(tensor);
  held_.push_back(std::move(tensor));
}

void Call::bind_mask(Mask mask, const at::Tensor& given) {
  const int64_t bytes = ceil_div<int64_t>(layout_.size(), 8);
  held_.push_back(conformed(given, bytes).contiguous());
  launch.masks[mask] = const_cast<uint8_t*>(held_.back().const_data_ptr<uint8_t>());
}

void Call::discard(Slot slot) {
  if (kernels_.discards()) {
    launch.operands[slot].repeated = true;
  } else {
    held_.push_back(layout_.empty());
    write(slot, held_.back());
  }
}

const Launch& Call::bound_launch() {
  // Only now, as a Call may have been moved.
  for (int slot = 0; slot < kFirstWritten; ++slot) {
    if (strides_[slot]) launch.operands[slot].strides = &*strides_[slot];
  }
  return launch;
}

void Call::copy_back() const {
  for (const auto& [tensor, result] : copies_back_) tensor.copy_(result);
}

PartialSums Call::allocate_sums() {
  const int count = launch.sum_count();
  if (count == 0) return {};
  const int64_t size = count * launch.box.samples * launch.box.channels;
  const at::TensorOptions options = layout_.options().dtype(torch_dtype(launch.sum_dtype()));
  const bool is_empty = layout_.size() == 0;
  const Partials shape = is_empty ? Partials() : kernels_.partials(bound_launch());
  const at::Tensor sums =
      is_empty ? at::zeros({size}, options) : allocate(size * shape.per_channel(), options);
  launch.partials = sums.mutable_data_ptr();
  return {sums, {launch.partials, launch.sum_dtype(), count, shape, launch.box.channels}};
}

PartialSums Call::run_into(PartialSums partial) {
  if (layout_.size() == 0) return partial;
  kernels_.run(bound_launch(), current_stream(layout_.options().device()));
  copy_back();
  if (const Partials shape = partial.sums.shape; shape.per_channel() > kMostPartials) {
    const at::Tensor pieces =
        partial.memory.view({-1, shape.groups, launch.box.channels, shape.pieces});
    partial.memory = pieces.sum({1, 3}).view(-1);
    partial.sums.data = partial.memory.const_data_ptr();
    partial.sums.shape = {};
  }
  return partial;
}

PartialSums Call::run() { return run_into(allocate_sums()); }

void Call::run_then(ChannelLaunch step, Call* next) {
  PartialSums partial = allocate_sums();
  step.sums = partial.sums;
  if (next && layout_.size() > 0 &&
      kernels_.run_in_slabs(bound_launch(), step, next->bound_launch())) {
    copy_back();
    return next->copy_back();
  }
  partial = run_into(std::move(partial));
  if (step.group > 0) partial = added_up(partial);
  step.sums = partial.sums;
  if (step.channels > 0) kernels_.run(step, current_stream(layout_.options().device()));
  if (next) next->run();
}

PartialSums Call::added_up(PartialSums partial) const {
  if (partial.sums.shape.per_channel() == 1) return partial;
  const int64_t channels = launch.box.samples * launch.box.channels;
  const at::Tensor totals = allocate(partial.sums.count * channels, partial.memory.options());
  add_up(partial, per_channel(totals),
         partial.sums.count > 1 ? per_channel(totals, channels, 1) : PerChannel());
  return {
      totals,
      {totals.const_data_ptr(), partial.sums.dtype, partial.sums.count, {}, launch.box.channels}};
}

void Call::add_up(const PartialSums& partial, PerChannel first, PerChannel second) const {
  ChannelLaunch totals;
  totals.channels = launch.box.samples * launch.box.channels;
  totals.sums = partial.sums;
  totals.grad_bias = first;
  totals.grad_weight = second;
  kernels_.run(totals, current_stream(layout_.options().device()));
}

}  // namespace fused_act
