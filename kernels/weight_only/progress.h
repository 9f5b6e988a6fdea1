// How down learns which of up's rows are stored. The experts fall into parts, each half of those that are
// left, so that down has little to wait for while up's last tiles run.
#pragma once
#include "arch/hopper.h"
#include "weight_only/params.h"

namespace itfs::weight_only {

// The group after a part's last.
ITFS_DEVICE int end_of_part(const Params& p, int part) {
  const int groups = p.matmuls[kUpProjection].mm.groups.count;
  return part + 1 < p.parts ? groups - (groups >> (part + 1)) : groups;
}

ITFS_DEVICE int part_of(const Params& p, int group) {
  return count_lanes(ballot(end_of_part(p, lane_index()) <= group));
}

// The fence and the atomic are slow, so a warp reports only when it leaves a part.
class Progress {
 public:
  // Called as any run starts.
  ITFS_DEVICE void start(const Params& p, const Run& run) {
    const bool is_up = run.projection == kUpProjection;
    const int part = is_up ? part_of(p, run.tile.group) : -1;
    if (count_ && part != part_) add_after_stores(p.counters->rows_done + part_, count_), count_ = 0;
    if (is_up) count_ += run.tile.rows;
    part_ = part;
  }

 private:
  int part_ = 0;
  u32 count_ = 0;
};

// Waits until up has stored the rows of `group`. It waits for all earlier groups too, because down's results
// may overwrite their input. Returns how many groups are then known to be done. A lane watches one part.
ITFS_DEVICE int wait_for_up(const Params& p, int group) {
  const MatmulParams& up = p.matmuls[kUpProjection];
  const int* const offsets = static_cast<const int*>(up.mm.groups.selector.data);
  const int last = part_of(p, group);
  const int part = lesser(lane_index(), last);
  const u64 rows = offsets[end_of_part(p, part)] - offsets[part ? end_of_part(p, part - 1) : 0];
  wait_to_reach(p.counters->rows_done + part, rows * (up.runs * kConsumerWarps));
  return end_of_part(p, last);
}

}  // namespace itfs::weight_only
