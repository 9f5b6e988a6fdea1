// The weight format that is being compiled. The macros come from its row in itfs/formats.py.
#pragma once
#include "common/types.h"

#ifndef ITFS_FORMAT
#error "no weight format is defined"
#endif

namespace itfs {

enum ScaleShape : u32 { kByTensor = 1, kByChannel = 2, kByBlock = 4, kByGroup = 8 };

// The members are static, so that device code reads them as constants with every compiler.
struct WeightFormat {
  static constexpr Dtype dtype = Dtype(ITFS_FORMAT);
  static constexpr int bits = ITFS_FORMAT_BITS;
  // The 8-bit type that activations are rounded to, unless a call keeps 16 bits.
  static constexpr Dtype narrow_input = Dtype(ITFS_FORMAT_NARROW_INPUT);
  static constexpr bool has_narrow_input = narrow_input != kNoDtype;
  static constexpr u32 scale_dtypes = ITFS_FORMAT_SCALE_DTYPES;  // a bit for each Dtype
  static constexpr bool has_scales = scale_dtypes != 0;
  static constexpr u32 scale_shapes = ITFS_FORMAT_SCALE_SHAPES;  // ScaleShapes, ORed
  static constexpr u32 groups = ITFS_FORMAT_GROUPS;              // the sizes that a group may have, ORed
  static constexpr bool has_groups = groups != 0;                // each row has scales of its own along K
  static constexpr bool zero_points = ITFS_FORMAT_ZERO_POINTS;
  static constexpr bool global_scale = ITFS_FORMAT_GLOBAL_SCALE;
  static constexpr int size_multiple = ITFS_FORMAT_SIZE_MULTIPLE;  // of the hidden and intermediate sizes
};

constexpr WeightFormat kFormat = {};

}  // namespace itfs
