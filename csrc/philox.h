// Dropout's random bits: Philox4x32-10 (Salmon et al., 2011), keyed by the call's seed and counted
// by mask byte. Any element's fate is then known to any thread, on any back end.
#pragma once

#include "scalar.h"

namespace fused_act {

// The kept bits of elements 8 * byte to 8 * byte + 7, from 16 random bits each.
FA_INLINE uint32_t draw_kept_byte(uint64_t seed, uint64_t byte, uint32_t drop_below) {
  uint32_t key0 = uint32_t(seed), key1 = uint32_t(seed >> 32);
  uint32_t words[4] = {uint32_t(byte), uint32_t(byte >> 32), 0, 0};
  FA_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t product0 = uint64_t(words[0]) * 0xD2511F53u;
    const uint64_t product1 = uint64_t(words[2]) * 0xCD9E8D57u;
    words[0] = uint32_t(product1 >> 32) ^ words[1] ^ key0;
    words[1] = uint32_t(product1);
    words[2] = uint32_t(product0 >> 32) ^ words[3] ^ key1;
    words[3] = uint32_t(product0);
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  uint32_t kept = 0;
  FA_UNROLL
  for (int i = 0; i < 4; ++i) {
    kept |= (words[i] & 0xFFFF) >= drop_below ? 1u << (2 * i) : 0;
    kept |= (words[i] >> 16) >= drop_below ? 2u << (2 * i) : 0;
  }
  return kept;
}

}  // namespace fused_act
