// What the stream kernels and their launcher share.
#pragma once
#include "common/matmul.h"
#include "formats/format.h"

namespace itfs {

constexpr int kStreamWarps = 8;
// That a block takes at a time. The scales of groups take the registers of a third tile of rows.
constexpr int kStreamMostRows = kFormat.has_groups ? 16 : 24;
constexpr int kStreamMaxPairs = 2048;

enum StreamRole : int {
  kGemm,
  kUp,
  kDown,
  kDownByToken,  // takes a token's slots side by side and sums them, which saves the combine step
};

enum StreamForm : int {
  kDefault,
  kBlocks,  // over 8 rows, and scales that vary along K: in kDefault, such rows have one scale each
  kFine,    // scale blocks are narrower than 128
  kLight,   // fewer registers, so that a third block on the SM hides the fixed costs of int4's short rows
};

// What a warp loads of each row at a time: as much as the registers hold beside the accumulators of `rows`
// rows.
ITFS_SHARED_CODE int stream_batch_bytes(int rows, StreamForm form) {
  const bool is_short = form != kDefault || kFormat.has_groups || (rows > 8 && kFormat.bits == 4);
  return greater(form == kFine ? 0 : is_short ? 128 : 256, kScaleBlock * kFormat.bits / 8);
}

// With many rows every block would spend long on converting the same ones, so a step before does it.
ITFS_SHARED_CODE bool takes_ready_rows(int rows) { return rows > 8; }

// Hopper has the shared memory to stage twice as much of K for the most rows.
ITFS_SHARED_CODE bool stages_more(bool is_hopper, int rows) { return is_hopper && rows > 16; }
constexpr int kStreamLargeSharedBytes = 77 * 1024;

struct StreamParams {
  Matmul mm;
  Routing routing;
  bool by_pair;                 // blocks are numbered by pair, there being fewer pairs than experts
  int split_shift;              // 1 << split_shift warps divide K between them
  int warp_shift, block_shift;  // log2 of the output columns of a warp (16 or 32) and of a block
  int prefetch_bytes;           // of each row of a GEMM's weights, sent ahead to L2
  bool rows_are_pairs;          // the up projection's x has a row for each pair
};

}  // namespace itfs
