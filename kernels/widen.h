// Widens quantised values to FP16, which holds every one of them exactly.
#pragma once
#include "numbers.h"

namespace itfs {

ITFS_DEVICE Unit unit_of(const u32* words) { return {{words[0], words[1], words[2], words[3]}}; }

constexpr u32 kBothHalves = 0x00010001;
constexpr u32 kFp16One = 0x3c00 * kBothHalves;
constexpr u32 kFp16Of1024 = 0x6400 * kBothHalves;  // its low bits count in ones

template <Dtype kDtype> ITFS_DEVICE void widen_fp8_by_bits(u32 word, u32* wide) {
  constexpr u32 kRebias = (kDtype == kFp8 ? 0x5c00 : 0x5800) * kBothHalves;  // 256 or 128
  const u32 spread[2] = {pick_bytes<0x1404>(word, 0), pick_bytes<0x3424>(word, 0)};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wide[i] = fma_fp16x2((spread[i] & 0x80008000) | (spread[i] >> 1 & 0x3f803f80), kRebias, 0);
  }
  // The four meet in one dot product, so it doesn't matter which of them becomes the NaN.
  const u32 zero_if_nan = kDtype == kFp8 ? ~word & 0x7f7f7f7f : word ^ 0x80808080;
  if ((zero_if_nan - 0x01010101) & ~zero_if_nan & 0x80808080) wide[0] = 0x7e00;
}

// Four 8-bit values to two words.
template <Dtype kDtype> ITFS_DEVICE void widen_bytes(u32 word, u32* wide) {
  if constexpr (kDtype == kInt8) {
    constexpr u32 kMinus1152 = 0xe480 * kBothHalves;
    const u32 biased = word ^ 0x80808080;
    wide[0] = fma_fp16x2(pick_bytes<0x5150>(biased, kFp16Of1024), kFp16One, kMinus1152);
    wide[1] = fma_fp16x2(pick_bytes<0x5352>(biased, kFp16Of1024), kFp16One, kMinus1152);
  } else if constexpr (kDtype == kNativeFp8) {
    native_fp8_to_fp16(word, wide);
  } else {
    widen_fp8_by_bits<kDtype>(word, wide);
  }
}

// Eight values to a unit. int4 comes out in the order 0 4 1 5 2 6 3 7: see in_weight_order().
template <Dtype kDtype> ITFS_DEVICE Unit widen(const u32* words) {
  Unit unit;
  if constexpr (kDtype == kInt4) {
    constexpr u32 kMinus1032 = 0xe408 * kBothHalves, kMinus72 = 0xd480 * kBothHalves;
    constexpr u32 kSixteenth = 0x2c00 * kBothHalves;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 nibbles = words[0] >> 8 * i;
      unit.words[2 * i] =
          fma_fp16x2(mask_and_flip<0x000f000f, kFp16Of1024 | 0x00080008>(nibbles), kFp16One, kMinus1032);
      unit.words[2 * i + 1] =
          fma_fp16x2(mask_and_flip<0x00f000f0, kFp16Of1024 | 0x00800080>(nibbles), kSixteenth, kMinus72);
    }
  } else if constexpr (bits_of(kDtype) == 8) {
    widen_bytes<kDtype>(words[0], unit.words);
    widen_bytes<kDtype>(words[1], unit.words + 2);
  } else {
    unit = unit_of(words);
  }
  return unit;
}

ITFS_DEVICE Unit widen_8_bit(Dtype dtype, const u32* words) {
  if (dtype == kFp8) return widen<kFp8>(words);
  return dtype == kInt8 ? widen<kInt8>(words) : widen<kFp8fnuz>(words);
}

// Puts a unit of activations in the order of widen<kDtype>().
template <Dtype kDtype> ITFS_DEVICE Unit in_weight_order(const Unit& unit) {
  if constexpr (kDtype != kInt4) return unit;
  const u32* w = unit.words;
  return {{pick_bytes<0x5410>(w[0], w[2]), pick_bytes<0x7632>(w[0], w[2]), pick_bytes<0x5410>(w[1], w[3]),
           pick_bytes<0x7632>(w[1], w[3])}};
}

}  // namespace itfs
