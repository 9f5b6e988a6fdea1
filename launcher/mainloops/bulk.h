// Plans and launches stream's bulk form.
#pragma once
#include "bulk/params.h"
#include "mainloops/stream.h"
#include "moe/layer.h"
#if ITFS_HOPPER
#include "driver/tensor_map.h"
#endif

namespace itfs {

// Of an SM, less what the system takes for two blocks.
constexpr int kBulkSharedBytes = 226 * 1024;
constexpr int kBulkLeastStages = 5;

struct BulkPlan {
  StreamRole role;
  int rows, split_shift, stages, depth, lead;
  int shared_bytes;
};

inline int slices_of(const Matmul& mm) { return ceil_div(mm.k, kSliceColumns); }
inline int row_steps(const Matmul& mm) { return ceil_div(slices_of(mm) * kSliceColumns, kScaleBlock); }
inline int item_columns(const Matmul& mm, int split_shift) {
  return kBulkStageRows >> split_shift >> mm.gated;
}
inline int run_items(const BulkPlan& plan) { return plan.role == kDownByToken ? 1 : 16 << plan.split_shift; }
inline const Scales& weight_scales(const Matmul& mm) {
  return mm.block_scales.values.data ? mm.block_scales : mm.channel_scales;
}

inline int row_scales(const Matmul& mm) {
  const Scales& scales = weight_scales(mm);
  return scales.column_stride ? ceil_div(mm.k, 1 << scales.column_shift) : 1;
}

// ---- For a format with groups: see bulk/group_scales.h.

inline int scale_size(const Matmul& mm) { return bits_of(mm.block_scales.values.dtype) / 8; }
inline int stretches_of(const Matmul& mm) { return 1 + (mm.gated && mm.w_up_offset >= mm.w_stride); }
inline int stretch_scales(const Matmul& mm, int split_shift) {
  return item_columns(mm, split_shift) * mm.block_scales.row_stride;
}

// TMA copies whole, aligned 16 bytes.
inline bool can_copy_scales(const Matmul& mm, int split_shift) {
  if (!kFormat.has_groups) return true;
  return is_aligned(mm.block_scales.values.data) && is_aligned(mm.zero_points) &&
         stretch_scales(mm, split_shift) * (mm.zero_points ? 1 : scale_size(mm)) % 16 == 0;
}

inline BulkLayout layout_of(const Matmul& mm, const Routing& routing, const BulkPlan& plan) {
  const bool by_token = plan.role == kDownByToken;
  const int rows = by_token ? routing.topk : plan.rows;
  const int run_columns = lesser(run_items(plan) * item_columns(mm, plan.split_shift), mm.n);
  const Scales& scales = weight_scales(mm);
  BulkLayout layout = {};
  // Two rows that are read at once fall in different banks.
  layout.row_pitch = row_steps(mm) * kScaleBlock * 2 + (kFormat.bits < 16 ? 16 : 64);
  layout.scale_pitch = ((run_columns >> scales.row_shift) + 2) * scales.row_stride + 1;
  const auto take = [&](int& offset, int bytes) {
    offset = layout.bytes, layout.bytes += round_up(bytes, 16);
  };
  layout.bytes = plan.stages * kBulkStageBytes;
  take(layout.control, sizeof(BulkControl));
  take(layout.accums, 2 * plan.rows * kBulkAccumsPitch * 4);
  take(layout.rows, rows * layout.row_pitch);
  take(layout.row_scales, rows * row_steps(mm) * 4);
  if (kFormat.has_groups) {
    layout.stretches = stretches_of(mm), layout.scale_pitch = stretch_scales(mm, plan.split_shift);
    layout.scale_buffers = ceil_div(plan.stages - 1, ceil_div(slices_of(mm), 1 << plan.split_shift)) + 1;
    const int count = layout.scale_buffers * layout.stretches * layout.scale_pitch;
    take(layout.scales, count * scale_size(mm));
    take(layout.zero_points, mm.zero_points ? count : 0);
  } else if (kFormat.has_scales) {
    take(layout.scales, (by_token ? routing.topk : 1 + mm.gated) * layout.scale_pitch * 4);
  }
  take(layout.experts,
       routing.tokens > 1 ? round_up(routing.global_experts, kLanes) * 4 + mm.groups.rows * 2 : 0);
  return layout;
}

// Gives the plan as many stages as fit in `bytes`, and says whether they are enough.
inline bool fit(BulkPlan& plan, const Matmul& mm, const Routing& routing, int bytes) {
  plan.stages = 1, plan.shared_bytes = bytes;
  plan.stages = lesser((bytes + kBulkStageBytes - layout_of(mm, routing, plan).bytes) / kBulkStageBytes,
                       kBulkMaxStages);
  // The more stages there are, the more items' scales may be on their way.
  while (kFormat.has_groups && plan.stages >= kBulkLeastStages && layout_of(mm, routing, plan).bytes > bytes)
    --plan.stages;
  return plan.stages >= kBulkLeastStages && can_copy_scales(mm, plan.split_shift);
}

// The split that leaves a block the least to do, counted in stages.
inline int preferred_bulk_split(const Matmul& mm, const Routing& routing, StreamRole role, Load load,
                                int processors) {
  const bool by_token = role == kDownByToken;
  int best = 0;
  float least = 0;
  for (int shift = 0; shift < 4; ++shift) {
    const int items = (by_token ? 1 : load.groups) * ceil_div(mm.n, item_columns(mm, shift));
    // With more tokens, the number of segments is a matter of chance, and so is the rounding.
    const float each =
        routing.tokens == 1 ? ceil_div(items, processors) : greater(float(items) / processors + 0.5f, 1.f);
    const int stages = (by_token ? load.groups : 1) * ceil_div(slices_of(mm), 1 << shift);
    // Warps that keep ahead of memory hide the end of a long item. Longer stretches of a row read faster.
    const float ending = stages < 10 || kFormat.bits == 4 ? 0.5f : 0;
    float cost = each * (stages + ending) * (1 - 0.01f * shift);
    // Two items' scales must fit beside the stages, and an item's first stage waits for all of its own.
    if (kFormat.has_groups && stretches_of(mm) * stretch_scales(mm, shift) * scale_size(mm) > kBulkStageBytes)
      cost *= 8 >> shift;
    if (!can_copy_scales(mm, shift)) break;
    if (shift == 0 || cost < least) best = shift, least = cost;
  }
  return best;
}

using BulkPlans = BulkPlan[2];  // up, then down

// Gives each matmul a whole SM, and as many rows as fit. It gets none if this form can't take it.
inline void default_bulk(BulkPlans& plans, const Layer& layer, Load load, int processors) {
  const Routing& routing = layer.routing;
  for (int i = 0; i < 2; ++i) {
    const Matmul& mm = i ? layer.down : layer.up;
    BulkPlan& plan = plans[i] = {i == 0 ? kUp : routing.tokens == 1 ? kDownByToken : kDown};
    if (!kIsHopper || has_fine_scales(mm) || bits_of(mm.x.dtype) < 16) continue;
    plan.rows = lesser(routing.tokens, kBulkMaxRows);
    plan.split_shift = preferred_bulk_split(mm, routing, plan.role, load, processors);
    plan.depth = 4, plan.lead = 1 << 30;  // a block of down follows each of up at once
    while (plan.rows && !fit(plan, mm, routing, kBulkSharedBytes)) --plan.rows;
  }
}

inline int bulk_rows(const BulkPlans& plans) { return lesser(plans[0].rows, plans[1].rows); }

inline bool prefers_bulk(const BulkPlans& plans, const Layer& layer, Load load, int processors) {
  // By token, blocks differ only in their columns, so a narrow layer leaves most SMs idle.
  const Matmul& down = layer.down;
  const bool is_narrow = 3 * ceil_div(down.n, 16) < processors && load.groups * down.w_stride > 16 << 10;
  if (plans[1].role == kDownByToken && is_narrow) return false;
  // An expert with more rows than a segment reads its weights again, so allow for uneven routing.
  return bulk_rows(plans) >= lesser(2 * load.rows, layer.routing.tokens);
}

// Lets down fetch its weights beside up, if there is room. Down takes over half of an SM's memory, or the
// GPU would put two of its blocks on some SMs and none on others.
inline void share_processors(BulkPlans& plans, const Layer& layer, Load load) {
  constexpr int kUpBytes = 110 * 1024;
  BulkPlan up = plans[0], down = plans[1];
  // Down asks for little at a time, so that up ends sooner.
  up.lead = layer.routing.tokens == 1 ? 4 : 6, down.depth = 2;
  // Up may give up rows for it, since few experts have more than these.
  constexpr int kLeastRows = 4;
  while (!fit(up, layer.up, layer.routing, kUpBytes)) {
    if (--up.rows < greater(kLeastRows, 2 * load.rows)) return;
  }
  if (fit(down, layer.down, layer.routing, kBulkSharedBytes - kUpBytes)) plans[0] = up, plans[1] = down;
}

inline int plan_bulk(BulkPlans& plans, const Layer& layer, Load load, int processors, Knobs& knobs) {
  for (BulkPlan& plan : plans) {
    const Matmul& mm = plan.role == kUp ? layer.up : layer.down;
    plan.split_shift = knobs.choose(kStreamKnobs.bulk_split_shift[mm], plan.split_shift);
    ITFS_REQUIRE(fit(plan, mm, layer.routing, kBulkSharedBytes),
                 "that split leaves too little shared memory");
  }
  // Sharing leaves fewer stages, so it pays only while the change of kernel is much of the time.
  const bool is_short = load.groups * layer.up.w_group_stride < processors * (i64(512) << 10);
  if (knobs.choose(kStreamKnobs.bulk_shares_processors, is_short)) share_processors(plans, layer, load);
  return 0;
}

inline int describe(const BulkPlan& plan, char* text, int size) {
  return snprintf(text, size, "stream(bulk %d x %d, stages %d, depth %d%s)", plan.rows,
                  kBulkStageRows >> plan.split_shift, plan.stages, plan.depth,
                  plan.role == kDownByToken ? ", sums slots" : "");
}

#if ITFS_HOPPER
inline int launch_bulk(Gpu& gpu, const Matmul& mm, const Routing& routing, const BulkPlan& plan) {
  static Kernel kernels[] = {{"itfs_stream_bulk_up_1", true},  // then by role
                             {"itfs_stream_bulk_up", true},
                             {"itfs_stream_bulk_down", true},
                             {"itfs_stream_bulk_by_token", true}};
  const int columns = item_columns(mm, plan.split_shift);
  BulkParams p = {{},
                  mm,
                  routing,
                  weight_scales(mm),
                  layout_of(mm, routing, plan),
                  row_scales(mm),
                  plan.rows,
                  plan.split_shift,
                  __builtin_ctz(columns),
                  ceil_div(mm.n, columns),
                  run_items(plan),
                  slices_of(mm),
                  row_steps(mm),
                  ceil_div(1u << 31, u32(row_steps(mm))),
                  plan.stages,
                  plan.depth,
                  plan.lead};
  ITFS_TRY(encode(p.map, weights_of(mm), kSliceBytes, columns, 1 + mm.gated,
                  (mm.w_stride | mm.w_up_offset) % 256 == 0));
  const Shape shape = mapped_shape(gpu.processors(), kBulkThreads, plan.shared_bytes);
  return gpu.launch(kernels[plan.role == kUp && routing.tokens == 1 ? 0 : plan.role], shape, &p, sizeof p);
}
#else
inline int launch_bulk(Gpu&, const Matmul&, const Routing&, const BulkPlan&) {
  return fail(ITFS_STATUS_BAD_ARGUMENT, "stream's bulk form needs sm_90a");
}
#endif

}  // namespace itfs
