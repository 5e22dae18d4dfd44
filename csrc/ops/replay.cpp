#include "replay.h"

#include "elementwise.h"

namespace fused_act {

std::optional<MaskReplay> mask_replay(const Kernels* kernels, const Formula& formula,
                                      Features features, size_t first_position) {
  const bool is_leaky = formula.is<LeakyRelu>() && formula.a > 0;
  const bool keeps_the_sign = formula.features() == 0 && (formula.is_relu() || is_leaky);
  if (!kernels || !(features & kFromMasks) || !keeps_the_sign) return std::nullopt;
  const size_t mask = is_leaky ? kPositive : kPassed;
  const auto run = [=](const at::Tensor& output) {
    Elementwise::Saved saved;
    Elementwise(kernels, formula, {output}).forward({output}, &saved, {});
    return saved[Elementwise::kItsPassed + mask];
  };
  return MaskReplay{first_position + mask, run};
}

}  // namespace fused_act
