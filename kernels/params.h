// What a launcher passes to the kernels. Compiled for the host and for the device alike.
#pragma once

#if defined(__CUDACC__) || defined(__HIP_DEVICE_COMPILE__)
#define ITFS_SHARED_CODE __attribute__((host)) __attribute__((device)) constexpr
#else
#define ITFS_SHARED_CODE constexpr
#endif

namespace itfs {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum Dtype : int { kNoDtype, kBf16, kFp16, kFp8, kFp8fnuz, kInt8, kInt4, kFp32, kInt32, kInt64 };
enum Activation : int { kNoActivation = -1, kSilu, kGelu, kGeluTanh, kRelu2 };
enum Layout : int { kBatched, kContiguous, kMasked, kOffsets };

constexpr int kScaleShift = 7;
constexpr int kScaleBlock = 1 << kScaleShift;  // columns that share a scale of the activations
constexpr int kLineBytes = 128;                // of the caches
constexpr int kMaxExperts = 1024;
constexpr int kMaxGlobalExperts = 4096;
constexpr int kMaxTopk = 32;

template <class T> ITFS_SHARED_CODE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> ITFS_SHARED_CODE T greater(T a, T b) { return a > b ? a : b; }
template <class T, class U> ITFS_SHARED_CODE T ceil_div(T a, U b) { return (a + b - 1) / b; }
template <class T, class U> ITFS_SHARED_CODE T round_up(T a, U b) { return ceil_div(a, b) * b; }

// The rows of scales that lie [blocks of k, rows] are padded, so that the copy engine can take them.
ITFS_SHARED_CODE int scale_pitch(int rows) { return round_up(u32(rows), 4); }

// Where the low-latency layout keeps a row of weights.
ITFS_SHARED_CODE int prepared_row(int row) { return row / 32 * 32 + row % 4 * 8 + row % 32 / 4; }

ITFS_SHARED_CODE int bits_of(Dtype dtype) {
  if (dtype == kInt4) return 4;
  if (dtype == kBf16 || dtype == kFp16) return 16;
  if (dtype == kFp32 || dtype == kInt32) return 32;
  return dtype == kInt64 ? 64 : 8;
}

#ifdef ITFS_WEIGHTS
constexpr Dtype kWeights = ITFS_WEIGHTS;
constexpr bool kQuantized = bits_of(kWeights) < 16;
#endif

// Lets a GEMM's kernels drop what only a MoE layer needs.
#ifdef ITFS_GEMM
constexpr bool kIsGemm = true;
#else
constexpr bool kIsGemm = false;
#endif

// An array whose dtype is known at run time. `data` is null when the caller gave none.
struct Array {
  const void* data;
  Dtype dtype;
};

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
  float* out_scales;  // [n / 128, scale_pitch(groups.rows)], of up's 8-bit result; else see Combine
};

// ---- The weight-streaming mainloop.

constexpr int kStreamWarps = 8;
constexpr int kStreamMaxPairs = 2048;

enum StreamRole : int {
  kGemm,
  kUp,
  kDown,
  kDownByToken,  // takes a token's slots side by side and sums them, which saves the combine step
};

enum StreamForm : int {
  kUsual,
  kBlocks,  // over 8 rows, and scales that vary along K: in kUsual, such rows have one scale each
  kFine,    // scale blocks are narrower than 128
  kLight,   // fewer registers, so that a third block on the SM hides the fixed costs of int4's short rows
};

#ifdef ITFS_WEIGHTS
// What a warp loads of each row at a time: as much as the registers hold beside the sums of `rows` rows.
ITFS_SHARED_CODE int stream_batch_bytes(int rows, StreamForm form) {
  return greater(form == kFine                                       ? 0
                 : form != kUsual || (rows > 8 && kWeights == kInt4) ? 128
                                                                     : 256,
                 kScaleBlock * bits_of(kWeights) / 8);
}
#endif

// With many rows every block would spend long on converting the same ones, so a step before does it.
ITFS_SHARED_CODE bool takes_ready_rows(int rows) { return rows > 8; }

// Hopper has the shared memory to stage twice as much of K for the most rows.
ITFS_SHARED_CODE bool stages_more(bool is_hopper, int rows) { return is_hopper && rows > 16; }
constexpr int kStreamLargeSharedBytes = 77 * 1024;

struct Stream {
  Matmul mm;
  Routing routing;
  bool by_pair;                 // blocks are numbered by pair, there being fewer pairs than experts
  int split_shift;              // 1 << split_shift warps divide K between them
  int warp_shift, block_shift;  // log2 of the output columns of a warp (16 or 32) and of a block
  int prefetch_bytes;           // of each row of a GEMM's weights, sent ahead to L2
  bool rows_are_pairs;          // the up projection's x has a row for each pair
};

// ---- Sorting pairs by expert, and quantising the input, for the many-row mainloops.

constexpr int kPrepareThreads = 512;
constexpr int kPrepareColumns = 1024;  // of one row, for each warp

struct TileCounters {
  int claimed[2];  // up, down
  u64 rows_done[2];
};

struct Prepare {
  Routing routing;
  int route_blocks;             // these route; any others quantise
  bool rows_are_pairs;          // smoothing differs by expert, so each pair has its own input row
  int* offsets;                 // [experts + 1]
  int* source_rows;             // [pairs], by sorted row
  float* row_weights;           // [pairs], by sorted row
  int* row_of_pair;             // [pairs]; -1 for a skipped pair
  TileCounters* tile_counters;  // zeroed

  Input x;
  int k;
  u8* out;         // rows of k; null when the input is used as it is
  int out_stride;  // in bytes
  Dtype out_dtype;
  float* out_scales;  // [rows, k / 128]; for sorted rows, [k / 128, scale_pitch(rows)]
  bool spread;        // each block of 8-bit values starts where 16-bit ones would, so `out` may be x itself
  bool one_scale;     // a row of FP16 gets one scale, and a whole block of threads
  bool long_blocks;   // two blocks of 8-bit values share a scale
  const int* live_rows;  // if set, the rows from this one on hold nothing
};

// ---- Summing a token's slots.

constexpr int kCombineThreads = 256;
constexpr int kPartScaleColumns = 64;

struct Combine {
  Routing routing;
  const int* row_of_pair;  // null: a pair's row is the pair
  const u8* parts;         // a row of n for each pair, weighted unless they are bytes
  const float* scales;     // of bytes, and weighted: [pairs, n / kPartScaleColumns]
  u8* out;
  i64 out_stride;
  Dtype dtype;
  int n;
  int parts_stride;  // in bytes
};

}  // namespace itfs
