// A norm's statistics over one run.
#pragma once

#include "loops.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

// One vector's worth of `elements`, from `first` on.
template <class T>
FA_INLINE Simd<double>::V load_as_doubles(const T* elements, int first) {
  using Lanes = Simd<Wide<T>>;
  if constexpr (std::is_same_v<T, float>) {
    return Simd<double>::load_floats(elements + first);
  } else {
    const int lane = first % Lanes::kLanes;
    return Lanes::to_doubles(Lanes::load(elements + first - lane), lane != 0);
  }
}

constexpr int kMomentVectors = 4;
constexpr int kMomentColumns = kMomentVectors * Simd<double>::kLanes;

// Adds `rows` stretches of columns, from `at` on, to their sums, which stay in registers meanwhile.
template <class T>
FA_INLINE void add_moments(const Run& run, uint64_t at, const T* x, int64_t rows, int64_t stride) {
  using Doubles = Simd<double>;
  const int64_t entry = run.entries[at / kPack] + at % kPack;
  const double* centers = static_cast<const double*>(run.tables[kCenter]) + entry;
  double* all_sums = static_cast<double*>(run.sums[0]) + entry;
  double* all_squares = static_cast<double*>(run.sums[1]) + entry;
  Doubles::V sums[kMomentVectors], squares[kMomentVectors];
  FA_UNROLL
  for (int i = 0; i < kMomentVectors; ++i) {
    sums[i] = Doubles::load(all_sums + i * Doubles::kLanes);
    squares[i] = Doubles::load(all_squares + i * Doubles::kLanes);
  }
  for (int64_t row = 0; row < rows; ++row, x += stride) {
    Doubles::V offsets[kMomentVectors];
    FA_UNROLL
    for (int i = 0; i < kMomentVectors; ++i) {
      const int first = i * Doubles::kLanes;
      offsets[i] = load_as_doubles(x, first) - Doubles::load(centers + first);
    }
    if (__builtin_expect(run.count - at < kMomentColumns, false)) {
      const uint32_t live = (1u << (run.count - at)) - 1;
      FA_UNROLL
      for (int i = 0; i < kMomentVectors; ++i)
        offsets[i] = Doubles::from_bits(live, i) ? offsets[i] : Doubles::V{};
    }
    FA_UNROLL
    for (int i = 0; i < kMomentVectors; ++i) {
      // On some processors, additions share their units with the conversions.
      sums[i] = Doubles::fma(offsets[i], Doubles::splat(1), sums[i]);
      squares[i] = Doubles::fma(offsets[i], offsets[i], squares[i]);
    }
  }
  FA_UNROLL
  for (int i = 0; i < kMomentVectors; ++i) {
    Doubles::store(all_sums + i * Doubles::kLanes, sums[i]);
    Doubles::store(all_squares + i * Doubles::kLanes, squares[i]);
  }
}

template <class T>
void moments_loop(const Launch&, const Run& given) {
  const Run run = given;
  const T* x = static_cast<const T*>(run.operands[kInput]);
  if (run.rows == 1 && run.count % kPack == 0) {
    // As in group norm. The packs of one plane have the same entries, and so serve as rows.
    const int64_t packs = run.count / kPack;
    for (int64_t first = 0, end; first < packs; first = end) {
      for (end = first + 1; end < packs && run.entries[end] == run.entries[first];) ++end;
      for (int64_t at = first * kPack; at < (first + 1) * kPack; at += kMomentColumns)
        add_moments(run, at, x + at, end - first, kPack);
    }
    return;
  }
  constexpr int kRowsAtOnce = 4;  // Few enough streams for the prefetcher.
  const int64_t stride = run.strides[kInput];
  for (int64_t top = 0; top < run.rows; top += kRowsAtOnce, x += kRowsAtOnce * stride) {
    const int64_t rows = std::min<int64_t>(kRowsAtOnce, run.rows - top);
    for (int64_t at = 0; at < run.count; at += kMomentColumns)
      add_moments(run, at, x + at, rows, stride);
  }
}

}  // namespace
}  // namespace fused_act::cpu
