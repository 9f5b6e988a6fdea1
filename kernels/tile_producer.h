// The tile kernel's producer warpgroup: one warp schedules, one drives the copy engine, two copy.
#pragma once
#include "rows.h"
#include "tile_block.h"

namespace itfs {

constexpr int kCopyThreads = 64;

// ---- The scheduler runs ahead of the others, so that none of them waits for a dependent load.

template <class Block> ITFS_DEVICE void take_share_of_pair(const Block& block, Tile& tile) {
  if (block.p.pairing == kShareRows) tile.column = 2 * tile.column + cluster_rank();
  if (block.p.pairing != kShareWeights) return;
  const int half = ceil_div(tile.rows, 2 * kTileBlockRows) * kTileBlockRows;
  tile.first_row += cluster_rank() * half;
  tile.rows = cluster_rank() ? greater(tile.rows - half, 0) : lesser(tile.rows, half);
}

// This block's only tile, when a GEMM is so short that it has one for each cluster.
template <class Block> ITFS_DEVICE Tile only_tile(const Block& block) {
  Tile tile = {0, 0, 0, block.p.mm.groups.rows, cluster_index()};
  take_share_of_pair(block, tile);
  return tile;
}

// Copies a value for each of a tile's weight rows into the slot's table, at `place`.
template <class Block>
ITFS_DEVICE void fill_affine(const Block& block, const Tile& tile, Slot& slot, int place, const Array& from, int first,
                             int row_stride, float absent) {
  constexpr int kEach = 2 * Block::kWidth / kLanes;
  const int lane = lane_index();
  float* const to = &slot.affine[lane / 2][place + lane % 2];
  if (kIsGemm || !from.data) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) to[j * 2 * kLanes] = absent;
    return;
  }
  u32 bits[kEach];
  const int last_row = (block.n() << (Block::kEnding == kGated)) - 1;
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    bits[j] = load_bits(from, first + lesser(block.weight_row(tile, j * kLanes) + lane, last_row) * row_stride);
  }
#pragma unroll
  for (int j = 0; j < kEach; ++j) to[j * 2 * kLanes] = decode(from.dtype, bits[j]);
}

// Fetches what the end of a tile needs.
template <class Block> ITFS_DEVICE void fill_slot(const Block& block, const Tile& tile, Slot& slot) {
  const Matmul& mm = block.p.mm;
  const int lane = lane_index(), n = block.n();
#pragma unroll 1
  for (int row = lane; !kIsGemm && Block::kEnding == kPlain && row < tile.rows; row += kLanes) {
    copy_float(slot.factors + row, mm.row_weights + tile.first_row + row);
  }
  if (block.is_affine()) {
    const Scales& scales = mm.channel_scales;
    const float alpha = kIsGemm && mm.alpha ? *mm.alpha : mm.host_alpha;
    fill_affine(block, tile, slot, 0, kQuantized ? scales.values : Array{}, tile.group * scales.group_stride,
                scales.row_stride, alpha);
    fill_affine(block, tile, slot, 2, mm.bias, tile.group * (n << (Block::kEnding == kGated)), 1, 0);
  }
#pragma unroll 1
  for (int i = lane; block.has_column_factors() && i < 2 * Block::kColumns; i += kLanes) {
    const int column = block.first_column(tile) + i;
    slot.factors[i] = column >= n ? 0 : mm.out_smooth.data ? load_float(mm.out_smooth, tile.group * n + column) : 1;
  }
  wait_for_copies();
}

// The down projection reads the up projection's rows. It need not wait for that kernel to end,
// if they are among the first. Returns the groups that are now known to be ready.
ITFS_DEVICE int wait_for_rows(const Tiled& p, const Tile& tile) {
  if (tile.group >= 0 && tile.group < p.early_groups && __all_sync(~0u, has_reached(p.past_early, p.early_arrivals))) {
    return p.early_groups;
  }
  wait_for_previous_kernel();
  return kMaxExperts;
}

// The warps that wait for this one's tiles thereby wait for the previous kernel. But an only tile is
// placed at once, and each warp that reads memory waits for itself.
template <class Block> ITFS_DEVICE void schedule(const Block& block) {
  const Tiled& p = block.p;
  TileControl& control = block.control;
  const int lane = lane_index(), clusters = cluster_count();
  const int column_tiles = ceil_div(block.n(), 2 * Block::kColumns << (p.pairing == kShareRows));
  TileCursor cursor(p.mm.groups, kTileBlockRows, p.blocks << (p.pairing == kShareWeights), column_tiles);
  int index = cluster_index(), ready_groups = 0;
  if (!Block::kIsDown && !block.has_one_row_tile()) wait_for_previous_kernel();
  let_next_kernel_start();

  Ring ring;
  for (int phase = 0;; phase ^= 1, ring.advance(kTileSlots)) {
    Tile tile;
    bool found = ring.index == 0;
    if (block.has_one_row_tile()) {
      tile = only_tile(block);
    } else {
      while ((found = cursor.seek(index, tile)) && tile.group < 0) index += clusters;
      if (found) take_share_of_pair(block, tile);
    }
    if (!found) tile.group = -1, tile.rows = 0;
    if (Block::kIsDown && u32(tile.group) >= u32(ready_groups)) ready_groups = wait_for_rows(p, tile);

    int sources[kTileMaxBlocks * kTileBlockRows / kLanes];
#pragma unroll
    for (int j = 0; j < 2 * kTileMaxBlocks; ++j) sources[j] = source_row(p.mm, tile, j * kLanes + lane);
    Slot& slot = control.slots[ring.index];
    wait(control.freed[ring.index], ring.phase ^ 1);
#pragma unroll
    for (int j = 0; j < 2 * kTileMaxBlocks; ++j) slot.sources[j * kLanes + lane] = sources[j];
    if (lane == 0) slot.tile = tile;
    arrive(control.placed[ring.index]);
    if (!found) return;
    if (block.has_one_row_tile()) wait_for_previous_kernel();
    fill_slot(block, tile, slot);
    arrive(control.filled[ring.index]);

    if (!kIsGemm && p.counter) {
      // Claimed late, so that the last tiles go to the blocks that are really free.
      wait(control.wants_tile, phase);
      index = clusters + read_lane(lane == 0 ? atomicAdd(p.counter, 1) : 0, 0);
    } else {
      index += clusters;
    }
  }
}

// ---- One thread drives the copy engine.

template <class Block> ITFS_DEVICE Box weight_box(const Block& block, const Tile& tile, int step, int i) {
  if (kIsGemm && block.p.mm.prepared) return {0, block.weight_row(tile, i), step};
  return {step * kTileStepBytes, block.weight_row(tile, i), tile.group};
}

// Memory would otherwise idle while the previous kernel ends and this one sets up.
template <class Block> ITFS_DEVICE void prefetch_weights(const Block& block) {
  const Tile tile = only_tile(block);
  const int first = block.first_step(), end = lesser(first + block.p.prefetch_steps, block.end_step());
#pragma unroll 1
  for (int step = first; step < end; ++step) {
    for (int i = 0; i < 2; ++i) {
      if (block.p.pairing != kShareWeights || i == cluster_rank()) prefetch_box(block.p.w, weight_box(block, tile, step, i * Block::kWidth));
    }
  }
}

template <class Block> ITFS_DEVICE void load_step(const Block& block, const Tile& tile, int step, int stage) {
  constexpr int kBoxRows = weight_box_rows(Block::kEnding, Block::kWidth);
  const Tiled& p = block.p;
  Barrier& full = block.control.full[stage];
  const u32 weights = shared_address(block.stage(stage));
  const int blocks = Block::kGathers ? 0 : ceil_div(tile.rows, kTileBlockRows);
  arrive_and_expect(full, Block::kWeightBytes + blocks * p.x_box_rows * kTileStepBytes);
#pragma unroll
  for (int i = 0; i < 2 * Block::kWidth / kBoxRows; ++i) {
    const u32 to = weights + i * kBoxRows * kTileStepBytes;
    const Box box = weight_box(block, tile, step, i * kBoxRows);
    if (p.pairing != kShareWeights) {
      load_box(to, p.w, box, full, cache_policy(tile.shared || !p.read_once));
    } else if (i % 2 == cluster_rank()) {
      load_box_for_pair(to, p.w, box, full);
    }
  }
#pragma unroll 1
  for (int i = 0; i < blocks; ++i) {
    const u32 to = weights + Block::kWeightBytes + i * kTileBlockBytes;
    const Box box = {step * kTileStepBytes, tile.first_row + i * kTileBlockRows, tile.batch};
    if (p.pairing != kShareRows) {
      load_box(to, p.x, box, full, cache_policy(true));
    } else if (i % 2 == cluster_rank()) {
      load_box_for_pair(to, p.x, box, full);
    }
  }
}

template <class Block> ITFS_DEVICE void drive_copy_engine(const Block& block) {
  constexpr int kClaimAhead = 4;
  const Tiled& p = block.p;
  TileControl& control = block.control;
  const int first = block.first_step(), end = block.end_step();

  for (Ring slots, stages;; slots.advance(kTileSlots)) {
    wait(control.placed[slots.index], slots.phase);
    const Tile tile = control.slots[slots.index].tile;
    if (tile.group < 0) return;
    arrive(control.freed[slots.index]);
    if (block.has_one_row_tile()) wait_for_previous_kernel();
    for (int step = first; step < end; ++step, stages.advance(p.stages)) {
      if (!kIsGemm && p.counter && step == greater(end - kClaimAhead, 0)) arrive(control.wants_tile);
      wait(control.empty[stages.index], stages.phase ^ 1);
      load_step(block, tile, step, stages.index);
    }
  }
}

// ---- Two warps copy what the copy engine can't.

// Eight threads fetch 128 bytes of a row, and swizzle them as the copy engine would.
template <class Block> ITFS_DEVICE void gather_step(const Block& block, const Slot& slot, int rows, int step, int stage) {
  const Input& x = block.p.mm.x;
  const int thread = thread_index() % kCopyThreads, unit = thread % 8, byte = step * kTileStepBytes + unit * 16;
  const u32 start = shared_address(block.stage(stage)) + Block::kWeightBytes;
#pragma unroll 2
  for (int row = thread / 8 * 4; row < round_up(rows, kTileBlockRows); row += 32) {
    const Unit sources = *reinterpret_cast<const Unit*>(slot.sources + row);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const bool live = int(sources.words[j]) >= 0 && byte < block.k_bytes();
      copy_16_bytes(start + (row + j) * kTileStepBytes + (unit ^ (thread / 8 % 2 * 4 + j)) * 16,
                    x.data + byte + u64(sources.words[j]) * u32(x.stride), live);
    }
  }
}

ITFS_DEVICE const float* address_of(const Scales& scales, int group, int row) {
  return static_cast<const float*>(scales.values.data) + scale_index(scales, group, row, 0);
}

template <class Block> ITFS_DEVICE void copy_by_threads(const Block& block) {
  const Matmul& mm = block.p.mm;
  TileControl& control = block.control;
  const int thread = thread_index() % kCopyThreads;
  for (Ring slots, stages;; slots.advance(kTileSlots)) {
    wait(control.placed[slots.index], slots.phase);
    const Slot& slot = control.slots[slots.index];
    if (slot.tile.group < 0) break;

    const float* x_scales[2] = {};
    const float* w_scale = nullptr;
    if constexpr (kQuantized) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = slot.sources[i * kCopyThreads + thread];
        if (row >= 0) x_scales[i] = address_of(mm.x.scales, slot.tile.batch, row);
      }
      const int i = thread / 4 * Block::kWidth + thread % 4 * 32;
      if (mm.block_scales.values.data && thread < 8 && block.column_of(slot.tile, i) < block.n()) {
        w_scale = address_of(mm.block_scales, slot.tile.group, block.weight_row(slot.tile, i));
      }
    }
    const int rows = slot.tile.rows;
    if (block.has_one_row_tile()) wait_for_previous_kernel();
    for (int step = block.first_step(), end = block.end_step(); step < end; ++step, stages.advance(block.p.stages)) {
      wait(control.empty[stages.index], stages.phase ^ 1);
      if constexpr (Block::kGathers) gather_step(block, slot, rows, step, stages.index);
      StageScales& scales = control.scales[stages.index];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (x_scales[i]) copy_float(scales.x + i * kCopyThreads + thread, x_scales[i] + step * mm.x.scales.column_stride);
      }
      if (w_scale) copy_float(scales.w[0] + thread, w_scale + step * mm.block_scales.column_stride);
      arrive_after_copies(control.full[stages.index]);
    }
    __syncwarp();
    if (lane_index() == 0) arrive(control.freed[slots.index]);
  }
  wait_for_copies();
}

template <class Block> ITFS_DEVICE void produce(const Block& block) {
  const int warp = warp_index() % 4;
  if (warp == 0) {
    schedule(block);
  } else if (warp == 1) {
    if (lane_index() == 0) drive_copy_engine(block);
  } else if (block.threads_copy()) {
    copy_by_threads(block);
  }
}

}  // namespace itfs
