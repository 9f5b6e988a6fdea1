// Rounds rows of x or h to e4m3, with one scale for each. The scale is stored after the row's last step.
#pragma once
#include "formats/input.h"
#include "weight_only/fragments.h"

namespace itfs::weight_only {

// Where a row goes: lane i of the first `count` holds a row of the output, or -1. That may be the row itself.
struct Copies {
  int rows, count;
};

// One warp's part of a row, in bf16. For each vector of the result, a lane takes the same four columns of
// each group of a step. kIsPlain means that the row is bf16 already, and is not smoothed.
template <bool kIsPlain> class RowPart {
 public:
  static constexpr int kVecs = kIsPlain ? 6 : 1, kVecColumns = 16 * kLanes, kColumns = kVecs * kVecColumns;

  ITFS_DEVICE void load(const InputParams& p, int batch, int row, int expert, int first) {
    const int own = first + lane_index() / 8 * kFp8StepK + lane_index() % 8 * 4;
    const u64* const plain =
        reinterpret_cast<const u64*>(p.x.data + batch * p.x.group_stride + row * p.x.stride + 2 * own);
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) {
      const int offset = i / 4 * kVecColumns + i % 4 * 32, column = own + offset;
      fours_[i] = 0;
      if (column < p.k) fours_[i] = kIsPlain ? plain[offset / 4] : converted(p, batch, row, expert, column);
    }
  }

  // The bits of the largest magnitudes so far, in each half of a word. Those of a NaN are larger than any.
  ITFS_DEVICE u32 largest(u32 so_far) const {
#pragma unroll
    for (int i = 0; i < 8 * kVecs; ++i) so_far = greater_halves(so_far, word(i) & 0x7fff * kBothHalves);
    return so_far;
  }

  ITFS_DEVICE Vec16 rounded(int vec, float factor) const {
    Vec16 bytes = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 pair = word(8 * vec + i);
      bytes.words[i / 2] |=
          pack_bytes<kFp8>(as_float(pair << 16) * factor, as_float(pair & 0xffff0000) * factor) << i % 2 * 16;
    }
    return bytes;
  }

 private:
  static ITFS_DEVICE u64 converted(const InputParams& p, int batch, int row, int expert, int column) {
    float values[8];
    const float scale =
        decode_vec(p.x, fetch_vec(p.x, batch, row, column & ~7), expert * p.k + (column & ~7), values);
    const auto pair = [&](int i) { return u64(pack_pair<kBf16>(values[i] * scale, values[i + 1] * scale)); };
    return column % 8 ? pair(4) | pair(6) << 32 : pair(0) | pair(2) << 32;
  }

  ITFS_DEVICE u32 word(int i) const { return fours_[i / 2] >> i % 2 * 32; }

  u64 fours_[4 * kVecs];
};

// A row that is longer than a Part is read twice.
template <class Part>
ITFS_DEVICE void quantize_in_parts(const InputParams& p, int batch, int row, int expert, Copies copies) {
  Part part;
  u32 halves = 0;
  int first = 0;
#pragma unroll 1
  do {
    part.load(p, batch, row, expert, first);
    halves = part.largest(halves);
  } while ((first += Part::kColumns) < p.k);
  const float largest = max_of_lanes<kLanes>(as_float(greater(halves << 16, halves & 0xffff0000)));
  const float scale = scale_for(kFp8, largest), inverse = fast_reciprocal(scale);
  u8* const out = p.out + batch * p.group_stride;
#pragma unroll 1
  for (first = 0; first < p.k; first += Part::kColumns) {
    if (p.k > Part::kColumns) part.load(p, batch, row, expert, first);
    Vec16 vecs[Part::kVecs];
#pragma unroll
    for (int i = 0; i < Part::kVecs; ++i) vecs[i] = part.rounded(i, inverse);
    sync_warp();
#pragma unroll 1
    for (int copy = 0; copy < copies.count; ++copy) {
      const int target = read_lane(copies.rows, copy), own = first + lane_index() * 16;
#pragma unroll
      for (int i = 0; i < Part::kVecs; ++i) {
        const int place = own + i * Part::kVecColumns;
        store_16_bytes_if(target >= 0 && place < fp8_row_bytes(p.k), out + target * p.row_stride + place,
                          vecs[i].words);
      }
    }
    if (p.k <= Part::kColumns) break;
  }
  if (lane_index() < copies.count && copies.rows >= 0)
    *reinterpret_cast<float*>(out + copies.rows * p.row_stride + fp8_row_bytes(p.k)) = scale;
}

// A whole warp calls it.
ITFS_DEVICE void quantize_row(const InputParams& p, int batch, int row, int expert, Copies copies) {
  p.x.dtype == kBf16 && !p.x.smooth.data ? quantize_in_parts<RowPart<true>>(p, batch, row, expert, copies)
                                         : quantize_in_parts<RowPart<false>>(p, batch, row, expert, copies);
}

}  // namespace itfs::weight_only
