// Eight elements as they lie in memory, moved 16 bytes at a time.
#pragma once

#include "device.cuh"

namespace fused_act::cuda {

constexpr int kPack = 8;
constexpr uint32_t kWholePack = 0xFF;

// The lanes below `count`, which may be any number.
FA_DEVICE uint32_t first_lanes(int64_t count) {
  return count >= kPack ? kWholePack : count <= 0 ? 0 : (1u << count) - 1;
}

// Lanes from `before_gap` on lie `gap` elements further, in the next row of a strided operand.
struct Gap {
  int before_gap = kPack;
  int64_t gap = 0;
};

// Loading does not convert, so that a thread can start many loads before it waits for one.
template <class T>
class Packed {
  using Element = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;
  static constexpr int kWords = sizeof(T) == 2 ? kPack / 2 : kPack;
  static constexpr int kChunks = kPack * sizeof(T) / 16;

 public:
  FA_DEVICE void load_whole(const T* aligned) {
    FA_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const uint4 chunk = reinterpret_cast<const uint4*>(aligned)[i];
      memcpy(words_ + i * kWords / kChunks, &chunk, 16);
    }
  }

  FA_DEVICE void store_whole(T* aligned) const {
    FA_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      uint4 chunk;
      memcpy(&chunk, words_ + i * kWords / kChunks, 16);
      store_at_once(reinterpret_cast<uint4*>(aligned) + i, chunk);
    }
  }

  // Lanes outside `live` read as 0.
  FA_DEVICE void load(const T* from, uint32_t live, Gap gap = {}) {
    if (is_whole(from, live, gap)) return load_whole(from);
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      const Element element = live >> lane & 1 ? *address<const Element>(from, lane, gap) : 0;
      if constexpr (sizeof(T) == 2) {
        words_[lane / 2] = lane % 2 ? words_[lane / 2] | uint32_t(element) << 16 : element;
      } else {
        words_[lane] = element;
      }
    }
  }

  FA_DEVICE void store(T* to, uint32_t live, Gap gap = {}) const {
    if (is_whole(to, live, gap)) return store_whole(to);
    FA_UNROLL
    for (int lane = 0; lane < kPack; ++lane) {
      if (live >> lane & 1) *address<Element>(to, lane, gap) = element(lane);
    }
  }

  FA_DEVICE Wide<T> operator[](int lane) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bits_as<float>(lane % 2 ? words_[lane / 2] & 0xFFFF0000 : words_[lane / 2] << 16);
    } else {
      return Wide<T>(bits_as<T>(element(lane)));
    }
  }

  FA_DEVICE void assign(const Wide<T> (&values)[kPack]) {
    FA_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        words_[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
      } else {
        words_[i] = values[i];
      }
    }
  }

 private:
  static FA_DEVICE bool is_whole(const T* at, uint32_t live, Gap gap) {
    const bool contiguous = gap.before_gap >= kPack || gap.gap == 0;
    return live == kWholePack && contiguous && reinterpret_cast<uintptr_t>(at) % 16 == 0;
  }

  template <class As, class Pointer>
  static FA_DEVICE As* address(Pointer first, int lane, Gap gap) {
    return reinterpret_cast<As*>(lane < gap.before_gap ? first : first + gap.gap) + lane;
  }

  FA_DEVICE Element element(int lane) const {
    if constexpr (sizeof(T) == 2) {
      return uint16_t(words_[lane / 2] >> (lane % 2 * 16));
    } else {
      return words_[lane];
    }
  }

  Word words_[kWords];
};

}  // namespace fused_act::cuda
