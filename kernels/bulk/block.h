// What the warps of a bulk block have in common.
#pragma once
#include "arch/hopper.h"
#include "bulk/params.h"
#include "numbers/numbers.h"

namespace itfs {

struct BulkBlock {
  const BulkParams& p;
  u8* const memory;
  const int warp;

  template <class T> ITFS_DEVICE T* at(int offset) const { return reinterpret_cast<T*>(memory + offset); }
  ITFS_DEVICE BulkControl& control() const { return *at<BulkControl>(p.layout.control); }
  ITFS_DEVICE int split() const { return 1 << p.split_shift; }
  ITFS_DEVICE bool splits_slots(StreamRole role) const {
    return kFormat.has_groups && role == kDownByToken && p.splits_slots;
  }
  ITFS_DEVICE int item_rows() const { return kBulkStageRows >> p.split_shift; }  // of weights
};

// The items that a block has left.
struct Share {
  int segment, item, left;

  ITFS_DEVICE Share(const BulkParams& p, int segments) {
    // Blocks get equal shares, even if that leaves the last ones idle. Ending together keeps memory busier
    // than having a few blocks run one item longer.
    const u32 items = segments * p.items, each = ceil_div(items, u32(grid_x())), first = block_x() * each;
    segment = first / p.items, item = first % p.items, left = lesser(int(each), int(items - first));
  }

  ITFS_DEVICE void next(const BulkParams& p) {
    --left;
    if (++item == p.items) item = 0, ++segment;
  }
};

ITFS_DEVICE void sync_consumers() { sync_warps(1, kStreamWarps); }
ITFS_DEVICE float read_float_of_lane(float value, int lane) {
  return as_float(read_lane(as_bits(value), lane));
}

}  // namespace itfs
