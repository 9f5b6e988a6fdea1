// Plans and launches the weight-streaming kernel.
#pragma once
#include "knobs.h"

namespace itfs {

static Kernel stream_kernel{"itfs_stream"}, fine_stream_kernel{"itfs_stream_fine"};

struct StreamPlan {
  StreamRows rows;
  int split_shift, warp_columns;
  int prefetch_rounds;  // a round is one batch of each warp
};

constexpr int kStreamBatchBytes = 256;  // of each row of weights

inline int row_bytes(const Matmul& mm) { return mm.k * i64(bits_of(kWeights)) / 8; }

// Divides K among more warps until the blocks fill the GPU and are short enough to leave no long tail.
inline int preferred_split(const Matmul& mm, Load load, int processors, int warp_columns) {
  const i64 teams = i64(load.groups) * ceil_div(mm.n, warp_columns);
  // Narrower blocks read the activations more often.
  const i64 longest_block = 1024 * (128 + 32 * i64(load.rows));
  int shift = 0;
  for (; shift < 3 && kStreamBatchBytes << shift < row_bytes(mm); ++shift) {
    const bool fills = (teams << shift) / kStreamWarps >= 2 * processors;
    if (fills && i64(row_bytes(mm)) * 32 * kStreamWarps >> shift <= longest_block) break;
  }
  return shift;
}

inline StreamPlan plan_stream(const Matmul& mm, StreamRows rows, int topk, Load load, int processors, Knobs& knobs) {
  StreamPlan plan = {rows};
  const int blocks_of_32 = (rows == kByToken ? ceil_div(load.groups, topk) : load.groups) * ceil_div(mm.n, 32);
  plan.warp_columns = mm.gated ? 16 : knobs.choose_among(4 * blocks_of_32 < 3 * processors ? 16 : 32, {16, 32});
  if (rows == kByToken) {
    while (topk << (plan.split_shift + 1) <= kStreamWarps) ++plan.split_shift;
  } else {
    plan.split_shift = knobs.choose(preferred_split(mm, load, processors, plan.warp_columns), 4);
  }
  plan.prefetch_rounds = knobs.choose_among(rows == kByGroup ? 2 : 0, {0, 1, 2, 4});
  return plan;
}

inline int describe(const StreamPlan& plan, char* text, int size) {
  return snprintf(text, size, "stream(split %d, columns %d, prefetch %d%s)", 1 << plan.split_shift, plan.warp_columns,
                  plan.prefetch_rounds, plan.rows == kByToken ? ", sums slots" : "");
}

inline int launch_stream(Gpu& gpu, const Matmul& mm, const Routing& routing, bool second, const StreamPlan& plan) {
  Stream p = {mm, routing, plan.rows, second, plan.split_shift, plan.warp_columns};
  // A MoE block has loaded its first round by the time that it prefetches; a GEMM's may not yet.
  const int round = kStreamBatchBytes << plan.split_shift;
  p.prefetch_from = plan.rows == kByGroup ? 0 : round;
  p.prefetch_bytes = greater(lesser(plan.prefetch_rounds * round, row_bytes(mm) - p.prefetch_from), 0);

  const int teams = plan.rows == kByToken ? 1 : kStreamWarps >> plan.split_shift;
  const int heights[] = {routing.global_experts, routing.tokens * routing.topk, routing.tokens, mm.groups.count};
  const bool fine = mm.block_scales.values.data && 1 << mm.block_scales.column_shift < kScaleBlock;
  return gpu.launch(fine ? fine_stream_kernel : stream_kernel,
                    overlapping(ceil_div(mm.n, teams * plan.warp_columns), heights[plan.rows], kStreamWarps * kLanes), &p,
                    sizeof p);
}

}  // namespace itfs
