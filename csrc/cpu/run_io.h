// How the pipeline reaches a run's operands, tables and masks.
#pragma once

#include "../kernel/pipeline.h"
#include "loops.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

// kExact promises that whatever is stored is a bfloat16 already. A pack has whole mask bytes.
template <class T, bool kExact, int kMostVectors = 4, bool kMayPrefetch = true>
class RunIo {
 public:
  using Lanes = Simd<Wide<T>>;
  using S = typename Lanes::S;
  using V = typename Lanes::V;
  static constexpr int kVectors =
      std::clamp(kMostVectors, 8 / Lanes::kLanes, kPack / Lanes::kLanes);
  static constexpr int kElements = kVectors * Lanes::kLanes;
  using Values = Pack<V, kVectors>;

  FA_INLINE explicit RunIo(const Run& run) : run_(run) {}

  FA_INLINE bool has_row() const { return run_.rows > 0; }
  FA_INLINE void next_row() {
    FA_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      run_.operands[slot] = static_cast<T*>(run_.operands[slot]) + run_.strides[slot];
    }
    run_.first_bit += run_.width;
    --run_.rows;
    at_ = 0;
  }
  FA_INLINE bool has_pack() const { return at_ < run_.count; }
  FA_INLINE void next_pack() { at_ += kElements; }

  FA_INLINE Values load(Slot slot) const {
    prefetch(slot, address(slot, 0));
    Values values;
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i) values[i] = Lanes::load(address(slot, i));
    return values;
  }
  FA_INLINE void store(Slot slot, const Values& values) const {
    prefetch(slot, address(slot, 0));
    FA_UNROLL
    for (int i = 0; i < kVectors; i += 2)
      Lanes::template store_two<kExact>(address(slot, i), values[i], values[i + 1]);
  }

  FA_INLINE V table(Table table, int vector) const {
    return Lanes::load(static_cast<const S*>(run_.tables[table]) + entry() +
                       vector * Lanes::kLanes);
  }

  FA_INLINE Bits draw_kept() const { return read_bits(run_.kept + (at_ >> 3)); }
  FA_INLINE Bits load_mask(Mask mask) const {
    const int64_t first = run_.first_bit + at_;
    const uint64_t last_byte = run_.masks[mask][(first + kElements - 1) >> 3];
    const uint64_t bytes = read_bits(run_.masks[mask] + (first >> 3)) | last_byte << kElements;
    return Bits(bytes >> (run_.first_bit & 7));
  }
  FA_INLINE void store_mask(Mask mask, Bits bits) const {
    memcpy(run_.masks[mask] + ((run_.first_bit + at_) >> 3), &bits, kElements / 8);
  }

  FA_INLINE void accumulate(int which, Values values) const {
    if (__builtin_expect(run_.count - at_ < kElements, false)) {
      const Bits live = (Bits(1) << (run_.count - at_)) - 1;
      FA_UNROLL
      for (int i = 0; i < kVectors; ++i) values[i] = Lanes::from_bits(live, i) ? values[i] : V{};
    }
    S* sums = static_cast<S*>(run_.sums[which]) + entry();
    FA_UNROLL
    for (int i = 0; i < kVectors; ++i, sums += Lanes::kLanes) {
      Lanes::store(sums, Lanes::load(sums) + values[i]);
    }
  }

 protected:
  FA_INLINE void prefetch(Slot slot, const T* pack) const {
    if (!kMayPrefetch || !run_.prefetches) return;
    FA_UNROLL
    for (int at = 0; at < kElements; at += 64 / sizeof(T))
      __builtin_prefetch(pack + run_.ahead[slot] + at);
  }

  FA_INLINE int64_t entry() const {
    return run_.entries[uint64_t(at_) / kPack] + (kElements == kPack ? 0 : at_ & (kPack - 1));
  }
  FA_INLINE T* address(Slot slot, int vector) const {
    return static_cast<T*>(run_.operands[slot]) + at_ + vector * Lanes::kLanes;
  }

  static FA_INLINE Bits read_bits(const uint8_t* bytes) {
    Bits bits = 0;
    memcpy(&bits, bytes, kElements / 8);
    return bits;
  }

  Run run_;  // A copy, which the compiler knows that no store can change.
  int64_t at_ = 0;
};

// Reads row-strided inputs where they lie, whatever their rows' length. A vector that holds a gap
// is a blend of two, whose spare lanes lie between live elements.
template <class T>
class GappedIo : public RunIo<T, false> {
  using Dense = RunIo<T, false>;
  using Dense::run_;

 public:
  using typename Dense::Lanes;
  using typename Dense::Values;

  FA_INLINE explicit GappedIo(const Run& run)
      : Dense(run), at_row_{0, run.before_gap}, at_pack_(at_row_) {}

  FA_INLINE void next_row() {
    Dense::next_row();
    const int64_t crossed = (run_.width - at_row_.left + run_.row) / run_.row;
    at_row_ = {at_row_.gaps + crossed, at_row_.left + crossed * run_.row - run_.width};
    at_pack_ = at_row_;
  }
  FA_INLINE void next_pack() {
    Dense::next_pack();
    for (at_pack_.left -= Dense::kElements; at_pack_.left < 0; at_pack_.left += run_.row) {
      ++at_pack_.gaps;
    }
  }

  FA_INLINE Values load(Slot slot) const {
    const T* from = Dense::address(slot, 0) + at_pack_.gaps * run_.gaps[slot];
    Dense::prefetch(slot, from);
    int64_t left = at_pack_.left;
    Values values;
    if (__builtin_expect(left >= Dense::kElements, true)) {
      FA_UNROLL
      for (int i = 0; i < Dense::kVectors; ++i) values[i] = Lanes::load(from + i * Lanes::kLanes);
      return values;
    }
    FA_UNROLL
    for (int i = 0; i < Dense::kVectors; ++i, from += Lanes::kLanes, left -= Lanes::kLanes) {
      values[i] = Lanes::load(from);
      if (left >= Lanes::kLanes) continue;
      from += run_.gaps[slot];
      values[i] = Lanes::from_bits((1u << left) - 1, 0) ? values[i] : Lanes::load(from);
      left += run_.row;
    }
    return values;
  }

 private:
  // How many gaps lie behind an element, and how many elements before the next.
  struct Place {
    int64_t gaps, left;
  } at_row_, at_pack_;
};

}  // namespace
}  // namespace fused_act::cpu
