// Where a row's scales lie too far apart for e5m2, its warp multiplies its part of the tile again, in bf16
// and straight from memory. That is slow, but no weight is ever rounded.
#pragma once
#include "formats/dequantize.h"
#include "weight_only/fragments.h"

namespace itfs::weight_only {

// `column` is the tile's first, and `warp` counts the consumers' warps.
ITFS_DEVICE void recompute(const Matmul& mm, const Run& run, const Slot& slot, int column, int warp,
                           AccumsFor<kMaxWidth>& accums) {
  const u32 q = lane_index() % 4, quad = lane_index() / 4;
  const u8* const x = mm.x.data + run.tile.batch * mm.x.group_stride;
  const GroupArrays group(mm, run.tile.group);
  const u8* const weights = group.is_shared ? mm.shared.w : mm.w;
  const u8* const scales = static_cast<const u8*>(group.scales(mm.block_scales).data);
#pragma unroll
  for (int i = 0; i < kMaxWidth; ++i) accums[i % 2][i / 2] = 0;
#pragma unroll 1
  for (int first = 0; first < mm.k; first += 32) {
    const int k = first + 8 * q;
    Vec16 w[kHeldRows];
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) {
      const WeightRow row =
          weight_row(mm, column, stage_row(run.projection, mm.gated, true, warp, quad, held));
      const u8* const values = weights + weight_offset(mm, group.index, row.column, row.is_up) + k / 2;
      const u8 scale = scales[weight_scale_index(mm.block_scales, group.index, row.column, row.is_up, k)];
      w[held] = dequantize<kBf16>(reinterpret_cast<const u32*>(values), group_scale<kBf16>(kE8m0, scale, 0));
    }
#pragma unroll
    for (int j = 0; j < kMaxWidth / 8; ++j) {
      if (8 * j >= run.tile.rows) break;
      const u8* const row = x + greater(slot.sources[8 * j + quad], 0) * mm.x.stride;
      const u32 bytes[] = {*reinterpret_cast<const u32*>(row + fp8_place(k)),
                           *reinterpret_cast<const u32*>(row + fp8_place(k + 4))};
      float values[8];
      unpack_vec(kFp16, in_weight_order(widen<kFp8>(bytes)), values);
      const Vec16 wide = pack_vec(kBf16, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 *const first = w[i / 2 * 2].words + i % 2 * 2, *const second =
                                                                     w[i / 2 * 2 + 1].words + i % 2 * 2;
        mma<kBf16>(reinterpret_cast<float (&)[4]>(accums[i / 2][4 * j]),
                   {{first[0], first[1]}, {second[0], second[1]}}, wide.words[i % 2 * 2],
                   wide.words[i % 2 * 2 + 1]);
      }
    }
  }
}

}  // namespace itfs::weight_only
