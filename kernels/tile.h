// Hopper's kernel for many rows an expert: persistent, warp-specialised, TMA and wgmma.
#pragma once
#include "tile_consumer.h"
#include "tile_loader.h"
#include "tile_scheduler.h"

namespace itfs {

// Barriers are made one at a time, slowly, so every warp makes a few.
template <class Block> ITFS_DEVICE void make_barriers(const Block& block, int warp) {
  static_assert(kTileMaxStages <= kTileThreads / kLanes);
  TileControl& control = block.control;
  const int copy_warps = block.threads_copy() * kCopyThreads / kLanes, slot = warp - kConsumerWarps;
  if (warp < kTileMaxStages) {
    init(control.full[warp], 1 + copy_warps * kLanes);
    init(control.empty[warp], 4 * Block::kConsumers << (block.p.pairing != kAlone));
  }
  if (slot < 0) {
    init(control.summed[warp], 1);
  } else if (slot < kTileSlots) {
    init(control.placed[slot], kLanes);
    init(control.filled[slot], kLanes);
    init(control.freed[slot], 4 * Block::kConsumers + 1 + copy_warps);
  } else {
    init(control.wants_tile, 1);
  }
  publish_barriers();
}

template <class Block> ITFS_DEVICE void set_up(const Block& block, int warp) {
  if (is_elected()) {
    if (warp < 3 - block.gathers()) prefetch_map(block.p.maps[warp]);
    make_barriers(block, warp);
  }
  // A scale that the call doesn't have is never copied, and stays 1.
  if (kQuantized && warp < kTileMaxStages) {
    StageScales& scales = block.control.scales[warp];
    const u32 one = as_bits(1);
    if (!block.has_scales()) reinterpret_cast<Unit*>(scales.x)[lane_index()] = {{one, one, one, one}};
    if (lane_index() < 4) scales.w[lane_index()] = 1;
  }
  if (block.cluster_size() > 1) arrive_in_cluster();
  sync_block();
  // A split tile meets the other blocks only at its end, and waits for them there.
  if (block.p.pairing != kAlone) wait_for_cluster();
}

template <Ending kEnding, int kWidth> ITFS_DEVICE void tile(const Tiled& p) {
  ITFS_DYNAMIC_SHARED(TileControl, control);
  const TileBlock<kEnding, kWidth> block{p, control[0]};
  const int warp = warp_index();
  set_up(block, warp);
  if (warp < 4) {
    shrink_registers<56>();
    if (warp == 0) {
      schedule(block);
    } else if (warp == 1) {
      drive_copy_engine(block);
    } else if (block.threads_copy()) {
      copy_by_threads(block);
    }
  } else {
    grow_registers<224>();
    if (warp < 4 + 4 * block.kConsumers) TileConsumer<decltype(block)>(block, warp - 4).run();
  }
  // The other block of a pair may still signal this one's barriers.
  if (p.pairing != kAlone) sync_cluster();
}

}  // namespace itfs

// Empty for weights that wgmma can't take, or that never have this ending; the launcher never starts it then.
#define ITFS_TILE_KERNEL(name, ending, width)                                               \
  ITFS_KERNEL(name, Tiled, kTileThreads, 1) {                                               \
    if constexpr (kHasTile && (kQuantized || ending != kByteParts)) tile<ending, width>(p); \
  }
