// The end of a tile of the weight-only kernel. Results go from the registers to memory.
#pragma once
#include "epilogue/gate.h"
#include "weight_only/mainloop.h"

namespace itfs::weight_only {

// A lane's accumulator 4j + 2s + t of block b is of seat 2b + s, and of row 8j + 2 * (lane % 4) + t of x.
class Epilogue {
 public:
  // `column` is the tile's first. Each lane starts to load one seat's scale and bias, for finish().
  ITFS_DEVICE Epilogue(const Matmul& mm, const Run& run, int column, int warp)
      : mm_(mm), run_(run), column_(column + warp / 4 * (kOwnRows >> mm.gated)), warp_(warp % 4) {
    const WeightRow row = weight_row(mm, column_, own_row(lane_index() % 4));
    const auto index = [&](const Scales& of) {
      return weight_scale_index(of, run.tile.group, row.column, row.is_up, 0);
    };
    if (mm.channel_scales.values.data)
      scale_bits_ = load_scale_bits(mm.channel_scales.values, index(mm.channel_scales));
    if (mm.bias.values.data) bias_bits_ = load_bits(mm.bias.values, index(mm.bias));
  }

  // `factor` multiplies every accumulator.
  ITFS_DEVICE void finish(const Slot& slot, float factor, Accums& accums) {
    const Array& scales = mm_.channel_scales.values;
    const float scale = decode_scale_or_1(scales, scale_bits_) * mm_.host_alpha * factor;
    const float bias = decode_or(0, mm_.bias.values, bias_bits_);
#pragma unroll
    for (int seat = 0; seat < kSeats; ++seat) {
      scales_[seat] = as_float(read_lane(as_bits(scale), lane_index() / 4 * 4 + seat));
      biases_[seat] = as_float(read_lane(as_bits(bias), lane_index() / 4 * 4 + seat));
    }
    if (run_.projection == kUpProjection) {
      finish_up(slot, accums);
    } else if (mm_.out_dtype == kBf16) {
      finish_down<kBf16>(slot, accums);
    } else {
      finish_down<kFp16>(slot, accums);
    }
  }

 private:
  static constexpr int kPassRows = 24, kPassValues = kPassRows / 2;

  ITFS_DEVICE int own_row(int seat) const {
    return seated_row(run_.projection, mm_.gated, warp_, lane_index() / 4, seat);
  }
  static ITFS_DEVICE int first_row() { return lane_index() % 4 * 2; }

  ITFS_DEVICE u8* first_out_row() const {
    return mm_.out + run_.tile.batch * mm_.out_group_stride +
           (run_.tile.first_row + first_row()) * mm_.out_stride;
  }

  template <Dtype kDtype> ITFS_DEVICE void finish_down(const Slot& slot, const Accums& accums) const {
    const int column = column_ + (own_row(0) & ~3), rows = column < mm_.n ? run_.tile.rows - first_row() : 0;
    const u32 swaps = 0x2222 * (own_row(0) & 3), stride = mm_.out_stride;
    u8* const out = opaque(first_out_row() + 2 * column);
#pragma unroll
    for (int j = 0; j < kMaxWidth / 8; ++j) {
      if (j > 0 && j % 2 == 0 && 8 * j >= run_.tile.rows) break;
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        const float weight = slot.row_weights[first_row() + 8 * j + t];
        const auto value = [&](int seat) {
          return (accums[seat / 2][4 * j + seat % 2 * 2 + t] * scales_[seat] + biases_[seat]) * weight;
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
    if constexpr ((kPass + 1) * kPassRows < kMaxWidth) {
      if (pass > kPass) return take_pass<kPass + 1>(pass, weights, accums, values);
    }
#pragma unroll
    for (int i = 0; i < 2 * kPassValues; ++i) {
      const int block = i % 2, at = i / 2, seat = 2 * block + at / 2 % 2;
      pin(values[block][at] =
              accums[block][kPass * kPassValues + at] * weights[at / 4 * 8 + at % 2] * scales_[seat] +
              biases_[seat]);
    }
  }

  ITFS_DEVICE void finish_up(const Slot& slot, const Accums& accums) const {
#pragma unroll 1
    for (int row = 0; row < run_.tile.rows; row += kPassRows) {
      float values[2][kPassValues];
      take_pass(row / kPassRows, slot.row_weights + row + first_row(), accums, values);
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
    u8* const out = opaque(first_out_row() + u64(row) * stride + 4 * fragment_word(columns[0]));
#pragma unroll
    for (int i = 0; i < kPassValues / 2; ++i) {
      const int at = i / 2 * 4 + i % 2, below = i / 2 * 8 + i % 2;
      const u32 word = permute(pack_intermediate(mm_.out_dtype, values[at], values[at + 2]), 0, order);
      store_float_if(below < rows, reinterpret_cast<float*>(out + u64(below) * stride), as_float(word));
    }
  }

  const Matmul& mm_;
  const Run& run_;
  const int column_, warp_;  // the consumer's first column, and the warp within it
  u32 scale_bits_ = 0, bias_bits_ = 0;
  float scales_[kSeats], biases_[kSeats];
};

}  // namespace itfs::weight_only
