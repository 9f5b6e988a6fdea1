// Describes one grouped matmul and its routing. The launcher fills these in, and every mainloop reads them.
#pragma once
#include "common/types.h"

namespace itfs {

constexpr Activation kNoActivation = Activation(-1);

constexpr int kScaleShift = 7;
constexpr int kScaleBlock = 1 << kScaleShift;  // columns that share a scale of the activations

// Lets a GEMM's kernels drop what only a MoE layer needs.
#ifdef ITFS_GEMM
constexpr bool kIsGemm = true;
#else
constexpr bool kIsGemm = false;
#endif

// Scales that are stored as [blocks of k, rows] are padded to a multiple of four rows, because TMA copies
// aligned multiples of 16 bytes.
ITFS_SHARED_CODE int scale_pitch(int rows) { return round_up(u32(rows), 4); }

// The position of a row of weights in the prepared (low-latency) layout.
ITFS_SHARED_CODE int prepared_row(int row) { return row / 32 * 32 + row % 4 * 8 + row % 32 / 4; }

// The scale of (group, row, column) is element
// group * group_stride + (row >> row_shift) * row_stride + (column >> column_shift) * column_stride.
struct Scales {
  Array values;
  int group_stride, row_stride, column_stride;
  int row_shift, column_shift;
  // Gated weights have two rows for each output column. The gate's counts as row `column`. The up
  // projection's counts as row `column + up_rows`, and its scale lies `up_stride` elements further on.
  int up_rows, up_stride;
};

// A pair is one slot of one token, numbered token * topk + slot.
struct Routing {
  Array ids, weights, mask;
  i64 ids_stride, weights_stride;
  int tokens, topk, experts;
  int global_experts;    // the length of the mask; without one, `experts`
  u32 topk_divider;      // 2^32 / topk, rounded up; 0 for a topk of 1
  Array map;             // if given, the expert in the weights that each id stands for
  int id_count;          // the length of the map; without one, `global_experts`
  float scale;           // multiplies a token's sum
  bool weight_on_input;  // a pair's weight multiplies its expert's input, and not its output
  // Each token's last slot is a shared expert's, which is the last of `experts`. `topk` counts that slot, but
  // `ids` and `weights` lack it. There is no mask then.
  bool has_shared;
  float routed_scale;    // multiplies the other slots' weights, in place of `scale`
  Array shared_weights;  // by token; null means 1
  i64 shared_weights_stride;
  const u8* addend;   // if set, a row for each token, which is added to its sum
  i64 addend_stride;  // in bytes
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

// Some rows of one group, and a range of its output columns.
struct Tile {
  int group;      // of the weights; negative if every row is padding
  int batch;      // of x and out: the group when batched or masked, else 0
  int first_row;  // within the batch
  int rows;
  int column;   // counted in tiles
  bool shared;  // other tiles read the same weights
};

// What a gate does besides its activation. See epilogue/gate.h for the formula.
struct GateNumbers {
  bool is_plain;                                 // h is activation(g) * u, and the rest is unused
  float gate_limit, activation_limit, up_limit;  // infinite if there is none
  float alpha, up_offset;
  float gate_cap, up_cap;  // 0 if there is none
};

// A shared expert's weights. They have the layout of one group of the others, but lie elsewhere.
struct SharedExpert {
  int group = 1 << 30;  // the last group, if there is such an expert
  const u8* w;
  const void *scales, *global_scales;
  const u8* zero_points;
};

// out = finish(x @ w.T), where finish is, in this order: up's row weight, channel scale and alpha, bias,
// activation and gate, out_smooth, down's row weight.
struct Matmul {
  const u8* w;
  i64 w_stride, w_group_stride;  // in bytes: from one output column to the next, and between groups
  int n, k;                      // n counts output columns: gated weights have 2n rows
  bool gated;
  bool prepared;          // w is [k / 128, n, 128], rows permuted by 32
  Scales block_scales;    // vary along k
  Scales channel_scales;  // are constant along k
  Scales bias;            // indexed in the same way as scales by channel
  i64 w_up_offset;        // in bytes, from a gate row to its up row
  const u8* zero_points;  // indexed as block_scales are; null means 8
  Dtype operand;          // the 16-bit type that a format with groups is multiplied in
  const float* alpha;
  float host_alpha;

  Input x;
  Groups groups;
  const int* source_rows;    // if set, row r of the result reads row source_rows[r] of x
  const float* row_weights;  // if set, multiplies row r of the result

  Activation activation;
  GateNumbers gate;
  Array out_smooth;  // [groups, n]
  u8* out;
  Dtype out_dtype;
  i64 out_stride, out_group_stride;  // in bytes
  float* out_scales;                 // of up's 8-bit result: [batches, n / 128, scale_pitch(groups.rows)]
  SharedExpert shared;
};

}  // namespace itfs
