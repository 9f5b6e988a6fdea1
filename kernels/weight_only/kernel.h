// Hopper's kernel for quantised weights that are converted in registers: persistent and warp-specialised,
// like tile. The operands are swapped. The weights are wgmma's A, and the rows of x, in 16 bits or FP8, are
// its N.
#pragma once
#include "weight_only/consumer.h"
#include "weight_only/input.h"
#include "weight_only/load_rows.h"
#include "weight_only/load_weights.h"
#include "weight_only/scheduler.h"

namespace itfs::weight_only {

// Barriers are made one at a time, slowly, so every warp makes a few.
ITFS_DEVICE void make_barriers(Control& control, int warp) {
  static_assert(kMaxStages + kSlots < kThreads / kLanes);
  const int slot = warp - kMaxStages;
  if (slot < 0) {
    init(control.weights_full[warp], 1 + (kFormat.has_groups ? kLanes : 0));
    init(control.weights_empty[warp], kConsumerWarps);
    init(control.x_full[warp], kCopyWarps * kLanes);
    init(control.x_empty[warp], kConsumerWarps);
  } else if (slot < kSlots) {
    init(control.placed[slot], kLanes);
    init(control.filled[slot], 2 * kLanes);
    init(control.freed[slot], kConsumerWarps + 1 + kCopyWarps);
  } else if (slot == kSlots) {
    init(control.wants_run, 1);
  }
  publish_barriers();
}

template <bool kIsFp8> ITFS_DEVICE void run_layer(const Params& p) {
  constexpr int kProducerRegisters = 56, kConsumerRegisters = (504 - kProducerRegisters) / 2;
  ITFS_DYNAMIC_SHARED(Control, control);
  const Block block{p, control[0], kIsFp8};
  const int warp = warp_index();
  if (is_elected()) {
    if (warp <= kDownProjection) prefetch_map(p.matmuls[warp].weights);
    make_barriers(block.control, warp);
  }
  sync_block();
  if (warp < kProducerWarps) {
    shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      Scheduler(block).schedule();
    } else if (warp == 1) {
      load_weights(block);
    } else {
      load_rows(block, warp == 2);
    }
  } else {
    grow_registers<kConsumerRegisters>();
    consume<kIsFp8>(block, warp - kProducerWarps);
  }
}

}  // namespace itfs::weight_only
