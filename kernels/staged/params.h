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
constexpr int kMostStages = 5;

// Block scales, and those of x, multiply the accumulators. Group scales go into the weights.
constexpr bool kScalesAccums = kFormat.has_scales && !kFormat.has_groups;

// What the tensor cores multiply: 16-bit values, or else bytes. uint4 can also be multiplied as FP16.
constexpr Dtype kStagedWide = kFormat.bits == 16 ? kFormat.dtype : kFormat.has_groups ? kBf16 : kFp16;
constexpr Dtype kStagedBytes = kFormat.dtype == kInt8 ? kInt8 : kNativeFp8;

enum StagedSize : int { kLargeTile, kSmallTile };

struct StagedShape {
  int warps;
  int panels, strips;  // of a tile
  int warp_panels;     // that one warp multiplies; if 2, by every other strip
  int blocks;          // that a processor has registers for

  ITFS_SHARED_CODE int threads() const { return warps * kLanes; }
  ITFS_SHARED_CODE int weight_rows() const { return panels * kPanelRows; }
};

ITFS_SHARED_CODE StagedShape staged_shape(StagedSize size) {
  if (size == kSmallTile) return {4, 4, 4, 1, ITFS_AMD ? 2 : 3};
  if (ITFS_AMD) return {8, 8, kCopiesToShared && !kScalesAccums ? 16 : 8, 1, 1};
  return kFormat.bits == 16 ? StagedShape{8, 8, 10, 1, 1} : StagedShape{8, 8, 8, 1, 1};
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

// A stage is as many strips of x as the plan chose, and then this.
template <StagedSize kSize, int kOperandBits> struct alignas(kLineBytes) StageTail {
  static constexpr int kPanels = staged_shape(kSize).panels, kRows = staged_shape(kSize).strips * kStripRows;

  u8 w[kPanels * kPanelRows * StagedStep(kOperandBits).weight_bytes];
  float block_scales[kScalesAccums ? kPanels : 1][4][2];  // [panel][quarter of the step][tile]
  float x_scales[kScalesAccums ? kRows : 4];
  float row_weights[kRows];  // in a tile's last step; in a GEMM, 1 for the rows to write and else 0
  LaneScales group_scales[kFormat.has_groups ? kPanels * kLanes : 1];
  StagedTile tile;  // with no rows after the block's last tile
};

struct StagedParams {
  Matmul mm;
  int strips, stages;
  i64 panel_stride;  // of w, in bytes
  u32 x_stride;      // a MoE layer's fits 32 bits, which multiply sooner
};

}  // namespace itfs
