// The group scales of a consumer warp's 32 rows of weights. Once a stage, each lane turns one row's into the
// form that group_scale() gives, so that the loop over K has only to read them from a table.
#pragma once
#include "weight_only/fragments.h"
#include "weight_only/rings.h"
#include "weight_only/widening.h"

namespace itfs::weight_only {

template <Widening kHow> class TableOfScales {
  static constexpr Dtype kOperand = kOperandOf<kHow>;
  static constexpr bool kHasZeros = kFormat.zero_points && kHow != kCentred;

 public:
  ITFS_DEVICE TableOfScales(const TileRings& rings, const MatmulParams& m, ScaleTable& table,
                            const Places& places)
      : m_(m),
        table_(table),
        scales_place_(rings.first_place(places.scales)),
        zeros_place_(rings.first_place(places.zero_points)) {
    sync_warp();
#pragma unroll
    for (int step = 0; kHasZeros && step < kStageSteps; ++step)
      entry(step, 1) = group_scale<kOperand>(kOperand, 0, 8).zero;
  }

  // From each of the tile's stages in turn. `done` steps come before this one.
  ITFS_DEVICE void fill(const TileRings& rings, u32 done) {
    if constexpr (kFormat.has_groups) {
      const u8* const scales = rings.scales_at(scales_place_);
      scales_place_ = rings.next_place(scales_place_, m_.scales);
      sync_warp();
      if constexpr (kFormat.zero_points) {
        fill_floats(scales);
        if (kHasZeros && m_.zero_points.data) {
          fill_zeros(rings.scales_at(zeros_place_));
          zeros_place_ = rings.next_place(zeros_place_, m_.zero_points);
        }
      } else if constexpr (kFormat.dtype == kNvfp4) {
        fill_e4m3(scales);
      } else {
        fill_e8m0(scales);
      }
      // Where K ends in half a step, the next scale is another row's. A NaN would get through the zeros of x.
      const u32 cut = m_.cut_step - done;
#pragma unroll
      for (int plane = 0; plane < kTablePlanes; ++plane) {
        if (cut < kStageSteps)
          reinterpret_cast<u8*>(&entry(cut, plane))[3] = 0;  // its sign and most of its exponent
      }
      sync_warp();
    }
  }

  ITFS_DEVICE StepScales read(int step) const {
    StepScales scales = {};
    const auto vec = [&](int plane) {
      return reinterpret_cast<const Vec16*>(table_.words[step][plane])[lane_index() / 4];
    };
    if (kFormat.has_groups) scales.scales = vec(kFormat.dtype == kNvfp4 ? lane_index() / 2 % 2 : 0);
    if (kFormat.zero_points) scales.zeros = vec(1);
    return scales;
  }

 private:
  ITFS_DEVICE u32& entry(int step, int plane) const { return table_.words[step][plane][lane_index()]; }

  ITFS_DEVICE void fill_e8m0(const u8* scales) const {
    u32 words[kStageSteps / 2];
    read_words(scales, words);
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      const u32 pair = permute(words[step / 2], 0, step % 2 ? 0x4342 : 0x4140);
      entry(step, 0) = lesser_halves((pair + kScaleBoost * kBothHalves) << 7, 0x7fff * kBothHalves);
    }
  }

  // A quad's first two lanes take one group of each half step, and its other two the next.
  ITFS_DEVICE void fill_e4m3(const u8* scales) const {
    u32 words[kStageSteps];
    read_words(scales, words);
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      u32 wide[2];
      widen_fp8<kFp8>(words[step], wide);
#pragma unroll
      for (int plane = 0; plane < kTablePlanes; ++plane) {
        const u32 pair =
            pack_pair<kBf16>(fp16_to_float(wide[0] >> 16 * plane), fp16_to_float(wide[1] >> 16 * plane));
        entry(step, plane) = times_power_of_two(pair, kScaleBoost);
      }
    }
  }

  // Half step i of a stage belongs to its group i >> shift().
  ITFS_DEVICE int shift() const { return m_.half_step_shift; }

  ITFS_DEVICE void fill_floats(const u8* scales) const {
    const Dtype dtype = m_.mm.block_scales.values.dtype;
    u32 words[kStageSteps];
    if (kOperand == kBf16 && dtype != kBf16) {
#pragma unroll 1
      for (int i = 0; i < 2 * kStageSteps; ++i) {
        const u32 scale = group_scale<kOperand>(dtype, load_bits({scales, dtype}, i >> shift()), 0).scale;
        entry(i / 2, 0) = pick_bytes<0x5432>(entry(i / 2, 0), scale);
      }
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) words[step] = entry(step, 0);
    } else if (shift() == 0) {
      read_words(scales, words);
    } else {
      u32 few[2];
      read_words(scales, few);
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step)
        words[step] = permute(few[0], few[1], 0x1010 + 0x2222 * (2 * step >> shift()));
    }
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      entry(step, 0) = kHow == kCentred ? centred_scale(words[step]).scale : words[step];
      if (kHow == kCentred) entry(step, 1) = centred_scale(words[step]).zero;
    }
  }

  ITFS_DEVICE void fill_zeros(const u8* zero_points) const {
    constexpr u32 kOfZero = kCountsInOnes<kOperand> | 0x8000 * kBothHalves;
    u32 words[2];
    read_words(zero_points, words);
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      const u32 pair =
          permute(words[0], words[1], (2 * step >> shift()) + 0x100 * ((2 * step + 1) >> shift()));
      entry(step, 1) = mask_and_flip<0xff * kBothHalves, kOfZero>(pair);
    }
  }

  const MatmulParams& m_;
  ScaleTable& table_;
  u32 scales_place_, zeros_place_;  // of this lane's first element, in a stage
};

}  // namespace itfs::weight_only
