// The arithmetic by channel, a vector of channels at a time.
#pragma once

#include "../kernel/channels.h"
#include "../kernel/one_channel.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

// Lanes past `count` read 1, and are not written.
struct ChannelVector {
  using Doubles = Simd<double>;
  using V = Doubles::V;

  int64_t first, count;

  static FA_INLINE V sqrt(V x) { return Doubles::sqrt(x); }

  FA_INLINE V read(const PerChannel& values, double absent = 0) const {
    if (!values.data) return Doubles::splat(absent);
    if (const float* floats = whole<float>(values)) return Doubles::load_floats(floats);
    if (const double* doubles = whole<double>(values)) return Doubles::load(doubles);
    V lanes = Doubles::splat(1);
    for (int lane = 0; lane < count; ++lane) lanes[lane] = OneChannel{first + lane}.read(values);
    return lanes;
  }

  FA_INLINE void write(const PerChannel& values, V lanes) const {
    if (!values.data) return;
    if (float* floats = whole<float>(values)) return Doubles::store_floats(floats, lanes);
    for (int lane = 0; lane < count; ++lane) OneChannel{first + lane}.write(values, lanes[lane]);
  }

  // Null unless the channels make a contiguous vector of T.
  template <class T>
  FA_INLINE T* whole(const PerChannel& values) const {
    const bool fits = values.dtype == kDTypeOf<T> && values.stride == 1 && count == Doubles::kLanes;
    return fits ? static_cast<T*>(values.data) + first : nullptr;
  }
};

// The CPU's passes leave one partial sum for each channel.
void finish_channels(const ChannelLaunch& given, int64_t begin, int64_t end) {
  constexpr int kLanes = Simd<double>::kLanes;
  const ChannelLaunch launch = given;
  PerChannel sums[2];
  for (int i = 0; i < launch.sums.count; ++i) {
    char* data = static_cast<char*>(const_cast<void*>(launch.sums.data));
    sums[i] = {data + i * launch.channels * size_of(launch.sums.dtype), launch.sums.dtype};
  }
  for (int64_t first = begin; first < end; first += kLanes) {
    const ChannelVector channels = {first, std::min<int64_t>(kLanes, end - first)};
    finish(launch, channels, channels.read(sums[0]), channels.read(sums[1]));
  }
}

}  // namespace
}  // namespace fused_act::cpu
