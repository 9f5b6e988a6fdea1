// The kernel for few rows an expert. It needs no routing step: each block finds its own rows.
// A block's x index picks the output columns; for its y index, see StreamRows.
#pragma once
#include "activation.h"
#include "routing.h"
#include "stream_mainloop.h"

namespace itfs {

struct StreamShared {
  union {
    StagedRows staged;
    float sums[kStreamWarps][kStreamRows][32 + 4];  // [warp][token][weight row], padded for the banks
  };
  float scales[kStreamWarps][32], biases[kStreamWarps][32];
  float row_weights[kStreamRows];
  int slot_groups[kStreamWarps];
  LaneMask hits[kStreamMaxPairs / kLanes];
  u16 pairs[kStreamMaxPairs];
};

// Lists the pairs that chose `expert`, in order, and counts them.
ITFS_DEVICE int list_pairs(const Routing& routing, int expert, StreamShared& shared) {
  const int pairs = routing.tokens * routing.topk, lane = lane_index(), warp = warp_index();
  for (int word = warp; word * kLanes < pairs; word += kStreamWarps) {
    const int pair = word * kLanes + lane;
    const LaneMask hits = ballot(pair < pairs && expert_of_pair(routing, pair) == expert);
    if (lane == 0) shared.hits[word] = hits;
  }
  sync_block();
  int count = 0;
  for (int word = 0; word * kLanes < pairs; ++word) {
    const LaneMask hits = shared.hits[word];
    if (word % kStreamWarps == warp && (hits >> lane & 1)) {
      shared.pairs[count + count_lanes(hits & lanes_below(lane))] = word * kLanes + lane;
    }
    count += count_lanes(hits);
  }
  sync_block();
  return count;
}

template <bool kFine> class StreamBlock {
 public:
  ITFS_DEVICE StreamBlock(const Stream& p, StreamShared& shared) : p_(p), mm_(p.mm), shared_(shared) {}

  ITFS_DEVICE void run() {
    // A GEMM knows its weights before it may read them, so they come while the previous kernel ends.
    if (kIsGemm) prefetch_weights(block_y());
    if (!p_.second) wait_for_previous_kernel();
    let_next_kernel_start();

    int group;
    const int rows = find_rows(group);
    if (rows == 0) {
      // Some block must wait, or this kernel could end before the one that it follows.
      if (block_x() == 0 && block_y() == 0) wait_for_previous_kernel();
      return;
    }
    const WarpWork work = share_of_warp(group);
    for (int first = 0; first < rows; first += kStreamRows) {
      if (first) sync_block();
      const int count = lesser(rows - first, int(kStreamRows));
      if (count <= kMmaTokens) {
        multiply<1>(work, first, count);
      } else if (count <= 2 * kMmaTokens) {
        multiply<2>(work, first, count);
      } else {
        multiply<kStreamRows / kMmaTokens>(work, first, count);
      }
    }
  }

 private:
  ITFS_DEVICE bool by_token() const { return !kIsGemm && p_.rows == kByToken; }
  ITFS_DEVICE bool gated() const { return !kIsGemm && mm_.gated; }
  // A team is the warps that divide K. Teams differ in their columns or, by token, in their slot.
  ITFS_DEVICE int team() const { return warp_index() >> p_.split_shift; }
  ITFS_DEVICE int block_columns() const {
    return by_token() ? p_.warp_columns : p_.warp_columns * kStreamWarps >> p_.split_shift;
  }
  ITFS_DEVICE int team_column() const {
    return block_x() * block_columns() + (by_token() ? 0 : team() * p_.warp_columns);
  }
  // The row of the result that is this block's row i.
  ITFS_DEVICE int result_row(int i) const {
    if (kIsGemm) return i;
    return by_token() ? block_y() * p_.routing.topk + i : shared_.pairs[i];
  }

  ITFS_DEVICE int find_rows(int& group) {
    const Routing& routing = p_.routing;
    if constexpr (kIsGemm) {
      group = block_y();
      if (mm_.groups.layout != kMasked) return mm_.groups.rows;
      return lesser(greater(load_integer(mm_.groups.selector, group), i64(0)), i64(mm_.groups.rows));
    }
    if (by_token()) {
      group = team() < routing.topk ? local_expert(routing, expert_of_pair(routing, result_row(team()))) : -1;
      if (lane_index() == 0) shared_.slot_groups[warp_index()] = group;
      return routing.topk;
    }
    const int expert = p_.rows == kByPair ? expert_of_pair(routing, block_y()) : block_y();
    group = local_expert(routing, expert);
    if (group < 0) return 0;
    const int count = list_pairs(routing, expert, shared_);
    return p_.rows == kByPair && shared_.pairs[0] != block_y() ? 0 : count;
  }

  ITFS_DEVICE WarpWork share_of_warp(int group) const {
    const int column = team_column();
    const int columns = group < 0 ? 0 : lesser(greater(mm_.n - column, 0), p_.warp_columns);
    const int second_count = gated() ? columns : greater(columns - 16, 0);
    return {greater(group, 0), {column, column + (gated() ? mm_.n : 16)}, {lesser(columns, 16), second_count},
            warp_index() & ((1 << p_.split_shift) - 1)};
  }

  // The row of w that a lane looks after outside the mainloop, or -1.
  ITFS_DEVICE int row_of_lane(const WarpWork& work) const {
    const int lane = lane_index();
    if (lane >= 32 || lane % 16 >= (lane < 16 ? work.row_counts[0] : work.row_counts[1])) return -1;
    return (lane < 16 ? work.first_rows[0] : work.first_rows[1]) + lane % 16;
  }

  ITFS_DEVICE void prefetch_weights(int group) const {
    const WarpWork work = share_of_warp(group);
    const int lane = lane_index(), row = row_of_lane(work);
    if (p_.prefetch_bytes == 0 || (lane & ((1 << p_.split_shift) - 1)) != work.part || row < 0) return;
    if (kIsGemm && mm_.prepared) {
      for (int step = lane; step < p_.prefetch_bytes / kStepBytes; step += 32) {
        prefetch(mm_.w + (step * i64(mm_.n) + team_column()) * kStepBytes, 32 * kStepBytes);
      }
    } else {
      prefetch(mm_.w + group * mm_.w_group_stride + row * mm_.w_stride + p_.prefetch_from, p_.prefetch_bytes);
    }
  }

  template <int kTokenTiles> ITFS_DEVICE void multiply(const WarpWork& work, int first, int count) {
    const int lane = lane_index(), warp = warp_index();
    StreamLoop<kTokenTiles, kFine> loop(p_, work);
    if (!kIsGemm && first == 0 && work.row_counts[0]) prefetch_weights(work.group);

    // Fetched now, so that the end of the block waits for nothing.
    u32 scale = 0, bias = 0, extra = 0;  // extra: a routing weight when down, a smooth scale when up
    if constexpr (!kIsGemm) {
      const int row = row_of_lane(work), column = block_x() * block_columns() + (thread_index() & (block_columns() - 1));
      const Scales& scales = mm_.channel_scales;
      if (row >= 0 && scales.values.data) scale = load_bits(scales.values, scale_index(scales, work.group, row, 0));
      if (row >= 0 && mm_.bias.data) bias = load_bits(mm_.bias, work.group * i64(mm_.n << gated()) + row);
      if (p_.second && thread_index() < count) extra = weight_bits_of_pair(p_.routing, result_row(first + thread_index()));
      if (mm_.out_smooth.data && column < mm_.n) extra = load_bits(mm_.out_smooth, work.group * i64(mm_.n) + column);
      if (p_.second) wait_for_previous_kernel();
    } else {
      scale = as_bits(mm_.alpha ? *mm_.alpha : mm_.host_alpha);
    }

    loop.run(shared_.staged, count, [&](int i) {
      const int row = result_row(first + i);
      return kIsGemm || p_.second ? row : row / p_.routing.topk;
    });

    sync_block();
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles * 4; ++i) {
      const int tile = i % 2, t = i / 8, j = i / 2 % 4;
      shared_.sums[warp][t * kMmaTokens + mma_sum_token(lane, j)][tile * 16 + mma_sum_row(lane, j)] = loop.sums[tile][t][j];
    }
    if (lane < 32) {
      shared_.scales[warp][lane] = kIsGemm ? as_float(scale) : decode_or(1, mm_.channel_scales.values, scale);
      shared_.biases[warp][lane] = decode_or(0, mm_.bias, bias);
    }
    if (p_.second && thread_index() < count) shared_.row_weights[thread_index()] = decode(p_.routing.weights.dtype, extra);
    sync_block();
    finish(work.group, first, count, decode_or(1, mm_.out_smooth, extra));
  }

  // One dot product, scaled and biased. Its parts are added in a fixed order.
  ITFS_DEVICE float total(int team, int token, int row) const {
    const int warp = team << p_.split_shift;
    float sum = 0;
    for (int part = 0; part < 1 << p_.split_shift; ++part) sum += shared_.sums[warp + part][token][row];
    return sum * shared_.scales[warp][row] + shared_.biases[warp][row];
  }

  ITFS_DEVICE void finish(int group, int first, int count, float smooth) const {
    const int columns = block_columns(), local = thread_index() & (columns - 1);
    const int column = block_x() * columns + local;
    if (column >= mm_.n) return;
    const auto store = [&](int row, float value) {
      u8* start = mm_.out + group * mm_.out_group_stride + row * mm_.out_stride;
      reinterpret_cast<u16*>(start)[column] = pack_pair(mm_.out_dtype, value, 0);
    };
    if (by_token()) {
      if (thread_index() >= columns) return;
      float sum = 0;
      for (int slot = 0; slot < count; ++slot) {
        if (shared_.slot_groups[slot << p_.split_shift] >= 0) sum += shared_.row_weights[slot] * total(slot, slot, local);
      }
      store(block_y(), sum);
      return;
    }
    const int team = local >> (p_.warp_columns == 32 ? 5 : 4), row = local & (p_.warp_columns - 1);
    for (int token = thread_index() / columns; token < count; token += kStreamThreads / columns) {
      float value = total(team, token, row);
      if (!kIsGemm && p_.second) {
        value *= shared_.row_weights[token];
      } else if (!kIsGemm) {
        value = activate(mm_.activation, value) * (gated() ? total(team, token, row + 16) : 1) * smooth;
      }
      store(result_row(first + token), value);
    }
  }

  const Stream& p_;
  const Matmul& mm_;
  StreamShared& shared_;
};

template <bool kFine> ITFS_DEVICE void stream(const Stream& p) {
  ITFS_BLOCK_SHARED StreamShared shared;
  StreamBlock<kFine>(p, shared).run();
}

}  // namespace itfs
