// Keeps a stretch of K of a few rows of activations in shared memory, ready for the tensor core.
#pragma once
#include "input.h"

namespace itfs {

constexpr int kStreamThreads = kStreamWarps * kLanes;
constexpr int kStreamMaxRows = 32;  // of activations: 24, rounded up to AMD's tiles of 16
constexpr int kStep = kScaleBlock;

#ifdef ITFS_HOPPER
constexpr bool kOnHopper = true;
#else
constexpr bool kOnHopper = false;
#endif

template <int kRows> struct StagedRows {
  static constexpr int kSteps = stages_more(kOnHopper, kRows) ? 256 : 128;  // over all rows
  Unit units[kSteps * kBlockUnits];
  float scales[kSteps + kStreamMaxRows];  // [step][row]
};

// Fills that memory, a chunk of K at a time: the fewer the rows, the longer the chunk.
template <class Staged, int kPieceUnits, int kBatchSteps, int kAtOnce> class Staging {
  static constexpr int kStride = kStreamThreads / kBlockUnits;

 public:
  ITFS_DEVICE Staging(Staged& staged, int rows, int k, int split_shift)
      : staged_(staged),
        rows_(rows),
        k_(k),
        round_(kBatchSteps << split_shift),
        divider_(rows == 1 ? 65536 : int(65536 * fast_reciprocal(rows)) + 1) {}

  ITFS_DEVICE int rows() const { return rows_; }
  ITFS_DEVICE int first() const { return first_; }
  ITFS_DEVICE int end() const { return first_ + steps() * kStep; }
  ITFS_DEVICE void next_chunk() { first_ += capacity() * kStep; }
  // Where a lane's units of a row start, from `step` on.
  ITFS_DEVICE u32 cursor(int row, int step, int quarter) const {
    return (row * pitch() + step * kBlockUnits + swizzled(row, quarter * kPieceUnits)) * sizeof(Unit);
  }
  ITFS_DEVICE Unit read(u32 cursor, int index) const {
    const u32 unit = index / kPieceUnits * 4 * kPieceUnits + index % kPieceUnits;
    const u32 offset = (cursor ^ unit % 8 * sizeof(Unit)) + unit / 8 * 8 * sizeof(Unit);
    return *reinterpret_cast<const Unit*>(reinterpret_cast<const u8*>(staged_.units) + offset);
  }
  ITFS_DEVICE const float* scales(int step) const { return staged_.scales + step * rows_; }

  // `source(i)` is the row of x that is staged row i. Columns past k become zeros.
  template <class Source> ITFS_DEVICE void copy(const Input& x, int group, Source source) {
#pragma unroll 1
    for (int base = own_index(); base < count(); base += kAtOnce * kStride) {
      ScaledUnit raw[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = base + i * kStride;
        if (index < count() && column_of(index) < k_)
          raw[i] = fetch_unit(x, group, source(row_of(index)), column_of(index));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) put(base + i * kStride, kIsGemm ? widen_unit(x, raw[i], 0) : raw[i]);
    }
  }

  // Like copy(), for rows that need no conversion: a warp takes whole rows, all in flight at once.
  template <class Source> ITFS_DEVICE void copy_ready(const Input& x, bool with_scales, Source source) {
    const int lane = lane_index(), units = steps() * kBlockUnits;
#pragma unroll 1
    for (int row = u32(thread_index()) / kLanes; row < rows_; row += kStreamWarps) {
      const int from = source(row);
      const Unit* start = reinterpret_cast<const Unit*>(x.data + from * x.stride) + first_ / 8;
      Unit* to = staged_.units + row * pitch() + swizzled(row, own_unit()) - own_unit();
#pragma unroll 2
      for (int unit = lane; unit < units; unit += kLanes)
        copy_16_bytes(to + unit, start + unit, unit * 8 < k_ - first_);
#pragma unroll 1
      for (int step = lane; with_scales && step < steps(); step += kLanes) {
        const int index = scale_index(x.scales, 0, from, lesser(first_ + step * kStep, k_ - 1));
        copy_float(staged_.scales + step * rows_ + row,
                   static_cast<const float*>(x.scales.values.data) + index);
      }
    }
  }

  // A pass of its own, so that it can run while weights are on their way.
  ITFS_DEVICE void convert(const Input& x, int group) {
    if (!kQuantized && !x.smooth.data) return;
#pragma unroll 1
    for (int index = own_index(); ballot(index < count()); index += kStride) {
      ScaledUnit raw = {};
      if (index < count()) raw.unit = place_of(index);
      if (index < count() && kQuantized && own_unit() == 0) raw.scale = staged_.scales[index];
      put(index, widen_unit(x, raw, group * k_ + lesser(column_of(index), k_ - 8)));
    }
  }

 private:
  // An index is step * rows + row, and 16 adjacent threads share one.
  static ITFS_DEVICE int own_index() { return u32(thread_index()) / kBlockUnits; }
  static ITFS_DEVICE int own_unit() { return u32(thread_index()) % kBlockUnits; }
  ITFS_DEVICE int step_of(int index) const { return rows_ == 1 ? index : index * divider_ >> 16; }
  ITFS_DEVICE int row_of(int index) const { return index - step_of(index) * rows_; }
  ITFS_DEVICE int column_of(int index) const { return first_ + step_of(index) * kStep + own_unit() * 8; }

  // Whole rounds where one fits, so that no warp sits out the end of a chunk.
  ITFS_DEVICE int capacity() const {
    const int most = step_of(Staged::kSteps);
    return most & -(most < round_ ? kBatchSteps : round_);
  }
  ITFS_DEVICE int steps() const {
    return lesser(capacity(), int(round_up(ceil_div(u32(k_ - first_), kStep), kBatchSteps)));
  }
  ITFS_DEVICE int count() const { return rows_ * steps(); }
  ITFS_DEVICE int pitch() const { return capacity() * kBlockUnits; }

  // Spreads the units that two rows' lanes read at once over the banks. It keeps each within its 128
  // bytes, or an asynchronous copy would fall apart into one for each lane.
  static ITFS_DEVICE int swizzled(int row, int unit) {
    return unit ^ (row & 1) * (kPieceUnits == 1 ? 4 : 1) ^ (kPieceUnits == 4 ? unit >> 3 << 1 : 0);
  }

  ITFS_DEVICE Unit& place_of(int index) const {
    return staged_
        .units[row_of(index) * pitch() + step_of(index) * kBlockUnits + swizzled(row_of(index), own_unit())];
  }

  ITFS_DEVICE void put(int index, const ScaledUnit& value) const {
    if (index >= count()) return;
    place_of(index) = value.unit;
    if (kQuantized && own_unit() == 0) staged_.scales[index] = value.scale;
  }

  Staged& staged_;
  const int rows_, k_;
  const int round_;    // steps, in one batch of each warp
  const int divider_;  // i * divider_ >> 16 is i / rows_, for these small numbers
  int first_ = 0;
};

}  // namespace itfs
