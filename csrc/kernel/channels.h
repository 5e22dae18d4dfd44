// The arithmetic by channel that follows a pass over the tensor, for the CPU and CUDA.
//
// `c` reads and writes one channel or a SIMD vector of them, as V.
#pragma once

#include "launch.h"

namespace fused_act {

// From the moments about `pivot`, or else the running statistics, to the pipeline's tables.
template <class Channels, class V>
FA_INLINE void prepare_norm_forward(const ChannelLaunch& norm, Channels c, V sum, V squares) {
  V mean = c.read(norm.running_mean), variance = c.read(norm.running_var);
  if (norm.sums.data) {
    const V past_mean = mean, past_variance = variance, offset = sum / norm.count;
    const double past = 1 - norm.momentum;
    mean = c.read(norm.pivot) + offset;
    variance = squares / norm.count - offset * offset;
    variance = variance < 0 ? V{} : variance;
    const V unbiased = variance * norm.count / (norm.count - 1);
    c.write(norm.running_mean, past * past_mean + norm.momentum * mean);
    c.write(norm.running_var, past * past_variance + norm.momentum * unbiased);
  }
  const V inv_std = 1 / c.sqrt(variance + norm.eps);
  const V scale = c.read(norm.weight, 1) * inv_std;
  // Rounding a mean far above the deviation would show in the output, so the shift makes up for it.
  c.write(norm.statistics[kMean], mean);
  const V mean_error = mean - c.read(norm.statistics[kMean]);
  c.write(norm.statistics[kMeanError], mean_error);
  c.write(norm.statistics[kInvStd], inv_std);
  c.write(norm.statistics[kNormScale], scale);
  c.write(norm.statistics[kNormShift], c.read(norm.bias) - mean_error * scale);
}

// From the sums of dz and dz * (x - center) to the parameters' gradients, and to the line in
// dx = scale * dz + tilt * (x - center) + shift.
template <class Channels, class V>
FA_INLINE void prepare_norm_backward(const ChannelLaunch& norm, Channels c, V grad_bias,
                                     V weighted_sum) {
  const V mean_error = c.read(norm.statistics[kMeanError]);
  const V inv_std = c.read(norm.statistics[kInvStd]);
  const V share = -c.read(norm.statistics[kNormScale]) / norm.count;
  const V grad_weight = (weighted_sum - mean_error * grad_bias) * inv_std;
  const V tilt = share * grad_weight * inv_std;
  c.write(norm.grad_bias, grad_bias);
  c.write(norm.grad_weight, grad_weight);
  c.write(norm.grad_tilt, tilt);
  c.write(norm.grad_shift, share * grad_bias - tilt * mean_error);
}

template <class Channels, class V>
FA_INLINE void finish(const ChannelLaunch& launch, Channels c, V sum, V second_sum) {
  switch (launch.step) {
    case ChannelStep::kBiasGradient:
      return c.write(launch.grad_bias, sum);
    case ChannelStep::kNormForward:
      return prepare_norm_forward(launch, c, sum, second_sum);
    case ChannelStep::kNormBackward:
      return prepare_norm_backward(launch, c, sum, second_sum);
  }
}

}  // namespace fused_act
