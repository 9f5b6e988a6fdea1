// int4, in two's complement, with column 8i + j in nibble j of word i.
#pragma once
#include "numbers/numbers.h"
#if ITFS_HOPPER
#include "arch/hopper.h"
#endif

namespace itfs {

// Eight values as FP16, in the order 0 4 1 5 2 6 3 7. Each nibble is offset by 8 and put in the low bits of
// the FP16 number 1024, and one FMA then takes both offsets away.
ITFS_DEVICE Vec16 widen_int4(u32 word) {
  constexpr u32 kMinus1032 = 0xe408 * kBothHalves, kMinus72 = 0xd480 * kBothHalves;
  constexpr u32 kSixteenth = 0x2c00 * kBothHalves;
  Vec16 vec;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 nibbles = word >> 8 * i;
    vec.words[2 * i] =
        fma_fp16x2(mask_and_flip<0x000f000f, kFp16Of1024 | 0x00080008>(nibbles), kFp16One, kMinus1032);
    vec.words[2 * i + 1] =
        fma_fp16x2(mask_and_flip<0x00f000f0, kFp16Of1024 | 0x00800080>(nibbles), kSixteenth, kMinus72);
  }
  return vec;
}

// Puts eight 16-bit activations in the order of widen_int4().
ITFS_DEVICE Vec16 in_int4_order(const Vec16& vec) {
  const u32* w = vec.words;
  return {{pick_bytes<0x5410>(w[0], w[2]), pick_bytes<0x7632>(w[0], w[2]), pick_bytes<0x5410>(w[1], w[3]),
           pick_bytes<0x7632>(w[1], w[3])}};
}

#if ITFS_HOPPER
// Sixteen int4 values as e4m3. Each nibble indexes one of two 8-byte tables, depending on its sign.
ITFS_DEVICE Vec16 int4_to_fp8(const u32* words) {
  Vec16 vec;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 word = words[i / 2], shift = i % 2 * 16;
    const u32 positive = permute(0x44403800, 0x4e4c4a48, word >> shift);
    const u32 negative = permute(0xcaccced0, 0xb8c0c4c8, (word ^ 0x88888888) >> shift);
    const u32 is_negative = permute(word << 4, word, i % 2 ? 0xfbea : 0xd9c8);
    vec.words[i] = positive | (negative & is_negative);
  }
  return vec;
}
#endif

}  // namespace itfs
