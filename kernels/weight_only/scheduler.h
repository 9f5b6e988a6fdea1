// The weight-only kernel's scheduler warp. Runs of up and then of down pass through the same rings, so that
// memory never idles between the two.
#pragma once
#include "numbers/tile_cursor.h"
#include "steps/up_progress.h"
#include "weight_only/block.h"

namespace itfs::weight_only {

class Scheduler {
 public:
  ITFS_DEVICE explicit Scheduler(const Block& block) : block_(block) {}

  // The warps that wait for this one's runs thereby wait for the previous kernel.
  ITFS_DEVICE void schedule() {
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (int projection = kUpProjection; projection <= kDownProjection; ++projection)
      schedule(Projection(projection));
    place({{-1}, kDownProjection});
    wait_for_copies();
  }

 private:
  // Down waits for runs of up, so only a block that runs may have one: all of them are claimed.
  ITFS_DEVICE void schedule(Projection projection) {
    const Params& p = block_.p;
    const MatmulParams& m = p.matmuls[projection];
    const auto claim = [&] { return lane_index() ? 0 : add_global(p.claimed + projection, 1); };
    TileCursor cursor(m.mm.groups, kWidthUnit, kMaxWidth / kWidthUnit, m.runs);
    Tile tile;
    int claimed = claim(), ready_groups = 0;
    cursor.seek(0, tile);  // fetches the first groups meanwhile
    for (; cursor.seek(read_lane(claimed, 0), tile); claimed = claim()) {
      place({tile, projection});
      if (projection == kDownProjection && tile.group >= ready_groups)
        ready_groups = wait_for_up(m.mm.groups, p.progress, tile.group);
      fill_slot(m.mm, tile);
      slots_.advance(kSlots);
      // Claimed late, so that the last runs go to the blocks that are really free.
      wait(block_.control.wants_run, claim_phase_);
      claim_phase_ ^= 1;
    }
  }

  ITFS_DEVICE void place(const Run& run) const {
    wait(block_.control.freed[slots_.index], slots_.phase ^ 1);
    if (lane_index() == 0) block_.control.slots[slots_.index].run = run;
    arrive(block_.control.placed[slots_.index]);
  }

  ITFS_DEVICE void fill_slot(const Matmul& mm, const Tile& tile) const {
    Slot& slot = block_.control.slots[slots_.index];
#pragma unroll 1
    for (int row = lane_index(); row < width_of(tile.rows); row += kLanes) {
      const bool is_live = row < tile.rows;
      if (is_live && mm.source_rows) {
        copy_float(reinterpret_cast<float*>(slot.sources + row),
                   reinterpret_cast<const float*>(mm.source_rows + tile.first_row + row));
      } else {
        slot.sources[row] = is_live ? tile.first_row + row : -1;
      }
      if (is_live && mm.row_weights) {
        copy_float(slot.row_weights + row, mm.row_weights + tile.first_row + row);
      } else {
        slot.row_weights[row] = 1;
      }
    }
    arrive_after_copies(block_.control.filled[slots_.index]);
    arrive(block_.control.filled[slots_.index]);  // for what it stored itself
  }

  const Block& block_;
  Ring slots_;
  int claim_phase_ = 0;
};

}  // namespace itfs::weight_only
