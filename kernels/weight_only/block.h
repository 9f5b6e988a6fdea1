// What all the warps of the weight-only kernel agree on: where things are in shared memory, and in a run.
#pragma once
#include "arch/hopper.h"
#include "epilogue/gate.h"
#include "numbers/tile_cursor.h"
#include "weight_only/params.h"

namespace itfs::weight_only {

constexpr int kCopyWarps = 2;  // gather the rows of x

struct Block {
  const Params& p;
  Control& control;
  const bool is_fp8;  // the activations are; a constant of the kernel

  ITFS_DEVICE int step_k() const { return is_fp8 ? kFp8StepK : kStepK; }
  ITFS_DEVICE int steps_of(const Matmul& mm) const { return ceil_div(u32(mm.k), step_k()); }
  ITFS_DEVICE int steps_in_x_stage(int width) const { return weight_only::steps_in_x_stage(width, is_fp8); }
  ITFS_DEVICE Projection first() const { return is_fp8 ? p.first : kUpProjection; }
  ITFS_DEVICE Projection last() const { return is_fp8 ? p.first : kDownProjection; }

  ITFS_DEVICE u8* weight_stage(int index) const {
    return reinterpret_cast<u8*>(&control + 1) + index * p.weight_stage_bytes;
  }
  ITFS_DEVICE u8* x_stage(int index) const { return weight_stage(p.weight_stages) + index * kXStageBytes; }
  ITFS_DEVICE u8* scale_ring() const { return x_stage(p.x_stages); }
  // The ring of scales has no barriers. It is so long that a buffer is free once its tile's first stage is.
  ITFS_DEVICE void pass_scales(const MatmulParams& m, int& offset) const {
    if (kFormat.has_groups && m.whole_scales && (offset += p.scale_buffer_bytes) == p.scale_ring_bytes)
      offset = 0;
  }

  // Whether one copy of a run's x serves all its tiles.
  ITFS_DEVICE bool keeps_x(const MatmulParams& m, int width) const {
    return m.mm.k <= p.x_stages * steps_in_x_stage(width) * step_k();
  }

  ITFS_DEVICE Run wait_for_run(const Ring& slots) const {
    wait(control.placed[slots.index], slots.phase);
    const Run& run = control.slots[slots.index].run;
    return {uniform(run.tile), Projection(read_lane(run.projection, 0)), read_lane(run.first, 0),
            read_lane(run.end, 0)};
  }

  ITFS_DEVICE void free_slot(const Ring& slots) const {
    sync_warp();
    arrive_at(lane_index() == 0, shared_address(control.freed + slots.index));
  }
};

ITFS_DEVICE const u8* first_of(const Window& window, const GroupArrays& group) {
  const i64 index = i64(group.index) * group.mm.block_scales.group_stride;
  return (group.is_shared ? window.shared_data : window.data) + index * window.element_bytes;
}

ITFS_DEVICE bool are_interleaved(const Matmul& mm) { return mm.gated && mm.w_up_offset < mm.w_stride; }

struct WeightRow {
  int column;
  bool is_up;
};

// What row i of a stage holds, in a tile that starts at `first`. A gated consumer has 64 gate rows and then
// their 64 up rows. Columns past the last get the last one's scales, as any other could be a NaN.
ITFS_DEVICE WeightRow weight_row(const Matmul& mm, int first, u32 i) {
  constexpr u32 kHalf = kOwnRows / 2;
  const int column = first + (mm.gated ? i / kOwnRows * kHalf + i % kHalf : i);
  return {lesser(column, mm.n - 1), mm.gated && i % kOwnRows >= kHalf};
}

}  // namespace itfs::weight_only
