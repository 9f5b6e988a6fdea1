// Hopper's kernel for many rows an expert: persistent, warp-specialised, TMA and wgmma.
#pragma once
#include "tile_consumer.h"
#include "tile_loader.h"
#include "tile_scheduler.h"

namespace itfs {

template <class Block> ITFS_DEVICE void set_up(const Block& block) {
  TileControl& control = block.control;
  const int thread = thread_index();
  if (thread < kTileMaxStages) {
    init(control.full[thread], 1 + Block::kGathers * kCopyThreads + block.has_scales());
    init(control.empty[thread], kConsumerWarps << (block.p.pairing != kAlone));
    init(control.summed[thread], 1);
  }
  if (thread < kTileSlots) {
    init(control.placed[thread], kLanes);
    init(control.filled[thread], kLanes);
    init(control.freed[thread], kConsumerWarps + 1 + block.threads_copy() * kCopyThreads / kLanes);
  }
  if (thread == 0) init(control.wants_tile, 1);
  if (thread == kLanes) prefetch_map(block.p.w);
  if (thread == 3 * kLanes && !Block::kGathers) prefetch_map(block.p.x);
  if (thread == 2 * kLanes) prefetch_map(block.p.out);
  // A scale that the call doesn't have is never copied, and stays 1.
  if (kQuantized && thread < sizeof(control.scales) / sizeof(Unit)) {
    reinterpret_cast<Unit*>(control.scales)[thread] = {{as_bits(1), as_bits(1), as_bits(1), as_bits(1)}};
  }
  if (thread < kLanes) publish_barriers();
  if (block.cluster_size() > 1) arrive_in_cluster();
  sync_block();
  // A split tile meets the other blocks only at its end, and waits for them there.
  if (block.p.pairing != kAlone) wait_for_cluster();
}

template <Ending kEnding, int kWidth> ITFS_DEVICE void tile(const Tiled& p) {
  extern __shared__ TileControl control[];
  const TileBlock<kEnding, kWidth> block{p, control[0]};
  set_up(block);
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<56>();
    if (warp == 0) schedule(block);
    if (warp == 1 && is_elected()) drive_copy_engine(block);
    if (warp > 1 && block.threads_copy()) copy_by_threads(block, warp - 2);
  } else {
    grow_registers<224>();
    TileConsumer<decltype(block)>(block, warp - 4).run();
  }
  // The other block of a pair may still signal this one's barriers.
  if (p.pairing != kAlone) sync_cluster();
}

}  // namespace itfs

// Empty for weights that wgmma can't take; the launcher never starts it then.
#define ITFS_TILE_KERNEL(name, ending, width)          \
  ITFS_KERNEL(name, Tiled, kTileThreads, 1) {          \
    if constexpr (kHasTile) tile<ending, width>(p);    \
  }
