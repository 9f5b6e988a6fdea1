// What every mainloop's plan starts from.
#pragma once
#include "core/arguments.h"
#include "core/knobs.h"
#include "formats/format.h"

namespace itfs {

// What a plan expects of the groups, whose true sizes only the device knows.
struct Load {
  int groups;  // that have any rows
  int rows;    // in each of those
};

// The bytes in one row of the weights.
inline int row_bytes(const Matmul& mm) { return mm.k * i64(kFormat.bits) / 8; }

}  // namespace itfs
