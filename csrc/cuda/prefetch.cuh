// Keeps a batch of steps in flight while a thread computes the batch before it.
//
// Batches, and not a ring of steps: a warp's loads share one scoreboard, so to wait for the oldest
// is to wait for them all.
#pragma once

#include "device.cuh"

namespace fused_act::cuda {

// What was fetched for kSteps steps.
template <class Fetched, int kSteps>
struct Batch {
  Fetched steps[kSteps];

  // `fetch` takes a `Fetched` to fill, and a step.
  template <class AnyStrip, class Fetch>
  FA_DEVICE Batch(const AnyStrip& strip, int first, Fetch fetch) {
    FA_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      if (strip.has_step(first + i)) fetch(steps[i], first + i);
    }
  }

  // Walks down the whole strip, from this first batch on. `compute` takes what `fetch` does.
  template <class AnyStrip, class Fetch, class Compute>
  FA_DEVICE void walk(AnyStrip& strip, Fetch fetch, Compute compute) {
    FA_NO_UNROLL
    while (strip.warp_steps() > 0) {
      const Batch current = arrived();
      *this = Batch(strip, kSteps, fetch);
      // Always true, but ptxas would put the loads off until late in a block that they share.
      if (copied(strip.warp_steps()) != 0) current.template compute_from<0>(strip, compute);
      strip.advance(kSteps);
    }
  }

 private:
  Batch() = default;

  // A copy, made before the next loads start: its wait would otherwise be a wait for those too.
  FA_DEVICE Batch arrived() const {
    uint32_t words[sizeof(Batch) / 4];
    memcpy(words, this, sizeof(Batch));
    FA_UNROLL
    for (uint32_t& word : words) word = copied(word);
    Batch copy;
    memcpy(static_cast<void*>(&copy), words, sizeof(Batch));
    return copy;
  }

  template <int kStep, class AnyStrip, class Compute>
  FA_DEVICE void compute_from(const AnyStrip& strip, Compute compute) const {
    compute(steps[kStep], kStep);
    if constexpr (kStep + 1 < kSteps) {
      if (kStep + 1 < strip.warp_steps()) compute_from<kStep + 1>(strip, compute);
    }
  }
};

}  // namespace fused_act::cuda
