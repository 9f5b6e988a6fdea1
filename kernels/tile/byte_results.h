// Stores a warp's 16 rows of down's results as bytes. A lane's share of a group is one vector, so they go
// straight from the registers.
#pragma once
#include "numbers/byte_parts.h"
#include "tile/block.h"

namespace itfs {

// Of the row whose scale this lane stores. `first` is the warp's first row in the tile.
ITFS_DEVICE float own_row_weight(const Slot& slot, int first) {
  return slot.row_weights[first + lane_index() / 4 + lane_index() % 2 * 8];
}

// The routing weight goes into the scales.
template <int kAccums>
ITFS_DEVICE void store_as_bytes(const Matmul& mm, const Tile& tile, int first, int column, float weight,
                                const float (&values)[kAccums]) {
  constexpr int kEach = kPartScaleColumns / 2,
                kVecs = 2 * kAccums / kEach;  // vector i: group i / 2, row i % 2 * 8
  const u32 quarter = lane_index() % 4, row = tile.first_row + first + lane_index() / 4;
  const auto is_live = [&](u32 i) {
    return (row + i % 2 * 8 < u32(tile.first_row + tile.rows)) &
           (column + i / 2 * kPartScaleColumns < u32(mm.n));
  };
  float steps[kVecs], own_step = 0;
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const float* v = values + i / 2 * kEach + i % 2 * 2;
    float largest = magnitude(v[0]);
#pragma unroll
    for (int j = 1; j < kEach / 2; ++j) largest = max_or_nan(largest, magnitude(v[j / 2 * 4 + j % 2]));
    steps[i] = byte_step_for(max_of_lanes<4>(largest));
    if (quarter == i) own_step = steps[i];
  }
  const u64 scale_index = u64(row + quarter % 2 * 8) * (u32(mm.n) / kPartScaleColumns) +
                          (u32(column) / kPartScaleColumns + quarter / 2);
  store_float_if((quarter < kVecs) & is_live(quarter), mm.out_scales + scale_index,
                 scale_of_bytes(own_step, weight));
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    u32 words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* v = values + i / 2 * kEach + j * 8 + i % 2 * 2;
      words[j] = to_bytes(v[0], v[1], v[4], v[5], steps[i]);
    }
    u8* const start = mm.out + (u64(row + i % 2 * 8) * u32(mm.out_stride) + (column + quarter * 16));
    store_16_bytes_if(is_live(i), start + i / 2 * kPartScaleColumns, words);
  }
}

}  // namespace itfs
