#include "replay.h"

#include "call.h"
#include "node.h"

namespace fused_act {

std::optional<MaskReplay> mask_replay(const Kernels* kernels, const Formula& formula,
                                      Features features, size_t first_position) {
  const bool is_leaky = formula.is<LeakyRelu>() && formula.a > 0;
  const bool keeps_the_sign = formula.features() == 0 && (formula.is_relu() || is_leaky);
  if (!kernels || !(features & kFromMasks) || !keeps_the_sign) return std::nullopt;
  const Mask mask = is_leaky ? kPositive : kPassed;
  const auto run = [=](const at::Tensor& output) {
    const KernelScope scope(output.device());
    const Layout layout(output);
    Call call(*kernels, layout, formula.launch(layout.dtype(), layout.box()), Pass::kForward);
    call.launch.features = formula.saving_masks();
    const at::Tensor bits = layout.empty_mask();
    call.read(kInput, output);
    call.mask(mask, bits);
    call.discard(kOutput);
    call.run();
    return bits;
  };
  return MaskReplay{first_position + mask, run};
}

}  // namespace fused_act
