// Runs a range on torch's threads.
#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

namespace fused_act::cpu {

// `at::parallel_for` would compile to our compiler's OpenMP runtime, which need not be torch's.
template <class Body>
void parallel_for(int64_t size, int64_t grain, Body body) {
  if (size <= 0) return;
  if (size <= grain) return body(0, size);
  const auto run = [](int64_t begin, int64_t end, void* erased) {
    (*static_cast<Body*>(erased))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, size, grain, run, &body) == AOTI_TORCH_SUCCESS,
              "a thread of fused_act's CPU kernels failed");
}

}  // namespace fused_act::cpu
