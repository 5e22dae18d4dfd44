// Shows Python how to compute the outputs of our autograd nodes again.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace fused_act {

void export_replays(py::module_& m);

}  // namespace fused_act
