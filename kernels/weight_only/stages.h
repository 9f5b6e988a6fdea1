// A consumer warp reads each step of weights, and widens it to 16 bits half by half.
#pragma once
#include "weight_only/scale_table.h"

namespace itfs::weight_only {

template <Widening kHow> class Stages : public TileRings {
 public:
  // Starts a tile: returns with its first step read. `warp` counts the consumers' warps.
  ITFS_DEVICE Stages(const TileRings& rings, int warp, const Places& places)
      : TileRings(rings),
        table_(rings, m_, block_.control.tables[kFormat.has_groups ? warp : 0], places),
        place_(places.weights) {
    open_weights(0);
    read_step(0);
  }

  ITFS_DEVICE void open_weights(u32 done) {
    weights_ = shared_address(weight_stage()) + place_;
    wait_for_weights();
    table_.fill(*this, done);
  }

  // `step` counts within the open stage.
  ITFS_DEVICE void read_step(u32 step) {
#pragma unroll
    for (int i = 0; i < 2 * kHalfVecs; ++i)
      load_matrices(weights_ ^ (step * 2 * kHalfVecs + i) * 16, packed_[i / kHalfVecs][i % kHalfVecs]);
    scales_ = table_.read(step);
  }

  // Reads the step after step `done` + i, in a loop that takes kSteps at a time. After the last step
  // that is stale weights, which saves a branch.
  template <int kSteps> ITFS_DEVICE void read_step_after(u32 done, int i) {
    const u32 next = (kSteps == kStageSteps ? i + 1 : done + i + 1) % kStageSteps;
    if (i == kSteps - 1 && next == 0 && done + kSteps < steps()) close_weights(), open_weights(done + kSteps);
    read_step(next);
  }

  ITFS_DEVICE void widen_half(int half) {
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) {
      const u32 words[] = {opaque(packed_[half][0][held]), packed_[half][kHalfVecs - 1][held]};
      const Vec16 wide = widen_held_row<kHow>(words, scales_, held, half);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fragments_[half][held / 2][i / 2][i % 2 * 2 + held % 2] = opaque(wide.words[i]);
    }
  }

  // A block's operand for one of the two 16s of K in half a step.
  ITFS_DEVICE const u32* fragment(int half, int block, int sixteen) const {
    return fragments_[half][block][sixteen];
  }

 private:
  static constexpr int kHalfVecs = kFormat.bits / 4;  // of a row, in half a step

  TableOfScales<kHow> table_;
  const u32 place_;                      // in a stage, of the row that this lane names to load_matrices()
  u32 weights_;                          // that row, in the open stage
  u32 packed_[2][kHalfVecs][kHeldRows];  // for each half of a step
  StepScales scales_;
  u32 fragments_[2][2][2][4];
};

}  // namespace itfs::weight_only
