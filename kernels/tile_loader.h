// Fills the tile kernel's stages: one thread drives the copy engine, and two warps copy what it can't.
#pragma once
#include "tile_scheduler.h"

namespace itfs {

constexpr int kCopyThreads = 64;

// The next tile; its group is negative after the last.
template <class Block> ITFS_DEVICE Tile wait_for_tile(const Block& block, const Ring& slots) {
  if (block.has_only_tile() && slots.index == 0) return only_tile(block);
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
  for (int step = first; step < end; ++step)
    prefetch_box(block.p.maps[kMapOfW], weight_box(block, tile, step, row));
}

// A lone thread pays some forty cycles for each branch, so this loop has none but its own.
// kRowBoxes: the copies of x that this block makes in a step.
template <Pairing kPairing, int kRowBoxes, class Block>
ITFS_DEVICE void load_steps(const Block& block, const Tile& tile, int row_blocks, Ring& stages) {
  constexpr int kBoxRows = weight_box_rows(Block::kEnding, Block::kWidth, kPairing), kClaimAhead = 4;
  constexpr int kWeightShares = kPairing == kShareWeights ? 2 : 1,
                kRowShares = kPairing == kShareRows ? 2 : 1;
  const Tiled& p = block.p;
  TileControl& control = block.control;
  const int rank = kPairing == kAlone ? 0 : cluster_rank(), end = block.end_step();
  const int bytes = Block::kWeightBytes + row_blocks * p.x_box_rows * kTileStepBytes;
  const int claim_step = !kIsGemm && p.counter ? greater(end - kClaimAhead, 0) : -1;
  const u64 weight_policy = cache_policy(tile.shared || !p.read_once), row_policy = cache_policy(true);
  if (block.has_only_tile()) wait_for_previous_kernel();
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
      load_box<kWeightShares>(stage + row * kWeightStepBytes, p.maps[kMapOfW],
                              weight_box(block, tile, step, row), full, weight_policy);
    }
#pragma unroll
    for (int i = 0; i < kRowBoxes; ++i) {
      const int row = (i * kRowShares + rank % kRowShares) * kTileBlockRows;
      load_box<kRowShares>(stage + Block::kWeightBytes + row * kTileStepBytes, p.maps[kMapOfX],
                           {step * kTileStepBytes, tile.first_row + row, tile.batch}, full, row_policy);
    }
  }
}

template <Pairing kPairing, class Block>
ITFS_DEVICE void load_tile(const Block& block, const Tile& tile, Ring& stages) {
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
  if (block.has_only_tile()) prefetch_weights(block);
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

// One thread's share of gathering a tile's rows: eight threads fetch 128 bytes of a row, and swizzle
// them as the copy engine would. All but three instructions a copy are done once for the tile.
template <class Block> class RowGatherer {
  static constexpr int kRuns =
      Block::kGathers ? 2 * kTileMaxBlocks : 1;  // of 32 rows, 4 of them this thread's

 public:
  ITFS_DEVICE RowGatherer(const Block& block, const Slot& slot) : block_(block) {
#pragma unroll
    for (int i = 0; Block::kGathers && i < kRuns; ++i)
      sources_[i] = *reinterpret_cast<const Unit*>(slot.sources + 32 * i + row_);
  }

  ITFS_DEVICE void copy(int step, int stage, int rows) const {
    const Input& x = block_.p.mm.x;
    const int byte = step * kTileStepBytes + unit_ * 16,
              least_live = byte < block_.k_bytes() ? 0 : 0x7fffffff;
    const u8* const from = opaque(x.data + byte);
    u8* const start = block_.stage(stage) + Block::kWeightBytes + row_ * kTileStepBytes;
    u32 to[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      to[j] = opaque(shared_address(start) + j * kTileStepBytes + (unit_ ^ (row_ & 4) + j) * 16);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (i > 0 && 32 * i >= rows) break;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const u32 source = sources_[i].words[j];
        copy_16_bytes(to[j] + 32 * i * kTileStepBytes, from + u64(source) * u32(x.stride),
                      int(source) >= least_live);
      }
    }
  }

 private:
  const Block& block_;
  const int unit_ = thread_index() & 7, row_ = (thread_index() & (kCopyThreads - 1)) / 8 * 4;
  Unit sources_[kRuns];
};

// One warp's copies of a tile's scales.
class ScaleCopier {
  static constexpr int kRows = kTileMaxBlocks * kTileBlockRows / kLanes;

 public:
  template <class Block>
  ITFS_DEVICE ScaleCopier(const Block& block, const Tile& tile, const Slot& slot) : mm_(block.p.mm) {
    const int lane = lane_index(), weights = lane / 4 * Block::kOwnWidth + lane % 4 * 32;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i * kLanes + lane;
      const int source = Block::kGathers ? slot.sources[row] : tile.first_row + row;
      x_index_[i] = row < tile.rows ? scale_index(mm_.x.scales, tile.batch, source, 0) : -1;
    }
    // Columns past the last get a scale too: what the stage held before could be another expert's NaN.
    const int row = lesser(block.weight_row(tile, weights), (block.n() << (Block::kEnding == kGated)) - 1);
    w_index_ =
        mm_.block_scales.values.data && lane < 8 ? scale_index(mm_.block_scales, tile.group, row, 0) : -1;
  }

  ITFS_DEVICE void copy(int step, StageScales& to) const {
    const int lane = lane_index();
    const float* x =
        opaque(static_cast<const float*>(mm_.x.scales.values.data) + step * mm_.x.scales.column_stride);
    const u32 x_to = opaque(shared_address(to.x + lane));
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      copy_float_if(x_index_[i] >= 0, x_to + i * kLanes * sizeof(float), x + x_index_[i]);
    const Array& w = mm_.block_scales.values;
    const int index = w_index_ + step * mm_.block_scales.column_stride;
    if (kIsGemm || w.dtype == kFp32) {
      copy_float_if(w_index_ >= 0, shared_address(to.w) + lane * sizeof(float),
                    static_cast<const float*>(w.data) + index);
    } else if (w_index_ >= 0) {
      to.w[lane / 4][lane % 4] = load_float(w, index);
      publish_to_block();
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
    const RowGatherer<Block> rows(block, slot);
    if (block.has_only_tile()) wait_for_previous_kernel();
#pragma unroll 1
    for (int step = first; step < end; ++step, stages.advance(block.p.stages)) {
      const bool has_turn = kQuantized && (turn ^= 1);
      if (!Block::kGathers && !has_turn) continue;
      wait(control.empty[stages.index], stages.phase ^ 1);
      if (has_turn) scales.copy(step, control.scales[stages.index]);
      if constexpr (Block::kGathers) rows.copy(step, stages.index, tile.rows);
      arrive_after_copies(control.full[stages.index]);
    }
    sync_warp();
    if (lane_index() == 0) arrive(control.freed[slots.index]);
  }
  wait_for_copies();
}

}  // namespace itfs
