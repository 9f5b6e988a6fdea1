// What all the warps of the tile kernel agree on: where things are, and which steps of K are theirs.
#pragma once
#include "hopper.h"
#include "numbers.h"

namespace itfs {

template <Ending kEnd, int kHalfWidth> struct TileBlock {
  static constexpr Ending kEnding = kEnd;
  static constexpr bool kIsUp = is_up(kEnding), kIsDown = !kIsGemm && !kIsUp;
  static constexpr int kWidth = kHalfWidth, kTileColumns = tile_columns(kEnding, kWidth);
  // Each consumer's rows of weights, the columns that they give, and its blocks of rows.
  static constexpr int kConsumers = consumers_of(kWidth), kOwnWidth = consumer_width(kWidth),
                       kColumns = kTileColumns / column_shares(kWidth),
                       kOwnBlocks = consumer_blocks(kWidth, kTileMaxBlocks);
  static constexpr int kWeightBytes = 2 * kWidth * kWeightStepBytes;

  const Tiled& p;
  TileControl& control;

  // Which share of the weights a consumer's warp has, and its first block of rows.
  static ITFS_DEVICE int share_of(int warp) { return divides_rows(kWidth) ? 0 : warp / 4; }
  static ITFS_DEVICE int first_block_of(int warp) { return divides_rows(kWidth) ? warp / 4 : 0; }
  static ITFS_DEVICE int first_row_of(int warp) {
    return first_block_of(warp) * kTileBlockRows + warp % 4 * 16;
  }

#ifdef ITFS_FIXED_N
  ITFS_DEVICE int n() const { return ITFS_FIXED_N; }
  ITFS_DEVICE int k_bytes() const { return ITFS_FIXED_K; }
#else
  ITFS_DEVICE int n() const { return p.mm.n; }
  ITFS_DEVICE int k_bytes() const { return p.mm.k * (bits_of(kOperand) / 8); }
#endif
  ITFS_DEVICE Pairing pairing() const { return kIsGemm ? p.pairing : kAlone; }
  ITFS_DEVICE int split() const { return kIsGemm ? p.split : 1; }
  ITFS_DEVICE bool has_only_tile() const { return kIsGemm && p.only_tile; }
  ITFS_DEVICE int cluster_size() const { return pairing() == kAlone ? split() : 2; }
  ITFS_DEVICE int steps() const { return ceil_div(u32(k_bytes()), kTileStepBytes); }
  ITFS_DEVICE int first_step() const { return split() > 1 ? cluster_rank() * p.part_steps : 0; }
  ITFS_DEVICE int end_step() const {
    return split() > 1 ? lesser(first_step() + p.part_steps, steps()) : steps();
  }

  // The copy engine can't gather, so threads fetch the rows of an input that is not sorted.
  ITFS_DEVICE bool gathers() const { return kIsUp && p.mm.source_rows; }
  ITFS_DEVICE bool has_scales() const { return kQuantized && (!kIsGemm || p.mm.x.scales.values.data); }
  ITFS_DEVICE bool has_bulk_scales() const { return kQuantized && p.bulk_scales; }
  ITFS_DEVICE bool has_scale_table() const { return has_bulk_scales() && p.mm.block_scales.values.data; }
  ITFS_DEVICE bool threads_copy() const { return gathers() || (has_scales() && !has_bulk_scales()); }
  // Where a tile's first row is among a stage's scales of x.
  ITFS_DEVICE int scale_skew(int first_row) const { return has_bulk_scales() ? first_row & 3 : 0; }

  ITFS_DEVICE bool is_affine() const {
    if (kIsGemm) return p.mm.alpha || p.mm.host_alpha != 1;
    return (kQuantized && p.mm.channel_scales.values.data) || p.mm.bias.data;
  }
  // Columns past the last must be zero before they can enter a block's scale.
  ITFS_DEVICE bool has_column_factors() const {
    return kIsUp && (p.mm.out_smooth.data || (kQuantized && n() % kScaleBlock));
  }

  ITFS_DEVICE u8* stage(int index) const {
    return reinterpret_cast<u8*>(&control + 1) + index * stage_bytes(kWidth, p.blocks);
  }
  ITFS_DEVICE u8* store_buffer(int warp) const {
    return stage(p.stages) + warp * store_buffer_bytes(kEnding, kWidth, p.blocks, p.stores_whole);
  }
  ITFS_DEVICE u8* inbox() const { return store_buffer(4 * kConsumers); }
  ITFS_DEVICE u8* widened(int consumer, int index) const {
    return inbox() + (2 * consumer + index) * kWidth * kTileStepBytes;
  }

  ITFS_DEVICE int first_column(const Tile& tile) const { return tile.column * kTileColumns; }

  // The output column, and the row of w, behind row i of a stage's weights.
  ITFS_DEVICE int column_of(const Tile& tile, int i) const {
    return first_column(tile) + (kEnding == kGated ? i / kWidth * kColumns + i % kColumns : i);
  }
  ITFS_DEVICE int weight_row(const Tile& tile, int i) const {
    return column_of(tile, i) + (kEnding == kGated && i % kWidth >= kColumns ? n() : 0);
  }
  // Of the first step. Rows past the last get the last one's, as any other could be another expert's NaN.
  ITFS_DEVICE int block_scale_index(const Tile& tile, int i) const {
    const int row = lesser(weight_row(tile, i * kScaleRows), (n() << (kEnding == kGated)) - 1);
    return scale_index(p.mm.block_scales, tile.group, row, 0);
  }
};

}  // namespace itfs
