// The step before the weight-only kernel. It routes, and puts x in fragment order or rounds it to FP8.
#pragma once
#include "steps/prepare_batched.h"
#include "weight_only/fp8/quantize.h"

namespace itfs::weight_only {

// One warp's kPrepareColumns of a row of x. It may be stored over itself.
class Stretch {
 public:
  ITFS_DEVICE Stretch(const InputParams& p, int batch, int row, int first) : p_(p), first_(first) {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      if (column(i) < p.k) raw_[i] = fetch_vec(p.x, batch, row, column(i));
    }
  }

  ITFS_DEVICE void rewrite(int expert) {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const int smooth_index = expert * p_.k + lesser(column(i), p_.k - 8);
      ready_[i] = in_fragment_order(to_group_operand(p_.x, raw_[i], smooth_index, p_.out_dtype));
    }
  }

  ITFS_DEVICE void store(int batch, int row) const {
    Vec16* const out = reinterpret_cast<Vec16*>(p_.out + batch * p_.group_stride + row * p_.row_stride);
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      if (column(i) < p_.k) out[column(i) / 8] = ready_[i];
    }
  }

 private:
  static constexpr int kVecs = kPrepareColumns / 8 / kLanes;

  ITFS_DEVICE int column(int i) const { return first_ + (i * kLanes + lane_index()) * 8; }

  const InputParams& p_;
  const int first_;
  ScaledVec raw_[kVecs] = {};
  Vec16 ready_[kVecs];
};

ITFS_DEVICE void copy_to_slots(const InputParams& p, Stretch& stretch, int token) {
  const Routing& routing = p.routing;
  const int first_pair = token * routing.topk;
  const int rows = lane_index() < routing.topk ? p.row_of_pair[first_pair + lane_index()] : -1;
#pragma unroll 1
  for (int slot = 0; slot < routing.topk; ++slot) {
    const int row = read_lane(rows, slot);
    if (p.x.smooth.data ? row >= 0 : slot == 0)
      stretch.rewrite(p.x.smooth.data ? local_expert(routing, expert_of_pair(routing, first_pair + slot))
                                      : 0);
    if (row >= 0) stretch.store(0, row);
  }
}

ITFS_DEVICE void quantize_to_slots(const InputParams& p, int token) {
  const Routing& routing = p.routing;
  const int first_pair = token * routing.topk, copies = p.x.smooth.data ? 1 : routing.topk;
#pragma unroll 1
  for (int pair = first_pair; pair < first_pair + routing.topk; pair += copies) {
    const int expert = p.x.smooth.data ? local_expert(routing, expert_of_pair(routing, pair)) : 0;
    if (expert >= 0)
      quantize_row(p, 0, token, expert,
                   {lane_index() < copies ? p.row_of_pair[pair + lane_index()] : -1, copies});
  }
}

// To sort x, every block routes a share of the tokens, and so knows where they go. Otherwise the first blocks
// route while the others rewrite. In the batched form, a block's y index is the expert.
template <bool kIsFp8> ITFS_DEVICE void prepare_input(const InputParams& p) {
  constexpr int kWarps = kPrepareThreads / kLanes;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int tokens = p.routing.tokens, share = ceil_div(tokens, greater(p.route_blocks, 1)),
            batch = block_y();
  if (block_x() < p.route_blocks) {
    if (!p.counts) sort_pairs(p, share * p.routing.topk);
    if (p.counts && batch == 0 && warp_index() == 0) write_offsets(p);
    if (!p.sorts) return;
    sync_block();
  }
  const u32 stretches = kIsFp8 ? 1 : ceil_div(p.k, kPrepareColumns);
  const u32 first = p.sorts ? block_x() * share * stretches : (block_x() - p.route_blocks) * kWarps;
  const u32 rows = p.sorts                 ? lesser((block_x() + 1) * share, tokens)
                   : p.counts              ? live_rows_of(p, batch)
                   : kIsFp8 && p.live_rows ? *p.live_rows
                                           : tokens;
  const u32 step = p.sorts ? kWarps : (grid_x() - p.route_blocks) * kWarps;
#pragma unroll 1
  for (u32 i = first + warp_index(); i < rows * stretches; i += step) {
    const int row = i / stretches;
    if constexpr (kIsFp8) {
      // Up stored the last rows of h last, so L2 still has them. Down then starts with the first.
      p.sorts ? quantize_to_slots(p, row)
              : quantize_row(p, batch, rows - 1 - row, batch, {int(rows) - 1 - row, 1});
      continue;
    }
    Stretch stretch(p, batch, row, i % stretches * kPrepareColumns);
    if (p.sorts) {
      copy_to_slots(p, stretch, row);
    } else {
      stretch.rewrite(batch);
      stretch.store(batch, row);
    }
  }
}

}  // namespace itfs::weight_only
