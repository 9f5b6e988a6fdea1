// The pieces of a pipeline in shared memory that the launcher must know to lay it out.
#pragma once
#include "common/types.h"

namespace itfs {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Barrier {
  u64 state;
};

// A position in a ring of barriers. The phase flips on each lap, as an mbarrier's parity does.
struct Ring {
  int index = 0, phase = 0;

  ITFS_SHARED_CODE void advance(int size) {
    if (++index == size) index = 0, phase ^= 1;
  }
};

}  // namespace itfs
