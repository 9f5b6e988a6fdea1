// asm_moe on the CPU. Tokens go through in chunks: sort the slots by expert, then fc1, then fc2.
// All between the input and the output is float; only per_tensor_quant_scale quantises.
#pragma once
#include "experts.h"
#include "router.h"
#include "routing.h"
#include "threads.h"

namespace itfs::cpu {

constexpr Grid kInt8Grid{127, 1, 0}, kFp8Grid{448, 0x1p-9f, 0.125f}, kFp8fnuzGrid{240, 0x1p-10f, 0.125f};
constexpr Grid kInputGrid = kFormat.narrow_input == kInt8      ? kInt8Grid
                            : kFormat.narrow_input == kFp8fnuz ? kFp8fnuzGrid
                                                               : kFp8Grid;

struct Slot {
  int32_t token;
  float weight;
};

inline int64_t bytes_per_slot(const itfs_moe_args& args) { return args.inter * sizeof(float) + sizeof(Slot); }

inline int64_t scratch_bytes_per_token(const itfs_moe_args& args) {
  return args.hidden * sizeof(float) + (args.topk + bool(args.shared_w1)) * bytes_per_slot(args);
}

// As many as fit in the memory that 16-bit intermediates of all tokens would take, plus a little.
inline int chunk_tokens(const itfs_moe_args& args) {
  constexpr int64_t kMostTokens = 4096, kSpareBytes = 15 << 20;
  const int64_t budget = int64_t(args.tokens) * args.topk * (args.inter + args.hidden) * 2 + kSpareBytes;
  return least(least(args.tokens, kMostTokens), budget / scratch_bytes_per_token(args));
}

inline int64_t chunk_bytes(const itfs_moe_args& args) {
  return chunk_tokens(args) * scratch_bytes_per_token(args);
}

// Sets `to` to `count` values of an optional bias, which lie `step` apart.
inline void load_bias(float* to, int count, const void* bias, int dtype, int64_t index, int step) {
  for (int i = 0; i < count; ++i) to[i] = bias ? read_float(bias, dtype, index + i * step) : 0;
}

// values = values * factor + bias
inline void scale_and_shift(float* values, int count, float factor, const float* bias) {
  Sums result;
  __builtin_memcpy(result, bias, count * sizeof(float));
  best_loops().add_scaled(result, values, factor, count);
  __builtin_memcpy(values, result, count * sizeof(float));
}

// Multiplies `values` by a part of an optional array.
inline void smooth(float* values, int count, const void* scale, int dtype, int64_t index) {
  if (!scale) return;
  Strip factors;
  best_loops().decode(factors, scale, dtype, index, count, 1);
  best_loops().multiply(values, factors, count);
}

// The slots of some tokens, among the routed experts or with the shared one.
class Chunk {
 public:
  // `scratch` has bytes_per_slot() for each of them.
  Chunk(const itfs_moe_args& args, int first_token, int tokens, void* scratch)
      : args(args),
        first_token(first_token),
        tokens(tokens),
        activated(static_cast<float*>(scratch)),
        slots(reinterpret_cast<Slot*>(activated + int64_t(tokens) * args.topk * args.inter)) {}

  template <class Slots> void compute_h(const Slots& routing, int threads) {
    sort(routing);
    const int row_tiles = first_tile[args.experts];
    const int width = tile_width(kTileColumns / (args.gated ? 2 : 1), args.inter, row_tiles, threads);
    parallel_for(threads, row_tiles * blocks_of(args.inter, width), [&](int64_t task) {
      const int column = task / row_tiles * width;
      fc1(tile_at(task % row_tiles), column, least(width, args.inter - column));
    });
  }

  // Adds some columns of the weighted results to `totals`, [tokens, width], in the order of the experts.
  void add_results(int column, int width, float* totals) const {
    for (int index = 0; index < first_tile[args.experts]; ++index) fc2(tile_at(index), column, width, totals);
  }

  void* scratch_end() const { return slots + int64_t(tokens) * args.topk; }

 private:
  struct Tile {
    int expert, first_slot, rows;
  };

  template <class Slots> void sort(const Slots& routing) {
    int next[kMaxExperts] = {};
    routing.for_each_slot(first_token, tokens, args.topk, [&](int, int, int expert) { ++next[expert]; });
    first_slot[0] = first_tile[0] = 0;
    for (int expert = 0; expert < args.experts; ++expert) {
      first_slot[expert + 1] = first_slot[expert] + next[expert];
      first_tile[expert + 1] = first_tile[expert] + blocks_of(next[expert], kTileRows);
      next[expert] = first_slot[expert];
    }
    routing.for_each_slot(first_token, tokens, args.topk, [&](int token, int slot, int expert) {
      const int64_t index = token * args.topk_weight_stride + slot;
      slots[next[expert]++] = {
          token, args.topk_weight ? read_float(args.topk_weight, args.topk_weight_dtype, index) : 1};
    });
  }

  Tile tile_at(int index) const {
    int expert = 0;
    for (int high = args.experts; high - expert > 1;) {
      const int middle = (expert + high) / 2;
      (first_tile[middle] <= index ? expert : high) = middle;
    }
    const int first = first_slot[expert] + (index - first_tile[expert]) * kTileRows;
    return {expert, first, int(least(kTileRows, first_slot[expert + 1] - first))};
  }

  void load_input(float* to, int token, int expert, int column, int count) const {
    const Scales scales{bits_per_element(args.hidden_states_dtype) == 8 ? args.a8_scale : nullptr,
                        ITFS_DTYPE_FP32,
                        0,
                        args.a8_scale_stride,
                        args.a8_scale_block_stride,
                        1,
                        args.a8_scale_block_stride ? kScaleBlock : 0};
    Matrix{args.hidden_states, args.hidden_states_dtype, 0, args.hidden_states_stride, scales}.decode(
        to, token, column, count);
    smooth(to, count, args.fc1_smooth_scale, args.fc1_smooth_scale_dtype,
           int64_t(expert) * args.hidden + column);
    if (args.per_tensor_quant_scale)
      best_loops().quantise(to, count, read<float>(args.per_tensor_quant_scale), kInputGrid);
  }

  // Computes `width` columns of h. When gated, the tile holds their gate rows and then their up rows.
  void fc1(Tile tile, int column, int width) const {
    const int parts = args.gated ? 2 : 1;
    const auto weight_row = [&](int c) {
      return w1_row(args, column + (c < width ? c : c - width), c >= width);
    };
    const auto load_row = [&](float* to, int r, int k, int count) {
      load_input(to, slots[tile.first_slot + r].token, tile.expert, k, count);
    };
    alignas(64) Sums sums[kTileRows];
    multiply_tile(sums, tile.rows, parts * width, args.hidden, load_row, w1_of(args, tile.expert),
                  weight_row);

    Sums bias;
    float factors[2];
    for (int half = 0; half < parts; ++half) {
      const int64_t first = int64_t(tile.expert) * w1_rows(args) + w1_row(args, column, half);
      load_bias(bias + half * width, width, args.w1_bias, args.w1_bias_dtype, first, 1 + args.interleaved);
      factors[half] =
          global_scale(args.fc1_global_scale, args.split_global_scale ? 2 * tile.expert + half : tile.expert);
    }
    for (int r = 0; r < tile.rows; ++r) {
      float* u = sums[r];
      const float weight = args.weight_on_input ? slots[tile.first_slot + r].weight : 1;
      for (int half = 0; half < parts; ++half)
        scale_and_shift(u + half * width, width, factors[half] * weight, bias + half * width);
      if (args.gated)
        best_loops().gate(u, u + width, width, Activation(args.activation), gate_numbers_of(args));
      else
        best_loops().activate(u, width, args.activation);
      smooth(u, width, args.fc2_smooth_scale, args.fc2_smooth_scale_dtype,
             int64_t(tile.expert) * args.inter + column);
      __builtin_memcpy(activated_row(tile.first_slot + r) + column, u, width * sizeof(float));
    }
  }

  // Adds one tile's part to `totals`, which is [tokens, width].
  void fc2(Tile tile, int column, int width, float* totals) const {
    const auto load_row = [&](float* to, int r, int k, int count) {
      __builtin_memcpy(to, activated_row(tile.first_slot + r) + k, count * sizeof(float));
    };
    alignas(64) Sums sums[kTileRows];
    multiply_tile(sums, tile.rows, width, args.inter, load_row, w2_of(args, tile.expert),
                  [&](int c) { return column + c; });
    Sums bias;
    load_bias(bias, width, args.w2_bias, args.w2_bias_dtype, int64_t(tile.expert) * args.hidden + column, 1);
    const float factor = global_scale(args.fc2_global_scale, tile.expert);
    for (int r = 0; r < tile.rows; ++r) {
      const Slot slot = slots[tile.first_slot + r];
      if (args.w2_bias || args.fc2_global_scale) scale_and_shift(sums[r], width, factor, bias);
      best_loops().add_scaled(totals + (slot.token - first_token) * width, sums[r],
                              args.weight_on_input ? 1 : slot.weight, width);
    }
  }

  float* activated_row(int slot) const { return activated + int64_t(slot) * args.inter; }

  const itfs_moe_args& args;
  const int first_token, tokens;
  float* const activated;  // [slots, inter]
  Slot* const slots;       // sorted by expert
  int first_slot[kMaxExperts + 1], first_tile[kMaxExperts + 1];
};

inline void write_output(const itfs_moe_args& args, int64_t token, int column, int width, float* totals) {
  for (int i = 0; args.addend && i < width; ++i)
    totals[i] += read_float(args.addend, args.output_dtype, token * args.addend_stride + column + i);
  write_row(args.output, args.output_dtype, token * args.output_stride + column, totals, width, 1);
}

template <class Slots>
void run_chunk(const itfs_moe_args& args, const Slots& routing, int first_token, int tokens) {
  const int threads = thread_count(args.device);
  const itfs_moe_args shared_args = shared_layer(args);
  float* const outputs = static_cast<float*>(args.workspace);
  Chunk routed(args, first_token, tokens, outputs + int64_t(tokens) * args.hidden);
  Chunk shared(shared_args, first_token, tokens, routed.scratch_end());
  routed.compute_h(routing, threads);
  if (args.shared_w1) shared.compute_h(OneExpert{0}, threads);

  // Every input row has been read by now, so the output may be the input. One task owns some columns of all
  // tokens, so the order of a sum does not depend on the thread count.
  const int task_width = tile_width(kTileColumns, args.hidden, 1, threads);
  parallel_for(threads, blocks_of(args.hidden, task_width), [&](int64_t task) {
    const int column = task * task_width, width = least(task_width, args.hidden - column);
    float* totals = outputs + int64_t(column) * tokens;
    __builtin_memset(totals, 0, tokens * width * sizeof(float));
    routed.add_results(column, width, totals);
    for (int i = 0; args.routed_scale && i < tokens * width; ++i) totals[i] *= args.routed_scale;
    if (args.shared_w1) shared.add_results(column, width, totals);
    for (int t = 0; t < tokens; ++t) write_output(args, first_token + t, column, width, totals + t * width);
  });
}

template <class Slots> void run_chunks(const itfs_moe_args& args, const Slots& routing) {
  const int chunk = chunk_tokens(args);
  for (int token = 0; token < args.tokens; token += chunk)
    run_chunk(args, routing, token, least(chunk, args.tokens - token));
}

// The call with the router's choice, which lies behind the chunks' scratch, in place of its logits.
inline itfs_moe_args with_routing(itfs_moe_args args) {
  float* weights = static_cast<float*>(args.workspace) + chunk_bytes(args) / sizeof(float);
  int32_t* ids = reinterpret_cast<int32_t*>(weights + int64_t(args.tokens) * args.topk);
  route(args, id_count(args), weights, ids);
  args.topk_weight = weights, args.topk_weight_dtype = ITFS_DTYPE_FP32, args.topk_weight_stride = args.topk;
  args.topk_ids = ids, args.topk_ids_dtype = ITFS_DTYPE_INT32, args.topk_ids_stride = args.topk;
  return args;
}

inline int run_routed(const itfs_moe_args& args) {
  Routing routing(args.topk_ids, args.topk_ids_dtype, args.topk_ids_stride, id_count(args));
  ITFS_TRY(args.expert_map ? routing.apply_map(args.expert_map, args.expert_map_dtype, args.experts)
                           : routing.apply_mask(args.expert_mask, args.expert_mask_dtype));
  ITFS_REQUIRE(routing.local_experts == args.experts,
               "expert_mask must hold a 1 for each of w1's %d experts, got %d ones.", args.experts,
               routing.local_experts);
  if (args.fc1_zero_point || args.fc2_zero_point) {
    bool chosen[kMaxExperts] = {};  // reading every expert's would take longer than a small batch does
    routing.for_each_slot(0, args.tokens, args.topk, [&](int, int, int expert) { chosen[expert] = true; });
    for (int expert = 0; expert < args.experts; ++expert)
      if (chosen[expert]) ITFS_TRY(check_zero_points(args, expert));
    if (args.shared_w1) ITFS_TRY(check_zero_points(shared_layer(args), 0));
  }
  run_chunks(args, routing);
  return ITFS_STATUS_OK;
}

// Each expert's live rows are a call of their own, whose tokens all go to that expert.
inline int run_batched(const itfs_moe_args& args) {
  for (int expert = 0; expert < args.experts; ++expert)
    if (read<int32_t>(args.counts, expert) > 0) ITFS_TRY(check_zero_points(args, expert));
  for (int expert = 0; expert < args.experts; ++expert) {
    itfs_moe_args rows = args;
    rows.tokens = least(read<int32_t>(args.counts, expert), args.tokens);
    if (rows.tokens <= 0) continue;
    const int64_t input_bytes =
        args.hidden_states_expert_stride * bits_per_element(args.hidden_states_dtype) / 8;
    rows.hidden_states = static_cast<const char*>(args.hidden_states) + expert * input_bytes;
    rows.output = static_cast<uint16_t*>(args.output) + expert * args.output_expert_stride;
    if (args.a8_scale)
      rows.a8_scale = static_cast<const float*>(args.a8_scale) + expert * args.a8_scale_expert_stride;
    run_chunks(rows, OneExpert{expert});
  }
  return ITFS_STATUS_OK;
}

}  // namespace itfs::cpu

namespace itfs {

inline int64_t workspace_bytes(const itfs_moe_args& args) {
  const int64_t routed_pairs = args.logits ? int64_t(args.tokens) * args.topk : 0;
  return cpu::chunk_bytes(args) + routed_pairs * (sizeof(float) + sizeof(int32_t));
}

inline int run(const itfs_moe_args& args) {
  if (args.counts) return cpu::run_batched(args);
  return cpu::run_routed(args.logits ? cpu::with_routing(args) : args);
}

}  // namespace itfs
