// A slot's result as bytes, which halves what a large batch sends to memory and back. Each
// kPartScaleColumns columns share a power of two, so small integers stay exact. A byte is the value plus 128.
// Those columns lie as wgmma leaves them: vector q holds columns 2q and 2q + 1 of every eight.
#pragma once
#include "numbers/numbers.h"

namespace itfs {

constexpr float kByteBias = 0x1p23f + 128;  // a sum with it has the byte for its lowest

// The power of two that brings `largest` to at most 127. It is infinite if `largest` is not finite.
ITFS_DEVICE float byte_step_for(float largest) {
  return as_float(greater(as_bits(largest * (1 / 63.5f)) & 0x7f800000, 1u << 23));
}

// NaN for an infinite step, since FP16 would saturate an infinity and so hide the fault.
ITFS_DEVICE float scale_of_bytes(float step, float weight) { return step * weight + (step - step); }

ITFS_DEVICE u32 to_bytes(float a, float b, float c, float d, float step) {
  const float inverse = as_float((254 << 23) - as_bits(step));
  const auto bits = [&](float value) { return as_bits(value * inverse + kByteBias); };
  return pick_bytes<0x5410>(pick_bytes<0x40>(bits(a), bits(b)), pick_bytes<0x40>(bits(c), bits(d)));
}

ITFS_DEVICE void add_bytes(const Vec16& vec, float scale, float (&sums)[2][8]) {
  const u32 high = as_bits(0x1p23f);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 word = vec.words[i];
    sums[0][2 * i] += (as_float(pick_bytes<0x7440>(word, high)) - kByteBias) * scale;
    sums[0][2 * i + 1] += (as_float(pick_bytes<0x7441>(word, high)) - kByteBias) * scale;
    sums[1][2 * i] += (as_float(pick_bytes<0x7442>(word, high)) - kByteBias) * scale;
    sums[1][2 * i + 1] += (as_float(pick_bytes<0x7443>(word, high)) - kByteBias) * scale;
  }
}

// Swaps word i of lane q with word q of lane i, among four adjacent lanes. Units of sums that came from
// add_bytes() then hold adjacent columns.
ITFS_DEVICE void transpose_words(Vec16& vec) {
#pragma unroll
  for (int mask = 1; mask < 4; mask *= 2) {
    const bool is_upper = lane_index() & mask;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & mask) continue;
      u32 &low = vec.words[i], &high = vec.words[i + mask];
      const u32 word = read_xor_lane(is_upper ? low : high, mask);
      low = is_upper ? word : low, high = is_upper ? high : word;
    }
  }
}

}  // namespace itfs
