// The tile kernel's loop over K, for 16-bit operands.
#pragma once
#include "tile/stages.h"

namespace itfs {

template <class Block> class Loop16Bit {
  using Stages = ConsumerStages<Block>;
  using Accums = typename Block::Accums;

 public:
  ITFS_DEVICE Loop16Bit(const Block&, Stages& stages, int) : stages_(stages) {}

  ITFS_DEVICE void start_tile(const Slot&, const Tile&, const ConsumerSlice& slice, int) { slice_ = slice; }

  // Each step waits for its own wgmma, so that the stage is freed at once. That measured faster than queueing
  // the next step first, since the other warpgroup keeps the tensor core busy meanwhile.
  template <int kBlocks> ITFS_DEVICE void multiply(Accums& accums) {
    bool is_full = false;
    const auto step = [&](bool add) {
      const int stage = stages_.index();
      if (!is_full) stages_.wait_full();
      stages_.fence_gathered_rows();
      wgmma_fence();
#pragma unroll
      for (int b = 0; b < kBlocks; ++b)
        stages_.start_step(accums[b], stages_.address(), Stages::weights_in(stages_.address(), slice_),
                           slice_.first_block + b, add);
      wgmma_commit();
      is_full = stages_.next_is_full();
      wgmma_wait<0>();
      stages_.release(stage);
    };
    step(false);
#pragma unroll 1
    for (int left = stages_.steps() - 1; left > 0; --left) step(true);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) pin(accums[b]);
  }

 private:
  Stages& stages_;
  ConsumerSlice slice_;
};

}  // namespace itfs
