// The arguments and the shared memory of Hopper's weight-only kernel, which the launcher sizes.
#pragma once
#include "common/matmul.h"
#include "common/pipeline.h"
#include "formats/format.h"
#include "steps/params.h"

#define ITFS_HAS_WEIGHT_ONLY (ITFS_HOPPER && ITFS_FORMAT_BITS < 16 && ITFS_FORMAT != ITFS_FP8FNUZ)
#define ITFS_HAS_WEIGHT_ONLY_FP8 (ITFS_HOPPER && ITFS_FORMAT == ITFS_MXFP4)

namespace itfs::weight_only {

constexpr int kThreads = 384;  // a producer warpgroup, and two of consumers
constexpr int kProducerWarps = 4, kConsumerWarps = 8;

// A tile is kWeightRows rows of weights, half for each consumer, by `width` rows of x.
constexpr int kWeightRows = 256, kOwnRows = kWeightRows / 2;
constexpr int kWidthUnit = 16, kMaxWidth = 144;
constexpr int kNarrowRows = 16;  // up to this many go to mma.sync
constexpr int kLargeBoxRows = 48;

// Weights and x have a ring each. Both hold rows of kRowBytes, which for x are one step of K.
constexpr int kRowBytes = 128, kStepK = kRowBytes / 2, kFp8StepK = kRowBytes;
constexpr int kStageK = kRowBytes * 8 / kFormat.bits, kStageSteps = kStageK / kStepK;
constexpr int kWeightBytes = kWeightRows * kRowBytes, kXStageBytes = kMaxWidth * kRowBytes;
constexpr int kMaxStages = 6, kSlots = 4;

ITFS_SHARED_CODE int width_of(int rows) { return round_up(u32(rows), kWidthUnit); }
// A narrow tile's steps pass quickly, so a stage of x holds several.
ITFS_SHARED_CODE int steps_in_x_stage(int width, bool is_fp8 = false) {
  return width <= 32 && !is_fp8 ? kStageSteps : width <= 64 ? 2 : 1;
}
// A row of FP8 activations is padded with zeros to whole steps. Its scale follows.
ITFS_SHARED_CODE int fp8_row_bytes(int k) { return round_up(u32(k), kFp8StepK); }

// Where a tile's scales or zero points lie in shared memory. If a row has few, the whole tile's come at once,
// into a ring of their own. Otherwise a stage holds, for each row of weights, a window of aligned vectors
// that covers those of the stage's K.
struct Window {
  const u8 *data, *shared_data;  // null if the call has none; the second is of its shared expert
  int element_bytes;
  int row_bytes, stage_bytes;  // that a row has in all, and for one stage
  int advance;                 // from one stage's to the next: 0 if one element serves the row
  int pitch, offset;           // of the rows, in a stage or in a buffer of the ring
};

struct MatmulParams {
  TensorMap weights, edge_weights, shared_weights;
  TensorMap large_boxes, small_boxes;  // of x, unless it is gathered: kLargeBoxRows and kWidthUnit rows
  Matmul mm;
  Window scales, zero_points;
  bool whole_scales;      // they come through the ring
  int scale_stage_bytes;  // from one stage's scales to the next one's, besides what a place moves
  u32 moving_bits;        // of a place: a window stays put, and only its skew changes
  int cut_step;           // the last, if K ends in the middle of it; else one far past it
  int edge_stages[2];     // those before the first, and from the second on, use `edge_weights`
  int box_bytes;          // of a row of weights in a stage: kRowBytes, or half that if it is the whole row
  int half_step_shift;    // 1 << this many half steps share a scale
  int run_columns;        // short tiles are claimed in runs, since a claim takes as long as a stage
  int runs;               // that cover the columns
  bool gathers;           // threads copy the rows of x
  bool read_once;         // weights that no other tile shares are the first to leave L2
};

enum Projection : int { kUpProjection, kDownProjection };

struct Params {
  MatmulParams matmuls[2];
  Projection first;  // with FP8 activations, the only one of this launch
  TileCounters* counters;
  int large_rows;  // up starts with the experts that have more than this many
  int parts;       // of the experts: see progress.h
  int weight_stages, weight_stage_bytes, x_stages;
  int scale_buffer_bytes, scale_ring_bytes;
  int prefetch_stages;  // of the weights, sent to L2 while the previous kernel ends
};

// Of the step before, whose rows may lie anywhere.
struct InputParams : PrepareParams {
  bool sorts;                    // each pair gets a row, in sorted order
  i64 row_stride, group_stride;  // of `out`, in bytes
  const int* live_rows;          // if set, only this many are rewritten
};

ITFS_SHARED_CODE int tile_columns(const Matmul& mm) { return kWeightRows >> mm.gated; }

// Adjacent tiles of the same rows. `tile.group` is negative after the last.
struct Run {
  Tile tile;
  Projection projection;
  int first, end;  // columns
};

// All that the other warps need to know of one run.
struct alignas(16) Slot {
  int sources[kMaxWidth];  // source_row() of each row
  float row_weights[kMaxWidth];
  float row_scales[ITFS_HAS_WEIGHT_ONLY_FP8 ? kMaxWidth : 1];  // of FP8 activations
  Run run;
};

// nvfp4 has two scales for each half of a step, and uint4 a scale and a zero point.
constexpr int kTablePlanes = kFormat.zero_points || kFormat.dtype == kNvfp4 ? 2 : 1;

// One warp's scales for a stage. A lane writes those of one row, with each half of a step in a half of a
// word.
struct alignas(16) ScaleTable {
  u32 words[kStageSteps][kTablePlanes][32];
};

// Shared memory is this, then the stages of weights, each with its windows, then those of x, and last the
// ring of scales.
struct alignas(1024) Control {
  ScaleTable tables[kFormat.has_groups ? kConsumerWarps : 1];
  Slot slots[kSlots];
  Barrier weights_full[kMaxStages], weights_empty[kMaxStages], x_full[kMaxStages], x_empty[kMaxStages];
  Barrier placed[kSlots], filled[kSlots], freed[kSlots];
  Barrier wants_run;
};

}  // namespace itfs::weight_only
