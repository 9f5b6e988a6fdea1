// The tile kernel's consumers. Each of two warpgroups multiplies half of a tile: see slice_of().
#pragma once
#include "steps/up_progress.h"
#include "tile/epilogue.h"
#include "tile/loop_16_bit.h"
#include "tile/loop_8_bit.h"
#include "tile/split_k.h"

namespace itfs {

// `warp` counts the consumers' warps.
template <class Block> ITFS_DEVICE void consume_tiles(const Block& block, int warp, RowCounter& counter) {
  constexpr int kMostBlocks = Block::kOwnBlocks;
  TileControl& control = block.control;
  ConsumerStages<Block> stages(block);
  Select<kByteOperands, Loop8Bit<Block>, Loop16Bit<Block>> loop(block, stages, warp);
  TileEpilogue<Block> epilogue(block, warp);
  for (Ring slots;; slots.advance(kTileSlots)) {
    wait(control.placed[slots.index], slots.phase);
    const Slot& slot = control.slots[slots.index];
    const Tile tile = uniform(slot.tile);
    if (tile.group < 0) break;
    if (Block::kIsUp) counter.count(block.p.progress, tile.group, tile.rows);
    const ConsumerSlice slice = block.slice_of(tile, warp / 4);
    const int blocks = slice.blocks, first_row = slice.first_block * kTileBlockRows + warp % 4 * 16;
    if (block.has_scale_table()) wait(control.filled[slots.index], slots.phase);
    loop.start_tile(slot, tile, slice, first_row);

    typename Block::Accums accums = {};
    if (kMostBlocks > 2 && blocks == 3) {
      loop.template multiply<kMostBlocks>(accums);
    } else if (kMostBlocks > 1 && blocks == 2) {
      loop.template multiply<lesser(2, kMostBlocks)>(accums);
    } else if (blocks == 1) {
      loop.template multiply<1>(accums);
    } else {
      stages.skip_tile();
    }

    const int own_blocks = greater(lesser(ceil_div(tile.rows - first_row, kTileBlockRows), blocks), 0);
    if (block.split() > 1 && !sum_across_cluster(block, warp, accums, own_blocks)) break;
    wait(control.filled[slots.index], slots.phase);
    epilogue.finish(slot, slice, own_blocks, accums);
    sync_warp();
    if (lane_index() == 0) arrive(control.freed[slots.index]);
  }
  epilogue.drain();
}

}  // namespace itfs
