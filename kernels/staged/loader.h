// Fills the stages. It runs some steps ahead of the multiplies and straight on into the block's next tile,
// so memory stays busy while a tile is finished. Every thread takes part.
//
// Each instruction here takes time from the multiplies. So a usual step has few, and all that is rare is
// apart.
#pragma once
#include "staged/block_scales.h"
#include "staged/group_scales.h"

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

// For each step: start_scales(), start_copy() for each of kCopies in order, finish(), and leave_the_usual()
// if the next step is not usual. What can't go straight to shared memory waits in registers in between. The
// first step is an empty one.
template <class Layout> class StageLoader {
  static constexpr int kRowVecs = Layout::kWeightBytes / 16;
  static constexpr int kWeightRowsAtOnce = Layout::kThreads / kRowVecs, kXRowsAtOnce = Layout::kThreads / 8;
  static constexpr int kWeightCopies = Layout::kPanels * kPanelRows / kWeightRowsAtOnce;
  static constexpr int kXRows = ceil_div(Layout::kStrips * kStripRows, kXRowsAtOnce);
  // Where a copy covers only half of a panel, a thread follows a row in each half.
  static constexpr int kOwnRows = ceil_div(kPanelRows, kWeightRowsAtOnce);
  // A MoE layer's rows are operands already. A GEMM has no workspace in which to widen them.
  static constexpr bool kWidensX = kIsGemm && Layout::kOperandBits == 16;
  static constexpr int kXBits = kWidensX ? 8 : Layout::kOperandBits, kXVecK = 128 / Layout::kOperandBits;
  static constexpr bool kHoldsX = kWidensX || !kCopiesToShared;
  // gfx950 takes the first lane's place for a whole wave's copies.
  static constexpr bool kPlacesByWarp = ITFS_AMD && kCopiesToShared;

  static constexpr int kNever = 0x7fffffff;

 public:
  static constexpr int kCopies = kWeightCopies + kXRows * Layout::kXLines;

  ITFS_DEVICE StageLoader(const StagedParams& p, u8* shared, u32 stage, typename Layout::Head& head)
      : p_(p),
        mm_(p.mm),
        head_(head),
        cursor_(p.mm.groups, is_contiguous() ? p.strips * kStripRows : kStripRows,
                is_contiguous() ? 1 : p.strips, ceil_div(p.mm.n, Layout::kPanels * panel_columns(p.mm))),
        scales_(p, shared, stage),
        k_(p.mm.k - 1) {
    constexpr u32 kStripVecs = kStripRows * 8;
    const u32 thread = kPlacesByWarp ? warp_index() * kLanes : thread_index();
    weight_place_ = stage + thread * 16;
    x_place_ = stage + (thread / kStripVecs * Layout::kXLines * kStripVecs + thread % kStripVecs) * 16;
#pragma unroll
    for (int& source : sources_) source = -1;
    parked(0, thread_index()) = {};
  }

  ITFS_DEVICE void start_scales(u8* to) { scales_.start(to, k_); }

  // Rows that the tile lacks are left as they are: they reach only results that are never written.
  ITFS_DEVICE void start_copy(u8* to, int copy) {
    if (copy < kWeightCopies) {
      const int own = copy % kOwnRows;
      const u8* const from = next_[own] = copy < kOwnRows ? weights_[own] : next_[own] + p_.copy_stride;
      const bool live = copy / kOwnRows < live_copies_[own];
      if constexpr (kCopiesToShared) {
        copy_to_shared<256>(weight_place(to, copy), from, live);
      } else if (live) {
        load_words(held_weights_[copy], from);
      }
      return;
    }
    const int row = (copy - kWeightCopies) / Layout::kXLines, line = (copy - kWeightCopies) % Layout::kXLines;
    const u8* const first = mm_.x.data + x_[line];
    const u8* const from =
        kIsGemm ? first + sources_[row] * mm_.x.stride : offset_by(first, sources_[row], mm_.x.stride);
    const bool live = sources_[row] >= least_source_[line];
    if constexpr (!kHoldsX) {
      copy_to_shared<128>(x_place(to, row, line), from, live);
    } else if (live) {
      load_words(held_x_[row][line], from);
    }
  }

  ITFS_DEVICE void finish(u8* to, u32 to_next) {
    scales_.finish(to, to_next);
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

    k_ += step_k();
    // Prepared weights have a row's blocks of 128 apart.
    const i64 jump = kIsGemm && mm_.prepared && k_ % 128 == 0 ? (mm_.n - 1) * i64(128) : 0;
#pragma unroll
    for (const u8*& weights : weights_) weights += step_k() / 8 * kFormat.bits + jump;
#pragma unroll
    for (i64& x : x_) x += step_k() / 8 * kXBits;
    weight_place_ += to_next, x_place_ += to_next;
  }

  ITFS_DEVICE bool is_usual() const { return k_ <= p_.last_whole_k; }

  // The next step is short, or in another tile. `moved` is what finish() was last given.
  ITFS_DEVICE void leave_the_usual(u8* shared, int moved) {
    const u32 thread = cold_thread_index();
    if (const int extent = extent_at(k_ - step_k()); extent < Layout::kStepK) {
      zero_past(extent, shared, moved, thread);
      if (Layout::kDrifts) sync_block();  // the step's own barrier covers only copies
    }
    if (k_ >= mm_.k) next_tile(thread);
    const int extent = extent_at(k_);
#pragma unroll
    for (int& copies : live_copies_) copies = weight_k(thread) < extent ? copies : 0;
#pragma unroll
    for (int line = 0; line < Layout::kXLines; ++line)
      least_source_[line] = x_k(thread, line) < extent ? 0 : kNever;
  }

 private:
  ITFS_DEVICE bool is_contiguous() const { return kIsGemm && mm_.groups.layout == kContiguous; }
  ITFS_DEVICE u32 step_k() const { return Layout::kMayShortenSteps ? p_.step_k : Layout::kStepK; }
  ITFS_DEVICE int extent_at(int k) const { return lesser(mm_.k - k, int(step_k())); }

  // Threads write shared memory in order, as gfx950's loads must, so it is their sources that are swizzled.
  static ITFS_DEVICE int weight_k(u32 thread) {
    return (thread % kRowVecs ^ Layout::w_swizzle(thread / kRowVecs)) * (128 / kFormat.bits);
  }

  static ITFS_DEVICE int x_k(u32 thread, int line) {
    return (line * 8 + (thread % 8 ^ Layout::x_swizzle(thread / 8, line))) * kXVecK;
  }

  // What a thread's own stores must add to its places.
  static ITFS_DEVICE u32 lane_vecs(u32 thread) { return kPlacesByWarp ? thread % kLanes : 0; }

  ITFS_DEVICE Vec16* weight_place(u8* to, int copy, int vecs = 0) const {
    return &at<Vec16>(to, weight_place_, copy * Layout::kThreads * 16) + vecs;
  }

  ITFS_DEVICE Vec16* x_place(u8* to, int row, int line, int vecs = 0) const {
    const int offset = row * Layout::kThreads * 16 * Layout::kXLines + line * kStripRows * kLineBytes;
    return &at<Vec16>(to, Layout::kXLines == 1 ? weight_place_ : x_place_, Layout::kX + offset) + vecs;
  }

  // Both operands need zeros, since whatever was there might read as NaN.
  ITFS_DEVICE void zero_past(int extent, u8* to, int moved, u32 thread) const {
    const int vecs = lane_vecs(thread) - moved / 16;
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      if (weight_k(thread) >= extent) *weight_place(to, i, vecs) = {};
    }
#pragma unroll
    for (int i = 0; i < kXRows * Layout::kXLines; ++i) {
      const int row = i / Layout::kXLines, line = i % Layout::kXLines;
      if (least_source_[line] && sources_[row] >= 0) *x_place(to, row, line, vecs) = {};
    }
  }

  // The loop over K can't spare registers for this. A slow warp may still be reading the last tile's.
  ITFS_DEVICE Vec16& parked(u32 count, u32 thread) const {
    return *reinterpret_cast<Vec16*>(head_.lane_groups[count % 2][thread % kLanes]);
  }

  ITFS_DEVICE void next_tile(u32 thread) {
    k_ = 0;
    Tile tile = {};
    bool found;
    cursor_.restore(parked(count_, thread));
    // Only a GEMM has tiles of nothing but padding.
    do {
      found = cursor_.seek(index_, tile);
      index_ = cursor_.after(index_, grid_x());
    } while (kIsGemm && found && tile.group < 0);
    if (!found) tile = {};
    if (thread == 0)
      head_.tiles[count_ % kQueuedTiles] = {tile.group, tile.batch, tile.first_row, tile.rows, tile.column};
    parked(++count_, thread) = cursor_.save();

#pragma unroll
    for (int i = 0; i < kXRows; ++i) sources_[i] = source_row(mm_, tile, thread / 8 + i * kXRowsAtOnce);
#pragma unroll
    for (int line = 0; line < Layout::kXLines; ++line)
      x_[line] = tile.batch * mm_.x.group_stride + x_k(thread, line) / 8 * kXBits;

    const int columns = panel_columns(mm_), first_column = tile.column * Layout::kPanels * columns;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const PanelRow row = panel_row(mm_, thread / kRowVecs % kPanelRows + i * kWeightRowsAtOnce);
      const int column = first_column + thread / kRowVecs / kPanelRows * columns + row.column;
      const int stored = kIsGemm && mm_.prepared ? prepared_row(column) : column;
      weights_[i] =
          mm_.w + weight_offset(mm_, tile.group, stored, row.is_up) + weight_k(thread) / 8 * kFormat.bits;
      const u32 copied_rows = greater(mm_.n - column, 0) << is_gated(mm_);
      live_copies_[i] = tile.rows ? ceil_div(copied_rows, Layout::kPanelsAtOnce * kPanelRows) : 0;
    }
    scales_.aim(tile, first_column, thread);
  }

  template <Dtype kDtype> ITFS_DEVICE void store_x(u8* to) const {
#pragma unroll
    for (int i = 0; i < kXRows * Layout::kXLines; ++i) {
      const int row = i / Layout::kXLines, line = i % Layout::kXLines;
      if (sources_[row] < 0) continue;
      const Vec16 held = vec_of(held_x_[row][line]);
      Vec16& place = *x_place(to, row, line, kWidensX ? lane_vecs(thread_index()) : 0);
      if constexpr (kWidensX) {
        place = widen<kDtype>(held.words);
      } else {
        place = kDtype == Layout::kOperand ? held : halved_as_fnuz(held.words);
      }
    }
  }

  template <class Held> static ITFS_DEVICE void load_words(Held& to, const u8* from) {
    to = *reinterpret_cast<const Held*>(from);
  }

  const StagedParams& p_;
  const Matmul& mm_;
  typename Layout::Head& head_;
  TileCursor cursor_;
  Select<kFormat.has_groups, GroupScaleLoader<Layout>,
         Select<kScalesAccums, BlockScaleLoader<Layout>, NoScaleLoader>>
      scales_;
  int index_ = first_tile();  // of the next tile
  u32 count_ = 0;             // of the tiles so far
  int k_;
  u32 weight_place_, x_place_;

  const u8 *weights_[kOwnRows] = {}, *next_[kOwnRows];
  i64 x_[Layout::kXLines] = {};             // offsets: with pointers, nvcc 13.0 never finishes
  int live_copies_[kOwnRows] = {};          // whose columns are under n; none past the end of a row
  int sources_[kXRows];                     // the rows of x that the thread copies from, or -1
  int least_source_[Layout::kXLines] = {};  // that is copied: kNever past the end of a row

  Words held_weights_[kWeightCopies] = {};
  Select<kWidensX, u64, Words> held_x_[kXRows][Layout::kXLines] = {};
};

}  // namespace itfs
