// Which weights a lane of the weight-only kernel holds, and the order of K that follows for the activations.
#pragma once
#include "weight_only/block.h"

namespace itfs::weight_only {

// A lane has four rows of weights, called its seats: two in each of its consumer's two blocks of 64.
constexpr int kSeats = 4;

// The row, among a consumer's, in a seat of the four lanes of a quad. The rows are dealt so that the epilogue
// finds neighbours in one lane: down four adjacent columns, and up the two of a word of h. Their order
// differs from quad to quad, so that the eight rows that are read together lie in different banks.
ITFS_DEVICE int seated_row(Projection projection, bool gated, u32 warp, u32 quad, u32 seat) {
  if (projection == kDownProjection) return 32 * warp + 4 * quad + (seat ^ quad / 2);
  const u32 second = seat % 2 ^ quad / 4;
  const u32 row = kFormat.bits == 4 ? quad / 4 * 8 + quad % 4 + 4 * second : 2 * quad + second;
  return row + (gated ? 16 * warp + seat / 2 * (kOwnRows / 2) : 32 * warp + seat / 2 * 16);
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

}  // namespace itfs::weight_only
