// The end of a tile of the weight-only kernel. Results go from the registers to memory.
#pragma once
#include "arch/wgmma.h"
#include "epilogue/gate.h"
#include "weight_only/fragments.h"

namespace itfs::weight_only {

// A scale or a bias that is on its way. The two usual sizes have a register each, since a load that is
// predicated off still waits for an earlier one into the same register.
class PendingValue {
 public:
  ITFS_DEVICE void load(const Array& array, int index) {
    if (array.dtype == kFp32) word_ = static_cast<const u32*>(array.data)[index];
    if (!kFormat.has_groups && array.dtype == kE8m0) less_ = static_cast<const u8*>(array.data)[index];
    if (array.dtype <= kFp16) less_ = static_cast<const u16*>(array.data)[index];
  }

  ITFS_DEVICE u32 bits() const { return opaque(word_) | opaque(less_); }

 private:
  u32 word_ = 0, less_ = 0;
};

// Serves one run. A lane's accumulator 4j + 2s + t of block b is of its held row 2b + s, and of row
// 8j + 2 * (lane % 4) + t of x.
template <int kMostRows, bool kIsFp8> class Epilogue {
  using Accums = AccumsFor<kMostRows>;

 public:
  // `warp` counts the consumers' warps.
  ITFS_DEVICE Epilogue(const Matmul& mm, const Run& run, int warp)
      : mm_(mm),
        run_(run),
        share_column_(warp / 4 * (kOwnRows >> mm.gated)),
        first_held_(opaque(held_row(run.projection, mm.gated, kIsFp8, warp % 4, lane_index() / 4, 0))),
        out_(opaque(mm.out + run.tile.batch * mm.out_group_stride +
                    (run.tile.first_row + first_row()) * mm.out_stride)) {
    if (kFormat.global_scale) start_load(mm.channel_scales, {group().global_scales(), kFp32}, scale_);
  }

  // `column` is the tile's first.
  ITFS_DEVICE void start_tile(int column) {
    column_ = column + share_column_;
    if (!kFormat.has_groups) start_load(mm_.channel_scales, group().scales(mm_.channel_scales), scale_);
    start_load(mm_.bias, mm_.bias.values, bias_);
  }

  ITFS_DEVICE bool has_columns() const { return column_ + own_row(0) < mm_.n; }

  // Whether finish_plain() will do, once find_terms() has been called. The tiles of a short down are over so
  // soon that finding those again would show.
  ITFS_DEVICE bool is_plain() const {
    return kMostRows == kNarrowRows && kFormat.has_groups && run_.projection == kDownProjection &&
           !mm_.bias.values.data && mm_.out_dtype == kBf16;
  }
  ITFS_DEVICE void finish_plain(const Slot& slot, const Accums& accums) const {
    finish_down<kBf16>(slot, accums);
  }

  // `factors` multiply the accumulators: there is one for all, or with FP8 one for each held row.
  ITFS_DEVICE void find_terms(const float* factors) {
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held) scales_[held] = factors[kIsFp8 * held], biases_[held] = 0;
    const Array &scales = mm_.channel_scales.values, &biases = mm_.bias.values;
    if ((kFormat.global_scale || !kFormat.has_groups) && scales.data)
      share_in_quad(factors[0] * decode_scale(kFormat.global_scale ? kFp32 : scales.dtype, scale_.bits()),
                    scales_);
    if (biases.data) share_in_quad(decode(biases.dtype, bias_.bits()), biases_);
  }

  ITFS_DEVICE void finish(const Slot& slot, const Accums& accums) const {
    if (run_.projection == kUpProjection) {
      finish_up(slot, accums);
    } else if (mm_.out_dtype == kBf16) {
      finish_down<kBf16>(slot, accums);
    } else {
      finish_down<kFp16>(slot, accums);
    }
  }

 private:
  static constexpr int kPassRows = lesser(kMostRows, 24), kPassValues = kPassRows / 2;

  static ITFS_DEVICE int first_row() { return lane_index() % 4 * 2; }

  ITFS_DEVICE GroupArrays group() const { return {mm_, run_.tile.group}; }

  ITFS_DEVICE int own_row(int held) const {
    return first_held_ ^ held_row(run_.projection, mm_.gated, kIsFp8, 0, 0, held);
  }

  // Each lane of a quad loads that of one held row.
  ITFS_DEVICE void start_load(const Scales& of, const Array& array, PendingValue& value) const {
    if (!of.values.data) return;
    const WeightRow row = weight_row(mm_, column_, own_row(lane_index() % 4));
    value.load(array, weight_scale_index(of, group().index, row.column, row.is_up));
  }

  static ITFS_DEVICE void share_in_quad(float own, float (&all)[kHeldRows]) {
#pragma unroll
    for (int held = 0; held < kHeldRows; ++held)
      all[held] = as_float(read_lane(as_bits(own), lane_index() / 4 * 4 + held));
  }

  template <Dtype kDtype> ITFS_DEVICE void finish_down(const Slot& slot, const Accums& accums) const {
    const int column = column_ + (first_held_ & ~3), rows = column < mm_.n ? run_.tile.rows - first_row() : 0;
    const u32 swaps = 0x2222 * (first_held_ & 3), stride = mm_.out_stride;
    u8* const out = opaque(out_ + 2 * column);
#pragma unroll
    for (int j = 0; j < kMostRows / 8; ++j) {
      if (j > 0 && (j % 2 == 0 || kMostRows == kNarrowRows) && 8 * j >= run_.tile.rows) break;
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        const float weight = slot.row_weights[first_row() + 8 * j + t];
        const float row_scale = kIsFp8 ? slot.row_scales[first_row() + 8 * j + t] : 1;
        const auto value = [&](int held) {
          return (accums[held / 2][4 * j + held % 2 * 2 + t] * row_scale * scales_[held] + biases_[held]) *
                 weight;
        };
        const u32 low = pack_intermediate(kDtype, value(0), value(1)),
                  high = pack_intermediate(kDtype, value(2), value(3));
        store_8_bytes_if(8 * j + t < rows, out + u64(8 * j + t) * stride, permute(low, high, 0x3210 ^ swaps),
                         permute(low, high, 0x7654 ^ swaps));
      }
    }
  }

  // The gate's code is long, so it is in a loop, and only this is written out for each pass.
  template <int kPass = 0>
  ITFS_DEVICE void take_pass(int pass, const float* weights, const Accums& accums,
                             float (&values)[2][kPassValues]) const {
    if constexpr ((kPass + 1) * kPassRows < kMostRows) {
      if (pass > kPass) return take_pass<kPass + 1>(pass, weights, accums, values);
    }
#pragma unroll
    for (int i = 0; i < 2 * kPassValues; ++i) {
      const int block = i % 2, at = i / 2, held = 2 * block + at / 2 % 2;
      pin(values[block][at] =
              accums[block][kPass * kPassValues + at] * weights[at / 4 * 2 + at % 2] * scales_[held] +
              biases_[held]);
    }
  }

  ITFS_DEVICE void finish_up(const Slot& slot, const Accums& accums) const {
#pragma unroll 1
    for (int row = 0; row < run_.tile.rows; row += kPassRows) {
      float values[2][kPassValues];
      float weights[kPassRows / 4];
#pragma unroll
      for (int i = 0; i < kPassRows / 4; ++i) {
        const int at = row + first_row() + i / 2 * 8 + i % 2;
        weights[i] = slot.row_weights[at] * (kIsFp8 ? slot.row_scales[at] : 1);
      }
      take_pass(row / kPassRows, weights, accums, values);
#pragma unroll 1
      for (int block = 0;; ++block) {
        gate<kPassValues>(mm_, values[0], [&](int i) { return mm_.gated ? values[1][i] : 1; });
        store_h(row, block, values[0]);
        if (mm_.gated || block == 1) break;
#pragma unroll
        for (int i = 0; i < kPassValues; ++i) values[0][i] = values[1][i];
      }
    }
  }

  ITFS_DEVICE void store_h(int row, int block, float (&values)[kPassValues]) const {
    const int columns[] = {column_ + own_row(2 * block), column_ + own_row(2 * block + 1)};
    if (columns[0] >= mm_.n) return;
    if (mm_.out_smooth.data) {
      const int first = run_.tile.group * mm_.n;
      const float factors[] = {load_float(mm_.out_smooth, first + columns[0]),
                               load_float(mm_.out_smooth, first + columns[1])};
#pragma unroll
      for (int i = 0; i < kPassValues; ++i) values[i] *= factors[i / 2 % 2];
    }
    const u32 order = columns[0] < columns[1] ? 0x3210 : 0x1032, stride = mm_.out_stride;
    const int rows = run_.tile.rows - row - first_row();
    u8* const out =
        opaque(out_ + u64(row) * stride + 4 * (kIsFp8 ? columns[0] / 2 : fragment_word(columns[0])));
    u32 words[kPassValues / 2];
    const auto pack = [&](Dtype dtype) {
#pragma unroll
      for (int i = 0; i < kPassValues / 2; ++i)
        words[i] = opaque(pack_intermediate(dtype, values[i / 2 * 4 + i % 2], values[i / 2 * 4 + i % 2 + 2]));
    };
    kFormat.dtype == kUint4&& mm_.out_dtype == kFp16 ? pack(kFp16) : pack(kBf16);
#pragma unroll
    for (int i = 0; i < kPassValues / 2; ++i) {
      const int below = i / 2 * 8 + i % 2;
      store_float_if(below < rows, reinterpret_cast<float*>(out + u64(below) * stride),
                     as_float(permute(words[i], 0, order)));
    }
  }

  const Matmul& mm_;
  const Run& run_;
  const int share_column_;  // the consumer's first, within a tile
  const u32 first_held_;
  u8* const out_;   // this lane's first row
  int column_ = 0;  // the consumer's first
  PendingValue scale_, bias_;
  float scales_[kHeldRows], biases_[kHeldRows];
};

}  // namespace itfs::weight_only
