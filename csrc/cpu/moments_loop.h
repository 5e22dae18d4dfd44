// Batch norm's statistics over one contiguous run.
#pragma once

#include "loops.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

template <class T>
void moments_loop(const Launch&, const Run& given) {
  using Lanes = Simd<Wide<T>>;
  using Doubles = Simd<double>;
  constexpr int kVectors = 4;
  constexpr int kElements = kVectors * Doubles::kLanes;
  const Run run = given;
  const T* x = static_cast<const T*>(run.operands[kInput]);
  const double* centers = static_cast<const double*>(run.tables[kCenter]) + run.entry;
  // The input is dense, so only a run of one pack starts past the table's first entry.
  double* all_sums = static_cast<double*>(run.sums[0]) + run.entry;
  double* all_squares = static_cast<double*>(run.sums[1]) + run.entry;

  // The table is the outer loop, so that its entries stay in registers each time they come round.
  for (int64_t entry = 0; entry < std::min(run.table_length, run.count); entry += kElements) {
    Doubles::V sums[kVectors], squares[kVectors];
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      sums[i] = Doubles::load(all_sums + entry + i * Doubles::kLanes);
      squares[i] = Doubles::load(all_squares + entry + i * Doubles::kLanes);
    }
    for (int64_t at = entry; at < run.count; at += run.table_length) {
      prefetch<kElements>(x + at, run.ahead);
      Doubles::V offsets[kVectors];
      FA_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const int first = i * Doubles::kLanes;
        const auto values = Lanes::load(x + at + first / Lanes::kLanes * Lanes::kLanes);
        offsets[i] = Lanes::to_doubles(values, i % 2) - Doubles::load(centers + entry + first);
      }
      if (__builtin_expect(run.count - at < kElements, false)) {
        const uint32_t live = (1u << (run.count - at)) - 1;
        FA_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          offsets[i] = Doubles::from_bits(live, i) ? offsets[i] : Doubles::V{};
        }
      }
      FA_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        sums[i] += offsets[i];
        squares[i] = Doubles::fma(offsets[i], offsets[i], squares[i]);
      }
    }
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      Doubles::store(all_sums + entry + i * Doubles::kLanes, sums[i]);
      Doubles::store(all_squares + entry + i * Doubles::kLanes, squares[i]);
    }
  }
}

}  // namespace
}  // namespace fused_act::cpu
