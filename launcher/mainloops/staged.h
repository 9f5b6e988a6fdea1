// Plans and launches the portable kernel for many rows.
#pragma once
#include "mainloops/load.h"
#include "staged/params.h"

namespace itfs {

struct StagedKnobs : KnobLayout {
  MatmulKnob size = add_for_each_matmul({kLargeTile, kSmallTile});
  MatmulKnob strips = add_for_each_matmul({2, 4, 6, 8, 10, 12, 16});
  MatmulKnob stages = add_for_each_matmul({2, 3, kMostStages});
};
constexpr StagedKnobs kStagedKnobs;

// One architecture's GPUs differ in shared memory, so `strips` and `stages` are the most that a launch takes.
struct StagedPlan {
  Dtype operand;
  StagedSize size;
  int strips, stages;
};

// Scales of the activations come every 128 columns, and 8-bit operands can have no finer ones.
inline bool staged_can_multiply_bytes(const Matmul& mm) {
  return ITFS_STAGES_BYTES && (!mm.block_scales.values.data || mm.block_scales.column_shift == kScaleShift);
}

inline Dtype staged_operand(const Matmul& mm, bool as_bytes) {
  if (kFormat.has_groups) return mm.operand;
  return as_bytes ? kStagedBytes : kStagedWide;
}

inline int staged_columns(const Matmul& mm, StagedSize size) {
  return staged_shape(size).weight_rows() >> mm.gated;
}

inline StagedPlan plan_staged(const Matmul& mm, Dtype operand, Load load, int processors, Knobs& knobs) {
  StagedPlan plan = {operand, kLargeTile};
  constexpr StagedShape kLarge = staged_shape(kLargeTile), kSmall = staged_shape(kSmallTile);
  // Up finds the scale for a block of h within one tile.
  if (!kScalesAccums || staged_columns(mm, kSmallTile) >= kScaleBlock) {
    const i64 large_tiles = i64(load.groups) * ceil_div(load.rows, kLarge.strips * kStripRows) *
                            ceil_div(mm.n, staged_columns(mm, kLargeTile));
    // With group scales, large tiles measured faster on an H100 at few rows too.
    const bool has_few_rows = !kFormat.has_groups && load.rows <= kSmall.strips * kStripRows * 3 / 4;
    const bool is_small = has_few_rows || 2 * large_tiles <= processors;
    plan.size = StagedSize(knobs.choose(kStagedKnobs.size[mm], is_small ? kSmallTile : kLargeTile));
  }

  // Room for twice the expected rows: an empty strip costs only shared memory.
  const Knob& strips = kStagedKnobs.strips[mm];
  const bool is_contiguous = mm.groups.layout == kContiguous;
  int offered = 0, wanted = 0;
  while (offered < strips.count &&
         strips.values[offered] <= lesser(staged_shape(plan.size).strips, is_contiguous ? 8 : 16))
    ++offered;
  while (wanted + 1 < offered && strips.values[wanted] * kStripRows < 2 * i64(load.rows)) ++wanted;
  plan.strips = knobs.choose(strips, strips.values[wanted], offered);
  plan.stages = ITFS_AMD ? 2 : knobs.choose(kStagedKnobs.stages[mm], kMostStages);
  return plan;
}

inline int describe(const StagedPlan& plan, char* text, int size) {
  return snprintf(text, size, "staged(%d x %d, %d stages, %d-bit)", plan.strips * kStripRows,
                  staged_shape(plan.size).weight_rows(), plan.stages, bits_of(plan.operand));
}

inline int stage_bytes(const StagedPlan& plan) {
  const int bits = bits_of(plan.operand);
  return StageParts(staged_shape(plan.size), bits).x + plan.strips * StagedStep(bits).strip_bytes();
}

// What a block needs besides its stages. The multiplies read ahead, by up to three strips on AMD.
inline int other_bytes(const StagedPlan& plan) {
  const int strips_past = lesser(staged_shape(plan.size).strips - plan.strips, ITFS_AMD ? 3 : 1);
  return (plan.size == kLargeTile ? sizeof(StagedHead<kLargeTile>) : sizeof(StagedHead<kSmallTile>)) +
         strips_past * StagedStep(bits_of(plan.operand)).strip_bytes();
}

// Cuts a plan down to a processor's shared memory, and returns how many blocks will share one.
inline int fit_staged(StagedPlan& plan, const Matmul& mm, int shared_bytes) {
  constexpr int kLeastStages = kCopiesToShared ? 2 : 1, kReserved = ITFS_AMD ? 0 : 1024;  // for each block
  const auto stages_for = [&](int blocks) {
    return ((shared_bytes + kReserved) / blocks - kReserved - other_bytes(plan)) / stage_bytes(plan);
  };
  // The contiguous layout's groups start at multiples of a power of two.
  while (stages_for(1) < kLeastStages || (mm.groups.layout == kContiguous && plan.strips & (plan.strips - 1)))
    --plan.strips;
  int blocks = staged_shape(plan.size).blocks;
  while (stages_for(blocks) < kLeastStages) --blocks;
  plan.stages = lesser(plan.stages, stages_for(blocks));
  return blocks;
}

inline Kernel& staged_kernel(const StagedPlan& plan) {
  static Kernel kernels[][2] = {{{"itfs_staged", true}, {"itfs_staged_small", true}},
                                {{"itfs_staged_bytes", true}, {"itfs_staged_bytes_small", true}},
                                {{"itfs_staged_fp16", true}, {"itfs_staged_fp16_small", true}}};
  return kernels[plan.operand == kStagedWide ? 0 : bits_of(plan.operand) == 8 ? 1 : 2][plan.size];
}

inline StagedParams staged_params(const Matmul& mm, const StagedPlan& plan) {
  const StagedStep step(bits_of(plan.operand));
  const Scales& scales = mm.block_scales;
  StagedParams p = {mm, plan.strips, plan.stages, stage_bytes(plan)};
  p.wrap_bytes = (1 - plan.stages) * p.stage_bytes;
  p.step_k = kScalesAccums && scales.values.data ? lesser(step.k, 1 << scales.column_shift) : step.k;
  p.steps = ceil_div(mm.k, p.step_k);
  p.last_whole_k = p.step_k < step.k ? -1 : mm.k - step.k;
  p.copy_stride = mm.w_stride * step.panels_at_once(staged_shape(plan.size)) * (kPanelRows >> mm.gated);
  return p;
}

inline int launch_staged(Gpu& gpu, const Matmul& mm, StagedPlan plan) {
  const int resident = fit_staged(plan, mm, gpu.shared_bytes()) * gpu.processors();
  const Groups& groups = mm.groups;
  // With offsets, each group can end in a partial tile.
  const i64 row_tiles = ceil_div(groups.rows, plan.strips * kStripRows) *
                            i64(is_one_of(groups.layout, kBatched, kMasked) ? groups.count : 1) +
                        (groups.layout == kOffsets ? lesser(groups.count, groups.rows) - 1 : 0);
  const i64 blocks = lesser(row_tiles * ceil_div(mm.n, staged_columns(mm, plan.size)), i64(resident));
  Shape shape = overlapping(blocks, 1, staged_shape(plan.size).threads());
  shape.shared_bytes = other_bytes(plan) + plan.stages * stage_bytes(plan);
  const StagedParams p = staged_params(mm, plan);
  return gpu.launch(staged_kernel(plan), shape, &p, sizeof p);
}

}  // namespace itfs
