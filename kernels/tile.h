// Hopper's kernel for many rows an expert: persistent, warp-specialised, TMA and wgmma.
#pragma once
#include "tile_consumer.h"
#include "tile_producer.h"

namespace itfs {

template <class Block> ITFS_DEVICE void set_up(const Block& block) {
  TileControl& control = block.control;
  const int thread = thread_index(), copy_threads = block.threads_copy() ? kCopyThreads : 0;
  if (thread < kTileMaxStages) {
    init(control.full[thread], 1 + copy_threads);
    init(control.empty[thread], kConsumerWarps << (block.p.pairing != kAlone));
    init(control.summed[thread], 1);
  }
  if (thread < kTileSlots) {
    init(control.placed[thread], kLanes);
    init(control.filled[thread], kLanes);
    init(control.freed[thread], kConsumerWarps + 1 + copy_threads / kLanes);
  }
  if (thread == 0) init(control.wants_tile, 1);
  if (thread == kLanes) {
    prefetch_map(block.p.w);
    prefetch_map(block.p.out);
    if (!Block::kGathers) prefetch_map(block.p.x);
  }
  // A scale that the call doesn't have is never copied, and stays 1.
  for (int i = thread; kQuantized && i < sizeof(control.scales) / sizeof(float); i += kTileThreads) {
    reinterpret_cast<float*>(control.scales)[i] = 1;
  }
  publish_barriers();
  if (block.cluster_size() > 1) {
    sync_cluster();
  } else {
    sync_block();
  }
}

template <Ending kEnding, int kWidth> ITFS_DEVICE void tile(const Tiled& p) {
  extern __shared__ TileControl control[];
  const TileBlock<kEnding, kWidth> block{p, control[0]};
  set_up(block);
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<56>();
    produce(block);
  } else {
    grow_registers<224>();
    wait_for_previous_kernel();
    let_next_kernel_start();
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
