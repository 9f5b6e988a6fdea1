// A consumer warp's view of the rings of weights, scales and x.
#pragma once
#include "weight_only/block.h"

namespace itfs::weight_only {

// A warp's places in them, which last from tile to tile.
struct Rings {
  Ring weights, x;
  int scales = 0;  // in bytes
};

// Serves one tile.
class TileRings {
 public:
  // `frees_x` is false if the next tile has the same x.
  ITFS_DEVICE TileRings(const Block& block, const MatmulParams& m, Rings& rings, bool frees_x)
      : block_(block), m_(m), rings_(rings), frees_x_(frees_x) {}

  ITFS_DEVICE u32 steps() const { return block_.steps_of(m_.mm); }
  ITFS_DEVICE const u8* first_x_stage() const { return block_.x_stage(0); }

  ITFS_DEVICE void wait_for_x() const { wait(block_.control.x_full[rings_.x.index], rings_.x.phase); }
  ITFS_DEVICE void release_x(int stage) const { release(block_.control.x_empty[stage], frees_x_); }

  // Returns the stage that was last waited for.
  ITFS_DEVICE int take_x() {
    const int stage = rings_.x.index;
    rings_.x.advance(block_.p.x_stages);
    return stage;
  }

  ITFS_DEVICE void close_weights() {
    release(block_.control.weights_empty[rings_.weights.index], true);
    rings_.weights.advance(block_.p.weight_stages);
  }

  // Passes over a tile in which this consumer has no columns.
  ITFS_DEVICE void skip(int width) {
#pragma unroll 1
    for (u32 step = 0; step < steps(); step += block_.steps_in_x_stage(width)) {
      const bool has_weights = step * block_.step_k() % kStageK == 0;
      if (has_weights) wait_for_weights();
      wait_for_x();
      sync_warp();
      release_x(take_x());
      if (has_weights) close_weights();
    }
  }

  ITFS_DEVICE const u8* weight_stage() const { return block_.weight_stage(rings_.weights.index); }

  // A place of scales or zero points starts as one of Places, and is moved on for each stage.
  ITFS_DEVICE u32 first_place(u32 place) const {
    return place + (m_.whole_scales ? u32(block_.scale_ring() - block_.weight_stage(0)) + rings_.scales : 0);
  }
  ITFS_DEVICE u32 next_place(u32 place, const Window& window) const {
    return ((place + window.advance) & m_.moving_bits) | (place & ~m_.moving_bits);
  }
  ITFS_DEVICE const u8* scales_at(u32 place) const {
    return block_.weight_stage(0) + rings_.weights.index * m_.scale_stage_bytes + place;
  }

  ITFS_DEVICE void wait_for_weights() const {
    wait(block_.control.weights_full[rings_.weights.index], rings_.weights.phase);
  }

 protected:
  const Block& block_;
  const MatmulParams& m_;

 private:
  static ITFS_DEVICE void release(Barrier& empty, bool condition) {
    arrive_at(condition && lane_index() == 0, shared_address(&empty));
  }

  Rings& rings_;
  const bool frees_x_;
};

// Reads from any address in shared memory.
template <int kWords> ITFS_DEVICE void read_words(const u8* from, u32 (&words)[kWords]) {
  const u32 skew = shared_address(from) % 4;
  const u32* const aligned = reinterpret_cast<const u32*>(from - skew);
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = permute(aligned[i], aligned[i + 1], 0x3210 + 0x1111 * skew);
}

}  // namespace itfs::weight_only
