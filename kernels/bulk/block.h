// What the warps of a bulk block have in common.
#pragma once
#include "arch/hopper.h"
#include "bulk/params.h"
#include "numbers/numbers.h"

namespace itfs {

// A value that the whole warp has, which then stays in a register. The assembler would otherwise work it out
// again in each turn of a loop, from parameters and special registers that are slow to read.
ITFS_DEVICE int kept(int value) { return read_lane(value, 0); }

struct BulkBlock {
  const BulkParams& p;
  u8 *const memory, *const barriers;
  const int warp;

  ITFS_DEVICE BulkBlock(const BulkParams& p, u8* start)
      : p(p),
        memory(shared_pointer(start, kept(shared_origin(start)))),
        barriers(shared_pointer(start, kept(shared_origin(start) + p.layout.control))),
        warp(warp_index()) {}

  template <class T> ITFS_DEVICE T* at(int offset) const { return reinterpret_cast<T*>(memory + offset); }
  ITFS_DEVICE BulkControl& control() const { return *reinterpret_cast<BulkControl*>(barriers); }
  ITFS_DEVICE int split() const { return 1 << p.split_shift; }
  ITFS_DEVICE bool splits_slots(StreamRole role) const {
    return kFormat.has_groups && role == kDownByToken && p.splits_slots;
  }
  ITFS_DEVICE int item_rows() const { return kBulkStageRows >> p.split_shift; }  // of weights
};

// The items that a block has left.
struct Share {
  int segment, item, left;

  ITFS_DEVICE Share(int segment_items, int segments) {
    // Blocks get equal shares, even if that leaves the last ones idle. Ending together keeps memory busier
    // than having a few blocks run one item longer.
    const u32 items = segments * segment_items, each = ceil_div(items, u32(grid_x())),
              first = block_x() * each;
    segment = first / segment_items, item = first % segment_items,
    left = lesser(int(each), int(items - first));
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
