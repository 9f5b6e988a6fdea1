// The weight-only kernel's consumers. Each of two warpgroups multiplies half of a tile's weights.
#pragma once
#include "weight_only/epilogue.h"
#include "weight_only/mainloop.h"
#include "weight_only/progress.h"
#include "weight_only/fp8/mainloop.h"
#include "weight_only/fp8/recompute.h"

namespace itfs::weight_only {

// Narrow runs have code of their own, which holds few accumulators.
template <int kMostRows, bool kIsFp8>
ITFS_DEVICE void consume_run(const Block& block, const Run& run, const Ring& slots, int warp, Rings& rings) {
  const MatmulParams& m = block.p.matmuls[run.projection];
  const Matmul& mm = m.mm;
  const Slot& slot = block.control.slots[slots.index];
  const Places places = places_of(m, run, warp, kIsFp8);
  Epilogue<kMostRows, kIsFp8> epilogue(mm, run, warp);
  AccumsFor<kMostRows> accums = {};  // a wide tile's first wgmma overwrites them
  const int own_end = run.end - warp / 4 * (kOwnRows >> mm.gated), columns = tile_columns(mm),
            width = width_of(run.tile.rows);
  const bool keeps_x = block.keeps_x(m, width);
  bool has_terms = false;
#pragma unroll 1
  for (int column = run.first; column < run.end; column += columns) {
    const bool frees_x = !keeps_x || column + columns >= run.end;
    TileRings tile(block, m, rings, frees_x);
    if (column >= own_end) return tile.skip(width), block.pass_scales(m, rings.scales);
    const Ring first_x = rings.x;
    epilogue.start_tile(column);
    float factors[kIsFp8 ? kHeldRows : 1];
    if constexpr (kIsFp8) {
      Fp8Stages stages(tile, run.projection, places);
      multiply_tile(stages, run.tile.rows, accums);
      wait(block.control.filled[slots.index], slots.phase);
      // A warp that has no columns has no scales either.
      const bool is_inexact = ballot(stages.is_inexact() && epilogue.has_columns());
#pragma unroll
      for (int held = 0; held < kHeldRows; ++held)
        factors[held] = is_inexact ? kDequantizedFactor<kBf16> : stages.factor(held);
      if (is_inexact) recompute(mm, run, slot, column, warp, accums);
    } else {
      factors[0] = with_widening(mm, [&](auto widening) __attribute__((always_inline)) {
        constexpr Widening kHow = decltype(widening)::kHow;
        Stages<kHow> stages(tile, warp, places);
        multiply_tile(stages, run.tile.rows, accums);
        return kFactorOf<kHow>;
      });
    }
    if (!frees_x) rings.x = first_x;
    block.pass_scales(m, rings.scales);
    if (has_terms) {
      epilogue.finish_plain(slot, accums);
    } else {
      if (!kIsFp8) wait(block.control.filled[slots.index], slots.phase);
      epilogue.find_terms(factors);
      epilogue.finish(slot, accums);
      has_terms = epilogue.is_plain();
    }
  }
}

// `warp` counts the consumers' warps.
template <bool kIsFp8> ITFS_DEVICE void consume(const Block& block, int warp) {
  Rings rings;
  Progress progress;
  for (Ring slots;; slots.advance(kSlots)) {
    const Run run = block.wait_for_run(slots);
    if (!kIsFp8) progress.start(block.p, run);
    if (run.tile.group < 0) return;
    if (!kIsFp8 && run.tile.rows <= kNarrowRows) {
      consume_run<kNarrowRows, false>(block, run, slots, warp, rings);
    } else {
      consume_run<kMaxWidth, kIsFp8>(block, run, slots, warp, rings);
    }
    block.free_slot(slots);
  }
}

}  // namespace itfs::weight_only
