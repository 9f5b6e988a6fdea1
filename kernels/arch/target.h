// What the target GPU has. The macros come from itfs/toolchain/targets.py, and both the kernels and the
// launcher read them.
#pragma once
#include "common/types.h"

// mma.sync and MFMA take int8, and on some GPUs the native FP8. e4m3fn can be multiplied as fnuz (see
// halved_as_fnuz()), but fnuz can't be multiplied as e4m3fn.
#define ITFS_MULTIPLIES_AS_BYTES(dtype)                                    \
  ((dtype) == ITFS_INT8 || (ITFS_FP8_MMA && ((dtype) == ITFS_NATIVE_FP8 || \
                                             ((dtype) == ITFS_FP8 && ITFS_NATIVE_FP8 == ITFS_FP8FNUZ))))

namespace itfs {

constexpr int kLanes = ITFS_AMD ? 64 : 32;
constexpr bool kIsHopper = ITFS_HOPPER;
constexpr bool kCanOverlap = ITFS_OVERLAPS;  // a kernel may start while the one before it ends
// Loads can go straight to shared memory. On gfx942 they pass through registers.
constexpr bool kCopiesToShared = ITFS_NATIVE_FP8 != ITFS_FP8FNUZ;
// The FP8 that the hardware converts and multiplies, or kNoDtype.
constexpr Dtype kNativeFp8 = Dtype(ITFS_NATIVE_FP8);

}  // namespace itfs
