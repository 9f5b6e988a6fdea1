// The portable kernel for many rows an expert. Its blocks stay resident and take tiles in turn.
// The result is always 16-bit, and a row's bits depend neither on its place nor on the other rows.
#pragma once
#include "staged/mainloop.h"

namespace itfs {

// Half a tile's accumulators, on their way from the tensor cores' layout to rows.
struct StagedAccums {
  Vec16 vecs[kLanes * kStagedWeights / 4];

  // Swizzled like the operands, with a pattern that repeats every 8 tokens.
  ITFS_DEVICE Vec16& at(u32 token, u32 row, int tokens_on = 0) {
    return (vecs + token * (kStagedWeights / 4) + (row / 4 ^ token % 8))[tokens_on * (kStagedWeights / 4)];
  }
};

union StagedShared {
  StagedOperands operands;
  StagedAccums accums;
};

// The scales and biases of four adjacent rows of w.
struct FourChannels {
  float scales[4], biases[4];

  ITFS_DEVICE FourChannels(const Matmul& mm, int group, int first_column, bool is_up) {
    const Scales& by_channel = mm.channel_scales;
    u32 scale_bits[4] = {}, bias_bits[4] = {};
#pragma unroll
    for (int i = 0; !kIsGemm && i < 4; ++i) {
      const int column = first_column + i;
      if (by_channel.values.data)
        scale_bits[i] =
            load_scale_bits(by_channel.values, weight_scale_index(by_channel, group, column, is_up));
      if (mm.bias.values.data)
        bias_bits[i] = load_bits(mm.bias.values, weight_scale_index(mm.bias, group, column, is_up));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = kIsGemm ? (mm.alpha ? *mm.alpha : mm.host_alpha)
                          : decode_scale_or_1(by_channel.values, scale_bits[i]);
      biases[i] = kIsGemm ? 0 : decode_or(0, mm.bias.values, bias_bits[i]);
    }
  }

  ITFS_DEVICE float apply(const Vec16& accums, int i, float input_weight) const {
    return as_float(accums.words[i]) * input_weight * scales[i] + biases[i];
  }
};

// Finishes and stores a tile. A thread takes four columns of every few rows.
template <class Loop>
ITFS_DEVICE void finish_tile(const Matmul& mm, const Tile& tile, const TileWeights& weights, const Loop& loop,
                             StagedAccums& shared) {
  const int lane = lane_index(), row_shift = weights.gated ? 4 : 5;
  const int local = (thread_index() & ((1 << row_shift) - 1)) * 4, column = weights.first_column + local;
  const int place = weights.gated ? local / 32 * 64 + local % 32 : local,
            safe_column = lesser(column, mm.n - 4);
  const FourChannels first(mm, tile.group, safe_column, false);
  const FourChannels up(mm, tile.group, safe_column, weights.gated);
  const bool is_up = !kIsGemm && mm.activation != kNoActivation;
  float smooth[4] = {1, 1, 1, 1};
#pragma unroll
  for (int i = 0; !kIsGemm && i < 4; ++i) {
    if (mm.out_smooth.data) smooth[i] = load_float(mm.out_smooth, tile.group * i64(mm.n) + safe_column + i);
  }

  for (int first_token = 0; first_token < tile.rows; first_token += kLanes) {
    const bool is_live = source_row(mm, tile, first_token + lane) >= 0;
    const float lane_weight =
        is_live && mm.row_weights ? mm.row_weights[tile.first_row + first_token + lane] : 1;
    const LaneMask live = ballot(is_live);
    sync_block();
    if (Loop::first_token() == first_token) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const int weight_tile = i / 16, t = i / 4 % 4, j = i % 4;
        const u32 row = Loop::first_weight() + weight_tile * 16 + mma_accum_row(lane, j);
        shared.at(mma_accum_token(lane, j), row, t * kMmaTokens).words[row % 4] =
            as_bits(loop.accums[weight_tile][t][j]);
      }
    }
    sync_block();
#pragma unroll 1
    for (int token = thread_index() >> row_shift; token < kLanes; token += kStagedThreads >> row_shift) {
      const float row_weight = kIsGemm ? 1 : as_float(read_lane(as_bits(lane_weight), token));
      if (!(live >> token & 1) || column >= mm.n) continue;
      const Vec16 accums = shared.at(token, place),
                  up_accums = shared.at(token, place + (weights.gated ? 32 : 0));
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = first.apply(accums, i, is_up ? row_weight : 1);
        values[i] =
            is_up ? gate(mm, values[i], weights.gated ? up.apply(up_accums, i, row_weight) : 1) * smooth[i]
                  : values[i] * row_weight;
      }
      const auto pack = [&](int i) {
        return is_up ? pack_intermediate(mm.out_dtype, values[i], values[i + 1])
                     : pack_pair(mm.out_dtype, values[i], values[i + 1]);
      };
      u8* start =
          mm.out + tile.batch * mm.out_group_stride + (tile.first_row + first_token + token) * mm.out_stride;
      reinterpret_cast<u64*>(start)[column / 4] = pack(0) | u64(pack(2)) << 32;
    }
  }
}

// An AMD GPU deals blocks in turn to 8 dies, each with its own L2. Adjacent tiles should share one,
// but only in short runs: there may be fewer tiles than blocks, and every die must get some.
ITFS_DEVICE int first_tile() {
  constexpr u32 kDies = kLanes == 64 ? 8 : 1, kRun = 8, kRound = kDies * kRun;
  const u32 block = block_x(), round = block / kRound * kRound;
  return round + kRound > grid_x() ? block : round + block % kDies * kRun + block % kRound / kDies;
}

template <StagedMode kMode> ITFS_DEVICE void staged(const StagedParams& p) {
  const Matmul& mm = p.mm;
  ITFS_BLOCK_SHARED StagedShared shared;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const bool gated = !kIsGemm && mm.gated;
  const int columns = kStagedWeights >> gated;
  TileCursor cursor(mm.groups, kStagedTokens, 1, ceil_div(mm.n, columns));
  Tile tile;
  for (int index = first_tile(); cursor.seek(index, tile); index = cursor.after(index, grid_x())) {
    // Tells the compiler that the lanes agree, so that these take scalar registers.
    tile = {read_lane(tile.group, 0), read_lane(tile.batch, 0),  read_lane(tile.first_row, 0),
            read_lane(tile.rows, 0),  read_lane(tile.column, 0), tile.shared};
    if (tile.group < 0) continue;
    const TileWeights weights = {tile.column * columns, mm.n, gated};
    StagedLoop<kMode> loop;
    loop.run(p, tile, weights, shared.operands);
    finish_tile(mm, tile, weights, loop, shared.accums);
  }
}

}  // namespace itfs
