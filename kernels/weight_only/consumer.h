// The weight-only kernel's consumers. Each of two warpgroups multiplies half of a tile's weights.
#pragma once
#include "steps/up_progress.h"
#include "weight_only/epilogue.h"
#include "weight_only/mainloop.h"

namespace itfs::weight_only {

// Narrow runs have code of their own, which holds few accumulators.
template <int kMostRows>
ITFS_DEVICE void consume_run(const Block& block, const Run& run, const Ring& slots, int warp, Rings& rings) {
  const MatmulParams& m = block.p.matmuls[run.projection];
  const Matmul& mm = m.mm;
  const Places places = places_of(m, run, warp);
  Epilogue<kMostRows> epilogue(mm, run, warp);
  AccumsFor<kMostRows> accums = {};  // a wide tile's first wgmma overwrites them
  const int end = end_column(m, run.tile), own_end = mm.n - warp / 4 * (kOwnRows >> mm.gated),
            columns = tile_columns(mm);
#pragma unroll 1
  for (int column = first_column(m, run.tile); column < end; column += columns) {
    if (column >= own_end) return skip_tile(block, mm, width_of(run.tile.rows), rings);
    epilogue.start_tile(column);
    const float factor = with_widening(mm, [&](auto widening) __attribute__((always_inline)) {
      constexpr Widening kHow = decltype(widening)::kHow;
      Stages<kHow> stages(block, m, warp, places, rings);
      multiply_tile(stages, run.tile.rows, accums);
      return kFactorOf<kHow>;
    });
    wait(block.control.filled[slots.index], slots.phase);
    epilogue.finish(block.control.slots[slots.index], factor, accums);
  }
}

// `warp` counts the consumers' warps.
ITFS_DEVICE void consume(const Block& block, int warp) {
  Rings rings;
  RowCounter counter;
  for (Ring slots;; slots.advance(kSlots)) {
    const Run run = block.wait_for_run(slots);
    if (run.projection == kUpProjection) {
      counter.count(block.p.progress, run.tile.group, run.tile.rows);
    } else {
      counter.report(block.p.progress);
    }
    if (run.tile.group < 0) return;
    if (run.tile.rows <= kNarrowRows) {
      consume_run<kNarrowRows>(block, run, slots, warp, rings);
    } else {
      consume_run<kMaxWidth>(block, run, slots, warp, rings);
    }
    block.free_slot(slots);
  }
}

}  // namespace itfs::weight_only
