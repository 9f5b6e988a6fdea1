// Fills the stages. It runs some steps ahead of the multiplies and straight on into the block's next tile,
// so memory stays busy while a tile is finished. Every thread takes part.
#pragma once
#include "numbers/tile_cursor.h"
#include "staged/layout.h"

namespace itfs {

// An AMD GPU deals blocks in turn to 8 dies, each with its own L2. Adjacent tiles should share one,
// but only in short runs: there may be fewer tiles than blocks, and every die must get some.
ITFS_DEVICE int first_tile() {
  constexpr u32 kDies = ITFS_AMD ? 8 : 1, kRun = 8, kRound = kDies * kRun;
  const u32 block = block_x(), round = block / kRound * kRound;
  return round + kRound > grid_x() ? block : round + block % kDies * kRun + block % kRound / kDies;
}

// Loaded as one value, words stay in the registers that they arrive in.
#if defined(__HIP_DEVICE_COMPILE__)
using Words = Vector<u32, 4>;
ITFS_DEVICE Vec16 vec_of(Words words) { return {{words[0], words[1], words[2], words[3]}}; }
#else
using Words = Vec16;
ITFS_DEVICE Vec16 vec_of(const Vec16& vec) { return vec; }
#endif
ITFS_DEVICE Vec16 vec_of(u64 bytes) { return {{u32(bytes), u32(bytes >> 32)}}; }

// For each step: advance(), start_scales(), start_copy() for each of kCopies in order, and later finish().
// What can't go straight to shared memory waits in registers in between.
template <class Layout> class StageLoader {
  using Stage = typename Layout::Stage;
  static constexpr int kRowVecs = Layout::kWeightBytes / 16;
  static constexpr int kWeightRowsAtOnce = Layout::kThreads / kRowVecs, kXRowsAtOnce = Layout::kThreads / 8;
  static constexpr int kWeightCopies = Layout::kPanels * kPanelRows / kWeightRowsAtOnce;
  static constexpr int kXRows = ceil_div(Layout::kStrips * kStripRows, kXRowsAtOnce);
  // A MoE layer's rows are operands already. A GEMM has no workspace in which to widen them.
  static constexpr bool kWidensX = kIsGemm && Layout::kOperandBits == 16;
  static constexpr int kXBits = kWidensX ? 8 : Layout::kOperandBits, kXVecK = 128 / Layout::kOperandBits;
  static constexpr bool kHoldsX = kWidensX || !kCopiesToShared;
  static constexpr int kScaleRows = kFormat.has_groups ? LaneScales::kRows : 1, kGroups = LaneScales::kGroups;
  // Where a copy covers only half of a panel, a thread follows a row in each half.
  static constexpr int kOwnRows = ceil_div(kPanelRows, kWeightRowsAtOnce);
  static constexpr int kPanelsAtOnce = ceil_div(kWeightRowsAtOnce, kPanelRows);
  using HeldX = Select<kWidensX, u64, Words>;
  static constexpr int kNoSource = 0x7fffffff;

 public:
  static constexpr int kCopies = kWeightCopies + kXRows * Layout::kXLines;

  ITFS_DEVICE explicit StageLoader(const StagedParams& p)
      : mm_(p.mm),
        copy_stride_(p.panel_stride * kPanelsAtOnce),
        x_stride_(p.x_stride),
        cursor_(p.mm.groups, is_contiguous() ? p.strips * kStripRows : kStripRows,
                is_contiguous() ? 1 : p.strips, ceil_div(p.mm.n, Layout::kPanels * panel_columns(p.mm))),
        k_(p.mm.k) {
#pragma unroll
    for (int& source : sources_) source = -1;
  }

  ITFS_DEVICE void advance() {
    k_ += Layout::kStepK;
    // Prepared weights have a row's blocks of 128 apart.
    const bool jumps = kIsGemm && mm_.prepared && k_ % 128 == 0;
#pragma unroll
    for (const u8*& weights : weights_)
      weights += Layout::kWeightBytes + (jumps ? (mm_.n - 1) * i64(128) : 0);
    x_ += Layout::kStepK * kXBits / 8;
    if (k_ >= mm_.k) next_tile();
    if (!is_partial_step()) return;
    const u32 thread = cold_thread_index();
#pragma unroll
    for (int& copies : live_copies_) copies = weights_are_in_row(thread) ? copies : 0;
#pragma unroll
    for (int line = 0; line < Layout::kXLines; ++line)
      least_source_[line] = k_ + x_k(thread, line) < mm_.k ? 0 : kNoSource;
  }

  ITFS_DEVICE void start_scales() {
    if (!tile_.rows) return;
    if constexpr (kFormat.has_scales) start_weight_scales();
    const float* const x_scales = static_cast<const float*>(mm_.x.scales.values.data);
    if (kScalesAccums && x_scales && x_scale_index_ >= 0)
      x_scale_ = x_scales[u32(x_scale_index_ + (k_ >> kScaleShift) * mm_.x.scales.column_stride)];
    if (!kIsGemm && is_last_step() && mm_.row_weights && thread_index() < tile_.rows)
      row_weight_ = mm_.row_weights[tile_.first_row + thread_index()];
  }

  // Rows that the tile lacks are left as they are: they reach only results that are never written.
  ITFS_DEVICE void start_copy(const Stage& to, int copy, bool wanted) {
    if (copy < kWeightCopies) {
      const int own = copy % kOwnRows;
      const u8* const from = next_weights_[own] =
          copy < kOwnRows ? weights_[own] : next_weights_[own] + copy_stride_;
      const bool live = wanted && copy / kOwnRows < live_copies_[own];
      if constexpr (kCopiesToShared) {
        copy_to_shared<256>(weight_place(to, copy, first_thread_), from, live);
      } else if (live) {
        held_weights_[copy] = *reinterpret_cast<const Words*>(from);
      }
      return;
    }
    const int row = (copy - kWeightCopies) / Layout::kXLines, line = (copy - kWeightCopies) % Layout::kXLines;
    const bool live = wanted && sources_[row] >= least_source_[line];
    const u32 source = sources_[row];
    const u8* from =
        x_ + (line ? second_line_ : 0) + (kIsGemm ? source * mm_.x.stride : u64(source) * x_stride_);
    if constexpr (!kHoldsX) {
      copy_to_shared<128>(x_place(to, row, line, first_thread_), from, live);
    } else if (live) {
      held_x_[row][line] = *reinterpret_cast<const HeldX*>(from);
    }
  }

  ITFS_DEVICE void finish(const Stage& to) {
    if (thread_index() == 0 && (k_ == 0 || is_last_step())) to.tail->tile = tile_;
    if constexpr (kFormat.has_scales) store_weight_scales(to);
    if (thread_index() < tile_.rows) {
      if (kScalesAccums) to.tail->x_scales[thread_index()] = x_scale_;
      if (is_last_step()) to.tail->row_weights[thread_index()] = kIsGemm ? x_scale_index_ >= 0 : row_weight_;
    }
    if constexpr (!kCopiesToShared) {
#pragma unroll
      for (int i = 0; i < kWeightCopies; ++i) {
        const Vec16 held = vec_of(held_weights_[i]);
        *weight_place(to, i) = Layout::kHalvesWeights ? halved_as_fnuz(held.words) : held;
      }
    }
    if constexpr (kHoldsX) {
      if ((kWidensX || Layout::kOperand == kFp8fnuz) && mm_.x.dtype == kFp8) {
        store_x<kFp8>(to);
      } else {
        store_x<kWidensX ? kFp8fnuz : Layout::kOperand>(to);
      }
    }
    if (is_partial_step()) zero_past_the_end(to);
  }

 private:
  ITFS_DEVICE bool is_contiguous() const { return kIsGemm && mm_.groups.layout == kContiguous; }
  ITFS_DEVICE bool is_last_step() const { return k_ + Layout::kStepK >= mm_.k; }
  ITFS_DEVICE bool is_partial_step() const { return k_ + Layout::kStepK > mm_.k; }

  // Threads write shared memory in order, as gfx950's loads must, so it is their sources that are swizzled.
  static ITFS_DEVICE u32 weight_vec(u32 thread) {
    return thread % kRowVecs ^ Layout::w_swizzle(thread / kRowVecs);
  }

  static ITFS_DEVICE int x_k(u32 thread, int line) {
    return (line * 8 + (thread % 8 ^ Layout::x_swizzle(thread / 8, line))) * kXVecK;
  }

  ITFS_DEVICE bool weights_are_in_row(u32 thread) const {
    return k_ + int(weight_vec(thread)) * (128 / kFormat.bits) < mm_.k;
  }

  static ITFS_DEVICE Vec16* weight_place(const Stage& to, int copy, u32 thread = thread_index()) {
    return reinterpret_cast<Vec16*>(to.tail->w) + thread + copy * Layout::kThreads;
  }

  static ITFS_DEVICE Vec16* x_place(const Stage& to, int row, int line, u32 thread = thread_index()) {
    constexpr u32 kStripVecs = kStripRows * 8;
    const u32 first = thread / kStripVecs * Layout::kXLines * kStripVecs + thread % kStripVecs;
    return reinterpret_cast<Vec16*>(to.x) + first +
           (row * Layout::kThreads * Layout::kXLines + line * kStripVecs);
  }

  ITFS_DEVICE void next_tile() {
    k_ = 0;
    Tile tile = {};
    do {
      if (!cursor_.seek(index_, tile)) {
        tile.rows = tile.group = 0;
        break;
      }
      index_ = cursor_.after(index_, grid_x());
    } while (tile.group < 0);
    // Tells the compiler that the lanes agree, so that these take scalar registers.
    tile_ = {read_lane(tile.group, 0), read_lane(tile.batch, 0), read_lane(tile.first_row, 0),
             read_lane(tile.rows, 0), read_lane(tile.column, 0)};

    const u32 thread = cold_thread_index();
    x_ = mm_.x.data + tile_.batch * mm_.x.group_stride + x_k(thread, 0) * kXBits / 8;
#pragma unroll
    for (int& least : least_source_) least = 0;
#pragma unroll
    for (int i = 0; i < kXRows; ++i) sources_[i] = source_row(mm_, tile, thread / 8 + i * kXRowsAtOnce);
    if constexpr (kScalesAccums) {
      const int source = source_row(mm_, tile, thread);
      x_scale_index_ = source < 0 ? -1 : scale_index(mm_.x.scales, tile_.batch, source, 0);
    }

    const int columns = panel_columns(mm_), first_column = tile_.column * Layout::kPanels * columns;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const PanelRow row = panel_row(mm_, thread / kRowVecs % kPanelRows + i * kWeightRowsAtOnce);
      const int column = first_column + thread / kRowVecs / kPanelRows * columns + row.column;
      const int stored = kIsGemm && mm_.prepared ? prepared_row(column) : column;
      weights_[i] = mm_.w + weight_offset(mm_, tile_.group, stored, row.is_up) + weight_vec(thread) * 16;
      const int shift = (kPanelsAtOnce == 1 ? 5 : kPanelsAtOnce == 2 ? 6 : 7) - is_gated(mm_);
      live_copies_[i] = tile_.rows ? ((mm_.n - 1 - column) >> shift) + 1 : 0;
    }

    // A lane loads the group scales of the rows that it multiplies, or the block scale of one tile.
#pragma unroll
    for (int i = 0; kFormat.has_scales && i < kScaleRows; ++i) {
      const int line = mma_line(thread % kLanes);
      const PanelRow row =
          panel_row(mm_, kFormat.has_groups ? line + i * (kPanelRows / kScaleRows) : line % 2 * 16);
      const int scaled = first_column + thread / kLanes * columns + row.column;
      scale_rows_[i] =
          weight_scale_index(mm_.block_scales, tile_.group, lesser(scaled, mm_.n - 1), row.is_up, 0);
    }
  }

  ITFS_DEVICE void start_weight_scales() {
    const Scales& scales = mm_.block_scales;
    if (!kFormat.has_groups && !scales.values.data) return;
    constexpr int kLaneK = Layout::kStepK / 4;
    const int k = lesser(k_ + mma_quarter(lane_index()) * kLaneK, mm_.k - kGroups * 16);
    const int along = (k >> scales.column_shift) * scales.column_stride;
    const auto load = [&](const auto* values, auto& to) {
#pragma unroll
      for (int i = 0; i < kScaleRows * kGroups; ++i)
        to[i / kGroups][i % kGroups] = (values + u32(scale_rows_[i / kGroups] + along))[i % kGroups];
    };
    const auto is = [&](Dtype dtype) {
      return kFormat.scale_dtypes >> dtype & 1 && scales.values.dtype == dtype;
    };
    if (is(kFp32)) {
      load(static_cast<const u32*>(scales.values.data), scale_bits_);
    } else if (kFormat.zero_points || is(kBf16) || is(kFp16)) {
      load(static_cast<const u16*>(scales.values.data), scale_bits_);
    } else {
      load(static_cast<const u8*>(scales.values.data), scale_bits_);
    }
    if (kFormat.zero_points && mm_.zero_points) load(mm_.zero_points, zero_points_);
  }

  ITFS_DEVICE void store_weight_scales(const Stage& to) const {
    const Array& scales = mm_.block_scales.values;
    if constexpr (kFormat.has_groups) {
      LaneScales own;
#pragma unroll
      for (int i = 0; i < kScaleRows; ++i) {
        const auto of = [&](int group) {
          return group_scale<Layout::kOperand>(scales.dtype, scale_bits_[i][group],
                                               mm_.zero_points ? zero_points_[i][0] : 8);
        };
        own.words[i] =
            pick_bytes<0x5410>(of(0).scale, kFormat.zero_points ? of(0).zero : of(kGroups - 1).scale);
      }
      to.tail->group_scales[thread_index()] = own;
    } else if (const int line = mma_line(lane_index()); line < 2) {
      to.tail->block_scales[u32(thread_index()) / kLanes][mma_quarter(lane_index())][line] =
          decode_scale_or_1(scales, scale_bits_[0][0]);
    }
  }

  template <Dtype kDtype> ITFS_DEVICE void store_x(const Stage& to) const {
#pragma unroll
    for (int i = 0; i < kXRows * Layout::kXLines; ++i) {
      const int row = i / Layout::kXLines, line = i % Layout::kXLines;
      if (sources_[row] < 0) continue;
      const Vec16 held = vec_of(held_x_[row][line]);
      if constexpr (kWidensX) {
        *x_place(to, row, line) = widen<kDtype>(held.words);
      } else {
        *x_place(to, row, line) = kDtype == Layout::kOperand ? held : halved_as_fnuz(held.words);
      }
    }
  }

  // Both operands need zeros, since whatever was there might read as NaN.
  ITFS_DEVICE void zero_past_the_end(const Stage& to) const {
    const u32 thread = cold_thread_index();
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      if (!weights_are_in_row(thread)) *weight_place(to, i, thread) = {};
    }
#pragma unroll
    for (int i = 0; i < kXRows * Layout::kXLines; ++i) {
      const int row = i / Layout::kXLines, line = i % Layout::kXLines;
      if (least_source_[line] && sources_[row] >= 0) *x_place(to, row, line, thread) = {};
    }
  }

  const Matmul& mm_;
  const i64 copy_stride_;
  const u32 x_stride_;
  const int first_thread_ = warp_index() * kLanes;  // of the warp
  TileCursor cursor_;
  int index_ = first_tile();  // of the next tile
  StagedTile tile_ = {};
  int k_;

  const u8 *weights_[kOwnRows] = {}, *next_weights_[kOwnRows], *x_ = nullptr;
  const int second_line_ = (x_k(thread_index(), 1) - x_k(thread_index(), 0)) * kXBits / 8;
  int live_copies_[kOwnRows];
  int sources_[kXRows];                     // the rows of x that this thread copies from, or -1
  int x_scale_index_ = -1;                  // of the row whose scales it loads
  int least_source_[Layout::kXLines] = {};  // that is copied: kNoSource past the end of a row
  int scale_rows_[kScaleRows];

  Words held_weights_[kWeightCopies] = {};
  HeldX held_x_[kXRows][Layout::kXLines] = {};
  u32 scale_bits_[kScaleRows][kGroups] = {}, zero_points_[kScaleRows][kGroups] = {};
  float x_scale_ = 1, row_weight_ = 1;
};

}  // namespace itfs
