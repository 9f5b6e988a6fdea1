// What the staged kernels and their launcher share.
#pragma once
#include "arch/target.h"
#include "common/matmul.h"

// Whether the tensor cores take the weights as bytes. On Hopper that is the tile mainloop's work.
#define ITFS_STAGES_BYTES (!ITFS_HOPPER && ITFS_MULTIPLIES_AS_BYTES(ITFS_FORMAT))

namespace itfs {

constexpr int kStagedWarps = 4;
constexpr int kStagedWeights = 128;        // rows of w in a tile
constexpr int kStagedTokens = 2 * kLanes;  // rows of x in a tile

// What the tensor cores multiply, and how often the accumulators are scaled.
enum StagedMode : int {
  kWidened,      // 16-bit values, 64 of K to a scale
  kWidenedFine,  // likewise, for scale blocks of 32
  kBytes,        // 8-bit values, 128 of K to a scale
};

struct StagedParams {
  Matmul mm;
  bool spread;  // x is 8-bit, and was rewritten with PrepareParams::spread
};

}  // namespace itfs
