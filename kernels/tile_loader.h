// Fills the tile kernel's stages: one thread drives the copy engine, and two warps copy what it can't.
#pragma once
#include "tile_scheduler.h"

namespace itfs {

constexpr int kCopyThreads = 64;

// The next tile; its group is negative after the last.
template <class Block> ITFS_DEVICE Tile wait_for_tile(const Block& block, const Ring& slots) {
  if (block.has_one_row_tile() && slots.index == 0) return only_tile(block);
  wait(block.control.placed[slots.index], slots.phase);
  return block.control.slots[slots.index].tile;
}

template <class Block> ITFS_DEVICE Box weight_box(const Block& block, const Tile& tile, int step, int i) {
  if (kIsGemm && block.p.mm.prepared) return {0, block.weight_row(tile, i), step};
  return {step * kWeightStepBytes, block.weight_row(tile, i), tile.group};
}

// Memory would otherwise idle while the previous kernel ends.
template <class Block> ITFS_DEVICE void prefetch_weights(const Block& block) {
  const int first = block.first_step(), end = lesser(first + block.p.prefetch_steps, block.end_step());
  const int row = block.p.pairing == kShareWeights ? cluster_rank() * Block::kWidth : 0;
  const Tile tile = only_tile(block);
#pragma unroll 1
  for (int step = first; step < end; ++step) prefetch_box(block.p.maps[kMapOfW], weight_box(block, tile, step, row));
}

// A lone thread pays some forty cycles for each branch, so this loop has none but its own.
// kRowBoxes: the copies of x that this block makes in a step.
template <Pairing kPairing, int kRowBoxes, class Block>
ITFS_DEVICE void load_steps(const Block& block, const Tile& tile, int row_blocks, Ring& stages) {
  constexpr int kBoxRows = weight_box_rows(Block::kEnding, Block::kWidth, kPairing), kClaimAhead = 4;
  constexpr int kWeightShares = kPairing == kShareWeights ? 2 : 1, kRowShares = kPairing == kShareRows ? 2 : 1;
  const Tiled& p = block.p;
  TileControl& control = block.control;
  const int rank = kPairing == kAlone ? 0 : cluster_rank(), end = block.end_step();
  const int bytes = Block::kWeightBytes + row_blocks * p.x_box_rows * kTileStepBytes;
  const int claim_step = !kIsGemm && p.counter ? greater(end - kClaimAhead, 0) : -1;
  const u64 weight_policy = cache_policy(tile.shared || !p.read_once), row_policy = cache_policy(true);
  if (block.has_one_row_tile()) wait_for_previous_kernel();
#pragma unroll 1
  for (int step = block.first_step(); step < end; ++step, stages.advance(p.stages)) {
    if (!kIsGemm && kPairing == kAlone) arrive_at(step == claim_step, shared_address(&control.wants_tile));
    Barrier& full = control.full[stages.index];
    const u32 stage = shared_address(block.stage(stages.index));
    wait(control.empty[stages.index], stages.phase ^ 1);
    arrive_and_expect(full, bytes);
#pragma unroll
    for (int i = 0; i < 2 * Block::kWidth / kBoxRows; i += kWeightShares) {
      const int row = (i + rank % kWeightShares) * kBoxRows;
      load_box<kWeightShares>(stage + row * kWeightStepBytes, p.maps[kMapOfW], weight_box(block, tile, step, row), full, weight_policy);
    }
#pragma unroll
    for (int i = 0; i < kRowBoxes; ++i) {
      const int row = (i * kRowShares + rank % kRowShares) * kTileBlockRows;
      load_box<kRowShares>(stage + Block::kWeightBytes + row * kTileStepBytes, p.maps[kMapOfX],
                           {step * kTileStepBytes, tile.first_row + row, tile.batch}, full, row_policy);
    }
  }
}

template <Pairing kPairing, class Block> ITFS_DEVICE void load_tile(const Block& block, const Tile& tile, Ring& stages) {
  const int blocks = Block::kGathers ? 0 : ceil_div(u32(tile.rows), kTileBlockRows);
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

template <class Block> ITFS_DEVICE void drive_copy_engine(const Block& block) {
  if (block.has_one_row_tile()) prefetch_weights(block);
  for (Ring slots, stages;; slots.advance(kTileSlots)) {
    const Tile tile = wait_for_tile(block, slots);
    if (tile.group < 0) return;
    arrive(block.control.freed[slots.index]);
    if (block.p.pairing == kAlone) {
      load_tile<kAlone>(block, tile, stages);
    } else if (Block::kGathers || block.p.pairing == kShareWeights) {
      load_tile<kShareWeights>(block, tile, stages);
    } else {
      load_tile<kShareRows>(block, tile, stages);
    }
  }
}

// Eight threads fetch 128 bytes of a row, and swizzle them as the copy engine would.
template <class Block> ITFS_DEVICE void gather_step(const Block& block, const Slot& slot, int rows, int step, int stage) {
  const Input& x = block.p.mm.x;
  const int thread = thread_index() % kCopyThreads, unit = thread % 8, byte = step * kTileStepBytes + unit * 16;
  u8* const start = block.stage(stage) + Block::kWeightBytes;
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

// One warp's copies of a tile's scales.
class ScaleCopier {
  static constexpr int kRows = kTileMaxBlocks * kTileBlockRows / kLanes;

 public:
  template <class Block> ITFS_DEVICE ScaleCopier(const Block& block, const Tile& tile, const Slot& slot) : mm_(block.p.mm) {
    const int lane = lane_index(), weights = lane / 4 * Block::kWidth + lane % 4 * 32;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i * kLanes + lane;
      const int source = Block::kGathers ? slot.sources[row] : tile.first_row + row;
      x_index_[i] = row < tile.rows ? scale_index(mm_.x.scales, tile.batch, source, 0) : -1;
    }
    const bool has_weights = mm_.block_scales.values.data && lane < 8 && block.column_of(tile, weights) < block.n();
    w_index_ = has_weights ? scale_index(mm_.block_scales, tile.group, block.weight_row(tile, weights), 0) : -1;
  }

  ITFS_DEVICE void copy(int step, StageScales& to) const {
    const int lane = lane_index();
    const float* x = static_cast<const float*>(mm_.x.scales.values.data) + step * mm_.x.scales.column_stride;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (x_index_[i] >= 0) copy_float(to.x + i * kLanes + lane, x + x_index_[i]);
    }
    if (w_index_ < 0) return;
    const Array& w = mm_.block_scales.values;
    const int index = w_index_ + step * mm_.block_scales.column_stride;
    if (kIsGemm || w.dtype == kFp32) {
      copy_float(&to.w[lane / 4][lane % 4], static_cast<const float*>(w.data) + index);
    } else {
      to.w[lane / 4][lane % 4] = load_float(w, index);
      __threadfence_block();
    }
  }

 private:
  const Matmul& mm_;
  int x_index_[kRows], w_index_;  // -1: nothing to copy
};

// Both warps gather in every step, and they take turns with the scales: `turn` is 0 when this warp is next.
template <class Block> ITFS_DEVICE void copy_by_threads(const Block& block, int turn) {
  TileControl& control = block.control;
  const int first = block.first_step(), end = block.end_step();
  for (Ring slots, stages;; slots.advance(kTileSlots)) {
    const Tile tile = wait_for_tile(block, slots);
    if (tile.group < 0) break;
    const Slot& slot = control.slots[slots.index];
    const ScaleCopier scales(block, tile, slot);
    if (block.has_one_row_tile()) wait_for_previous_kernel();
#pragma unroll 1
    for (int step = first; step < end; ++step, stages.advance(block.p.stages)) {
      const bool has_turn = kQuantized && (turn ^= 1);
      if (!Block::kGathers && !has_turn) continue;
      wait(control.empty[stages.index], stages.phase ^ 1);
      if (has_turn) scales.copy(step, control.scales[stages.index]);
      if constexpr (Block::kGathers) gather_step(block, slot, tile.rows, step, stages.index);
      arrive_after_copies(control.full[stages.index]);
    }
    __syncwarp();
    if (lane_index() == 0) arrive(control.freed[slots.index]);
  }
  wait_for_copies();
}

}  // namespace itfs
