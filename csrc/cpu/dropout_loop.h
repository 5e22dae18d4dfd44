// Dropout's kept bits, a vector of counters at a time.
#pragma once

#include "../math/philox.h"
#include "loops.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

constexpr int kCounters = FA_VECTOR_BYTES / 8;
// A round is one long dependent chain, so as many run side by side as the registers hold.
constexpr int kChains = FA_VECTOR_BYTES == 64 ? 4 : 2;
using Counters = VectorOf<uint64_t, kCounters>::Type;
using Draws = VectorOf<uint16_t, 4 * kCounters>::Type;

FA_INLINE Counters multiply_low_halves(Counters a, uint32_t b) {
#ifdef FA_X86
  using Register = VectorOf<long long, kCounters>::Type;
  return Counters(FA_X86(mul_epu32)(Register(a), Register(Counters{} + b)));
#elif defined(__aarch64__)
  return Counters(vmull_n_u32(vmovn_u64(uint64x2_t(a)), b));
#else
  return (a & 0xFFFFFFFF) * b;
#endif
}

// The kept bits of the four draws in two words, one in each 16 bits of a lane.
FA_INLINE Counters kept_bits(Counters low, Counters high, uint16_t drop_below) {
  return Counters(Draws((low & 0xFFFFFFFF) | high << 32) >= drop_below) & 0x0008'0004'0002'0001;
}

FA_INLINE void store_low_bytes(uint8_t* to, Counters lanes) {
#if FA_VECTOR_BYTES == 64
  _mm512_mask_cvtepi64_storeu_epi8(to, 0xFF, __m512i(lanes));
#else
  FA_UNROLL
  for (int lane = 0; lane < kCounters; ++lane) to[lane] = uint8_t(lanes[lane]);
#endif
}

// The same bytes as draw_kept_byte. It fills `bytes` up to a multiple of 32.
void draw_kept(const Launch& launch, int64_t first_byte, int count, uint8_t* bytes) {
  if (launch.drop_below > 0xFFFF) return void(std::fill_n(bytes, count, 0));
  const Counters seed = Counters{} + launch.seed.read();
  const uint16_t drop_below = launch.drop_below;
  Counters next;
  for (int lane = 0; lane < kCounters; ++lane) next[lane] = first_byte + lane;
  for (int at = 0; at < count;) {
    Counters words[kChains][4];
    for (auto& word : words) {
      word[0] = next, word[1] = next >> 32, word[2] = seed, word[3] = seed >> 32;
      next += kCounters;
    }
    philox(words, [&](Counters a, uint32_t b) FA_LAMBDA { return multiply_low_halves(a, b); });
    FA_UNROLL
    for (int i = 0; i < kChains; ++i, at += kCounters) {
      const auto& word = words[i];
      Counters kept =
          kept_bits(word[0], word[1], drop_below) | kept_bits(word[2], word[3], drop_below) << 4;
      kept |= kept >> 32;
      kept |= kept >> 16;
      store_low_bytes(bytes + at, kept);
    }
  }
}

}  // namespace
}  // namespace fused_act::cpu
