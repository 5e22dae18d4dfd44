// Dropout's random bits: Philox4x32-10 (Salmon et al., 2011), counted by mask byte and by the
// call's seed. Any element's fate is then known to any thread, on any back end.
#pragma once

#include "scalar.h"

namespace fused_act {

// Fixed, so that the twenty round keys are immediates and not registers.
constexpr uint64_t kPhiloxKey = 0x299F31D0'A4093822;

// From four counter words to four random words, for N counters at once. A Word holds 32 bits, or
// is a vector with 32 in the low half of each lane; `multiply` gives 64-bit products.
template <class Word, int N, class Multiply>
FA_INLINE void philox(Word (&words)[N][4], Multiply multiply) {
  uint32_t key0 = uint32_t(kPhiloxKey), key1 = uint32_t(kPhiloxKey >> 32);
  FA_UNROLL
  for (int round = 0; round < 10; ++round) {
    FA_UNROLL
    for (int i = 0; i < N; ++i) {
      const auto product0 = multiply(words[i][0], 0xD2511F53u);
      const auto product1 = multiply(words[i][2], 0xCD9E8D57u);
      words[i][0] = Word(product1 >> 32) ^ words[i][1] ^ key0;
      words[i][1] = Word(product1);
      words[i][2] = Word(product0 >> 32) ^ words[i][3] ^ key1;
      words[i][3] = Word(product0);
    }
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
}

// The kept bits of elements 8 * byte to 8 * byte + 7, from 16 random bits each.
FA_INLINE uint32_t draw_kept_byte(uint64_t seed, uint64_t byte, uint32_t drop_below) {
  uint32_t words[1][4] = {
      {uint32_t(byte), uint32_t(byte >> 32), uint32_t(seed), uint32_t(seed >> 32)}};
  philox(words, [](uint32_t a, uint32_t b) { return wide_product(a, b); });
  uint32_t kept = 0;
  FA_UNROLL
  for (int i = 0; i < 4; ++i) {
    kept |= (words[0][i] & 0xFFFF) >= drop_below ? 1u << (2 * i) : 0;
    kept |= words[0][i] >= drop_below << 16 ? 2u << (2 * i) : 0;
  }
  return drop_below > 0xFFFF ? 0 : kept;
}

}  // namespace fused_act
