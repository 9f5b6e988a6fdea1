// What the staged kernels and their launcher share.
#pragma once
#include "params.h"

namespace itfs {

constexpr int kStagedWarps = 4;
constexpr int kStagedWeights = 128;  // rows of w in a tile; it has two rows of x for each lane of a warp

// What the tensor cores multiply, and how often the sums are scaled.
enum StagedMode : int {
  kWidened,      // 16-bit values, 64 of K to a scale
  kWidenedFine,  // likewise, for scale blocks of 32
  kBytes,        // 8-bit values, 128 of K to a scale
};

// The tensor cores take their own FP8 and int8. e4m3fn can pass as fnuz, but not the other way round.
ITFS_SHARED_CODE bool multiplies_as_bytes(Dtype dtype, Dtype native_fp8) {
  return dtype == kInt8 || dtype == native_fp8 || (dtype == kFp8 && native_fp8 == kFp8fnuz);
}

struct Staged {
  Matmul mm;
  bool spread;  // x is 8-bit, and was rewritten with Prepare::spread
};

}  // namespace itfs
