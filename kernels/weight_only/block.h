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

  ITFS_DEVICE u8* weight_stage(int index) const {
    return reinterpret_cast<u8*>(&control + 1) + index * p.weight_stage_bytes;
  }
  ITFS_DEVICE u8* x_stage(int index) const { return weight_stage(p.weight_stages) + index * kXStageBytes; }

  ITFS_DEVICE Run wait_for_run(const Ring& slots) const {
    wait(control.placed[slots.index], slots.phase);
    const Run& run = control.slots[slots.index].run;
    return {uniform(run.tile), Projection(read_lane(run.projection, 0))};
  }

  ITFS_DEVICE void free_slot(const Ring& slots) const {
    sync_warp();
    arrive_at(lane_index() == 0, shared_address(control.freed + slots.index));
  }
};

ITFS_DEVICE int first_column(const MatmulParams& m, const Tile& tile) { return tile.column * m.run_columns; }
ITFS_DEVICE int end_column(const MatmulParams& m, const Tile& tile) {
  return lesser(first_column(m, tile) + m.run_columns, m.mm.n);
}
ITFS_DEVICE int steps_of(const Matmul& mm) { return ceil_div(u32(mm.k), kStepK); }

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
