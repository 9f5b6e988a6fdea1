// Adds up the partial results of a tile whose K is divided over a cluster.
#pragma once
#include "tile/block.h"

namespace itfs {

// Each warp's rows are summed by one block of the cluster, in a fixed order. True in that block.
template <class Block>
ITFS_DEVICE bool sum_across_cluster(const Block& block, int warp, typename Block::Accums& accums,
                                    int blocks) {
  constexpr int kAccums = Block::kOwnWidth / 2, kMostBlocks = Block::kOwnBlocks;
  const int split = block.split(), owner = warp % split, rank = cluster_rank();
  const int pitch = partial_bytes(Block::kWidth, block.p.blocks) / sizeof(Vec16);
  const Vec16* inbox =
      reinterpret_cast<const Vec16*>(block.inbox()) + warp / split * (split - 1) * pitch + lane_index();
  Barrier& summed = block.control.summed[warp];
  wait_for_cluster();
  if (rank != owner) {
    inbox += (rank - (rank > owner)) * pitch;
#pragma unroll
    for (int i = 0; i < kMostBlocks * kAccums; i += 4) {
      if (i / kAccums < blocks)
        send(owner, inbox + i / 4 * kLanes, &accums[i / kAccums][i % kAccums], summed);
    }
    return false;
  }
  if (lane_index() == 0) arrive_and_expect(summed, (split - 1) * partial_bytes(Block::kWidth, blocks));
  wait(summed, 0);
  for (int other = 1; other < split; ++other, inbox += pitch) {
#pragma unroll
    for (int i = 0; i < kMostBlocks * kAccums; i += 4) {
      if (i / kAccums >= blocks) break;
      const Vec16 part = inbox[i / 4 * kLanes];
#pragma unroll
      for (int j = 0; j < 4; ++j) accums[i / kAccums][i % kAccums + j] += as_float(part.words[j ^ 1]);
    }
  }
  return true;
}

}  // namespace itfs
