// A consumer warp's loops over K with FP8 activations, one for each width.
#pragma once
#include "arch/wgmma.h"
#include "weight_only/fp8/stages.h"

namespace itfs::weight_only {

// Each quarter of a step is widened while the one before it is multiplied. As in wide_loop(), no wgmma is
// under way when a turn ends.
template <int kWidth> ITFS_DEVICE void fp8_loop(Fp8Stages& stages, AccumsFor<kMaxWidth>& accums) {
  constexpr u32 kXSteps = steps_in_x_stage(kWidth, true);
  const u32 first_x = operand_address(stages.first_x_stage()), steps = stages.steps();
  int stage = 0;
#pragma unroll 1
  for (u32 done = 0; done < steps; ++done) {
    const u32 within = done % kXSteps;
    const bool ends_x = within == kXSteps - 1, is_last = done + 1 == steps;
    if (within == 0) stage = stages.take_x();
    const u32 x = first_x + stage * (kXStageBytes / 16) + within * (kWidth * kRowBytes / 16);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      wgmma_fence();
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        wgmma_from_registers<kFp8, kWidth>(accums[block], stages.fragment(quarter, block),
                                           describe_operand(x + 2 * quarter), quarter > 0 || done > 0);
      }
      wgmma_commit();
      if (quarter == 3 && ends_x && !is_last) stages.wait_for_x();
      if (quarter == 3) stages.check_scales(done + 1);
      if (quarter > 0) wgmma_wait<1>();
      stages.widen_quarter((quarter + 1) % 4);
      if (quarter == 2) stages.read_step_after(done);
    }
    wgmma_wait<0>();
    if (ends_x || is_last) stages.release_x(stage);
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) pin(accums[i % 2][i / 2]);
}

ITFS_DEVICE void multiply_tile(Fp8Stages& stages, int rows, AccumsFor<kMaxWidth>& accums) {
  stages.check_scales(0);
  stages.widen_quarter(0);
  stages.wait_for_x();
  with_width<kWidthUnit, kMaxWidth, kWidthUnit>(rows, [&](auto width) __attribute__((always_inline)) {
    fp8_loop<decltype(width)::kRows>(stages, accums);
  });
  stages.close_weights();
}

}  // namespace itfs::weight_only
