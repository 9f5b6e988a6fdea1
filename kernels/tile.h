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
  if (kQuantized && thread < sizeof(control.scales) / sizeof(Unit)) {
    reinterpret_cast<Unit*>(control.scales)[thread] = {{as_bits(1), as_bits(1), as_bits(1), as_bits(1)}};
  }
  publish_barriers();
  if (block.cluster_size() > 1) arrive_in_cluster();
  sync_block();
  // A split tile meets the other blocks only at its end, and waits for them there.
  if (block.p.pairing != kAlone) wait_for_cluster();
}

// Memory would otherwise idle while the previous kernel ends and this one sets up.
template <class Block> ITFS_DEVICE void prefetch_weights(const Block& block) {
  const Matmul& mm = block.p.mm;
  const int first_row = cluster_index() * 2 * Block::kWidth, rows = lesser(block.n() - first_row, 2 * Block::kWidth);
  const int first = block.first_step(), steps = lesser(block.p.prefetch_steps, block.end_step() - first);
  // Warps take turns, because each issues its lanes' requests one by one.
  const int consumer_thread = thread_index() - 4 * kLanes, i = consumer_thread % kLanes * kConsumerWarps + consumer_thread / kLanes;
  if (consumer_thread < 0 || steps == 0) return;
  if (mm.prepared) {
    if (i < steps) prefetch(mm.w + ((first + i) * i64(block.n()) + first_row) * kTileStepBytes, rows * kTileStepBytes);
  } else if (i < rows) {
    const int byte = first * kTileStepBytes;
    prefetch(mm.w + (first_row + i) * mm.w_stride + byte, lesser(steps * kTileStepBytes, block.k_bytes() - byte));
  }
}

template <Ending kEnding, int kWidth> ITFS_DEVICE void tile(const Tiled& p) {
  extern __shared__ TileControl control[];
  const TileBlock<kEnding, kWidth> block{p, control[0]};
  if (kIsGemm) prefetch_weights(block);
  set_up(block);
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<56>();
    produce(block);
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
