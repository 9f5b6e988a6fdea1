// How down learns which of up's rows are stored, when both run in one launch on Hopper.
#pragma once
#include "arch/hopper.h"
#include "steps/params.h"

namespace itfs {

// Reports to down how many rows of up a warp has stored. The fence and the atomic are slow, so a warp
// reports once for each half of the experts.
class RowCounter {
 public:
  // Called as a tile starts. A block takes its tiles in order of group, so it never returns to an early one.
  ITFS_DEVICE void count(const UpProgress& progress, int group, int rows) {
    if (group >= progress.early_groups && rows_ > 0) report(progress);
    rows_ += group < progress.early_groups ? rows : -rows;
  }

  ITFS_DEVICE void report(const UpProgress& progress) {
    if (rows_) add_after_stores(progress.rows_done + (rows_ < 0), rows_ < 0 ? -rows_ : rows_);
    rows_ = 0;
  }

 private:
  int rows_ = 0;  // not yet reported; negative for the later groups, which saves a second register
};

// Waits until up has stored the rows of `group`. It waits for all earlier groups too, because down's results
// may overwrite their input. Returns how many groups are then known to be done.
ITFS_DEVICE int wait_for_up(const Groups& groups, const UpProgress& p, int group) {
  const int* offsets = static_cast<const int*>(groups.selector.data);
  const u64 early_rows = offsets[p.early_groups], rows = offsets[groups.count];
  wait_to_reach(p.rows_done, early_rows * p.counts_per_row);
  if (group < p.early_groups) return p.early_groups;
  wait_to_reach(p.rows_done + 1, (rows - early_rows) * p.counts_per_row);
  return kMaxExperts;
}

}  // namespace itfs
