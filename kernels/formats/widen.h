// Widens quantised values to FP16, which holds every one of them exactly.
#pragma once
#include "formats/format.h"
#include "formats/fp8.h"
#include "formats/int4.h"
#include "formats/int8.h"

namespace itfs {

// When a mainloop multiplies 16-bit values, a quantised format without groups is widened to FP16, and the
// activations are scaled to fit FP16. A format with groups uses dequantize.h instead.
constexpr bool kWidens = kFormat.bits < 16 && !kFormat.has_groups;
constexpr Dtype kWide = kWidens ? kFp16 : kFormat.has_groups ? kBf16 : kFormat.dtype;

// Eight values as 16-bit ones. See in_weight_order() for their order.
template <Dtype kDtype> ITFS_DEVICE Vec16 widen(const u32* words) {
  Vec16 vec;
  if constexpr (kDtype == kInt4) {
    vec = widen_int4(words[0]);
  } else if constexpr (kDtype == kInt8) {
    widen_int8(words[0], vec.words);
    widen_int8(words[1], vec.words + 2);
  } else if constexpr (kDtype == kFp8 || kDtype == kFp8fnuz) {
    widen_fp8<kDtype>(words[0], vec.words);
    widen_fp8<kDtype>(words[1], vec.words + 2);
  } else {
    // A format with groups is never widened, but code that it shares with the others instantiates this.
    static_assert(kDtype == kBf16 || kDtype == kFp16 || kFormat.has_groups,
                  "each format needs its branch here");
    vec = vec_of(words);
  }
  return vec;
}

ITFS_DEVICE Vec16 widen_8_bit(Dtype dtype, const u32* words) {
  if (dtype == kFp8) return widen<kFp8>(words);
  return dtype == kInt8 ? widen<kInt8>(words) : widen<kFp8fnuz>(words);
}

// Puts eight activations in the order in which widen() gives the weights.
ITFS_DEVICE Vec16 in_weight_order(const Vec16& vec) { return kFormat.bits == 4 ? in_int4_order(vec) : vec; }

}  // namespace itfs
