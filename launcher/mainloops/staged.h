// Plans and launches the portable kernel for many rows.
#pragma once
#include "mainloops/load.h"
#include "staged/params.h"

namespace itfs {

struct StagedKnobs : KnobLayout {
  MatmulKnob shape = add_for_each_matmul({0, 1, 2, 3, 4, 5, 6, 7});
  MatmulKnob stages = add_for_each_matmul({2, 3, 4, 5});
};
constexpr StagedKnobs kStagedKnobs;

// `may_narrow`: the activations are, or may become, 8-bit values that the tensor cores take.
inline StagedMode plan_staged(const Matmul& mm, bool may_narrow) {
  const int scale_columns = mm.block_scales.values.data ? 1 << mm.block_scales.column_shift : kScaleBlock;
  if (may_narrow && ITFS_STAGES_BYTES && scale_columns == kScaleBlock) return kBytes;
  return scale_columns < 64 ? kWidenedFine : kWidened;
}

inline int describe(StagedMode mode, char* text, int size) {
  return snprintf(text, size, "staged(%d x %d, %d-bit)", kStagedTokens, kStagedWeights,
                  mode == kBytes ? 8 : 16);
}

inline int launch_staged(Gpu& gpu, const Matmul& mm, StagedMode mode, bool spread) {
  static Kernel kernels[] = {{"itfs_staged"}, {"itfs_staged_fine"}, {"itfs_staged_bytes"}};
  constexpr int kResidentBlocks = 2;
  const Groups& groups = mm.groups;
  // With offsets, each group can end in a partial tile.
  const i64 row_tiles = ceil_div(groups.rows, kStagedTokens) *
                            i64(is_one_of(groups.layout, kBatched, kMasked) ? groups.count : 1) +
                        (groups.layout == kOffsets ? lesser(groups.count, groups.rows) - 1 : 0);
  const i64 blocks =
      lesser(row_tiles * ceil_div(mm.n, kStagedWeights >> mm.gated), i64(kResidentBlocks) * gpu.processors());
  const StagedParams p = {mm, spread};
  return gpu.launch(kernels[mode], overlapping(blocks, 1, kStagedWarps * kLanes), &p, sizeof p);
}

}  // namespace itfs
