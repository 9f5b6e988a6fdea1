// int8, in two's complement.
#pragma once
#include "numbers/numbers.h"

namespace itfs {

// Four values to two words of FP16. Each byte is offset by 128 and put in the low bits of the FP16 number
// 1024, and then both offsets are subtracted.
ITFS_DEVICE void widen_int8(u32 word, u32* wide) {
  constexpr u32 kMinus1152 = 0xe480 * kBothHalves;
  const u32 biased = word ^ 0x80808080;
  wide[0] = fma_fp16x2(pick_bytes<0x5150>(biased, kFp16Of1024), kFp16One, kMinus1152);
  wide[1] = fma_fp16x2(pick_bytes<0x5352>(biased, kFp16Of1024), kFp16One, kMinus1152);
}

// bf16 has only seven bits of mantissa, so a byte is converted in two parts: its low seven bits, less 128 if
// its sign bit is set.
ITFS_DEVICE void widen_int8_to_bf16(u32 word, u32* wide) {
  constexpr u32 kMinus128 = 0xc300 * kBothHalves;
  const u32 spread[2] = {pick_bytes<0x4140>(word, 0), pick_bytes<0x4342>(word, 0)};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wide[i] = fma_bf16x2(mask_and_flip<0x007f007f, kBf16Of128>(spread[i]), kBf16One,
                         mask_and_flip<0x00800080, kMinus128>(spread[i]));
  }
}

}  // namespace itfs
