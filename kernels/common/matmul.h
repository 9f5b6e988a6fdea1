// Describes one grouped matmul and its routing. The launcher fills these in, and every mainloop reads them.
#pragma once
#include "common/types.h"

namespace itfs {

constexpr int kPartScaleColumns = 64;  // columns that share a scale in a slot's result as bytes
constexpr Activation kNoActivation = Activation(-1);

constexpr int kScaleShift = 7;
constexpr int kScaleBlock = 1 << kScaleShift;  // columns that share a scale of the activations

// Lets a GEMM's kernels drop what only a MoE layer needs.
#ifdef ITFS_GEMM
constexpr bool kIsGemm = true;
#else
constexpr bool kIsGemm = false;
#endif

// The rows of scales that lie [blocks of k, rows] are padded, so that TMA can take them.
ITFS_SHARED_CODE int scale_pitch(int rows) { return round_up(u32(rows), 4); }

// Where the low-latency layout keeps a row of weights.
ITFS_SHARED_CODE int prepared_row(int row) { return row / 32 * 32 + row % 4 * 8 + row % 32 / 4; }

// The scale of (group, row, column) is element
// group * group_stride + (row >> row_shift) * row_stride + (column >> column_shift) * column_stride.
struct Scales {
  Array values;
  int group_stride, row_stride, column_stride;
  int row_shift, column_shift;
};

// A pair is one slot of one token, numbered token * topk + slot.
struct Routing {
  Array ids, weights, mask;
  i64 ids_stride, weights_stride;
  int tokens, topk, experts;
  int global_experts;  // equals `experts` when there is no mask
  u32 topk_divider;    // 2^32 / topk, rounded up; 0 for a topk of 1
};

// The rows of activations that a matmul reads.
struct Input {
  const u8* data;
  Dtype dtype;
  i64 stride, group_stride;  // in bytes
  Scales scales;             // floats: present for 8-bit rows that have scales
  Array smooth;              // [groups, k], multiplied in as rows are read
  const float* fixed_scale;  // if set, the smoothed rows are quantised with it
};

// Which rows belong to which group of weights.
struct Groups {
  Layout layout;
  int count;
  int rows;  // of each group when batched or masked, else in all
  Array selector;
};

// Some rows of one group, and a stretch of its output columns.
struct Tile {
  int group;      // of the weights; negative if every row is padding
  int batch;      // of x and out: the group when batched or masked, else 0
  int first_row;  // within the batch
  int rows;
  int column;   // counted in tiles
  bool shared;  // other tiles read the same weights
};

// out = finish(x @ w.T), where finish is, in this order: channel scale and alpha, bias,
// activation and gate, out_smooth, the row's routing weight.
struct Matmul {
  const u8* w;
  i64 w_stride, w_group_stride;  // in bytes
  int n, k;                      // n counts output columns: gated weights have 2n rows
  bool gated;
  bool prepared;          // w is [k / 128, n, 128], rows permuted by 32
  Scales block_scales;    // vary along k
  Scales channel_scales;  // don't
  Array bias;             // [groups, rows of w]
  const float* alpha;
  float host_alpha;

  Input x;
  Groups groups;
  const int* source_rows;    // if set, row r of the result reads row source_rows[r] of x
  const float* row_weights;  // if set, multiplies row r of the result

  Activation activation;
  Array out_smooth;  // [groups, n]
  u8* out;
  Dtype out_dtype;
  i64 out_stride, out_group_stride;  // in bytes
  float* out_scales;  // [n / 128, scale_pitch(groups.rows)], of up's 8-bit result; else see CombineParams
};

}  // namespace itfs
