// What channels.h does for batch norm, for one group of group norm.
#pragma once

#include "channels.h"
#include "one_channel.h"

namespace fused_act {

FA_INLINE double read_total(const ChannelLaunch& norm, int which, int64_t channel) {
  const PerChannel totals = {const_cast<void*>(norm.sums.data), norm.sums.dtype};
  return OneChannel{which * norm.channels + channel}.read(totals);
}

// Each channel's moments move to the first one's pivot. With d = pivot - first pivot:
//
//   Σ (x - first pivot)   = Σ (x - pivot) + n d
//   Σ (x - first pivot)^2 = Σ (x - pivot)^2 + d (2 Σ (x - pivot) + n d)
FA_INLINE void prepare_group_forward(const ChannelLaunch& norm, int64_t first) {
  const double pivot = OneChannel{first}.read(norm.pivot), count = norm.count * norm.group;
  double sum = 0, squares = 0;
  for (int64_t c = first; c < first + norm.group; ++c) {
    const double d = OneChannel{c}.read(norm.pivot) - pivot, own = read_total(norm, 0, c);
    sum += own + norm.count * d;
    squares += read_total(norm, 1, c) + d * (2 * own + norm.count * d);
  }
  const double mean = pivot + sum / count;
  const double inv_std = 1 / OneChannel::sqrt(variance_of(sum, squares, count) + norm.eps);
  OneChannel parameter = {first % norm.parameters};
  for (int64_t c = first; c < first + norm.group; ++c, ++parameter.channel) {
    write_norm_tables(norm, OneChannel{c}, mean, inv_std, parameter.read(norm.weight, 1),
                      parameter.read(norm.bias));
  }
}

// The parameters' gradients are still by sample.
FA_INLINE void prepare_group_backward(const ChannelLaunch& norm, int64_t first) {
  const double share = 1 / (norm.count * norm.group);
  double of_bias = 0, of_weight = 0;
  for (int64_t c = first; c < first + norm.group; ++c) {
    const double sum = read_total(norm, 0, c);
    const double scale = OneChannel{c}.read(norm.statistics[kNormScale]) * share;
    of_bias += scale * sum;
    of_weight +=
        scale * write_parameter_gradients(norm, OneChannel{c}, sum, read_total(norm, 1, c));
  }
  for (int64_t c = first; c < first + norm.group; ++c)
    write_gradient_tables(norm, OneChannel{c}, of_bias, of_weight);
}

FA_INLINE void finish_group(const ChannelLaunch& norm, int64_t group) {
  if (norm.step == ChannelStep::kNormForward)
    return prepare_group_forward(norm, group * norm.group);
  prepare_group_backward(norm, group * norm.group);
}

}  // namespace fused_act
