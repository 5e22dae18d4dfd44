// The arithmetic by channel that follows a pass over the tensor, for the CPU and CUDA.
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

// A channel's sums, or a share of them.
struct Totals {
  double sum = 0;
  double weighted_sum = 0;
};

// Adds every `stride`th of the channel's partial sums, from `first` on.
FA_INLINE Totals add_partials(const ChannelLaunch& launch, int64_t c, int first, int stride) {
  const Sums& sums = launch.sums;
  const int pieces = int(sums.shape.pieces), count = sums.data ? int(sums.shape.per_channel()) : 0;
  const auto add = [&](const auto* partials) {
    const auto* weighted = partials + count * launch.channels;
    Totals totals;
    for (int i = first; i < count; i += stride) {
      const int64_t at = (i / pieces * launch.channels + c) * pieces + i % pieces;
      totals.sum += partials[at];
      if (sums.count == 2) totals.weighted_sum += weighted[at];
    }
    return totals;
  };
  return sums.dtype == DType::kFloat64 ? add(static_cast<const double*>(sums.data))
                                       : add(static_cast<const float*>(sums.data));
}

// From the moments about `pivot`, or else the running statistics, to the pipeline's tables.
FA_INLINE void prepare_norm_forward(const ChannelLaunch& norm, int64_t c, Totals totals) {
  double mean = read(norm.running_mean, c), variance = read(norm.running_var, c);
  if (norm.sums.data) {
    const double past_mean = mean, past_variance = variance, past = 1 - norm.momentum;
    const double offset = totals.sum / norm.count;
    mean = read(norm.pivot, c) + offset;
    variance = totals.weighted_sum / norm.count - offset * offset;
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
FA_INLINE void prepare_norm_backward(const ChannelLaunch& norm, int64_t c, Totals totals) {
  const double mean_error = read(norm.statistics[kMeanError], c);
  const double inv_std = read(norm.statistics[kInvStd], c);
  const double share = -read(norm.statistics[kNormScale], c) / norm.count;
  const double grad_bias = totals.sum;
  const double grad_weight = (totals.weighted_sum - mean_error * grad_bias) * inv_std;
  const double tilt = share * grad_weight * inv_std;
  write(norm.grad_bias, c, grad_bias);
  write(norm.grad_weight, c, grad_weight);
  write(norm.grad_tilt, c, tilt);
  write(norm.grad_shift, c, share * grad_bias - tilt * mean_error);
}

FA_INLINE void finish_channel(const ChannelLaunch& launch, int64_t channel, Totals totals) {
  switch (launch.step) {
    case ChannelStep::kBiasGradient:
      return write(launch.grad_bias, channel, totals.sum);
    case ChannelStep::kNormForward:
      return prepare_norm_forward(launch, channel, totals);
    case ChannelStep::kNormBackward:
      return prepare_norm_backward(launch, channel, totals);
  }
}

}  // namespace fused_act
