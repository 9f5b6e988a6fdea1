// The weight-only kernel's consumers. Each of two warpgroups multiplies half of a tile's weights.
#pragma once
#include "steps/up_progress.h"
#include "weight_only/epilogue.h"

namespace itfs::weight_only {

// `warp` counts the consumers' warps.
ITFS_DEVICE void consume(const Block& block, int warp) {
  Rings rings;
  Accums accums = {};
  RowCounter counter;
  for (Ring slots;; slots.advance(kSlots)) {
    const Run run = block.wait_for_run(slots);
    if (run.projection == kUpProjection) {
      counter.count(block.p.progress, run.tile.group, run.tile.rows);
    } else {
      counter.report(block.p.progress);
    }
    if (run.tile.group < 0) return;
    const MatmulParams& m = block.p.matmuls[run.projection];
    const Matmul& mm = m.mm;
    const int width = width_of(run.tile.rows);
#pragma unroll 1
    for (int column = first_column(m, run.tile); column < end_column(m, run.tile);
         column += tile_columns(mm)) {
      if (column + warp / 4 * tile_columns(mm) / 2 >= mm.n) {
        skip_tile(block, mm, width, rings);
        continue;
      }
      Epilogue epilogue(mm, run, column, warp);
      const bool is_fp16 = kTakesFp16 && mm.operand == kFp16;
      if (is_fp16) {
        if constexpr (kTakesFp16) Mainloop<kFp16>(block, run, column, warp, rings).multiply(width, accums);
      } else {
        Mainloop<kBf16>(block, run, column, warp, rings).multiply(width, accums);
      }
      wait(block.control.filled[slots.index], slots.phase);
      epilogue.finish(block.control.slots[slots.index],
                      is_fp16 ? kDequantizedFactor<kFp16> : kDequantizedFactor<kBf16>, accums);
    }
    block.free_slot(slots);
  }
}

}  // namespace itfs::weight_only
