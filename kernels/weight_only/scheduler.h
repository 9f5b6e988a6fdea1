// The weight-only kernel's scheduler warp. Runs of up and then of down pass through the same rings, so that
// memory never idles between the two.
#pragma once
#include "numbers/tile_cursor.h"
#include "weight_only/block.h"
#include "weight_only/progress.h"

namespace itfs::weight_only {

class Scheduler {
 public:
  ITFS_DEVICE explicit Scheduler(const Block& block) : block_(block) {}

  // The warps that wait for this one's runs thereby wait for the previous kernel.
  ITFS_DEVICE void schedule() {
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (int projection = block_.first(); projection <= block_.last(); ++projection)
      schedule(Projection(projection));
    place({{-1}, kDownProjection});
    wait_for_copies();
  }

 private:
  // Down waits for runs of up, so only a block that runs may have one: all of them are claimed.
  ITFS_DEVICE void schedule(Projection projection) {
    const Params& p = block_.p;
    const MatmulParams& m = p.matmuls[projection];
    const auto claim = [&] { return lane_index() ? 0 : add_global(p.counters->claimed + projection, 1); };
    int claimed = claim(), ready_groups = 0, passed = 0;
    // A large tile of up that started late would keep down waiting.
    const int large_rows = projection == block_.first() && has_large_groups(m.mm.groups) ? p.large_rows : 0;
#pragma unroll 1
    for (int pass = 0; pass <= bool(large_rows); ++pass) {
      TileCursor cursor(m.mm.groups, kWidthUnit, kMaxWidth / kWidthUnit, m.runs);
      pass ? cursor.take_only(0, large_rows) : cursor.take_only(large_rows, m.mm.groups.rows);
      for (Tile tile; cursor.seek(read_lane(claimed, 0) - passed, tile); claimed = claim()) {
        const int first = tile.column * m.run_columns;
        place({tile, projection, first, lesser(first + m.run_columns, m.mm.n)});
        if (!block_.is_fp8 && projection == kDownProjection && tile.group >= ready_groups)
          ready_groups = wait_for_up(p, tile.group);
        fill_slot(m.mm, tile);
        slots_.advance(kSlots);
        // Claimed late, so that the last runs go to the blocks that are really free.
        wait(block_.control.wants_run, claim_phase_);
        claim_phase_ ^= 1;
      }
      passed = cursor.tiles_passed();
    }
  }

  // It also brings all the offsets to L1 at once, where the cursor would wait for 32 at a time.
  ITFS_DEVICE bool has_large_groups(const Groups& groups) const {
    constexpr int kAtOnce = 8;
    const int* const offsets = static_cast<const int*>(groups.selector.data);
    int most = 0;
#pragma unroll 1
    for (int first = 0; first < groups.count; first += kAtOnce * kLanes) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int group = lesser(first + i * kLanes + lane_index(), groups.count - 1);
        most = greater(most, offsets[group + 1] - offsets[group]);
      }
    }
    return ballot(most > block_.p.large_rows);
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
    if (block_.is_fp8) copy_row_scales(mm, tile, slot);
    arrive_after_copies(block_.control.filled[slots_.index]);
    arrive(block_.control.filled[slots_.index]);  // for what it stored itself
  }

  static ITFS_DEVICE void copy_row_scales(const Matmul& mm, const Tile& tile, Slot& slot) {
    const u8* const scales = mm.x.data + tile.batch * mm.x.group_stride + fp8_row_bytes(mm.k);
    if (mm.source_rows) wait_for_copies();
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += kLanes)
      copy_float(slot.row_scales + row,
                 reinterpret_cast<const float*>(scales + slot.sources[row] * mm.x.stride));
  }

  const Block& block_;
  Ring slots_;
  int claim_phase_ = 0;
};

}  // namespace itfs::weight_only
