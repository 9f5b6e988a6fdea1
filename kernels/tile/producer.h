// The tile kernel's producers, which fill its stages. One warp issues TMA loads, and two copy what TMA can't.
// Every instruction here delays a consumer that runs on the same warp scheduler.
#pragma once
#include "tile/scheduler.h"

namespace itfs {

constexpr int kCopyThreads = 64;

// The next tile; its group is negative after the last.
template <class Block> ITFS_DEVICE Tile wait_for_tile(const Block& block, const Ring& slots) {
  if (block.has_only_tile() && slots.index == 0) return only_tile(block);
  wait(block.control.placed[slots.index], slots.phase);
  return uniform(block.control.slots[slots.index].tile);
}

template <class Block> ITFS_DEVICE Box weight_box(const Block& block, const Tile& tile, int step, int i) {
  if (kIsGemm && block.p.mm.prepared) return {0, block.column_of(tile, i), step};
  return {step * kWeightStepBytes, block.column_of(tile, i), block.arrays(tile).index};
}

// Prefetches the first steps of weights to L2, because memory would otherwise be idle while the previous
// kernel ends. The routing is not known yet, so a MoE layer guesses that every expert has a tile.
template <class Block> ITFS_DEVICE void prefetch_weights(const Block& block) {
  const int first = block.first_step(), end = lesser(first + block.p.prefetch_steps, block.end_step());
  const int columns = ceil_div(block.n(), Block::kTileColumns);
  const Tile tile = kIsGemm ? only_tile(block) : Tile{block_x() / columns, 0, 0, 0, block_x() % columns};
  const int box_rows = weight_box_rows(Block::kEpilogue, Block::kWidth, block.pairing());
  const int own = block.pairing() == kShareWeights ? cluster_rank() * box_rows : 0;
#pragma unroll 1
  for (int step = first; step < end; ++step) {
#pragma unroll 1
    for (int row = own; row < (kIsGemm ? own + 1 : 2 * Block::kWidth); row += box_rows)
      tma_prefetch(block.weight_map(tile), weight_box(block, tile, step, row));
  }
}

// Each branch costs this single warp about forty cycles, so each case is compiled as a separate loop.
// kRowBoxes is how many boxes of x this block loads in a step.
template <Pairing kPairing, int kRowBoxes, class Block>
ITFS_DEVICE void load_steps(const Block& block, const Tile& tile, int row_blocks, Ring& stages) {
  constexpr int kBoxRows = weight_box_rows(Block::kEpilogue, Block::kWidth, kPairing), kClaimAhead = 4;
  constexpr int kWeightShares = kPairing == kShareWeights ? 2 : 1,
                kRowShares = kPairing == kShareRows ? 2 : 1;
  const TileParams& p = block.p;
  TileControl& control = block.control;
  const int rank = kPairing == kAlone ? 0 : cluster_rank(), end = block.end_step();
  const int skew = block.scale_skew(tile.first_row);
  const int scale_bytes =
      block.has_bulk_scales() && tile.rows ? round_up(u32(skew + tile.rows), 4) * sizeof(float) : 0;
  // A box that lies wholly past the weights is skipped, because TMA is slow to fill it with zeros.
  const bool skips_box = Block::kEpilogue == kGated && !block.has_two_shares(tile);
  const int bytes =
      (Block::kWeightBytes >> skips_box) + row_blocks * p.x_box_rows * kTileStepBytes + scale_bytes;
  const float* scales =
      static_cast<const float*>(p.mm.x.scales.values.data) +
      scale_index(p.mm.x.scales, tile.batch, tile.first_row - skew, block.first_step() * kScaleBlock);
  const int claim_step = greater(end - kClaimAhead, 0);
  const bool is_first = lane_index() == 0;
  const u64 weight_policy = cache_policy(tile.shared || !p.read_once), row_policy = cache_policy(true);
  if (block.has_only_tile()) wait_for_previous_kernel();
#pragma unroll 1
  for (int step = block.first_step(); step < end; ++step, stages.advance(p.stages)) {
    Barrier& full = control.full[stages.index];
    const u32 stage = shared_address(block.stage(stages.index));
    if (!kIsGemm) arrive_at(step == claim_step && is_first, shared_address(&control.wants_tile));
    wait(control.empty[stages.index], stages.phase ^ 1);
    if (kByteOperands && scale_bytes && is_elected())
      load_bytes(control.scales[stages.index].x, scales, scale_bytes, full);
    scales += p.mm.x.scales.column_stride;
    if (!is_elected()) continue;
    arrive_and_expect(full, bytes);
#pragma unroll
    for (int i = 0; i < 2 * Block::kWidth / kBoxRows; i += kWeightShares) {
      const int row = (i + rank % kWeightShares) * kBoxRows;
      if (i > 0 && skips_box) break;
      tma_load<kWeightShares>(stage + row * kWeightStepBytes, block.weight_map(tile),
                              weight_box(block, tile, step, row), full, weight_policy);
    }
#pragma unroll
    for (int i = 0; i < kRowBoxes; ++i) {
      const int row = (i * kRowShares + rank % kRowShares) * kTileBlockRows;
      tma_load<kRowShares>(stage + Block::kWeightBytes + row * kTileStepBytes, p.maps[kMapOfX],
                           {step * kTileStepBytes, tile.first_row + row, tile.batch}, full, row_policy);
    }
  }
}

template <Pairing kPairing, class Block>
ITFS_DEVICE void load_tile(const Block& block, const Tile& tile, Ring& stages) {
  const int blocks = block.gathers() ? 0 : ceil_div(u32(tile.rows), kTileBlockRows);
  const int boxes = kPairing == kShareRows ? (blocks + 1 - cluster_rank()) / 2 : blocks;
  if (boxes == 1) {
    load_steps<kPairing, 1>(block, tile, blocks, stages);
  } else if (boxes == 2) {
    load_steps<kPairing, 2>(block, tile, blocks, stages);
  } else if (kTileMaxBlocks == 3 && boxes == 3) {
    load_steps<kPairing, 3>(block, tile, blocks, stages);
  } else {
    load_steps<kPairing, 0>(block, tile, blocks, stages);
  }
}

template <class Block> ITFS_DEVICE void issue_tma_loads(const Block& block) {
  if (!Block::kIsDown && block.p.prefetch_steps && is_elected()) prefetch_weights(block);
  for (Ring slots, stages;; slots.advance(kTileSlots)) {
    const Tile tile = wait_for_tile(block, slots);
    if (tile.group < 0) return;
    arrive_at(lane_index() == 0, shared_address(block.control.freed + slots.index));
    sync_warp();
    if (block.pairing() == kAlone) {
      load_tile<kAlone>(block, tile, stages);
    } else if (block.pairing() == kShareWeights) {
      load_tile<kShareWeights>(block, tile, stages);
    } else {
      load_tile<kShareRows>(block, tile, stages);
    }
  }
}

// One thread's share of gathering a tile's rows: eight threads fetch 128 bytes of a row, and swizzle
// them as TMA would.
template <class Block> class RowGatherer {
  static constexpr int kRowsApart = kCopyThreads / 8, kRunRows = 4 * kRowsApart;
  static constexpr int kRuns = Block::kIsUp ? kTileMaxBlocks * kTileBlockRows / kRunRows : 1;

 public:
  ITFS_DEVICE RowGatherer(const Block& block, const Slot& slot, int thread)
      : x_(block.p.mm.x),
        byte_(opaque(u32(thread % 8 * 16))),
        place_(
            opaque(u32(Block::kWeightBytes + thread / 8 * kTileStepBytes + (thread % 8 ^ thread / 8) * 16))) {
#pragma unroll
    for (int i = 0; Block::kIsUp && i < 4 * kRuns; ++i)
      sources_[i] = slot.input.sources[thread / 8 + i * kRowsApart];
  }

  ITFS_DEVICE void copy(int step, int k_bytes, u32 stage, int rows) const {
    const int byte = step * kTileStepBytes + byte_, least_live = byte < k_bytes ? 0 : 0x7fffffff;
    const u8* const from = opaque(x_.data + byte);
    const u32 to = opaque(stage + place_);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run > 0 && run * kRunRows >= rows) break;
      const u32 stride = opaque(u32(x_.stride));
#pragma unroll
      for (int i = 4 * run; i < 4 * run + 4; ++i) {
        copy_16_bytes(to + i * kRowsApart * kTileStepBytes, from + u64(opaque(sources_[i])) * stride,
                      int(sources_[i]) >= least_live);
      }
    }
  }

 private:
  const Input& x_;
  const u32 byte_, place_;
  u32 sources_[4 * kRuns];
};

// One thread's share of copying a tile's scales, when their layout doesn't suit TMA.
class ScaleCopier {
  static constexpr int kRows = kTileMaxBlocks * kTileBlockRows / kCopyThreads;

 public:
  template <class Block>
  ITFS_DEVICE ScaleCopier(const Block& block, const Tile& tile, const Slot& slot, int thread)
      : mm_(block.p.mm),
        w_(block.arrays(tile).scales(mm_.block_scales)),
        place_(opaque(u32(thread * sizeof(float)))) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i * kCopyThreads + thread;
      const int source = block.gathers() ? slot.input.sources[row] : tile.first_row + row;
      x_index_[i] = row < tile.rows ? scale_index(mm_.x.scales, tile.batch, source, 0) : -1;
    }
    w_index_ = mm_.block_scales.values.data && thread < 4 ? block.block_scale_index(tile, thread) : -1;
  }

  template <bool kAreFloats> ITFS_DEVICE void copy(int step, StageScales& to) const {
    const Scales& x = mm_.x.scales;
    const float* x_from = opaque(static_cast<const float*>(x.values.data) + step * x.column_stride);
    const u32 x_to = shared_address(to.x) + place_;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      copy_float_if(x_index_[i] >= 0, x_to + i * kCopyThreads * sizeof(float), x_from + u32(x_index_[i]));
    const int index = w_index_ + step * mm_.block_scales.column_stride;
    if constexpr (kAreFloats) {
      copy_float_if(w_index_ >= 0, x_to + sizeof to.x, static_cast<const float*>(w_.data) + index);
    } else if (w_index_ >= 0) {
      to.w[place_ / sizeof(float)] = load_scale(w_, index);
      publish_to_block();
    }
  }

 private:
  const Matmul& mm_;
  const Array w_;
  const u32 place_;
  int x_index_[kRows], w_index_;  // -1: nothing to copy
};

// kAreFloats is true if the weights' block scales are FP32, or there are none. Other dtypes must be
// converted, which takes a longer loop.
template <bool kAreFloats, class Block> ITFS_DEVICE void copy_by_threads(const Block& block) {
  TileControl& control = block.control;
  const int first = block.first_step(), end = block.end_step(), thread = u32(thread_index()) % kCopyThreads;
  for (Ring slots, stages;; slots.advance(kTileSlots)) {
    const Tile tile = wait_for_tile(block, slots);
    if (tile.group < 0) break;
    const Slot& slot = control.slots[slots.index];
    const ScaleCopier scales(block, tile, slot, thread);
    const RowGatherer<Block> rows(block, slot, thread);
    sync_warp();
    if (is_elected()) arrive(control.freed[slots.index]);
    if (block.has_only_tile()) wait_for_previous_kernel();
#pragma unroll 1
    for (int step = first; step < end; ++step, stages.advance(block.p.stages)) {
      wait(control.empty[stages.index], stages.phase ^ 1);
      if (block.gathers())
        rows.copy(step, block.k_bytes(), shared_address(block.stage(stages.index)), tile.rows);
      if (kByteOperands) scales.copy<kAreFloats>(step, control.scales[stages.index]);
      sync_warp();
      arrive_after_copies(control.full[stages.index]);
    }
  }
  wait_for_copies();
}

}  // namespace itfs
