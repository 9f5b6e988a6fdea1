// Turns MXFP4 into e5m2 with each group's scale multiplied in, for the FP8 tensor cores. That is exact for 27
// powers of two, which are chosen for each row by its first scales. See recompute.h for any other scale.
#pragma once
#include "weight_only/fragments.h"
#include "weight_only/rings.h"

namespace itfs::weight_only {

// A step is four groups. Each lane of a quad holds one of them, and gives a quarter of it to each wgmma.
class Fp8Stages : public TileRings {
 public:
  // Starts a tile: returns with its first step read.
  ITFS_DEVICE Fp8Stages(const TileRings& rings, Projection projection, const Places& places)
      : TileRings(rings),
        block_flips_(read_lane(flips_for(held_row(projection, m_.mm.gated, true, 0, 0, 2)), 0)),
        place_(opaque(places.weights ^ own_group() * 16)) {
    const u32 scales = first_place(places.scales);
    u32 first[1], top = kBelow;
    wait_for_weights();
    read_words(scales_at(scales), first);
#pragma unroll
    for (int i = 0; i < 4; ++i) top = greater(top, first[0] >> 8 * i & 0xff);
    const u32 lowest = lesser(top - kBelow, kNan - kPowers);
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) {
      scale_places_[held] = read_lane(scales, lane_index() / 4 * 4 + held) + own_group();
      lowest_[held] = read_lane(lowest, lane_index() / 4 * 4 + held);
    }
    read_step(0);
  }

  // After the last step that is stale weights, which saves a branch.
  ITFS_DEVICE void read_step_after(u32 done) {
    if (done % kSteps == kSteps - 1 && done + 1 < steps()) {
      close_weights();
#pragma unroll
      for (u32& place : scale_places_) place = next_place(place - own_group(), m_.scales) + own_group();
      wait_for_weights();
    }
    read_step(done + 1);
  }

  // `step` is the one that was read last. A group of zeros is exact with any scale but NaN. Checkpoints are
  // padded with such groups.
  ITFS_DEVICE void check_scales(u32 step) {
    if (!ballot(greater(greater(powers_[0], powers_[1]), greater(powers_[2], powers_[3])) >= kPowers)) return;
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) {
      const u32* const words = packed_[held].words;
      const bool counts = ((words[0] | words[1] | words[2] | words[3]) & 0x77777777) |
                          (powers_[held] + lowest_[held] == kNan);
      is_inexact_ |= counts & (powers_[held] >= kPowers) & (4 * step + own_group() < u32(m_.mm.k) / 32);
    }
  }

  // The weights come out negated: the positive ones get the sign bit.
  ITFS_DEVICE void widen_quarter(int quarter) {
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) {
      if (quarter == 0) make_codes(held);
      const u32 word = opaque(packed_[held].words[quarter]), sizes = word & 0x77777777;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // A nibble that has its sign set picks zero.
        const u32 positives = permute(half_signs_, half_signs_, i ? high_half(word) : word);
        fragments_[quarter % 2][held / 2][2 * i + held % 2] =
            opaque(permute(codes_[held][0], codes_[held][1], i ? high_half(sizes) : sizes) + 2 * positives);
      }
    }
  }

  ITFS_DEVICE const u32* fragment(int quarter, int block) const { return fragments_[quarter % 2][block]; }

  // What multiplies a held row's accumulators.
  ITFS_DEVICE float factor(int held) const { return -as_float((lowest_[held] + 13) << 23); }
  ITFS_DEVICE bool is_inexact() const { return is_inexact_; }

 private:
  static constexpr u32 kSteps = kStageK / kFp8StepK, kNan = 255;
  // Of the powers, this many lie below the largest of the row's first four scales.
  static constexpr u32 kPowers = 27, kBelow = 15;

  static ITFS_DEVICE u32 own_group() { return lane_index() % 4; }

  // What XOR with a row's number does to its swizzled place.
  static ITFS_DEVICE u32 flips_for(u32 row) { return row * kRowBytes | row % 8 * 16; }

  // The uniform terms are hidden, so that each load adds them itself.
  ITFS_DEVICE void read_step(u32 step) {
    const u32 within = step % kSteps;
    const u8* const scales = opaque_shared(scales_at(4 * within));
    const u8* const weights = opaque_shared(weight_stage());
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) powers_[held] = scales[scale_places_[held]] - lowest_[held];
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) {
      const u32 flips = flips_for(held % 2) ^ held / 2 * block_flips_ ^ within * (kRowBytes / 2);
      packed_[held] = *reinterpret_cast<const Vec16*>(weights + (place_ ^ opaque(flips)));
    }
  }

  ITFS_DEVICE void make_codes(int held) {
    codes_[held][0] = powers_[held] * 0x04040400 + 0x0a080400;  // 1.5, 1, 0.5 and 0
    codes_[held][1] = powers_[held] * 0x04040404 + 0x12100e0c;  // 6, 4, 3 and 2
  }

  const u32 block_flips_;  // from a lane's place in one block to that in the other
  const u32 place_;        // in a stage, of this lane's first group
  u32 scale_places_[kHeldRows];
  u32 lowest_[kHeldRows];  // of the scales that can be multiplied in
  u32 is_inexact_ = 0;
  const u32 half_signs_ = 0x40404040 | place_ >> 31;  // hidden, so that it stays in a register
  Vec16 packed_[kHeldRows];
  u32 powers_[kHeldRows];    // of the step's scales, above the lowest
  u32 codes_[kHeldRows][2];  // the e5m2 of FP4's eight sizes, times the group's scale
  u32 fragments_[2][2][4];
};

}  // namespace itfs::weight_only
