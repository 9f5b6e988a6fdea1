// Stores a warp's 16 rows of down's results straight from the accumulators, in the order in which wgmma
// leaves them. combine() restores the order of the columns.
#pragma once
#include "tile/block.h"

namespace itfs {

// `first` is the warp's first row in the tile, and `weights` are those of the lane's two rows.
template <int kAccums>
ITFS_DEVICE void store_directly(const Matmul& mm, const Tile& tile, int first, int column,
                                const float (&weights)[2], const float (&values)[kAccums]) {
  const u32 row = first + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < kAccums / 8; ++i) {
    const int half = i % 2, offset = i / 2 * kDirectColumns;
    u32 words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* pair = values + i / 2 * 16 + j * 4 + half * 2;
      words[j] = pack_pair(mm.out_dtype, pair[0] * weights[half], pair[1] * weights[half]);
    }
    u8* const start = mm.out + (u64(tile.first_row + row + half * 8) * u32(mm.out_stride) +
                                (column * 2 + lane_index() % 4 * 16));
    store_16_bytes_if((row + half * 8 < u32(tile.rows)) & (column + offset < mm.n), start + offset * 2,
                      words);
  }
}

}  // namespace itfs
