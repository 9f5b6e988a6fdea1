// What all the warps of the tile kernel agree on: where things are, and which steps of K are theirs.
#pragma once
#include "hopper.h"
#include "numbers.h"

namespace itfs {

// A position in a ring of barriers.
struct Ring {
  int index = 0, phase = 0;

  ITFS_DEVICE void advance(int size) {
    if (++index == size) index = 0, phase ^= 1;
  }
};

template <Ending kEnd, int kHalfWidth> struct TileBlock {
  static constexpr Ending kEnding = kEnd;
  static constexpr bool kIsDown = !kIsGemm && kEnding == kPlain;
  static constexpr int kWidth = kHalfWidth, kTileColumns = tile_columns(kEnding, kWidth);
  // Each consumer's rows of weights, and the columns that they give.
  static constexpr int kConsumers = consumers_of(kWidth), kOwnWidth = consumer_width(kWidth),
                       kColumns = kTileColumns / kConsumers;
  static constexpr int kWeightBytes = 2 * kWidth * kWeightStepBytes;

  const Tiled& p;
  TileControl& control;

#ifdef ITFS_FIXED_N
  ITFS_DEVICE int n() const { return ITFS_FIXED_N; }
  ITFS_DEVICE int k_bytes() const { return ITFS_FIXED_K; }
#else
  ITFS_DEVICE int n() const { return p.mm.n; }
  ITFS_DEVICE int k_bytes() const { return p.mm.k * (bits_of(kOperand) / 8); }
#endif
  ITFS_DEVICE int split() const { return kIsGemm ? p.split : 1; }
  ITFS_DEVICE bool has_only_tile() const { return kIsGemm && p.only_tile; }
  ITFS_DEVICE int cluster_size() const { return p.pairing == kAlone ? split() : 2; }
  ITFS_DEVICE int steps() const { return ceil_div(u32(k_bytes()), kTileStepBytes); }
  ITFS_DEVICE int first_step() const { return split() > 1 ? cluster_rank() * p.part_steps : 0; }
  ITFS_DEVICE int end_step() const {
    return split() > 1 ? lesser(first_step() + p.part_steps, steps()) : steps();
  }

  // The copy engine can't gather, so threads fetch the rows of an up projection; and all scales.
  static constexpr bool kGathers = kEnding != kPlain;
  ITFS_DEVICE bool has_scales() const { return kQuantized && (!kIsGemm || p.mm.x.scales.values.data); }
  ITFS_DEVICE bool threads_copy() const { return kGathers || has_scales(); }

  ITFS_DEVICE bool is_affine() const {
    if (kIsGemm) return p.mm.alpha || p.mm.host_alpha != 1;
    return (kQuantized && p.mm.channel_scales.values.data) || p.mm.bias.data;
  }
  // Columns past the last must be zero before they can enter a block's scale.
  ITFS_DEVICE bool has_column_factors() const {
    return kEnding != kPlain && (p.mm.out_smooth.data || (kQuantized && n() % kScaleBlock));
  }

  ITFS_DEVICE u8* stage(int index) const {
    return reinterpret_cast<u8*>(&control + 1) + index * stage_bytes(kWidth, p.blocks);
  }
  ITFS_DEVICE u8* store_buffer(int warp, int index) const {
    return stage(p.stages) + (warp * p.store_buffers + index) * kStoreBufferBytes;
  }
  ITFS_DEVICE u8* inbox() const { return store_buffer(kConsumerWarps, 0); }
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
};

}  // namespace itfs
