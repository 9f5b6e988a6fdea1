// int8, in two's complement.
#pragma once
#include "numbers/numbers.h"

namespace itfs {

// Four values to two words of FP16. Each byte, offset by 128, becomes the low bits of 1024.
ITFS_DEVICE void widen_int8(u32 word, u32* wide) {
  constexpr u32 kMinus1152 = 0xe480 * kBothHalves;
  const u32 biased = word ^ 0x80808080;
  wide[0] = fma_fp16x2(pick_bytes<0x5150>(biased, kFp16Of1024), kFp16One, kMinus1152);
  wide[1] = fma_fp16x2(pick_bytes<0x5352>(biased, kFp16Of1024), kFp16One, kMinus1152);
}

}  // namespace itfs
