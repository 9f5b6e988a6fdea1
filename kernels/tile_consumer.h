// The tile kernel's mainloop. Each of two warpgroups multiplies half of a tile: see seat_of().
#pragma once
#include "tile_epilogue.h"
#include "wgmma.h"

namespace itfs {

// Sixteen int4 values as e4m3. A nibble picks its byte from one table of each sign.
ITFS_DEVICE Unit int4_to_fp8(const u32* words) {
  Unit unit;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 word = words[i / 2], shift = i % 2 * 16;
    const u32 positive = permute(0x44403800, 0x4e4c4a48, word >> shift);
    const u32 negative = permute(0xcaccced0, 0xb8c0c4c8, (word ^ 0x88888888) >> shift);
    const u32 is_negative = permute(word << 4, word, i % 2 ? 0xfbea : 0xd9c8);
    unit.words[i] = positive | (negative & is_negative);
  }
  return unit;
}

// Tells down which rows of up a warp has stored. Telling is slow, so it waits for the last tile of a kind.
class RowTally {
 public:
  // Called as a tile starts. A block's groups never fall.
  ITFS_DEVICE void count(const Tiled& p, int group, int rows) {
    if (group >= p.early_groups && rows_ > 0) tell(p);
    rows_ += group < p.early_groups ? rows : -rows;
  }

  ITFS_DEVICE void tell(const Tiled& p) {
    if (rows_) add_after_stores(p.rows_done + (rows_ < 0), rows_ < 0 ? -rows_ : rows_);
    rows_ = 0;
  }

 private:
  int rows_ = 0;  // not yet told; negated for the later groups, which saves a register
};

template <class Block> class TileConsumer {
  static constexpr int kWidth = Block::kOwnWidth, kSums = kWidth / 2;
  // Of the weights, in a step. Those of a GEMM hold for 128 rows.
  static constexpr int kScales = kIsGemm && kWidth == kScaleBlock ? 1 : kWidth / kScaleRows;
  static constexpr int kMostBlocks = Block::kOwnBlocks;
  using Sums = float[kMostBlocks][kSums];

 public:
  ITFS_DEVICE TileConsumer(const Block& block, int warp)
      : block_(block), control_(block.control), warp_(warp) {
    // Paired blocks fill each other's stages, so a lane for each tells it when a stage is free.
    const bool paired = block.pairing() != kAlone;
    releases_ = read_lane(lane_index() <= paired, lane_index());
    empty_ = address_in_block(paired ? lane_index() % 2 : cluster_rank(), control_.empty);
  }

  ITFS_DEVICE void run(RowTally& tally) {
    TileEpilogue<Block> epilogue(block_, warp_);
    for (Ring slots;; slots.advance(kTileSlots)) {
      wait(control_.placed[slots.index], slots.phase);
      const Slot& slot = control_.slots[slots.index];
      const Tile tile = uniform_tile(slot);
      if (tile.group < 0) break;
      if (Block::kIsUp) tally.count(block_.p, tile.group, tile.rows);
      seat_ = block_.seat_of(tile, warp_ / 4);
      const int blocks = seat_.blocks, first_row = seat_.first_block * kTileBlockRows + warp_ % 4 * 16;
      if (block_.has_scale_table()) wait(control_.filled[slots.index], slots.phase);
      if (kQuantized) find_scales(slot, tile, first_row);

      Sums sums = {};
      if (kMostBlocks > 2 && blocks == 3) {
        multiply<kMostBlocks>(sums);
      } else if (kMostBlocks > 1 && blocks == 2) {
        multiply<lesser(2, int(kMostBlocks))>(sums);
      } else if (blocks == 1) {
        multiply<1>(sums);
      } else {
        skip_steps();
      }

      const int own_blocks = greater(lesser(ceil_div(tile.rows - first_row, kTileBlockRows), blocks), 0);
      if (block_.split() > 1 && !sum_across_cluster(sums, own_blocks)) break;
      wait(control_.filled[slots.index], slots.phase);
      epilogue.finish(slot, seat_, own_blocks, sums);
      sync_warp();
      if (lane_index() == 0) arrive(control_.freed[slots.index]);
    }
    epilogue.drain();
  }

 private:
  // For a seat with no rows.
  ITFS_DEVICE void skip_steps() {
#pragma unroll 1
    for (int left = steps_; left > 0; --left, next_stage()) {
      wait(control_.full[stages_.index], stages_.phase);
      sync_warp();
      release(stages_.index);
    }
  }

  template <int kBlocks> ITFS_DEVICE void multiply(Sums& sums) {
    if constexpr (kQuantized && !kWidensWeights && kWidth < 128) {
      multiply_8_bit_by_twos<kBlocks>(sums);
    } else if constexpr (kWeights == kInt8 && Block::kIsUp) {
      const int doubles = block_.p.sums_two_steps ? steps_ / 2 : 0;
      multiply_int8_by_two_steps<kBlocks>(sums, doubles);
      multiply_8_bit<kBlocks, 1>(sums, steps_ - 2 * doubles);
    } else if constexpr (kQuantized && !kWidensWeights && kBlocks == kMostBlocks) {
      // Apart, the first step needs no zeros to add to.
      multiply_8_bit<kBlocks, 1>(sums, 1);
      multiply_8_bit<kBlocks, kWeights == kInt8 ? 1 : 4>(sums, steps_ - 1);  // unrolled, int8 spills
    } else if constexpr (kQuantized) {
      multiply_8_bit<kBlocks, 1>(sums, steps_);
    } else {
      multiply_16_bit<kBlocks>(sums);
    }
  }

  // The other warpgroup keeps the tensor core busy meanwhile, and a stage that is freed at once is
  // worth more than a queue of multiplies.
  template <int kBlocks> ITFS_DEVICE void multiply_16_bit(Sums& sums) {
    bool is_full = false;
    const auto step = [&](bool add) {
      const int stage = stages_.index;
      if (!is_full) wait(control_.full[stage], stages_.phase);
      begin_multiplies();
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) start_step(sums[b], b, add, stage_);
      commit_multiplies();
      is_full = next_stage_is_full();
      wait_for_multiplies<0>();
      release(stage);
    };
    step(false);
#pragma unroll 1
    for (int left = steps_ - 1; left > 0; --left) step(true);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) pin(sums[b]);
  }

  // The FP8 tensor core keeps only some 14 bits as it adds, so each step starts afresh, and is scaled
  // and added in FP32. Meanwhile the other warpgroup has the tensor core, so all else that a step
  // needs is done while its own multiplies run.
  template <int kBlocks, int kUnrolled> ITFS_DEVICE void multiply_8_bit(Sums& sums, int steps) {
    typename PartOf<kOperand>::Type parts[kSums];
    bool is_full = false;
    if (kWidensWeights) widen_next(stages_);
#pragma unroll(kUnrolled)
    for (int left = steps; left > 0; --left) {
      const int stage = stages_.index;
      if constexpr (kWidensWeights) {
        take_widened();
      } else if (!is_full) {
        wait(control_.full[stage], stages_.phase);
      }
      Factors factors;
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        begin_multiplies();
        start_step(parts, b, false, stage_);
        commit_multiplies();
        if (b == 0) factors = read_factors<kBlocks>(stage);
        if (b == kBlocks - 1) is_full = next_stage_is_full();
        if (kWidensWeights && b == kBlocks - 1 && left > 1) widen_next(stages_);
        wait_for_multiplies<0>();
        if (b == kBlocks - 1) release(stage);
        promote(sums[b], parts, factors, b);
      }
    }
  }

  // Integer sums lose nothing, and converting them takes longer than the other warpgroup's multiplies.
  template <int kBlocks> ITFS_DEVICE void multiply_int8_by_two_steps(Sums& sums, int doubles) {
    int parts[kSums];
#pragma unroll 1
    for (; doubles > 0; --doubles) {
      int stages[2];
      u32 addresses[2];
      Factors factors;
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (b == 0) {
            wait(control_.full[stages_.index], stages_.phase);
            stages[i] = stages_.index, addresses[i] = stage_;
            next_stage();
          }
          begin_multiplies();
          start_step(parts, b, i > 0, addresses[i]);
          commit_multiplies();
        }
        if (b == 0) factors = read_factors<kBlocks>(stages[0]);
        wait_for_multiplies<1>();
        if (b == kBlocks - 1) release(stages[0]);
        wait_for_multiplies<0>();
        if (b == kBlocks - 1) release(stages[1]);
        promote(sums[b], parts, factors, b);
      }
    }
  }

  // Narrower tiles have the registers to start two multiplies at once: of two blocks, or of two steps.
  template <int kBlocks> ITFS_DEVICE void multiply_8_bit_by_twos(Sums& sums) {
    typename PartOf<kOperand>::Type parts[2][kSums];
    bool is_full = false;
    for (int left = steps_ * kBlocks / 2; left > 0; --left) {
      int stages[2];
      Factors factors[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int b = i % kBlocks;
        stages[i] = stages_.index;
        if (b == 0 && !is_full) wait(control_.full[stages[i]], stages_.phase);
        begin_multiplies();
        start_step(parts[i], b, false, stage_);
        commit_multiplies();
        factors[i] = b == 0 ? read_factors<kBlocks>(stages[i]) : factors[0];
        if (b == kBlocks - 1) is_full = next_stage_is_full();
      }
      wait_for_multiplies<1>();
      if (kBlocks == 1) release(stages[0]);
      promote(sums[0], parts[0], factors[0], 0);
      wait_for_multiplies<0>();
      release(stages[1]);
      promote(sums[kBlocks - 1], parts[1], factors[1], kBlocks - 1);
    }
    if (kBlocks == 1) multiply_8_bit<1, 1>(sums, steps_ % 2);
  }

  // Widens this warpgroup's int4 weights of a stage, into the buffer that is not being multiplied.
  ITFS_DEVICE void widen_next(const Ring& stage) const {
    const int thread = u32(thread_index()) % 128, row = thread / 4;
    const int first = 2 * (thread % 4 ^ row / 2 % 4);  // undoes the swizzle of 64-byte rows
    const Unit* from =
        reinterpret_cast<const Unit*>(block_.stage(stage.index)) + seat_.share * kWidth * 4 + thread;
    Unit* to = reinterpret_cast<Unit*>(block_.widened(warp_ / 4, widened_ ^ 1)) + row * 8;
    wait(control_.full[stage.index], stage.phase);
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      const Unit packed = from[i * 128];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        to[i * 256 + ((first + half) ^ row % 8)] = int4_to_fp8(packed.words + 2 * half);
    }
  }

  ITFS_DEVICE void take_widened() {
    publish_shared_writes();
    sync_warps(5 + warp_ / 4, 4);
    widened_ ^= 1;
  }

  struct alignas(kScales == 2 ? 8 : 4) WeightScales {
    float values[kScales];
  };

  struct Factors {
    WeightScales w;
    float x[2 * kMostBlocks];  // for this lane's two rows of each block
  };

  ITFS_DEVICE void find_scales(const Slot& slot, const Tile& tile, int first_row) {
    table_row_ = slot.block_scales[0];
    x_place_ = first_row + block_.scale_skew(tile.first_row) + lane_row_;
  }

  // Called once for each step, in order.
  template <int kBlocks> ITFS_DEVICE Factors read_factors(int stage) {
    const StageScales& scales = control_.scales[stage];
    const float* w = block_.has_scale_table() ? table_row_ : scales.w;
    table_row_ += 4;
    Factors factors = {*reinterpret_cast<const WeightScales*>(w + seat_.share * (kWidth / kScaleRows))};
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i)
      factors.x[i] = scales.x[x_place_ + i / 2 * kTileBlockRows + i % 2 * 8];
    return factors;
  }

  template <class Part>
  static ITFS_DEVICE void promote(float (&sums)[kSums], Part (&parts)[kSums], const Factors& factors,
                                  int row_block) {
    pin(parts);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      sums[i] +=
          float(parts[i]) * (factors.w.values[i * kScales / kSums] * factors.x[2 * row_block + i / 2 % 2]);
    }
    pin(sums);
  }

  ITFS_DEVICE bool next_stage_is_full() {
    next_stage();
    return has_passed(control_.full[stages_.index], stages_.phase);
  }

  ITFS_DEVICE void next_stage() {
    stages_.advance(block_.p.stages);
    stage_ = stages_.index ? stage_ + stage_bytes(Block::kWidth, block_.p.blocks) / 16 : first_stage_;
  }

  template <class Sum>
  ITFS_DEVICE void start_step(Sum (&sums)[kSums], int row_block, bool add, u32 stage) const {
    const u32 w = kWidensWeights ? operand_address(block_.widened(warp_ / 4, widened_))
                                 : stage + seat_.share * (kWidth * kTileStepBytes / 16);
    const u32 x = stage + Block::kWeightBytes / 16 + (seat_.first_block + row_block) * (kTileBlockBytes / 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma<kOperand, kWidth>(sums, describe_operand(x + 2 * i), describe_operand(w + 2 * i), add || i > 0);
    }
  }

  ITFS_DEVICE void release(int stage) const { arrive_at(releases_, empty_ + stage * sizeof(Barrier)); }

  // Each warp's rows are summed by one block of the cluster, in a fixed order. True in that block.
  ITFS_DEVICE bool sum_across_cluster(Sums& sums, int blocks) const {
    const int split = block_.split(), owner = warp_ % split, rank = cluster_rank();
    const int pitch = partial_bytes(Block::kWidth, block_.p.blocks) / sizeof(Unit);
    const Unit* inbox =
        reinterpret_cast<const Unit*>(block_.inbox()) + warp_ / split * (split - 1) * pitch + lane_index();
    Barrier& summed = control_.summed[warp_];
    wait_for_cluster();
    if (rank != owner) {
      inbox += (rank - (rank > owner)) * pitch;
#pragma unroll
      for (int i = 0; i < kMostBlocks * kSums; i += 4) {
        if (i / kSums < blocks) send(owner, inbox + i / 4 * kLanes, &sums[i / kSums][i % kSums], summed);
      }
      return false;
    }
    if (lane_index() == 0) arrive_and_expect(summed, (split - 1) * partial_bytes(Block::kWidth, blocks));
    wait(summed, 0);
    for (int other = 1; other < split; ++other, inbox += pitch) {
#pragma unroll
      for (int i = 0; i < kMostBlocks * kSums; i += 4) {
        if (i / kSums >= blocks) break;
        const Unit part = inbox[i / 4 * kLanes];
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i / kSums][i % kSums + j] += as_float(part.words[j ^ 1]);
      }
    }
    return true;
  }

  const Block& block_;
  TileControl& control_;
  const int warp_;
  const int steps_ = block_.end_step() - block_.first_step();
  // Through a shuffle, or the compiler would derive it afresh in every step.
  const int lane_row_ = read_lane(lane_index() / 4, lane_index());
  const u32 first_stage_ = operand_address(block_.stage(0));
  u32 stage_ = first_stage_;
  Ring stages_;
  Seat seat_;
  const float* table_row_;
  int x_place_;
  int widened_ = 0;  // the buffer of widened weights that is being multiplied
  bool releases_;
  u32 empty_;
};

}  // namespace itfs
