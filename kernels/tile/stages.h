// A consumer warp's view of the ring of stages.
#pragma once
#include "arch/wgmma.h"
#include "tile/block.h"

namespace itfs {

template <class Block> class ConsumerStages {
 public:
  ITFS_DEVICE explicit ConsumerStages(const Block& block) : block_(block) {
    // Paired blocks write to each other's stages, so both must learn when a stage is free. Lanes 0 and 1 each
    // signal one of them.
    const bool paired = block.pairing() != kAlone;
    releases_ = read_lane(lane_index() <= paired, lane_index());
    empty_ = address_in_block(paired ? lane_index() % 2 : cluster_rank(), block.control.empty);
  }

  ITFS_DEVICE int steps() const { return steps_; }  // of a tile
  ITFS_DEVICE int lane_row() const { return lane_row_; }
  ITFS_DEVICE const Ring& ring() const { return ring_; }
  ITFS_DEVICE int index() const { return ring_.index; }
  ITFS_DEVICE u32 address() const { return address_; }  // as operand_address() gives it

  ITFS_DEVICE void wait_full() const { wait(block_.control.full[ring_.index], ring_.phase); }
  // For the 16-bit loop: see kRelaysRows.
  ITFS_DEVICE void fence_gathered_rows() const {
    if (block_.gathers()) fence_proxy_async();
  }

  // One lane arrives for the warp. The others' reads of the stage's scales must be ordered before that.
  ITFS_DEVICE void release(int stage) const {
    if (kByteOperands) sync_warp();
    arrive_at(releases_, empty_ + stage * sizeof(Barrier));
  }

  ITFS_DEVICE void next() {
    ring_.advance(block_.p.stages);
    address_ = ring_.index ? address_ + block_.stage_pitch() / 16 : first_address_;
    if (!kHasRowRing) return;
    rows_ += block_.p.blocks * (kTileBlockBytes / 16);
    if (rows_ == end_of_rows_) rows_ = first_rows_;
  }

  ITFS_DEVICE bool next_is_full() {
    next();
    return has_passed(block_.control.full[ring_.index], ring_.phase);
  }

  // Passes over a tile in which this consumer has no rows.
  ITFS_DEVICE void skip_tile() {
#pragma unroll 1
    for (int left = steps_; left > 0; --left, next()) {
      wait_full();
      sync_warp();
      release(ring_.index);
    }
  }

  // Where a stage holds the weights of a consumer's slice.
  static ITFS_DEVICE u32 weights_in(u32 stage, const ConsumerSlice& slice) {
    return stage + slice.share * (Block::kOwnWidth * kTileStepBytes / 16);
  }

  // Starts the four wgmma of one step, for one block of rows.
  template <class Accum, int kAccums>
  ITFS_DEVICE void start_step(Accum (&accums)[kAccums], u32 stage, u32 w, int row_block, bool add) const {
    const u32 x =
        (kHasRowRing ? rows_ : stage + Block::kWeightBytes / 16) + row_block * (kTileBlockBytes / 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma<kOperand, 2 * kAccums>(accums, describe_operand(x + 2 * i), describe_operand(w + 2 * i),
                                   add || i > 0);
    }
  }

 private:
  const Block& block_;
  const int steps_ = block_.end_step() - block_.first_step();
  // The shuffle stops the compiler from recomputing this in every step.
  const int lane_row_ = read_lane(lane_index() / 4, lane_index());
  const u32 first_address_ = operand_address(block_.stage(0));
  const u32 first_rows_ = operand_address(block_.row_stage(0)),
            end_of_rows_ = operand_address(block_.row_stage(block_.p.row_stages));
  u32 address_ = first_address_, rows_ = first_rows_;
  Ring ring_;
  bool releases_;
  u32 empty_;
};

}  // namespace itfs
