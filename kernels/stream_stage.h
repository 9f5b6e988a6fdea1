// Keeps a stretch of K of a few rows of activations in shared memory, ready for the tensor core.
#pragma once
#include "input.h"

namespace itfs {

constexpr int kStreamThreads = kStreamWarps * kLanes;
constexpr int kStreamMaxRows = 32;  // of activations, at a time
constexpr int kStep = kScaleBlock;
constexpr int kStagedSteps = 128;  // over all rows

struct StagedRows {
  static constexpr int kPad = 4;  // puts adjacent rows in different banks
  Unit units[kStagedSteps * kBlockUnits + kStreamMaxRows * kPad];
  float scales[kStagedSteps + kStreamMaxRows];  // [step][row]
};

// How the rows share that memory: the fewer they are, the more of K fits.
struct Staging {
  int rows, steps;
  int divider;  // i * divider >> 16 is i / rows, for these small numbers

  ITFS_DEVICE Staging(int row_count, int batch_steps)
      : rows(row_count), divider(int(65536 * fast_reciprocal(row_count)) + 1) {
    steps = (kStagedSteps * divider >> 16) & -batch_steps;
  }

  ITFS_DEVICE int pitch() const { return steps * kBlockUnits + StagedRows::kPad; }
};

// Stages `steps` steps from column `first`; columns past k become zeros. `source(i)` is the row of x
// that is staged row i. Unit u of the lanes of quarter q goes to 4u + q, whatever the size of a piece.
template <int kPieceUnits, class Source>
ITFS_DEVICE void stage_rows(StagedRows& staged, const Staging& staging, const Input& x, int group, int k, int first,
                            int steps, Source source) {
  constexpr int kAtOnce = 4, kStride = kStreamThreads / kBlockUnits;
  const int unit = u32(thread_index()) % kBlockUnits, own = u32(thread_index()) / kBlockUnits;
  const int piece = unit / kPieceUnits, count = staging.rows * steps;
  Unit* const start = staged.units + (piece / 4 * kPieceUnits + unit % kPieceUnits) * 4 + piece % 4;
  const auto step_of = [&](int index) { return index * staging.divider >> 16; };
  const auto row_of = [&](int index) { return index - step_of(index) * staging.rows; };
  const auto column_of = [&](int index) { return first + step_of(index) * kStep + unit * 8; };
  const auto put = [&](int index, const ScaledUnit& value) {
    if (index >= count) return;
    start[row_of(index) * staging.pitch() + step_of(index) * kBlockUnits] = value.unit;
    if (kQuantized && unit == 0) staged.scales[index] = value.scale;
  };

#pragma unroll 1
  for (int base = own; base < count; base += kAtOnce * kStride) {
    ScaledUnit raw[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = base + i * kStride;
      if (index < count && column_of(index) < k) raw[i] = fetch_unit(x, group, source(row_of(index)), column_of(index));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) put(base + i * kStride, kIsGemm ? widen_unit(x, raw[i], 0) : raw[i]);
  }

  // Converting in a pass of its own keeps many loads in flight above, and the code small here.
  if (kIsGemm || (!kQuantized && !x.smooth.data)) return;
#pragma unroll 1
  for (int index = own; ballot(index < count); index += kStride) {
    ScaledUnit raw = {};
    if (index < count) raw.unit = start[row_of(index) * staging.pitch() + step_of(index) * kBlockUnits];
    if (index < count && kQuantized && unit == 0) raw.scale = staged.scales[index];
    put(index, widen_unit(x, raw, group * k + lesser(column_of(index), k - 8)));
  }
}

}  // namespace itfs
