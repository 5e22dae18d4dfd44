// The arithmetic by channel that follows a pass over the tensor, for the CPU and CUDA.
//
// `c` reads and writes one channel or a SIMD vector of them, as V.
#pragma once

#include "launch.h"

namespace fused_act {

// z = (x - center) * scale + shift
template <class Channels, class V>
FA_INLINE void write_norm_tables(const ChannelLaunch& norm, Channels c, V mean, V inv_std, V weight,
                                 V bias) {
  const V scale = weight * inv_std;
  // Rounding a mean far above the deviation would show in the output, so the shift makes up for it.
  c.write(norm.statistics[kMean], mean);
  const V mean_error = mean - c.read(norm.statistics[kMean]);
  c.write(norm.statistics[kMeanError], mean_error);
  c.write(norm.statistics[kInvStd], inv_std);
  c.write(norm.statistics[kNormScale], scale);
  c.write(norm.statistics[kNormShift], bias - mean_error * scale);
}

// From Σ (x - pivot) and Σ (x - pivot)^2.
template <class V>
FA_INLINE V variance_of(V sum, V squares, double count) {
  const V offset = sum / count, variance = squares / count - offset * offset;
  return variance < 0 ? V{} : variance;
}

// From the moments about `pivot`, or else the running statistics, to the pipeline's tables.
template <class Channels, class V>
FA_INLINE void prepare_norm_forward(const ChannelLaunch& norm, Channels c, V sum, V squares) {
  V mean = c.read(norm.running_mean), variance = c.read(norm.running_var);
  if (norm.sums.data) {
    const V past_mean = mean, past_variance = variance;
    const double past = 1 - norm.momentum;
    mean = c.read(norm.pivot) + sum / norm.count;
    variance = variance_of(sum, squares, norm.count);
    const V unbiased = variance * norm.count / (norm.count - 1);
    c.write(norm.running_mean, past * past_mean + norm.momentum * mean);
    c.write(norm.running_var, past * past_variance + norm.momentum * unbiased);
  }
  const V inv_std = 1 / c.sqrt(variance + norm.eps);
  write_norm_tables(norm, c, mean, inv_std, c.read(norm.weight, 1), c.read(norm.bias));
}

// From Σ dz and Σ dz (x - center) to the parameters' gradients. Returns the weight's.
template <class Channels, class V>
FA_INLINE V write_parameter_gradients(const ChannelLaunch& norm, Channels c, V sum,
                                      V weighted_sum) {
  const V about_the_mean = weighted_sum - c.read(norm.statistics[kMeanError]) * sum;
  const V grad_weight = about_the_mean * c.read(norm.statistics[kInvStd]);
  c.write(norm.grad_bias, sum);
  c.write(norm.grad_weight, grad_weight);
  return grad_weight;
}

// dx = scale dz + linear (x - center) + constant. The arguments are the parameters' gradients times
// the scale, averaged over the elements that share the statistics.
template <class Channels, class V>
FA_INLINE void write_gradient_tables(const ChannelLaunch& norm, Channels c, V of_bias,
                                     V of_weight) {
  const V linear = -of_weight * c.read(norm.statistics[kInvStd]);
  c.write(norm.grad_linear, linear);
  c.write(norm.grad_constant, -of_bias - linear * c.read(norm.statistics[kMeanError]));
}

template <class Channels, class V>
FA_INLINE void prepare_norm_backward(const ChannelLaunch& norm, Channels c, V sum, V weighted_sum) {
  const V grad_weight = write_parameter_gradients(norm, c, sum, weighted_sum);
  const V share = c.read(norm.statistics[kNormScale]) / norm.count;
  write_gradient_tables(norm, c, share * sum, share * grad_weight);
}

template <class Channels, class V>
FA_INLINE void finish(const ChannelLaunch& launch, Channels c, V sum, V second_sum) {
  switch (launch.step) {
    case ChannelStep::kTotals:
      c.write(launch.grad_weight, second_sum);
      return c.write(launch.grad_bias, sum);
    case ChannelStep::kNormForward:
      return prepare_norm_forward(launch, c, sum, second_sum);
    case ChannelStep::kNormBackward:
      return prepare_norm_backward(launch, c, sum, second_sum);
  }
}

}  // namespace fused_act
