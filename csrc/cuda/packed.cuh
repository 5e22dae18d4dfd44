// Elements as they lie in memory, moved 16 bytes at a time.
#pragma once

#include "device.cuh"

namespace fused_act::cuda {

constexpr int kPack = 8;

// The lanes below `count`, which may be any number.
template <int kLanes = kPack, class Count>
FA_DEVICE uint32_t first_lanes(Count count) {
  return count >= kLanes ? (1u << kLanes) - 1 : count <= 0 ? 0 : (1u << count) - 1;
}

// Lanes from `before_gap` on lie `gap` elements further, in the next row of a strided operand.
struct Gap {
  int before_gap = kPack;
  int64_t gap = 0;
};

// Word by word: a choice between two chunks of one array would put the array in local memory.
FA_DEVICE uint4 choose(bool first, uint4 a, uint4 b) {
  return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
}

// Loading does not convert, so that a thread can start many loads before it waits for one.
template <class T, int kLanes = kPack>
class Packed {
  using Element = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;
  static constexpr int kWords = sizeof(T) == 2 ? kLanes / 2 : kLanes;
  using Chunk = std::conditional_t<kLanes * sizeof(T) < 16, uint2, uint4>;
  static constexpr int kChunks = kLanes * sizeof(T) / sizeof(Chunk);

 public:
  FA_DEVICE void load_whole(const T* aligned) {
    FA_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const Chunk chunk = reinterpret_cast<const Chunk*>(aligned)[i];
      memcpy(words_ + i * kWords / kChunks, &chunk, sizeof(Chunk));
    }
  }

  FA_DEVICE void store_whole(T* aligned) const {
    FA_UNROLL
    for (int i = 0; i < kChunks; ++i)
      store_at_once(reinterpret_cast<Chunk*>(aligned) + i, chunk(i));
  }

  // Each odd thread's pack follows its neighbour's. They trade chunks, so that every instruction
  // writes whole sectors of 32 bytes. The whole warp must call it, and neighbours agree on `live`.
  FA_DEVICE void store_in_pairs(T* aligned, bool live) const {
    if constexpr (kChunks == 1) {
      if (live) store_whole(aligned);
    } else {
      const bool odd = threadIdx.x % 2;
      uint4* to = reinterpret_cast<uint4*>(aligned) + (odd ? 1 - kChunks : 0);
      FA_UNROLL
      for (int i = 0; i < kChunks; i += 2) {
        const uint4 traded = from_neighbour(choose(odd, chunk(i), chunk(i + 1)));
        if (!live) continue;
        store_at_once(to + i, choose(odd, traded, chunk(i)));
        store_at_once(to + i + kChunks, choose(odd, chunk(i + 1), traded));
      }
    }
  }

  // Lanes outside `live` read as 0.
  FA_DEVICE void load(const T* from, uint32_t live, Gap gap = {}) {
    if (is_whole(from, live, gap)) return load_whole(from);
    FA_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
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
    for (int lane = 0; lane < kLanes; ++lane) {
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

  FA_DEVICE void assign(const Wide<T> (&values)[kLanes]) {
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
    const bool contiguous = gap.before_gap >= kLanes || gap.gap == 0;
    return live == first_lanes<kLanes>(kLanes) && contiguous &&
           reinterpret_cast<uintptr_t>(at) % sizeof(Chunk) == 0;
  }

  template <class As, class Pointer>
  static FA_DEVICE As* address(Pointer first, int lane, Gap gap) {
    return reinterpret_cast<As*>(lane < gap.before_gap ? first : first + gap.gap) + lane;
  }

  FA_DEVICE Chunk chunk(int i) const {
    Chunk chunk;
    memcpy(&chunk, words_ + i * kWords / kChunks, sizeof(Chunk));
    return chunk;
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
