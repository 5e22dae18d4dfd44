// One channel's values, in whatever dtype they are stored, for channels.h.
#pragma once

#include <cmath>

#include "launch.h"

namespace fused_act {

struct OneChannel {
  int64_t channel;

  static FA_INLINE double sqrt(double x) { return ::sqrt(x); }

  FA_INLINE double read(const PerChannel& values, double absent = 0) const {
    if (!values.data) return absent;
    return visit_dtype(values.dtype, [&](auto element) {
      using T = decltype(element);
      return double(Wide<T>(static_cast<const T*>(values.data)[channel * values.stride]));
    });
  }

  FA_INLINE void write(const PerChannel& values, double value) const {
    if (!values.data) return;
    visit_dtype(values.dtype, [&](auto element) {
      using T = decltype(element);
      static_cast<T*>(values.data)[channel * values.stride] = T(Wide<T>(value));
    });
  }
};

}  // namespace fused_act
