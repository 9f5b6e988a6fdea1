// A consumer warp's view of the two rings. It reads each step of weights, and widens it half by half.
#pragma once
#include "weight_only/scale_table.h"

namespace itfs::weight_only {

// A warp's places in them, which last from tile to tile.
struct Rings {
  Ring weights, x;
};

ITFS_DEVICE void release(Barrier& empty) { arrive_at(lane_index() == 0, shared_address(&empty)); }

// Passes over a tile in which this consumer has no columns.
ITFS_DEVICE void skip_tile(const Block& block, const Matmul& mm, int width, Rings& rings) {
  Control& control = block.control;
#pragma unroll 1
  for (int step = 0; step < steps_of(mm); step += steps_in_x_stage(width)) {
    const bool has_weights = step % kStageSteps == 0;
    if (has_weights) wait(control.weights_full[rings.weights.index], rings.weights.phase);
    wait(control.x_full[rings.x.index], rings.x.phase);
    sync_warp();
    release(control.x_empty[rings.x.index]);
    rings.x.advance(block.p.x_stages);
    if (!has_weights) continue;
    release(control.weights_empty[rings.weights.index]);
    rings.weights.advance(block.p.weight_stages);
  }
}

template <Widening kHow> class Stages {
 public:
  // Starts a tile: returns with its first step's first half widened, and its x at hand.
  ITFS_DEVICE Stages(const Block& block, const MatmulParams& m, int warp, const Places& places, Rings& rings)
      : block_(block), m_(m), rings_(rings), table_(block, m, warp, places), place_(places.weights) {
    open_weights();
    read_step(0);
    widen_half(0);
    wait_for_x();
  }

  ITFS_DEVICE u32 steps() const { return steps_of(m_.mm); }
  ITFS_DEVICE const u8* first_x_stage() const { return block_.x_stage(0); }

  ITFS_DEVICE void wait_for_x() const { wait(block_.control.x_full[rings_.x.index], rings_.x.phase); }
  ITFS_DEVICE void release_x(int stage) const { release(block_.control.x_empty[stage]); }

  // Returns the stage that was last waited for.
  ITFS_DEVICE int take_x() {
    const int stage = rings_.x.index;
    rings_.x.advance(block_.p.x_stages);
    return stage;
  }

  // Reads the step after step `done` + i, in a loop that takes kSteps at a time. After the last step
  // that is stale weights, which saves a branch.
  template <int kSteps> ITFS_DEVICE void read_step_after(u32 done, int i) {
    const u32 next = (kSteps == kStageSteps ? i + 1 : done + i + 1) % kStageSteps;
    if (i == kSteps - 1 && next == 0 && done + kSteps < steps()) close_weights(), open_weights();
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

  ITFS_DEVICE void close_weights() {
    release(block_.control.weights_empty[rings_.weights.index]);
    rings_.weights.advance(block_.p.weight_stages);
  }

 private:
  static constexpr int kHalfVecs = kFormat.bits / 4;  // of a row, in half a step

  ITFS_DEVICE void open_weights() {
    const u8* const stage = block_.weight_stage(rings_.weights.index);
    weights_ = shared_address(stage) + place_;
    wait(block_.control.weights_full[rings_.weights.index], rings_.weights.phase);
    table_.fill(stage);
  }

  ITFS_DEVICE void read_step(u32 step) {
#pragma unroll
    for (int i = 0; i < 2 * kHalfVecs; ++i)
      load_matrices(weights_ ^ (step * 2 * kHalfVecs + i) * 16, packed_[i / kHalfVecs][i % kHalfVecs]);
    scales_ = table_.read(step);
  }

  const Block& block_;
  const MatmulParams& m_;
  Rings& rings_;
  TableOfScales<kHow> table_;
  const u32 place_;                      // in a stage, of the row that this lane names to load_matrices()
  u32 weights_;                          // that row, in the open stage
  u32 packed_[2][kHalfVecs][kHeldRows];  // for each half of a step
  StepScales scales_;
  u32 fragments_[2][2][2][4];
};

}  // namespace itfs::weight_only
