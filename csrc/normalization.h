// Batch norm's arithmetic by channel, between its passes over the tensor, for the CPU and CUDA.
#pragma once

#include <cmath>

#include "launch.h"

namespace fused_act {

FA_INLINE double read(const PerChannel& values, int64_t channel, double absent = 0) {
  if (!values.data) return absent;
  return visit_dtype(values.dtype, [&](auto element) {
    using T = decltype(element);
    return double(Wide<T>(static_cast<const T*>(values.data)[channel * values.stride]));
  });
}

FA_INLINE void write(const PerChannel& values, int64_t channel, double value) {
  if (!values.data) return;
  visit_dtype(values.dtype, [&](auto element) {
    using T = decltype(element);
    static_cast<T*>(values.data)[channel * values.stride] = T(Wide<T>(value));
  });
}

// From the moments about `pivot`, or else the running statistics, to the pipeline's tables.
FA_INLINE void prepare_norm_forward(const NormLaunch& norm, int64_t c) {
  double mean = read(norm.running_mean, c), variance = read(norm.running_var, c);
  if (norm.sum.data) {
    const double past_mean = mean, past_variance = variance, past = 1 - norm.momentum;
    const double offset = read(norm.sum, c) / norm.count;
    mean = read(norm.pivot, c) + offset;
    variance = read(norm.weighted_sum, c) / norm.count - offset * offset;
    if (variance < 0) variance = 0;
    const double unbiased = variance * norm.count / (norm.count - 1);
    write(norm.running_mean, c, past * past_mean + norm.momentum * mean);
    write(norm.running_var, c, past * past_variance + norm.momentum * unbiased);
  }
  const double inv_std = 1 / sqrt(variance + norm.eps);
  const double scale = read(norm.weight, c, 1) * inv_std;
  // Rounding a mean far above the deviation would show in the output, so the shift makes up for it.
  write(norm.statistics[kMean], c, mean);
  const double mean_error = mean - read(norm.statistics[kMean], c);
  write(norm.statistics[kMeanError], c, mean_error);
  write(norm.statistics[kInvStd], c, inv_std);
  write(norm.statistics[kNormScale], c, scale);
  write(norm.statistics[kNormShift], c, read(norm.bias, c) - mean_error * scale);
}

// From the sums of dz and dz * (x - center) to the parameters' gradients, and to the line in
// dx = scale * dz + tilt * (x - center) + shift.
FA_INLINE void prepare_norm_backward(const NormLaunch& norm, int64_t c) {
  const double mean_error = read(norm.statistics[kMeanError], c);
  const double inv_std = read(norm.statistics[kInvStd], c);
  const double share = -read(norm.statistics[kNormScale], c) / norm.count;
  const double grad_bias = read(norm.sum, c);
  const double grad_weight = (read(norm.weighted_sum, c) - mean_error * grad_bias) * inv_std;
  const double tilt = share * grad_weight * inv_std;
  write(norm.grad_bias, c, grad_bias);
  write(norm.grad_weight, c, grad_weight);
  write(norm.grad_tilt, c, tilt);
  write(norm.grad_shift, c, share * grad_bias - tilt * mean_error);
}

FA_INLINE void prepare_norm(const NormLaunch& norm, int64_t channel) {
  if (norm.pass == Pass::kForward) {
    prepare_norm_forward(norm, channel);
  } else {
    prepare_norm_backward(norm, channel);
  }
}

}  // namespace fused_act
