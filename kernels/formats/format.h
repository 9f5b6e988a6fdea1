// The weight format that is being compiled. The macros come from its row in itfs/formats.py.
#pragma once
#include "common/types.h"

#ifndef ITFS_FORMAT
#error "no weight format is defined"
#endif

namespace itfs {

// The members are static, so that device code reads them as constants with every compiler.
struct WeightFormat {
  static constexpr Dtype dtype = Dtype(ITFS_FORMAT);
  static constexpr int bits = ITFS_FORMAT_BITS;
  // The 8-bit type that activations are rounded to, unless a call keeps 16 bits.
  static constexpr Dtype narrow_input = Dtype(ITFS_FORMAT_NARROW_INPUT);
  static constexpr bool has_narrow_input = narrow_input != kNoDtype;
  static constexpr u32 scale_dtypes = ITFS_FORMAT_SCALE_DTYPES;  // a bit for each Dtype
  static constexpr bool has_scales = scale_dtypes != 0;
};

constexpr WeightFormat kFormat = {};

}  // namespace itfs
