// A consumer warp's loops over K, one for each width.
#pragma once
#include "arch/wgmma.h"
#include "weight_only/stages.h"

namespace itfs::weight_only {

// Takes kSteps at a time, from step `done` for as long as that many are left. Each half of a step is widened
// while the one before it is multiplied. No wgmma is under way when a turn ends. If one were, ptxas would
// keep its registers apart from those of all the other widths, and run out.
template <int kWidth, int kSteps, Widening kHow>
ITFS_DEVICE void wide_loop(Stages<kHow>& stages, u32& done, AccumsFor<kMaxWidth>& accums) {
  constexpr u32 kXSteps = steps_in_x_stage(kWidth);
  const auto multiply_half = [&](int half, u32 x, bool add) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma_from_registers<kOperandOf<kHow>, kWidth>(accums[i % 2], stages.fragment(half, i % 2, i / 2),
                                                     describe_operand(x + 4 * half + i / 2 * 2),
                                                     add || i >= 2);
    }
    wgmma_commit();
  };
  const u32 first_x = operand_address(stages.first_x_stage()), steps = stages.steps();
  int stage = 0;
#pragma unroll 1
  for (; done + kSteps <= steps; done += kSteps) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const u32 within = (kSteps == 1 ? done : i) % kXSteps, last_stage = stage;
      const bool ends_turn = i == kSteps - 1, ends_x = within == kXSteps - 1,
                 is_last = ends_turn && done + kSteps == steps;
      if (within == 0) stage = stages.take_x();
      const u32 x = first_x + stage * (kXStageBytes / 16) + within * (kWidth * kRowBytes / 16);
      multiply_half(0, x, i > 0 || done > 0);
      if (i > 0) wgmma_wait<1>();
      if (i > 0 && within == 0) stages.release_x(last_stage);
      stages.widen_half(1);
      if (!ends_turn) stages.template read_step_after<kSteps>(done, i);
      multiply_half(1, x, true);
      if (ends_turn) stages.template read_step_after<kSteps>(done, i);
      wgmma_wait<1>();
      stages.widen_half(0);
      // Here, this branch also keeps ptxas from moving the next wait before the widening.
      if (ends_x && !is_last) stages.wait_for_x();
      if (ends_turn) wgmma_wait<0>();
      if (ends_turn && (ends_x || is_last)) stages.release_x(stage);
    }
  }
}

// With few rows, wgmma's waits take longer than its arithmetic. mma.sync has the same layouts, and none.
template <int kRows, Widening kHow>
ITFS_DEVICE void narrow_loop(Stages<kHow>& stages, AccumsFor<kNarrowRows>& accums) {
  constexpr int kWidth = width_of(kRows), kSteps = steps_in_x_stage(kWidth), kEights = kRows / 8;
  const u32 lane = lane_index();
  const u32 first_x =
      shared_address(stages.first_x_stage()) + lane % 8 * kRowBytes + (lane % 8 ^ lane / 8) * 16;
  u32 x[2][kEights][4];
  const auto read_x = [&](int stage, u32 step) {
#pragma unroll
    for (int j = 0; j < 2 * kEights; ++j) {
      const u32 half = (first_x ^ j / kEights * (kRowBytes / 2)) + stage * kXStageBytes;
      load_matrices(half + (step * kWidth + j % kEights * 8) * kRowBytes, x[j / kEights][j % kEights]);
    }
  };
  const auto multiply_step = [&](u32 next) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      stages.widen_half(half);
      if (half) stages.read_step(next % kSteps);
#pragma unroll
      for (int j = 0; j < 4 * kEights; ++j) {
        const int block = j / kEights % 2, sixteen = j / kEights / 2;
        const u32 *const w = stages.fragment(half, block, sixteen), *const rows =
                                                                        x[half][j % kEights] + 2 * sixteen;
        mma<kOperandOf<kHow>>(reinterpret_cast<float (&)[4]>(accums[block][j % kEights * 4]),
                              {{w[0], w[2]}, {w[1], w[3]}}, rows[0], rows[1]);
      }
    }
  };
  u32 done = 0;
  stages.wait_for_x();
  int stage = stages.take_x();
#pragma unroll 1
  for (; done + kSteps < stages.steps(); done += kSteps) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      read_x(stage, i);
      // The next stages are opened a step early, so that its arithmetic hides the making of their table.
      if (i == kSteps - 1) {
        stages.close_weights(), stages.release_x(stage);
        stages.wait_for_x();
        stage = stages.take_x();
        stages.open_weights(done + kSteps);
      }
      multiply_step(i + 1);
    }
  }
#pragma unroll 1
  for (u32 step = 0; step < stages.steps() - done; ++step) read_x(stage, step), multiply_step(step + 1);
  stages.release_x(stage);
}

template <Widening kHow>
ITFS_DEVICE void multiply_tile(Stages<kHow>& stages, int rows, AccumsFor<kNarrowRows>& accums) {
#pragma unroll
  for (int i = 0; i < kNarrowRows; ++i) accums[i % 2][i / 2] = 0;
  with_width<kHow == kUsualWidening ? 8 : kNarrowRows, kNarrowRows, 8>(
      rows, [&](auto width)
                __attribute__((always_inline)) { narrow_loop<decltype(width)::kRows>(stages, accums); });
  stages.close_weights();
}

template <Widening kHow>
ITFS_DEVICE void multiply_tile(Stages<kHow>& stages, int rows, AccumsFor<kMaxWidth>& accums) {
  stages.widen_half(0);
  stages.wait_for_x();
  with_width<kNarrowRows + kWidthUnit, kMaxWidth, kWidthUnit>(
      rows, [&](auto width) __attribute__((always_inline)) {
        constexpr int kWidth = decltype(width)::kRows;
        // Unrolled steps need fewer instructions, which gains some 5% until the tensor cores set the pace.
        u32 done = 0;
        if constexpr (kHow == kUsualWidening && kWidth <= 64)
          wide_loop<kWidth, kStageSteps>(stages, done, accums);
        wide_loop<kWidth, 1>(stages, done, accums);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) pin(accums[i % 2][i / 2]);
      });
  stages.close_weights();
}

}  // namespace itfs::weight_only
