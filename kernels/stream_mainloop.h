// The weight-streaming mainloop: weights go from memory straight to registers and sit on the wide
// side of the tensor core, and a few rows of activations wait in shared memory.
//
// A dot product allows any order of K that both operands share, so a lane takes adjacent bytes
// (a piece) and the weights need no shuffling.
#pragma once
#include "input.h"
#include "rows.h"

namespace itfs {

constexpr int kStreamThreads = kStreamWarps * kLanes;
constexpr int kStreamRows = 32;  // of activations, at a time
constexpr int kStep = kScaleBlock;
constexpr int kStepBytes = kStep * bits_of(kWeights) / 8;
constexpr int kStagedSteps = 128;  // over all rows

// A stretch of K of some rows of activations.
struct StagedRows {
  static constexpr int kPad = 4;  // puts adjacent rows in different banks
  Unit units[kStagedSteps * kBlockUnits + kStreamRows * kPad];
  float scales[kStagedSteps + kStreamRows];  // [step][row]
};

// One warp's share of a matmul: two tiles of 16 weight rows, and every (1 << split_shift)th batch of K.
struct WarpWork {
  int group;
  int first_rows[2];
  int row_counts[2];  // 0: the tile is idle
  int part;           // which batch is its first
};

// kFine: scale blocks narrower than a step, so that one piece of each lane must stay within 32 of K.
template <int kTokenTiles, bool kFine> class StreamLoop {
  static constexpr int kPieceUnits = kFine ? 1 : 16 / bits_of(kWeights);
  static constexpr int kUnitWords = bits_of(kWeights) / 4;
  static constexpr int kPieceWords = kPieceUnits * kUnitWords;
  static constexpr int kPieces = 4 / kPieceUnits;  // of a lane, in a step
  static constexpr int kScales = kFine ? 4 : 1;    // of a tile, in a step
  // As many loads in flight as the registers allow beside the sums.
  static constexpr int kBatchBytes = kTokenTiles * kMmaTokens > 16 ? 128 : 256;
  static constexpr int kBatchSteps = kFine ? 1 : greater(kBatchBytes / kStepBytes, 1);
  static constexpr int kBatch = kBatchSteps * kStep;

 public:
  float sums[2][kTokenTiles][4] = {};

  ITFS_DEVICE StreamLoop(const Stream& p, const WarpWork& work) : p_(p), work_(work), k_(work.part * kBatch) {
    const Matmul& mm = p.mm;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const int row = work.first_rows[tile] + lesser(mma_line(lane_index()) + 8 * r, work.row_counts[tile] - 1);
        rows_[tile][r] = mm.w + work.group * mm.w_group_stride + (is_prepared() ? prepared_row(row) : row) * mm.w_stride +
                         mma_quarter(lane_index()) * kPieceWords * 4;
      }
    }
    load_batch();
  }

  // `source(i)` is the row of x that is this block's row i.
  template <class Source> ITFS_DEVICE void run(StagedRows& staged, int rows, Source source) {
    const int steps = lesser(kStagedSteps / rows / kBatchSteps, ceil_div(p_.mm.k, kBatch)) * kBatchSteps;
    for (int first = 0; first < p_.mm.k; first += steps * kStep) {
      if (first) sync_block();
      stage(staged, rows, source, first, steps);
      sync_block();
      while (k_ < lesser(first + steps * kStep, p_.mm.k)) {
        multiply_batch(staged, rows, steps, (k_ - first) / kStep);
        k_ += kBatch << p_.split_shift;
        load_batch();
      }
    }
  }

 private:
  ITFS_DEVICE bool is_prepared() const { return kIsGemm && p_.mm.prepared; }
  static ITFS_DEVICE int pitch_of(int steps) { return steps * kBlockUnits + StagedRows::kPad; }

  ITFS_DEVICE void load_batch() {
    const Matmul& mm = p_.mm;
    const i64 step_stride = is_prepared() ? mm.n * i64(kStepBytes) : kStepBytes;
    const i64 offset = k_ / kStep * step_stride;
    const int left = mm.k - k_;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const int lane_left = work_.row_counts[tile] ? left - mma_quarter(lane_index()) * kPieceUnits * 8 : 0;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
        for (int i = 0; i < kBatchSteps * kPieces; ++i) {
          u32* words = &words_[tile][r][i * kPieceWords];
#pragma unroll
          for (int word = 0; word < kPieceWords; ++word) words[word] = 0;
          if (i * kPieceUnits * 32 < lane_left) {
            load_streaming<kPieceWords>(words, rows_[tile][r] + offset + i / kPieces * step_stride +
                                                   i % kPieces * kPieceWords * 16);
          }
        }
      }
    }
    if constexpr (kQuantized) {
#pragma unroll
      for (int i = 0; i < 2 * kBatchSteps * kScales; ++i) {
        const int tile = i % 2, column = i / 2 * kStep / kScales;
        scale_bits_[i] = 0;
        if (mm.block_scales.values.data && work_.row_counts[tile] && column < left) {
          scale_bits_[i] = load_bits(mm.block_scales.values,
                                     scale_index(mm.block_scales, work_.group, work_.first_rows[tile], k_ + column));
        }
      }
    }
  }

  template <class Source> ITFS_DEVICE void stage(StagedRows& staged, int rows, Source source, int first, int steps) {
    constexpr int kAtOnce = 2, kStepsAtOnce = kStreamThreads / kBlockUnits;
    const Matmul& mm = p_.mm;
    const int unit = thread_index() % kBlockUnits;
    // Unit u of quarter q goes to 4u + q, whatever the size of a piece.
    const int piece = unit / kPieceUnits;
    const int place = (piece / 4 * kPieceUnits + unit % kPieceUnits) * 4 + piece % 4;
    const int count = rows * lesser(steps, round_up(mm.k - first, kBatch) / kStep);
    const int row_divider = 65536 / rows + 1;  // exact for these small numbers
    for (int base = 0; base < count; base += kAtOnce * kStepsAtOnce) {
      ScaledUnit raw[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = base + i * kStepsAtOnce + thread_index() / kBlockUnits;
        const int step = index * row_divider >> 16, column = first + step * kStep + unit * 8;
        raw[i] = {};
        if (index < count && column < mm.k) raw[i] = fetch_unit(mm.x, work_.group, source(index - step * rows), column);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = base + i * kStepsAtOnce + thread_index() / kBlockUnits;
        if (!ballot(index < count)) break;
        const int step = index * row_divider >> 16, column = lesser(first + step * kStep + unit * 8, mm.k - 8);
        const ScaledUnit wide = widen_unit(mm.x, raw[i], work_.group * i64(mm.k) + column);
        if (index < count) {
          staged.units[(index - step * rows) * pitch_of(steps) + step * kBlockUnits + place] = wide.unit;
          if (kQuantized && unit == 0) staged.scales[index] = wide.scale;
        }
      }
    }
  }

  ITFS_DEVICE void multiply_batch(const StagedRows& staged, int rows, int steps, int first_step) {
    const int lane = lane_index();
    const Unit* x[kTokenTiles];
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const int row = lesser(t * kMmaTokens + mma_line(lane), rows - 1);
      x[t] = staged.units + row * pitch_of(steps) + first_step * kBlockUnits + mma_quarter(lane);
    }
#pragma unroll
    for (int block = 0; block < kBatchSteps * kScales; ++block) {
      constexpr int kUnits = 4 / kScales;
      if constexpr (kQuantized) {
        float parts[2][kTokenTiles][4] = {};
        multiply_units<kUnits>(parts, x, block * kUnits);
        const float* x_scales = staged.scales + (first_step + block / kScales) * rows;
#pragma unroll
        for (int i = 0; i < 2 * kTokenTiles * 4; ++i) {
          const int tile = i % 2, t = i / 8, j = i / 2 % 4;
          const float scale = decode_or(1, p_.mm.block_scales.values, scale_bits_[2 * block + tile]);
          sums[tile][t][j] += parts[tile][t][j] * (scale * x_scales[t * kMmaTokens + mma_sum_token(lane, j)]);
        }
      } else {
        multiply_units<kUnits>(sums, x, block * kUnits);
      }
    }
  }

  template <int kUnits>
  ITFS_DEVICE void multiply_units(float (&into)[2][kTokenTiles][4], const Unit* const* x, int first) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      u32 w[2][2][kLaneRows][2];  // [tile][half of the unit]
#pragma unroll
      for (int row = 0; row < 2 * kLaneRows; ++row) {
        const Unit unit = widen<kWeights>(&words_[row % 2][row / 2][(first + i) * kUnitWords]);
#pragma unroll
        for (int word = 0; word < 4; ++word) w[row % 2][word / 2][row / 2][word % 2] = unit.words[word];
      }
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const Unit unit = x[t][(first + i) * 4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          mma<kWide>(into[j % 2][t], w[j % 2][j / 2], unit.words[j / 2 * 2], unit.words[j / 2 * 2 + 1]);
        }
      }
    }
  }

  const Stream& p_;
  const WarpWork& work_;
  int k_;  // where the batch in `words_` starts
  const u8* rows_[2][kLaneRows];
  u32 words_[2][kLaneRows][kBatchSteps * 4 * kUnitWords];
  u32 scale_bits_[2 * kBatchSteps * kScales];
};

}  // namespace itfs
