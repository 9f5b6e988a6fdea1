// What the staged kernels and their launcher share: the shapes of a tile, and what a stage holds.
#pragma once
#include "arch/target.h"
#include "common/matmul.h"
#include "formats/format.h"

// Whether the tensor cores take the weights as bytes. On Hopper that is the tile mainloop's work.
#define ITFS_STAGES_BYTES (!ITFS_HOPPER && ITFS_MULTIPLIES_AS_BYTES(ITFS_FORMAT))

namespace itfs {

constexpr int kPanelRows = 32;  // of w: two tiles of the tensor core, which are gate and up if gated
constexpr int kStripRows = 16;  // of x; a tile does no work for its empty strips
constexpr int kMostStages = 4;
constexpr int kQueuedTiles = 8;  // with short rows, each stage may be of another tile

// Block scales, and those of x, multiply the accumulators. Group scales go into the weights.
constexpr bool kScalesAccums = kFormat.has_scales && !kFormat.has_groups;

// What the tensor cores multiply: 16-bit values, or else bytes. uint4 can also be multiplied as FP16.
constexpr Dtype kStagedWide = kFormat.bits == 16 ? kFormat.dtype : kFormat.has_groups ? kBf16 : kFp16;
constexpr Dtype kStagedBytes = kFormat.dtype == kInt8 ? kInt8 : kNativeFp8;

enum StagedSize : int { kLargeTile, kSmallTile };

struct StagedShape {
  int panels;  // of a tile, one for each warp
  int strips;  // at most
  int blocks;  // that a processor has registers for

  ITFS_SHARED_CODE int threads() const { return panels * kLanes; }
  ITFS_SHARED_CODE int weight_rows() const { return panels * kPanelRows; }
};

ITFS_SHARED_CODE StagedShape staged_shape(StagedSize size) {
  // As many strips as the registers hold without spilling, or gfx942's LDS.
  if (size == kSmallTile) return {4, 4, ITFS_AMD ? 2 : 3};
  if (ITFS_AMD) return {8, !kCopiesToShared || kScalesAccums ? 8 : kFormat.has_groups ? 12 : 16, 1};
  return {8, kFormat.bits == 16 ? 10 : kFormat.zero_points ? 6 : 8, 1};
}

// A step of K, when the tensor cores multiply values of `operand_bits`.
struct StagedStep {
  int weight_bytes;  // of a row of w
  int k;
  int x_lines;  // of 128 bytes, in a row of x

  ITFS_SHARED_CODE explicit StagedStep(int operand_bits)
      : weight_bytes(kFormat.bits < operand_bits ? 64 : 128),
        k(weight_bytes * 8 / kFormat.bits),
        x_lines(k * operand_bits / 8 / kLineBytes) {}

  // The panels that a block's threads cover with 16 bytes each. It may be only half of one.
  ITFS_SHARED_CODE int panels_at_once(StagedShape shape) const {
    return ceil_div(shape.threads() * 16 / weight_bytes, kPanelRows);
  }
  ITFS_SHARED_CODE int strip_bytes() const { return kStripRows * x_lines * kLineBytes; }
};

// The group scales that a lane needs in a step: it has a quarter of the step's K, in some rows of a panel.
// A row's word holds the 16-bit scale, and then the zero point or the second group's scale.
struct alignas(kPanelRows * 16 / kLanes) LaneScales {
  static constexpr int kRows = kPanelRows * 4 / kLanes, kGroups = kFormat.groups == 16 ? 2 : 1;

  u32 words[kRows];
};

// What the multiplying side must know of a Tile.
struct StagedTile {
  int group, batch, first_row, rows, column;
};

// Shared memory starts with this, and the stages follow.
template <StagedSize kSize> struct alignas(kLineBytes) StagedHead {
  StagedTile tiles[kQueuedTiles];  // a ring; one with no rows follows the block's last
  // In a GEMM, 1 for the rows to write and else 0.
  float row_weights[staged_shape(kSize).strips * kStripRows];
  alignas(16) float largest[kScalesAccums && !kIsGemm ? 2 * kStripRows : 1][8];  // of h, in each panel
};

// A stage: offsets of its parts in bytes. x comes last, with as many strips as the plan chose.
struct StageParts {
  int group_scales = 0;  // a LaneScales for each thread
  int x_scales = 0;      // a float for each row
  int block_scales = 0;  // a float for each half of a panel
  int x = 0;             // [strip][line][row][128 bytes]

  ITFS_SHARED_CODE StageParts(StagedShape shape, int operand_bits) {
    group_scales = shape.weight_rows() * StagedStep(operand_bits).weight_bytes;  // after the weights
    x_scales = group_scales + (kFormat.has_groups ? shape.threads() * sizeof(LaneScales) : 0);
    block_scales = x_scales + (kScalesAccums ? shape.strips * kStripRows * 4 : 0);
    x = round_up(block_scales + (kScalesAccums ? shape.panels * 8 : 0), kLineBytes);
  }
};

// The fields after `stages` follow from the others, but the loop over K has no time to work them out.
struct StagedParams {
  Matmul mm;
  int strips, stages;
  int stage_bytes;
  int wrap_bytes;     // from the last stage to the first
  int steps, step_k;  // a step is shortened to one block of scales, if that is narrower
  int last_whole_k;   // a step that starts later is short
  i64 copy_stride;    // of w, in bytes, from one of a thread's copies to the next
};

}  // namespace itfs
