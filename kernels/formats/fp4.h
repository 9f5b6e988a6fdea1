// FP4 (e2m1), with column 2i in the low nibble of byte i: the values of MXFP4 and NVFP4.
#pragma once
#include "numbers/numbers.h"

namespace itfs {

// Eight values as bf16, in the order of widen_int4(). The exponents are not rebiased, so each value is 2^126
// times too small.
ITFS_DEVICE Vec16 place_fp4_in_bf16(u32 word) {
  constexpr u32 kLowSigns = 0x2200 * kBothHalves, kHighSigns = 0x8800 * kBothHalves,
                kUsed = 0x81c0 * kBothHalves;
  // In these two words each sign lies seven bits above its value, as it must in bf16.
  const u32 low = select_bits<kLowSigns>(word << 6, word), high = select_bits<kHighSigns>(word, word >> 6);
  return {{low << 6 & kUsed, low << 2 & kUsed, high << 4 & kUsed, high & kUsed}};
}

}  // namespace itfs
