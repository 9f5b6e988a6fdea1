// A consumer warp's loop over K. It widens half a step of weights while the half before it is multiplied.
#pragma once
#include "arch/wgmma.h"
#include "weight_only/scale_table.h"

namespace itfs::weight_only {

using Accums = float[2][kMaxWidth / 2];  // for each block of 64 rows of weights

// A consumer warp's places in the two rings, which last from tile to tile.
struct Rings {
  Ring weights, x;
};

ITFS_DEVICE void release(Barrier* barriers, Ring& ring, int stages) {
  arrive_at(lane_index() == 0, shared_address(barriers + ring.index));
  ring.advance(stages);
}

// Passes over a tile in which this consumer has no columns.
ITFS_DEVICE void skip_tile(const Block& block, const Matmul& mm, int width, Rings& rings) {
  Control& control = block.control;
#pragma unroll 1
  for (int step = 0; step < steps_of(mm); step += steps_in_x_stage(width)) {
    const bool has_weights = step % kStageSteps == 0;
    if (has_weights) wait(control.weights_full[rings.weights.index], rings.weights.phase);
    wait(control.x_full[rings.x.index], rings.x.phase);
    sync_warp();
    if (has_weights) release(control.weights_empty, rings.weights, block.p.weight_stages);
    release(control.x_empty, rings.x, block.p.x_stages);
  }
}

template <Dtype kOperand> class Mainloop {
 public:
  // `warp` counts the consumers' warps, and `column` is the tile's first.
  ITFS_DEVICE Mainloop(const Block& block, const Run& run, int column, int warp, Rings& rings)
      : block_(block),
        m_(block.p.matmuls[run.projection]),
        rings_(rings),
        table_(block, m_, run.tile.group, column, warp,
               stage_row(run, warp, lane_index() / 4, lane_index() % 4)) {
    const u32 row = stage_row(run, warp, lane_index() % 8, lane_index() / 8);
    place_ = row * kRowBytes + row % 8 * 16;
  }

  ITFS_DEVICE void multiply(int width, Accums& accums) {
    open_stage();
    read_step(0);
    widen_half(0);
    wait_for_x(rings_.x);
    choose_loop<kWidthUnit, kMaxWidth>(width, accums);
    close_stage();
  }

 private:
  static constexpr int kHalfVecs = kFormat.bits / 4;  // of a row, in half a step

  ITFS_DEVICE int stage_row(const Run& run, int warp, int quad, int seat) const {
    return warp / 4 * kOwnRows + seated_row(run.projection, m_.mm.gated, warp % 4, quad, seat);
  }

  ITFS_DEVICE void open_stage() {
    const u8* const stage = block_.weight_stage(rings_.weights.index);
    weights_ = shared_address(stage) + place_;
    wait(block_.control.weights_full[rings_.weights.index], rings_.weights.phase);
    table_.fill(stage);
  }

  ITFS_DEVICE void close_stage() {
    release(block_.control.weights_empty, rings_.weights, block_.p.weight_stages);
  }

  ITFS_DEVICE void wait_for_x(const Ring& ring) const { wait(block_.control.x_full[ring.index], ring.phase); }

  ITFS_DEVICE void read_step(u32 step) {
#pragma unroll
    for (int i = 0; i < 2 * kHalfVecs; ++i)
      load_matrices(weights_ ^ (step * 2 * kHalfVecs + i) * 16, packed_[i / kHalfVecs][i % kHalfVecs]);
    scales_ = table_.read(step);
  }

  ITFS_DEVICE void widen_half(int half) {
#pragma unroll
    for (int seat = 0; seat < kSeats; ++seat) {
      const u32 words[] = {opaque(packed_[half][0][seat]), packed_[half][kHalfVecs - 1][seat]};
      const Vec16 wide = dequantize<kOperand>(words, scales_.of(seat, half));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fragments_[half][seat / 2][i / 2][i % 2 * 2 + seat % 2] = opaque(wide.words[i]);
    }
  }

  template <int kWidth> ITFS_DEVICE void multiply_half(int half, u32 x, bool add, Accums& accums) const {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma_from_registers<kOperand, kWidth>(accums[i % 2], fragments_[half][i % 2][i / 2],
                                             describe_operand(x + 4 * half + i / 2 * 2), add || i >= 2);
    }
    wgmma_commit();
  }

  template <int kLeast, int kMost> ITFS_DEVICE void choose_loop(int width, Accums& accums) {
    constexpr int kMiddle = (kLeast + kMost) / 2 / kWidthUnit * kWidthUnit;
    if constexpr (kLeast == kMost) {
      loop<kLeast>(accums);
#pragma unroll
      for (int i = 0; i < kLeast; ++i) pin(accums[i % 2][i / 2]);
    } else if (width <= kMiddle) {
      choose_loop<kLeast, kMiddle>(width, accums);
    } else {
      choose_loop<kMiddle + kWidthUnit, kMost>(width, accums);
    }
  }

  // No wgmma is under way when a step ends. If one were, ptxas would keep its registers apart from those of
  // all the other widths, and run out. The last step widens stale weights, which saves a branch.
  template <int kWidth> ITFS_DEVICE void loop(Accums& accums) {
    constexpr int kSteps = steps_in_x_stage(kWidth);
    const u32 first_x = operand_address(block_.x_stage(0)), steps = steps_of(m_.mm);
    u32 done = 0;
#pragma unroll 1
    do {
      const int stage = rings_.x.index;
      const bool has_more = done + kSteps < steps;
      rings_.x.advance(block_.p.x_stages);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i > 0 && done + i == steps) break;
        const u32 x = first_x + stage * (kXStageBytes / 16) + i * (kWidth * kRowBytes / 16);
        multiply_half<kWidth>(0, x, i > 0 || done > 0, accums);
        widen_half(1);
        multiply_half<kWidth>(1, x, true, accums);
        const u32 next = (kSteps == kStageSteps ? i + 1 : done + i + 1) % kStageSteps;
        if (i == kSteps - 1 && next == 0 && has_more) close_stage(), open_stage();
        read_step(next);
        wgmma_wait<1>();
        widen_half(0);
        // Here, this branch also keeps ptxas from moving the next wait before the widening.
        if (i == kSteps - 1 && has_more) wait_for_x(rings_.x);
        wgmma_wait<0>();
      }
      arrive_at(lane_index() == 0, shared_address(block_.control.x_empty + stage));
    } while ((done += kSteps) < steps);
  }

  const Block& block_;
  const MatmulParams& m_;
  Rings& rings_;
  TableOfScales<kOperand> table_;
  u32 place_;                         // in a stage, of the row that this lane names to load_matrices()
  u32 weights_;                       // that row, in the open stage
  u32 packed_[2][kHalfVecs][kSeats];  // for each half of a step
  StepScales scales_;
  u32 fragments_[2][2][2][4];  // for each half, each block and each 16 of K
};

}  // namespace itfs::weight_only
