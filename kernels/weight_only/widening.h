// The ways in which the weight-only kernel widens weights. Each has its own loops over K.
#pragma once
#include "arch/hopper.h"
#include "formats/dequantize.h"

namespace itfs::weight_only {

// kCentred is for uint4 without zero points, to bf16.
enum Widening { kToBf16, kToFp16, kCentred };

// To keep the binary small, only this one's loops are unrolled.
constexpr Widening kUsualWidening = kFormat.dtype == kUint4 ? kCentred : kToBf16;

template <Widening kWay> struct Chosen {
  static constexpr Widening kHow = kWay;
};

// Calls `use` with the way that a matmul takes. The formats whose scales are bytes multiply only bf16.
template <class Use> ITFS_DEVICE float with_widening(const Matmul& mm, Use use) {
  if constexpr (!kFormat.has_groups || kFormat.dtype == kUint4) {
    if (mm.operand == kFp16) return use(Chosen<kToFp16>());
  }
  if constexpr (kFormat.dtype == kUint4) {
    if (mm.zero_points) return use(Chosen<kToBf16>());
  }
  return use(Chosen<kUsualWidening>());
}

template <Widening kHow> constexpr Dtype kOperandOf = kHow == kToFp16 ? kFp16 : kBf16;
// What the finished accumulators are multiplied by.
template <Widening kHow>
constexpr float kFactorOf = kHow == kCentred ? 0x1p69f : kDequantizedFactor<kOperandOf<kHow>>;

ITFS_DEVICE u32 times_power_of_two(u32 bf16_pair, int exponent, bool negate = false) {
  return fma_bf16x2(bf16_pair, (negate << 15 | (127 + exponent) << 7) * kBothHalves, 0x8000 * kBothHalves);
}

// A lane's scales for one step: a word for each held row, with each half of the step in a half of the word.
struct StepScales {
  Vec16 scales, zeros;
};

// As bf16, a byte's high nibble n alone is n * 2^-129, and its low one a sixteenth of that. Eight times a
// scale s is exact, so one FMA rounds (n - 8) * s * 2^-69 as dequantize() rounds (n - 8) * s. These are its
// two constants.
ITFS_DEVICE GroupScale centred_scale(u32 scales) {
  return {times_power_of_two(scales, 60), times_power_of_two(scales, -66, true)};
}

// A held row's eight weights in one half of a step.
template <Widening kHow>
ITFS_DEVICE Vec16 widen_held_row(const u32* words, const StepScales& step, int held, int half) {
  const GroupScale group = {in_both_halves(step.scales.words[held], half),
                            in_both_halves(step.zeros.words[held], half)};
  if constexpr (kHow == kCentred) {
    const u32 low_scale = in_both_halves(times_power_of_two(step.scales.words[held], 4), half);
    Vec16 vec;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 nibbles = words[0] >> i / 2 * 8 & (i % 2 ? 0xf0 : 0x0f) * kBothHalves;
      vec.words[i] = fma_bf16x2(nibbles, i % 2 ? group.scale : low_scale, group.zero);
    }
    return vec;
  } else {
    return dequantize<kOperandOf<kHow>>(words, group);
  }
}

}  // namespace itfs::weight_only
