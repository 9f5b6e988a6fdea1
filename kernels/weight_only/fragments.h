// Which weights a lane of the weight-only kernel holds, and the order of K that follows for the activations.
#pragma once
#include "weight_only/block.h"

namespace itfs::weight_only {

// A lane holds four rows of weights: two in each of its consumer's two blocks of 64.
constexpr int kHeldRows = 4;

// For each block, up to kRows rows of x.
template <int kRows> using AccumsFor = float[2][kRows / 2];

// The row, among a consumer's, that the lanes of a quad hold as number `held`. The rows are dealt so that the
// epilogue finds neighbours in one lane: down four adjacent columns, and up the two of a word of h. Their
// order differs from quad to quad, so that the eight rows that are read together lie in different banks. A
// lane's rows differ by XOR with the same numbers in every lane. With FP8 activations, two quads read at a
// time, and h is stored in plain order.
ITFS_DEVICE int held_row(Projection projection, bool gated, bool is_fp8, u32 warp, u32 quad, u32 held) {
  if (projection == kDownProjection) return 32 * warp + 4 * quad + (held ^ quad / 2);
  const u32 second = held % 2 ^ quad / 4;
  const u32 row = is_fp8              ? quad / 4 * 8 + quad % 2 * 4 + (quad & 2) + held % 2
                  : kFormat.bits == 4 ? quad / 4 * 8 + quad % 4 + 4 * second
                                      : 2 * quad + second;
  return row + (gated ? 16 * warp + held / 2 * (kOwnRows / 2) : 32 * warp + held / 2 * 16);
}

// The same among a stage's rows. `warp` counts the consumers' warps.
ITFS_DEVICE u32 stage_row(Projection projection, bool gated, bool is_fp8, u32 warp, u32 quad, u32 held) {
  return warp / 4 * kOwnRows + held_row(projection, gated, is_fp8, warp % 4, quad, held);
}

template <int kCount> struct Width {
  static constexpr int kRows = kCount;
};

// Calls `use` with the narrowest Width that holds `rows`, of kLeast to kMost in steps of kUnit.
template <int kLeast, int kMost, int kUnit, class Use> ITFS_DEVICE void with_width(int rows, Use use) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kUnit * kUnit;
  if constexpr (kLeast < kMost) {
    rows <= kMiddle ? with_width<kLeast, kMiddle, kUnit>(rows, use)
                    : with_width<kMiddle + kUnit, kMost, kUnit>(rows, use);
  } else {
    use(Width<kMost>());
  }
}

// Where a lane finds its parts of a tile's first stage. They are the same for all the tiles of a run, whose
// scales lie a multiple of 16 bytes apart.
struct Places {
  u32 weights;              // the row that it names to load_matrices(); with FP8, its first held row
  u32 scales, zero_points;  // the first of the row that it puts in the table
};

// `warp` counts the consumers' warps. The results are hidden, or the compiler derives them for each tile.
ITFS_DEVICE Places places_of(const MatmulParams& m, const Run& run, int warp, bool is_fp8) {
  const u32 lane = lane_index();
  const auto row_of = [&](u32 quad, u32 held) {
    return stage_row(run.projection, m.mm.gated, is_fp8, warp, quad, held);
  };
  const u32 loaded = is_fp8 ? row_of(lane / 4, 0) : row_of(lane % 8, lane / 8),
            scaled = row_of(lane / 4, lane % 4);
  const WeightRow row = weight_row(m.mm, 0, scaled);
  const u32 index = weight_scale_index(m.mm.block_scales, 0, row.column, row.is_up);
  const auto place = [&](const Window& window) {
    if (m.whole_scales) {
      const bool is_apart = row.is_up && !are_interleaved(m.mm);
      const u32 within = weight_scale_index(m.mm.block_scales, 0, row.column, row.is_up && !is_apart);
      return opaque(window.offset + is_apart * kOwnRows * window.pitch + within * window.element_bytes);
    }
    const u32 start =
        reinterpret_cast<u64>(first_of(window, {m.mm, run.tile.group})) + index * window.element_bytes;
    return opaque(window.offset + scaled * window.pitch + start % 16);
  };
  const u32 start = loaded * m.box_bytes;
  return {opaque(start | start / kRowBytes % (m.box_bytes == kRowBytes ? 8 : 4) * 16),
          kFormat.has_groups ? place(m.scales) : 0, kFormat.zero_points ? place(m.zero_points) : 0};
}

// A lane gets four adjacent bytes of a row of weights, and wgmma takes each pair that they give for another
// vector of K. So x and h are kept in fragment order, in which their pairs lie likewise. This puts a row in
// that order, of which adjacent lanes hold adjacent vectors, each already in_weight_order().
ITFS_DEVICE Vec16 in_fragment_order(Vec16 vec) {
  if (kFormat.bits == 4) return transpose_words(vec), vec;
  const bool is_odd = lane_index() % 2;
  const u32* const own = vec.words;
  const u32 other[] = {u32(read_xor_lane(is_odd ? own[0] : own[1], 1)),
                       u32(read_xor_lane(is_odd ? own[2] : own[3], 1))};
  return is_odd ? Vec16{{other[0], other[1], own[1], own[3]}} : Vec16{{own[0], own[2], other[0], other[1]}};
}

// The word of such a row that holds a column.
ITFS_DEVICE int fragment_word(u32 column) {
  if (kFormat.bits == 4) return column / 32 * 16 + column % 4 * 4 + column / 8 % 4;
  return column / 16 * 8 + column / 2 % 2 * 4 + column / 4 % 4;
}

// The byte of a row of FP8 activations that holds a column. A wgmma takes eight from each group of a step.
ITFS_DEVICE int fp8_place(u32 column) {
  return column / kFp8StepK * kFp8StepK + column / 4 % 8 * 16 + column / 32 % 4 * 4 + column % 4;
}

}  // namespace itfs::weight_only
