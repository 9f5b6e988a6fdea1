// The two warps that fill the weight-only kernel's ring of x.
#pragma once
#include "weight_only/block.h"

namespace itfs::weight_only {

// Calls copy(step, address) for each step of a run, and then announce(barrier) for each stage.
template <class Copy, class Announce>
ITFS_DEVICE void fill_x_stages(const Block& block, const Run& run, Ring& stages, Copy copy,
                               Announce announce) {
  const MatmulParams& m = block.p.matmuls[run.projection];
  const int width = width_of(run.tile.rows), steps = block.steps_of(m.mm),
            stage_steps = block.steps_in_x_stage(width);
  const int end = block.keeps_x(m, width) ? run.first + 1 : run.end;
#pragma unroll 1
  for (int column = run.first; column < end; column += tile_columns(m.mm)) {
#pragma unroll 1
    for (int step = 0; step < steps; stages.advance(block.p.x_stages)) {
      Barrier& full = block.control.x_full[stages.index];
      const int count = lesser(stage_steps, steps - step), end_step = step + count;
      u32 to = shared_address(block.x_stage(stages.index));
      wait(block.control.x_empty[stages.index], stages.phase ^ 1);
#pragma unroll 1
      for (; step < end_step; ++step, to += width * kRowBytes) copy(step, to, full);
      announce(full, count * width * kRowBytes);
    }
  }
}

// Eight threads fetch a step of one row, and swizzle it as TMA would.
ITFS_DEVICE void gather_rows(const Block& block, const Run& run, const Ring& slots, Ring& stages) {
  constexpr int kRowsApart = kCopyWarps * kLanes / 8, kEachUnit = kWidthUnit / kRowsApart;
  const Matmul& mm = block.p.matmuls[run.projection].mm;
  const u32 thread = u32(thread_index()) % (kCopyWarps * kLanes), own_byte = thread % 8 * 16;
  const u32 place = thread / 8 * kRowBytes + (thread % 8 ^ thread / 8) * 16, stride = mm.x.stride;
  const u8* const x = mm.x.data + run.tile.batch * mm.x.group_stride + own_byte;
  const int width = width_of(run.tile.rows),
            live_steps = block.is_fp8 ? block.steps_of(mm)
                                      : ceil_div(u32(greater(2 * mm.k - int(own_byte), 0)), kRowBytes);
  u32 sources[kMaxWidth / kRowsApart];
#pragma unroll
  for (int i = 0; i < kMaxWidth / kRowsApart; ++i)
    sources[i] = block.control.slots[slots.index].sources[thread / 8 + i * kRowsApart];
  block.free_slot(slots);
  const auto copy = [&](int step, u32 to, Barrier&) {
    const u8* const from = opaque(x + step * kRowBytes);
    const int least_live = step < live_steps ? 0 : 0x7fffffff;
    to = opaque(to + place);
#pragma unroll
    for (int i = 0; i < kMaxWidth / kRowsApart; ++i) {
      if (i > 0 && i % kEachUnit == 0 && i * kRowsApart >= width) break;
      copy_16_bytes(to + i * kRowsApart * kRowBytes, from + u64(opaque(sources[i])) * stride,
                    int(sources[i]) >= least_live);
    }
  };
  fill_x_stages(block, run, stages, copy, [](Barrier& full, int) { arrive_after_copies(full); });
}

// One thread copies rows that are adjacent, and arrives for all that would have gathered them.
ITFS_DEVICE void load_adjacent_rows(const Block& block, const Run& run, Ring& stages) {
  const MatmulParams& m = block.p.matmuls[run.projection];
  const int width = width_of(run.tile.rows), large_rows = width / kLargeBoxRows * kLargeBoxRows;
  const auto copy = [&](int step, u32 to, Barrier& full) {
    const auto load = [&](const TensorMap& map, int row) {
      tma_load<1>(to + row * kRowBytes, map, {step * kRowBytes, run.tile.first_row + row, run.tile.batch},
                  full, cache_policy(true));
    };
    if (!is_elected()) return;
#pragma unroll
    for (int row = 0; row < kMaxWidth; row += kLargeBoxRows) {
      if (row < large_rows) load(m.large_boxes, row);
    }
#pragma unroll
    for (int row = 0; row < kLargeBoxRows - kWidthUnit; row += kWidthUnit) {
      if (large_rows + row < width) load(m.small_boxes, large_rows + row);
    }
  };
  fill_x_stages(block, run, stages, copy, [](Barrier& full, int bytes) {
    if (is_elected()) arrive_and_expect(full, bytes), arrive_for(kCopyWarps * kLanes - 1, full);
  });
}

// No run that is gathered follows one that isn't, so the second warp need not keep its place in the ring.
ITFS_DEVICE void load_rows(const Block& block, bool is_first_warp) {
  for (Ring slots, stages;; slots.advance(kSlots)) {
    const Run run = block.wait_for_run(slots);
    if (run.tile.group < 0) break;
    wait(block.control.filled[slots.index], slots.phase);
    if (block.p.matmuls[run.projection].gathers) {
      gather_rows(block, run, slots, stages);
    } else {
      block.free_slot(slots);
      if (is_first_warp) load_adjacent_rows(block, run, stages);
    }
  }
  wait_for_copies();
}

}  // namespace itfs::weight_only
