// The CPU back end: it spreads work over torch's threads, and hands contiguous runs to `Loops`.
#pragma once

#include "loops.h"

namespace fused_act::cpu {

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const Loops& loops) : loops_(loops) {}

  Partials partials(const Launch&) const override { return {}; }
  void run(const Launch& launch, Queue) const override;
  void run(const NormLaunch& launch, Queue) const override;
  int64_t workspace_bytes(const SoftmaxLaunch&) const override { return 0; }
  void run(const SoftmaxLaunch& launch, Queue) const override;

  const char* instruction_set() const { return loops_.instruction_set; }

 private:
  const Loops& loops_;
};

// For the instruction set that torch itself uses, which ATEN_CPU_CAPABILITY can lower.
const CpuKernels& kernels();

}  // namespace fused_act::cpu
