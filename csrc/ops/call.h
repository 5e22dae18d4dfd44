// Binds tensors to a `Launch`, copying only those that no kernel can address, and runs it.
#pragma once

#include <c10/util/SmallVector.h>

#include "layout.h"

namespace fused_act {

// The device's current stream. The caller makes the device current.
Stream current_stream(at::Device device);

// `row` of a tensor that holds rows of `channels` elements; nothing for an undefined tensor.
PerChannel per_channel(const at::Tensor& tensor, int64_t channels = 0, int64_t row = 0);

// What a pass has summed by channel, if anything.
struct PartialSums {
  at::Tensor memory;
  Sums sums;
};

class Call {
 public:
  // `formula` has everything but the pass and the pointers.
  Call(const Kernels& kernels, const Layout& layout, const Launch& formula, Pass pass);

  // All of these ignore an undefined tensor.
  void read(Slot slot, const at::Tensor& tensor) {
    if (tensor.defined()) bind_read(slot, tensor);
  }
  void write(Slot slot, const at::Tensor& tensor) {
    if (tensor.defined()) bind_written(slot, tensor);
  }
  void table(Table table, const at::Tensor& tensor) {
    if (tensor.defined()) bind_table(table, tensor);
  }
  void mask(Mask mask, const at::Tensor& tensor) {
    if (tensor.defined()) bind_mask(mask, tensor);
  }

  // For a pass that is run for its masks alone.
  void discard(Slot slot);

  PartialSums run();
  // Runs this pass, then `step` on its sums, then any pass that reads what `step` wrote.
  void run_then(ChannelLaunch step, Call* next);
  // What `run` returned, as one sum for each channel.
  PartialSums added_up(PartialSums partial) const;
  void add_up(const PartialSums& partial, PerChannel first, PerChannel second = {}) const;

  Launch launch;

 private:
  void bind_read(Slot slot, const at::Tensor& tensor);
  void bind_written(Slot slot, const at::Tensor& tensor);
  void bind_table(Table table, const at::Tensor& tensor);
  void bind_mask(Mask mask, const at::Tensor& tensor);
  const Launch& bound_launch();
  void copy_back() const;
  PartialSums allocate_sums();
  PartialSums run_into(PartialSums partial);
  bool place(Slot slot, const at::Tensor& tensor, bool written);
  at::Tensor conformed(const at::Tensor& tensor, at::IntArrayRef sizes) const;

  const Kernels& kernels_;
  const Layout& layout_;
  std::optional<Strides> strides_[kFirstWritten];
  c10::SmallVector<at::Tensor, 8> held_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> copies_back_;
};

}  // namespace fused_act
