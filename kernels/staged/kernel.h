// The portable kernel for many rows an expert. Its blocks stay resident and take tiles in turn, through
// one ring of stages. A row's bits depend neither on its place, nor on the other rows, nor on the tile.
#pragma once
#include "staged/epilogue.h"
#include "staged/loader.h"

#define ITFS_STAGED_KERNEL(name, size, operand)                                              \
  ITFS_KERNEL(name, StagedParams, staged_shape(size).threads(), staged_shape(size).blocks) { \
    staged<StagedLayout<size, operand>>(p);                                                  \
  }

namespace itfs {

template <class Layout> ITFS_DEVICE void staged(const StagedParams& p) {
  using Loop = StagedLoop<Layout>;
  using Loader = StageLoader<Layout>;
  ITFS_DYNAMIC_SHARED(Vec16, vecs);
  u8* const shared = unknown_to_compiler(reinterpret_cast<u8*>(vecs));
  auto& head = *reinterpret_cast<typename Layout::Head*>(vecs);
  // With a single stage, the next step waits in registers.
  const bool is_single = !kCopiesToShared && p.stages == 1;
  const int ahead = is_single ? 1 : p.stages - 1;
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The stage before the one that is multiplied is filled meanwhile.
  const u32 first_stage = shared_origin(shared) + sizeof head;
  int to_next = is_single ? 0 : p.stage_bytes, stages_left = ahead;  // until the ring wraps
  Loader loader(p, shared, first_stage, head.tiles);
  typename Loop::Places places(first_stage + to_next);

  // Turn -1 has no tile, and only fills the ring.
  for (int turn = -1;; ++turn) {
    StagedEpilogue<Layout> epilogue(p.mm, head, head.tiles[u32(turn) % kQueuedTiles]);
    if (turn >= 0 && !epilogue.start()) return;
    const int strips = epilogue.multiplied_strips();
    Loop loop;

    // Unless it is told that the stages are apart, AMD's compiler waits for the copies before it reads.
    const auto multiply_and_copy = [&](u8* __restrict__ from, u8* __restrict__ to) {
      // On NVIDIA, copies share a queue with reads of shared memory, so they are spread over some strips.
      constexpr int kAtOnce = ITFS_AMD ? Loader::kCopies : ceil_div(Loader::kCopies, 3);
      loop.multiply(from, places, strips, [&](int strip) {
        if (strip == 0) loader.start_scales(to);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (const int copy = strip * kAtOnce + i; copy < Loader::kCopies) loader.start_copy(to, copy);
        }
      });
    };

    int steps = turn < 0 ? ahead + 1 : p.steps;
#pragma unroll 1
    do {
      wait_for_copy_groups(ahead - 1);
      sync_block();
      multiply_and_copy(shared, shared);
      end_copy_group();
      if (is_single) sync_block();
      loader.finish(shared, to_next);
      const bool wraps = --stages_left == 0;
      to_next = wraps ? p.wrap_bytes : p.stage_bytes, stages_left = wraps ? p.stages : stages_left;
      places.move(to_next);
    } while (--steps);
    if (turn >= 0) epilogue.run(loop);
  }
}

}  // namespace itfs
