// Plans and launches Hopper's weight-only kernel.
#pragma once
#include "mainloops/load.h"
#include "weight_only/params.h"
#if ITFS_HOPPER
#include "driver/tensor_map.h"
#endif

namespace itfs::weight_only {

constexpr int kSharedBytes = 227 * 1024;

struct KnobPlaces : KnobLayout {
  Knob weight_stages = add({2, 3, 4});
  Knob prefetch_stages = add({0, 1, 2, 4});
  MatmulKnob run_tiles = add_for_each_matmul({1, 2, 4, 8});
  Knob read_once = add_switch();
  Knob gathered = add({2, 1, 0});  // matmuls, from up on, whose rows threads copy
};
constexpr KnobPlaces kKnobs;

struct Plan {
  int weight_stages, prefetch_stages, gathered;
  bool read_once, sorts_input;
  int run_tiles[2];  // up, then down
};

// A scale along K is multiplied into its weights, which would round a block's. The kernel's strides have 32
// bits.
inline bool can_multiply(const Matmul& up, const Matmul& down, i64 output_row_bytes) {
  const bool has_blocks =
      !kFormat.has_groups && (up.block_scales.values.data || down.block_scales.values.data);
  return ITFS_HAS_WEIGHT_ONLY && !has_blocks && output_row_bytes < i64(1) << 32;
}

// Of scales or zero points, whose windows start `offset` bytes into a stage.
inline Window window_of(const Matmul& mm, const void* data, int element_bytes, int offset) {
  if (!data) return {nullptr, 0, 0, 0, 0, 0, offset};
  const Scales& layout = mm.block_scales;
  const bool varies = layout.column_stride;
  const int row_bytes = (varies ? mm.k >> layout.column_shift : 1) * element_bytes;
  const int stage_bytes = (varies ? kStageK >> layout.column_shift : 1) * element_bytes;
  const int alignment = 1 << __builtin_ctzll(reinterpret_cast<u64>(data) | row_bytes | stage_bytes | 16);
  return {static_cast<const u8*>(data),
          element_bytes,
          row_bytes,
          stage_bytes,
          varies ? stage_bytes : 0,
          round_up(16 - alignment + stage_bytes, 16),
          offset};
}

inline int end_of(const Window& window) { return window.offset + kWeightRows * window.pitch; }

inline void place_windows(MatmulParams& m) {
  const Array& scales = m.mm.block_scales.values;
  m.scales = window_of(m.mm, scales.data, bits_of(scales.dtype) / 8, kWeightBytes);
  m.half_step_shift = m.mm.block_scales.column_stride ? m.mm.block_scales.column_shift - 5 : 3;
  m.zero_points = window_of(m.mm, m.mm.zero_points, 1, end_of(m.scales));
}

inline int stages_of(const Matmul& mm) { return ceil_div(mm.k, kStageK); }

// A run should last some four stages, while there are runs enough to keep the SMs level.
inline int preferred_run(const Matmul& mm, Load load, int processors) {
  const i64 tiles = i64(load.groups) * ceil_div(load.rows, kMaxWidth) * ceil_div(mm.n, tile_columns(mm));
  int run = 1;
  while (run * stages_of(mm) < 4 && tiles >= 8 * run * processors) run *= 2;
  return run;
}

inline bool straddles_lines(const Matmul& mm) {
  return row_bytes(mm) > kLineBytes && (mm.w_stride | mm.w_up_offset) % kLineBytes;
}

// TMA delays the consumers less than threads do. For up it takes a copy of x for each pair, which pays only
// if many columns of tiles read it.
inline int preferred_gathered(const Matmul& up, Load load) {
  return load.rows <= 24 ? 2 : load.rows <= 96 || up.n << up.gated < 4096;
}

inline Plan plan_layer(const Matmul& up, const Matmul& down, Load load, int processors, Knobs& knobs) {
  Plan plan;
  plan.weight_stages = knobs.choose(kKnobs.weight_stages, 3);
  // Weights that leave L2 first spare the activations. But among many activations, or if they are fetched
  // early, they are gone before a later stage asks for the rest of a line: of scales, or of a row that
  // straddles lines.
  const bool straddles = straddles_lines(up) || straddles_lines(down);
  plan.read_once = knobs.choose(kKnobs.read_once, load.rows <= (straddles ? 8 : 48));
  plan.prefetch_stages =
      knobs.choose(kKnobs.prefetch_stages, 2 * load.groups > up.groups.count && !straddles ? 2 : 0);
  for (int i = 0; i < 2; ++i) {
    const Matmul& mm = i ? down : up;
    plan.run_tiles[i] = knobs.choose(kKnobs.run_tiles[mm], preferred_run(mm, load, processors));
  }
  // Smoothing differs by expert, so each pair needs its own row anyway.
  const bool is_batched = up.groups.layout == kMasked;
  plan.gathered =
      up.x.smooth.data && !is_batched ? 0 : knobs.choose(kKnobs.gathered, preferred_gathered(up, load));
  plan.sorts_input = plan.gathered == 0 && !is_batched;
  return plan;
}

inline int describe(const Plan& plan, int matmul, char* text, int size) {
  return snprintf(text, size, "weight-only(%s, stages %d, run %d, prefetch %d, read once %d)",
                  matmul < plan.gathered ? "gathered" : "sorted", plan.weight_stages, plan.run_tiles[matmul],
                  matmul ? 0 : plan.prefetch_stages, plan.read_once);
}

#if ITFS_HAS_WEIGHT_ONLY
inline int encode_maps(MatmulParams& m) {
  const Matmul& mm = m.mm;
  ITFS_TRY(encode(m.weights, weights_of(mm), kRowBytes, kOwnRows >> mm.gated, 1 << mm.gated, false));
  if (m.gathers) return 0;
  const Extent x = {mm.x.data,      2 * mm.k,
                    mm.groups.rows, mm.groups.layout == kMasked ? mm.groups.count : 1,
                    mm.x.stride,    mm.x.group_stride};
  ITFS_TRY(encode(m.large_boxes, x, kRowBytes, kLargeBoxRows, 1, false));
  return encode(m.small_boxes, x, kRowBytes, kWidthUnit, 1, false);
}

inline int launch_layer(Gpu& gpu, const Matmul& up, const Matmul& down, const Plan& plan,
                        TileCounters* counters) {
  static Kernel kernel{"itfs_tile_weight_only"};
  constexpr int kLeastXStages = 2, kRoom = kSharedBytes - sizeof(Control);
  Params p = {{{{}, {}, {}, up}, {{}, {}, {}, down}}, counters->claimed};
  i64 most_runs = 0;
  for (int i = 0; i < 2; ++i) {
    MatmulParams& m = p.matmuls[i];
    const Matmul& mm = m.mm;
    place_windows(m);
    m.run_columns = plan.run_tiles[i] * tile_columns(mm), m.runs = ceil_div(mm.n, m.run_columns);
    m.read_once = plan.read_once;
    m.gathers = i < plan.gathered;
    ITFS_TRY(encode_maps(m));
    p.weight_stage_bytes = greater(p.weight_stage_bytes, end_of(m.zero_points));
    most_runs = greater(most_runs, i64(mm.groups.count) * ceil_div(mm.groups.rows, kMaxWidth) * m.runs);
  }
  // The windows' size follows from the scales' addresses, which a plan doesn't know.
  p.weight_stages = lesser(plan.weight_stages, (kRoom - kLeastXStages * kXStageBytes) / p.weight_stage_bytes);
  const int weight_bytes = p.weight_stages * p.weight_stage_bytes;
  p.x_stages = lesser((kRoom - weight_bytes) / kXStageBytes, kMaxStages);
  p.prefetch_stages = lesser(plan.prefetch_stages, stages_of(up));
  p.progress = {counters->rows_done, up.groups.count / 2, p.matmuls[kUpProjection].runs * kConsumerWarps};
  const int shared_bytes = sizeof(Control) + weight_bytes + p.x_stages * kXStageBytes;
  return gpu.launch(kernel, mapped_shape(lesser(most_runs, i64(gpu.processors())), kThreads, shared_bytes),
                    &p, sizeof p);
}
#else
template <class... Any> int launch_layer(Any&&...) {
  return fail(ITFS_STATUS_BAD_ARGUMENT, "the weight-only mainloop needs sm_90a and quantised weights");
}
#endif

}  // namespace itfs::weight_only
