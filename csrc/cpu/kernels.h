// The CPU back end: it spreads work over torch's threads, and hands contiguous runs to `Loops`.
#pragma once

#include <vector>

#include "loops.h"

namespace fused_act::cpu {

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const Loops& loops) : loops_(loops) {}

  bool gathers() const override { return true; }
  bool discards() const override { return true; }
  Partials partials(const Launch&) const override { return {}; }
  void run(const Launch& launch, Stream) const override;
  void run(const ChannelLaunch& launch, Stream) const override;
  bool run_in_slabs(const Launch& summing, const ChannelLaunch& step,
                    const Launch& applying) const override;
  int64_t workspace_bytes(const SoftmaxLaunch&) const override { return 0; }
  void run(const SoftmaxLaunch& launch, Stream) const override;

  const char* instruction_set() const { return loops_.instruction_set; }

 private:
  const Loops& loops_;
};

// From the portable ones up to the instruction set that torch itself uses, which
// ATEN_CPU_CAPABILITY can lower.
const std::vector<CpuKernels>& usable_kernels();

inline const CpuKernels& kernels() { return usable_kernels().back(); }

}  // namespace fused_act::cpu
