// The tile kernel's loops over K, for 8-bit operands. Each step's products are scaled and added in FP32.
#pragma once
#include "formats/int4.h"
#include "tile/stages.h"

namespace itfs {

template <class Block> class Loop8Bit {
  static constexpr int kWidth = Block::kOwnWidth, kAccums = kWidth / 2, kMostBlocks = Block::kOwnBlocks;
  // How many scales a consumer's weights have in one step. A GEMM has one for every 128 rows.
  static constexpr int kScales = kIsGemm && kWidth == kScaleBlock ? 1 : kWidth / kScaleRows;
  using Stages = ConsumerStages<Block>;
  using Accums = typename Block::Accums;

 public:
  // `warp` counts the consumers' warps.
  ITFS_DEVICE Loop8Bit(const Block& block, Stages& stages, int warp)
      : block_(block), control_(block.control), stages_(stages), warp_(warp) {}

  ITFS_DEVICE void start_tile(const Slot& slot, const Tile& tile, const ConsumerSlice& slice, int first_row) {
    slice_ = slice;
    table_row_ = slot.block_scales[0];
    x_place_ = first_row + block_.scale_skew(tile.first_row) + stages_.lane_row();
  }

  template <int kBlocks> ITFS_DEVICE void multiply(Accums& accums) {
    const int steps = stages_.steps();
    if constexpr (!kWidensWeights && kWidth < 128) {
      multiply_by_twos<kBlocks>(accums);
    } else if constexpr (kOperand == kInt8 && Block::kIsUp) {
      const int doubles = block_.p.accumulates_two_steps ? steps / 2 : 0;
      multiply_int8_by_two_steps<kBlocks>(accums, doubles);
      multiply_steps<kBlocks, 1>(accums, steps - 2 * doubles);
    } else if constexpr (!kWidensWeights && kBlocks == kMostBlocks) {
      // The first step is peeled off, so that the accumulators need not be zeroed.
      multiply_steps<kBlocks, 1>(accums, 1);
      multiply_steps<kBlocks, kOperand == kInt8 ? 1 : 4>(accums, steps - 1);  // int8 spills if unrolled
    } else {
      multiply_steps<kBlocks, 1>(accums, steps);
    }
  }

 private:
  // The FP8 tensor core accumulates with only about 14 bits, so each step starts from zero, and is then
  // scaled and added in FP32. The other warpgroup uses the tensor core during that promotion. All the step's
  // other work is done while its own wgmma runs.
  template <int kBlocks, int kUnrolled> ITFS_DEVICE void multiply_steps(Accums& accums, int steps) {
    WgmmaAccum parts[kAccums];
    bool is_full = false;
    if (kWidensWeights) widen_next(stages_.ring());
#pragma unroll(kUnrolled)
    for (int left = steps; left > 0; --left) {
      const int stage = stages_.index();
      if constexpr (kWidensWeights) {
        take_widened();
      } else if (!is_full) {
        stages_.wait_full();
      }
      Factors factors;
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        wgmma_fence();
        start_step(parts, b, false, stages_.address());
        wgmma_commit();
        if (b == 0) factors = read_factors<kBlocks>(stage);
        if (b == kBlocks - 1) is_full = stages_.next_is_full();
        if (kWidensWeights && b == kBlocks - 1 && left > 1) widen_next(stages_.ring());
        wgmma_wait<0>();
        if (b == kBlocks - 1) stages_.release(stage);
        promote(accums[b], parts, factors, b);
      }
    }
  }

  // Integer accumulators are exact, and converting them to float takes longer than the other warpgroup's
  // wgmma. So where two steps share their scales, they are converted once for both.
  template <int kBlocks> ITFS_DEVICE void multiply_int8_by_two_steps(Accums& accums, int doubles) {
    int parts[kAccums];
#pragma unroll 1
    for (; doubles > 0; --doubles) {
      int stages[2];
      u32 addresses[2];
      Factors factors;
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (b == 0) {
            stages_.wait_full();
            stages[i] = stages_.index(), addresses[i] = stages_.address();
            stages_.next();
          }
          wgmma_fence();
          start_step(parts, b, i > 0, addresses[i]);
          wgmma_commit();
        }
        if (b == 0) factors = read_factors<kBlocks>(stages[0]);
        wgmma_wait<1>();
        if (b == kBlocks - 1) stages_.release(stages[0]);
        wgmma_wait<0>();
        if (b == kBlocks - 1) stages_.release(stages[1]);
        promote(accums[b], parts, factors, b);
      }
    }
  }

  // Narrower tiles have the registers for two groups of wgmma in flight: two blocks, or two steps.
  template <int kBlocks> ITFS_DEVICE void multiply_by_twos(Accums& accums) {
    WgmmaAccum parts[2][kAccums];
    bool is_full = false;
    for (int left = stages_.steps() * kBlocks / 2; left > 0; --left) {
      int stages[2];
      Factors factors[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int b = i % kBlocks;
        stages[i] = stages_.index();
        if (b == 0 && !is_full) stages_.wait_full();
        wgmma_fence();
        start_step(parts[i], b, false, stages_.address());
        wgmma_commit();
        factors[i] = b == 0 ? read_factors<kBlocks>(stages[i]) : factors[0];
        if (b == kBlocks - 1) is_full = stages_.next_is_full();
      }
      wgmma_wait<1>();
      if (kBlocks == 1) stages_.release(stages[0]);
      promote(accums[0], parts[0], factors[0], 0);
      wgmma_wait<0>();
      stages_.release(stages[1]);
      promote(accums[kBlocks - 1], parts[1], factors[1], kBlocks - 1);
    }
    if (kBlocks == 1) multiply_steps<1, 1>(accums, stages_.steps() % 2);
  }

  // Widens this warpgroup's int4 weights of a stage, into the buffer that is not being multiplied.
  ITFS_DEVICE void widen_next(const Ring& stage) const {
    const int thread = u32(thread_index()) % 128, row = thread / 4;
    const int first = 2 * (thread % 4 ^ row / 2 % 4);  // undoes the swizzle of 64-byte rows
    const Vec16* from =
        reinterpret_cast<const Vec16*>(block_.stage(stage.index)) + slice_.share * kWidth * 4 + thread;
    Vec16* to = reinterpret_cast<Vec16*>(block_.widened(warp_ / 4, widened_ ^ 1)) + row * 8;
    wait(control_.full[stage.index], stage.phase);
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      const Vec16 packed = from[i * 128];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        to[i * 256 + ((first + half) ^ row % 8)] = int4_to_fp8(packed.words + 2 * half);
    }
  }

  ITFS_DEVICE void take_widened() {
    fence_proxy_async();
    sync_warps(5 + warp_ / 4, 4);
    widened_ ^= 1;
  }

  struct alignas(kScales == 2 ? 8 : 4) WeightScales {
    float values[kScales];
  };

  struct Factors {
    WeightScales w;
    float x[2 * kMostBlocks];  // for this lane's two rows of each block
  };

  // Called once for each step, in order.
  template <int kBlocks> ITFS_DEVICE Factors read_factors(int stage) {
    const StageScales& scales = control_.scales[stage];
    const float* w = block_.has_scale_table() ? table_row_ : scales.w;
    table_row_ += 4;
    Factors factors = {*reinterpret_cast<const WeightScales*>(w + slice_.share * (kWidth / kScaleRows))};
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i)
      factors.x[i] = scales.x[x_place_ + i / 2 * kTileBlockRows + i % 2 * 8];
    return factors;
  }

  template <class Part>
  static ITFS_DEVICE void promote(float (&accums)[kAccums], Part (&parts)[kAccums], const Factors& factors,
                                  int row_block) {
    pin(parts);
#pragma unroll
    for (int i = 0; i < kAccums; ++i) {
      accums[i] +=
          float(parts[i]) * (factors.w.values[i * kScales / kAccums] * factors.x[2 * row_block + i / 2 % 2]);
    }
    pin(accums);
  }

  template <class Accum>
  ITFS_DEVICE void start_step(Accum (&accums)[kAccums], int row_block, bool add, u32 stage) const {
    const u32 w = kWidensWeights ? operand_address(block_.widened(warp_ / 4, widened_))
                                 : Stages::weights_in(stage, slice_);
    stages_.start_step(accums, stage, w, slice_.first_block + row_block, add);
  }

  const Block& block_;
  TileControl& control_;
  Stages& stages_;
  const int warp_;
  ConsumerSlice slice_;
  const float* table_row_;
  int x_place_;
  int widened_ = 0;  // the buffer of widened weights that is being multiplied
};

}  // namespace itfs
