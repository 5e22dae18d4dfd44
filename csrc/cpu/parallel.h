// Runs a range on torch's threads.
#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>
#include <mutex>

namespace fused_act::cpu {

// `at::parallel_for` would compile to our compiler's OpenMP runtime, which need not be torch's.
template <class Body>
void parallel_for(int64_t size, int64_t grain, Body body) {
  if (size <= 0) return;
  if (size <= grain) return body(0, size);
  // The C interface would reduce an exception to a code.
  std::exception_ptr failure;
  std::once_flag first_failure;
  auto guarded = [&, body](int64_t begin, int64_t end) {
    try {
      body(begin, end);
    } catch (...) {
      std::call_once(first_failure, [&] { failure = std::current_exception(); });
    }
  };
  const auto run = [](int64_t begin, int64_t end, void* erased) {
    (*static_cast<decltype(guarded)*>(erased))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, size, grain, run, &guarded) == AOTI_TORCH_SUCCESS);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fused_act::cpu
