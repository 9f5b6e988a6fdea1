// Brings a step's scales to its stage, decoded. For each tile: aim(). For each step: start(), and later
// finish().
#pragma once
#include "formats/dequantize.h"
#include "numbers/tile_cursor.h"
#include "staged/layout.h"

namespace itfs {

// The index of the first scale of a row of the warp's panel.
ITFS_DEVICE int first_scale(const Matmul& mm, const Tile& tile, int first_column, u32 thread, u32 place) {
  const PanelRow row = panel_row(mm, place);
  const int column = first_column + thread / kLanes * panel_columns(mm) + row.column;
  return weight_scale_index(mm.block_scales, tile.group, lesser(column, mm.n - 1), row.is_up);
}

constexpr int kNever = 0x7fffffff;

struct NoScales {
  ITFS_DEVICE NoScales(const StagedParams&, u8*, u32) {}
  ITFS_DEVICE void aim(const Tile&, int, u32) {}
  ITFS_DEVICE int refill(int, u32) { return kNever; }
  ITFS_DEVICE void start(u8*, int) {}
  ITFS_DEVICE void finish(u8*, int, u32) {}
};

// A lane loads the scales of the very weights that it multiplies.
template <class Layout> class GroupScales {
  static constexpr int kRows = LaneScales::kRows, kGroups = LaneScales::kGroups;

 public:
  ITFS_DEVICE GroupScales(const StagedParams& p, u8*, u32 stage)
      : mm_(p.mm), place_(stage + thread_index() * sizeof(LaneScales)) {
#pragma unroll
    for (u32& zero_point : zero_points_) zero_point = 8;
  }

  ITFS_DEVICE void aim(const Tile& tile, int first_column, u32 thread) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows_[i] =
          first_scale(mm_, tile, first_column, thread, mma_line(thread % kLanes) + i * (kPanelRows / kRows));
  }

  ITFS_DEVICE int refill(int, u32) { return kNever; }

  ITFS_DEVICE void start(u8*, int k) {
    const Scales& scales = mm_.block_scales;
    const u32 along =
        (lesser(k + quarter_k_, mm_.k - kGroups * 16) >> scales.column_shift) * scales.column_stride;
    const auto load = [&](const auto* values, auto store) {
#pragma unroll
      for (int i = 0; i < kRows * kGroups; ++i)
        store(i / kGroups, i % kGroups, (values + (rows_[i / kGroups] + along))[i % kGroups]);
    };
    const auto to_bits = [&](int row, int group, u32 bits) { bits_[row][group] = bits; };
    if (!kFormat.zero_points) return load(static_cast<const u8*>(scales.values.data), to_bits);
    if (scales.values.dtype == kFp32) {
      load(static_cast<const u32*>(scales.values.data), to_bits);
    } else {
      load(static_cast<const u16*>(scales.values.data), to_bits);
    }
    if (mm_.zero_points) load(mm_.zero_points, [&](int row, int, u32 bits) { zero_points_[row] = bits; });
  }

  ITFS_DEVICE void finish(u8* shared, int, u32 to_next) {
    LaneScales own;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto of = [&](int group) {
        return group_scale<Layout::kOperand>(mm_.block_scales.values.dtype, bits_[i][group], zero_points_[i]);
      };
      own.words[i] =
          pick_bytes<0x5410>(of(0).scale, kFormat.zero_points ? of(0).zero : of(kGroups - 1).scale);
    }
    at<LaneScales>(shared, place_, Layout::kGroupScales) = own;
    place_ += to_next;
  }

 private:
  const Matmul& mm_;
  const int quarter_k_ = mma_quarter(lane_index()) * (Layout::kStepK / 4);
  u32 place_, rows_[kRows] = {}, bits_[kRows][kGroups], zero_points_[kRows];
};

// Each pair of lanes holds a block's scales for the halves of the warp's panel, so that they are loaded only
// once in many steps. A thread also brings the scale of one row of x.
template <class Layout> class BlockScales {
  static constexpr int kBlocks = kLanes / 2, kXRows = Layout::kStrips * kStripRows;

 public:
  ITFS_DEVICE BlockScales(const StagedParams& p, u8* shared, u32 stage) : mm_(p.mm) {
    const u32 thread = thread_index();
    place_ = stage + thread / kLanes * 8 + thread % 2 * 4, x_place_ = stage + thread * 4;
    // These stay if x has no scales.
#pragma unroll 1
    for (int i = 0; thread < kXRows && i < p.stages; ++i)
      at<float>(shared, x_place_, Layout::kXScales + i * p.stage_bytes) = 1;
  }

  ITFS_DEVICE void aim(const Tile& tile, int first_column, u32 thread) {
    row_ = first_scale(mm_, tile, first_column, thread, thread % 2 * 16);
    const int source = mm_.x.scales.values.data ? source_row(mm_, tile, thread) : -1;
    x_row_ = source < 0 ? -1 : scale_index(mm_.x.scales, tile.batch, source, 0);
  }

  // Loads the blocks around k, and returns the last k that they serve.
  ITFS_DEVICE int refill(int k, u32 thread) {
    const Scales& scales = mm_.block_scales;
    const int shift = scales.values.data ? scales.column_shift : kScaleShift,
              first = (k >> shift) / kBlocks * kBlocks;
    const int block = first + thread % kLanes / 2;
    own_k_ = block << shift, block_k_ = 1 << shift;
    if (scales.values.data && own_k_ < mm_.k)
      bits_ = load_scale_bits(scales.values, row_ + block * scales.column_stride);
    return ((first + kBlocks) << shift) - 1;
  }

  ITFS_DEVICE void start(u8* shared, int k) {
    const Scales& scales = mm_.x.scales;
    const auto from = reinterpret_cast<const float*>(
        offset_by(scales.values.data, x_row_ + (k >> kScaleShift) * scales.column_stride, 4));
    if (x_row_ < 0) return;
    if constexpr (ITFS_AMD) {
      x_scale_ = *from;
    } else {
      copy_float(&at<float>(shared, x_place_, Layout::kXScales), from);
    }
  }

  ITFS_DEVICE void finish(u8* shared, int k, u32 to_next) {
    const float scale = decode_scale(mm_.block_scales.values.dtype, bits_);
    if (u32(k - own_k_) < block_k_) at<float>(shared, place_, Layout::kBlockScales) = scale;
    if (ITFS_AMD && x_row_ >= 0) at<float>(shared, x_place_, Layout::kXScales) = x_scale_;
    place_ += to_next, x_place_ += to_next;
  }

 private:
  const Matmul& mm_;
  u32 place_, x_place_;
  int row_ = 0, x_row_ = -1;             // as indices of their first scales
  int own_k_ = 0;                        // where this lane's block starts
  u32 block_k_ = 0, bits_ = as_bits(1);  // which stays if there are no block scales: their dtype is then FP32
  float x_scale_ = 1;
};

template <class Layout>
using ScaleLoader =
    Select<kFormat.has_groups, GroupScales<Layout>, Select<kScalesAccums, BlockScales<Layout>, NoScales>>;

}  // namespace itfs
