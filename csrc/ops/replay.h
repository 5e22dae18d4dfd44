// How a node's output can be computed again, bit for bit, for fused_act/_recomputation.
#pragma once

#include <functional>

#include "formula.h"
#include "layout.h"

namespace fused_act {

struct Replay {
  // One of `run`'s arguments.
  struct Source {
    enum Kind { kAbsent, kSaved, kEdge } kind = kAbsent;
    size_t position = 0;  // Among the node's saved tensors, or its inputs.
  };

  std::vector<Source> sources;
  std::function<at::Tensor(const std::vector<at::Tensor>&)> run;
};

// How a node's saved mask can be read from its output, for when that is kept in any case.
struct MaskReplay {
  size_t position;  // Among the saved tensors.
  std::function<at::Tensor(const at::Tensor&)> run;
};

// For a chain with no gate or skip, whose two masks are saved from `first_position` on.
std::optional<MaskReplay> mask_replay(const Kernels* kernels, const Formula& formula,
                                      Features features, size_t first_position);

// An operation with no overloads of its own has neither.
template <class Operation>
std::optional<Replay> replay_of(const Operation&) {
  return std::nullopt;
}
template <class Operation>
std::optional<MaskReplay> mask_replay_of(const Operation&) {
  return std::nullopt;
}

}  // namespace fused_act
