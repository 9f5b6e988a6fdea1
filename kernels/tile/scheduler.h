// The tile kernel's scheduler warp. It finds the tiles ahead of the other warps, so that they never wait for
// a chain of dependent loads.
#pragma once
#include "numbers/tile_cursor.h"
#include "steps/up_progress.h"
#include "tile/block.h"

namespace itfs {

template <class Block> ITFS_DEVICE void take_share_of_pair(const Block& block, Tile& tile) {
  if (block.pairing() == kShareRows) tile.column = 2 * tile.column + cluster_rank();
  if (block.pairing() != kShareWeights) return;
  const int half = ceil_div(tile.rows, 2 * kTileBlockRows) * kTileBlockRows;
  tile.first_row += cluster_rank() * half;
  tile.rows = cluster_rank() ? greater(tile.rows - half, 0) : lesser(tile.rows, half);
}

// This block's only tile, when a GEMM is so short that it has one for each cluster.
template <class Block> ITFS_DEVICE Tile only_tile(const Block& block) {
  const int shift = block.p.row_tile_shift, rows = block.p.mm.groups.rows,
            tile_rows = block.p.blocks * kTileBlockRows;
  const int first = (cluster_index() & shift) * tile_rows;
  Tile tile = {0,        0, first, shift ? lesser(rows - first, tile_rows) : rows, cluster_index() >> shift,
               shift > 0};
  take_share_of_pair(block, tile);
  return tile;
}

// Copies a value for each of a tile's weight rows into one field of the slot's table.
template <class Block>
ITFS_DEVICE void fill_affine(const Block& block, const Tile& tile, Slot& slot, TwoFloats Affine::* field,
                             const Scales& scales, float absent) {
  const Array from = block.arrays(tile).scales(scales);
  constexpr int kEach = 2 * Block::kWidth / kLanes;
  const int lane = lane_index();
  float* const to = &(slot.affine[lane / 2].*field).values[lane % 2];
  if (kIsGemm || !from.data) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) to[j * 2 * kLanes] = absent;
    return;
  }
  const auto index = [&](int j) { return block.index_in(scales, tile, j * kLanes + lane); };
  if (from.dtype == kFp32) {
#pragma unroll
    for (int j = 0; j < kEach; ++j)
      copy_float(to + j * 2 * kLanes, static_cast<const float*>(from.data) + index(j));
    return;
  }
  if (from.dtype == kE8m0) {
#pragma unroll 1
    for (int j = 0; j < kEach; ++j) to[j * 2 * kLanes] = load_scale({from.data, kE8m0}, index(j));
    return;
  }
  u16 bits[kEach];
#pragma unroll
  for (int j = 0; j < kEach; ++j) bits[j] = static_cast<const u16*>(from.data)[index(j)];
#pragma unroll
  for (int j = 0; j < kEach; ++j) to[j * 2 * kLanes] = decode(from.dtype, bits[j]);
}

template <class Block> ITFS_DEVICE void fill_scale_table(const Block& block, const Tile& tile, Slot& slot) {
  const Scales& scales = block.p.mm.block_scales;
  const int lane = lane_index(), first = block.first_step();
  const float* from = static_cast<const float*>(block.arrays(tile).scales(scales).data) +
                      block.block_scale_index(tile, lane % 4);
#pragma unroll 1
  for (int step = first + lane / 4; step < block.end_step(); step += kLanes / 4)
    copy_float(&slot.block_scales[step - first][lane % 4], from + step * scales.column_stride);
}

// Starts copying the scales and factors that a tile needs. It doesn't wait for the asynchronous copies, which
// would take as long as a short tile.
template <class Block> ITFS_DEVICE void fill_slot(const Block& block, const Tile& tile, Slot& slot) {
  const Matmul& mm = block.p.mm;
  const int lane = lane_index(), n = block.n();
#pragma unroll 1
  for (int row = lane; Block::kIsDown && row < tile.rows; row += kLanes) {
    if (mm.row_weights) {
      copy_float(slot.row_weights + row, mm.row_weights + tile.first_row + row);
    } else {
      slot.row_weights[row] = 1;
    }
  }
  if (block.has_scale_table()) fill_scale_table(block, tile, slot);
  if (block.p.is_affine) {
    const float alpha = kIsGemm && mm.alpha ? *mm.alpha : mm.host_alpha;
    fill_affine(block, tile, slot, &Affine::scales, kByteOperands ? mm.channel_scales : Scales{}, alpha);
    if (!kIsGemm && mm.bias.values.data) fill_affine(block, tile, slot, &Affine::biases, mm.bias, 0);
  }
#pragma unroll 1
  for (int i = lane; block.has_column_factors() && i < Block::kTileColumns; i += kLanes) {
    const int column = block.first_column(tile) + i;
    slot.input.factors[i] = column >= n          ? 0
                            : mm.out_smooth.data ? load_float(mm.out_smooth, tile.group * n + column)
                                                 : 1;
  }
}

// Down waits for up's tiles, so a tile that was assigned to a block with no SM yet could deadlock it. Every
// tile of a layer, even a block's first, is therefore claimed from a counter. Lane 0 gets the index.
ITFS_DEVICE int start_claim(const TileParams& p) { return lane_index() == 0 ? add_global(p.claimed, 1) : 0; }

// The scheduler waits for the previous kernel before it places a tile, so the other warps need not. The
// exception is an only tile: that is placed at once, and each warp that reads memory does its own waiting.
// Down's `first` tile has been claimed already.
template <class Block> ITFS_DEVICE void schedule(const Block& block, int first) {
  const TileParams& p = block.p;
  TileControl& control = block.control;
  const int lane = lane_index(), clusters = cluster_count();
  const int column_tiles = ceil_div(block.n(), Block::kTileColumns << (block.pairing() == kShareRows));
  TileCursor cursor(p.mm.groups, kTileBlockRows, p.blocks << (block.pairing() == kShareWeights),
                    column_tiles);
  int index = kIsGemm ? cluster_index() : first, ready_groups = 0;
  if (!Block::kIsDown && !block.has_only_tile()) wait_for_previous_kernel();
  let_next_kernel_start();

  Tile tile;
  if (Block::kIsUp) {
    const int claimed = start_claim(p);
    // One load brings all the offsets to L1 meanwhile, or the cursor would wait for each cache line in turn.
    // No offset is negative: the sum only keeps the compiler from dropping that load.
    const int* offsets = static_cast<const int*>(p.mm.groups.selector.data);
    index = read_lane(claimed + (offsets[lesser(lane * kLanes, p.mm.groups.count)] >> 31), 0);
  }
  Ring ring;
  for (int phase = 0;; phase ^= 1, ring.advance(kTileSlots)) {
    bool found = ring.index == 0;
    if (block.has_only_tile()) {
      tile = only_tile(block);
    } else {
      while ((found = cursor.seek(index, tile)) && tile.group < 0) index += clusters;
      if (found) take_share_of_pair(block, tile);
    }
    if (!found) tile.group = -1, tile.rows = 0;
    if (Block::kIsDown && tile.group >= ready_groups)
      ready_groups = wait_for_up(p.mm.groups, p.progress, tile.group);

    // In a layer, the rows past a tile's last repeat it, so that they can be gathered without a test.
    int sources[kTileMaxBlocks * kTileBlockRows / kLanes];
#pragma unroll
    for (int j = 0; j < 2 * kTileMaxBlocks; ++j) {
      const int row = j * kLanes + lane;
      sources[j] = source_row(p.mm, tile, kIsGemm ? row : lesser(row, greater(tile.rows - 1, 0)));
    }
    Slot& slot = control.slots[ring.index];
    wait(control.freed[ring.index], ring.phase ^ 1);
#pragma unroll
    for (int j = 0; !Block::kIsDown && j < 2 * kTileMaxBlocks; ++j)
      slot.input.sources[j * kLanes + lane] = sources[j];
    if (lane == 0) slot.tile = tile;
    arrive(control.placed[ring.index]);
    if (!found) break;
    if (block.has_only_tile()) wait_for_previous_kernel();
    fill_slot(block, tile, slot);
    arrive_after_copies(control.filled[ring.index]);
    arrive(control.filled[ring.index]);  // for the values that it wrote with plain stores

    if (!kIsGemm) {
      // Claimed late, so that the last tiles go to the blocks that are really free.
      wait(control.wants_tile, phase);
      index = read_lane(start_claim(p), 0);
    } else {
      index = cursor.after(index, clusters);
    }
  }
  wait_for_copies();
}

}  // namespace itfs
