// Finishes a tile straight from the accumulators, a strip at a time, so the stages can go on filling.
#pragma once
#include "epilogue/gate.h"
#include "staged/mainloop.h"

namespace itfs {

// The channel scale and bias of a panel's rows, one row in each lane. They load while the tile is multiplied.
struct PanelChannels {
  u32 scale_bits = 0, bias_bits = 0;

  ITFS_DEVICE void load(const Matmul& mm, int group, int first_column) {
    const PanelRow row = panel_row(mm, cold_thread_index() % kPanelRows);
    const int column = lesser(first_column + row.column, mm.n - 1);
    const auto index = [&](const Scales& of) { return weight_scale_index(of, group, column, row.is_up); };
    if (kIsGemm && mm.alpha) scale_bits = as_bits(*mm.alpha);
    if (!kIsGemm && kFormat.has_scales && mm.channel_scales.values.data)
      scale_bits = load_scale_bits(mm.channel_scales.values, index(mm.channel_scales));
    if (!kIsGemm && mm.bias.values.data) bias_bits = load_bits(mm.bias.values, index(mm.bias));
  }

  ITFS_DEVICE float scale(const Matmul& mm) const {
    if (kIsGemm) return mm.alpha ? as_float(scale_bits) : mm.host_alpha;
    return kFormat.has_scales ? decode_scale_or_1(mm.channel_scales.values, scale_bits) : 1;
  }
};

template <class Layout> class StagedEpilogue {
  using Loop = StagedLoop<Layout>;
  static constexpr Dtype kOperand = Layout::kOperand;
  static constexpr int kPanels = Layout::kWarpPanels;
  // Up gives down its rows as operands, with a scale for each 128 columns.
  static constexpr bool kRequantizes = !kIsGemm && kScalesAccums;
  // A lane's results for one token lie side by side: both tiles' rows, or just the first's if gated.
  using Values = float[2][kLaneTokens * kAccumRows];

 public:
  static ITFS_DEVICE int first_column(const Matmul& mm, const StagedTile& tile, int panel) {
    return (tile.column * Layout::kPanels + panel) * panel_columns(mm);
  }

  ITFS_DEVICE StagedEpilogue(const Matmul& mm, const typename Layout::Stage& stage, int warp,
                             const PanelChannels (&channels)[kPanels])
      : mm_(mm), stage_(stage), tile_(stage.tail->tile), warp_(warp) {
    const float factor = kDequantizedFactor<kOperand> * (Layout::kHalvesWeights ? 2 : 1) *
                         (kOperand == kFp8fnuz && mm.x.dtype == kFp8 ? 2 : 1);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const float scale = channels[panel].scale(mm);
      const float bias = kIsGemm ? 0 : decode_or(0, mm.bias.values, channels[panel].bias_bits);
#pragma unroll
      for (int i = 0; i < 2 * kAccumRows; ++i) {
        const int holder = i / kAccumRows * 16 + mma_accum_row(lane_, i % kAccumRows * kLaneRows);
        const bool varies = !kIsGemm && kFormat.has_scales;
        scales_[panel][i] = (varies ? as_float(read_lane(as_bits(scale), holder)) : scale) * factor;
        biases_[panel][i] = kIsGemm ? 0 : as_float(read_lane(as_bits(bias), holder));
      }
    }
  }

  // The loop is rolled, since the gate's code is long.
  ITFS_DEVICE void run(Loop& loop, int strips) {
    if (kRequantizes && is_activated(mm_)) sync_block();  // x is done with, and lends its room
#pragma unroll 1
    for (int strip = 0; strip < strips; ++strip) {
      PanelSums<float> sums[kPanels];
      take<0, Layout::kWarpStrips>(loop, strip, sums);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        finish(sums[panel], panel, strip * kPanels + Loop::first_strip(warp_));
    }
  }

 private:
  // Registers can't be indexed, so this branches its way to a strip's.
  template <int kFirst, int kEnd>
  static ITFS_DEVICE void take(Loop& loop, int strip, PanelSums<float> (&sums)[kPanels]) {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    if constexpr (kEnd - kFirst == 1) {
#pragma unroll
      for (int i = 0; i < kPanels * 8 * kStripTiles; ++i) {
        const int panel = i / (8 * kStripTiles), tile = i / 4 % 2, x_tile = i / 8 % kStripTiles;
        sums[panel].sums[tile][x_tile][i % 4] = pinned(loop.accums[kFirst][panel].sums[tile][x_tile][i % 4]);
      }
    } else if (strip < kMiddle) {
      take<kFirst, kMiddle>(loop, strip, sums);
    } else {
      take<kMiddle, kEnd>(loop, strip, sums);
    }
  }

  ITFS_DEVICE void finish(PanelSums<float>& sums, int own_panel, int strip) {
    const int panel = Loop::first_panel(warp_) + own_panel, first = first_column(mm_, tile_, panel);
    const int owner = mma_accum_row(lane_, 0) / (ITFS_AMD ? kAccumRows : 1);
    const int column = first + owner * (2 * kAccumRows >> is_gated(mm_));
    float weights[kLaneTokens];
    bool live[kLaneTokens];
#pragma unroll
    for (int token = 0; token < kLaneTokens; ++token) {
      const int row = strip * kStripRows + lane_token(lane_, token);
      weights[token] = stage_.tail->row_weights[row];
      live[token] = row < tile_.rows && column < mm_.n && (!kIsGemm || weights[token] != 0);
    }
    Values values;
    const auto compute = [&](auto value_of) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneTokens * kAccumRows; ++i) {
        const int tile = i % 2, row = i / 2 % kAccumRows, token = i / 2 / kAccumRows,
                  channel = tile * kAccumRows + row;
        values[tile][i / 2] = value_of(sums.at(tile, row, token) * scales_[own_panel][channel],
                                       biases_[own_panel][channel], weights[token]);
      }
    };
    if (!is_activated(mm_)) {
      compute([](float sum, float bias, float weight) { return kIsGemm ? sum : (sum + bias) * weight; });
      if (kFormat.bits == 16 ? kFormat.dtype == kBf16 : mm_.out_dtype == kBf16) {
        store<2, 16>(values, strip, column, live,
                     [](float low, float high) { return pack_pair<kBf16>(low, high); });
      } else {
        store<2, 16>(values, strip, column, live,
                     [](float low, float high) { return pack_pair<kFp16>(low, high); });
      }
      return;
    }
    if constexpr (!kIsGemm) {
      compute([](float sum, float bias, float weight) { return sum * weight + bias; });
      activate_values(values, first);
      if constexpr (kRequantizes) requantize(values, panel, strip, column, live);
      const auto pack = [](float low, float high) {
        if constexpr (Layout::kOperandBits == 8)
          return pack_bytes<kOperand>(low, high);
        else
          return kRequantizes ? pack_pair<kFp16>(low, high) : pack_intermediate(kOperand, low, high);
      };
      if (mm_.gated) {
        store<1, Layout::kOperandBits>(values, strip, column, live, pack);
      } else {
        store<2, Layout::kOperandBits>(values, strip, column, live, pack);
      }
    }
  }

  // A gated layer's second tile ends as zeros.
  ITFS_DEVICE void activate_values(Values& values, int first_column) const {
    constexpr int kCount = kLaneTokens * kAccumRows;
    gate<kCount>(mm_, values[0], [&](int i) { return mm_.gated ? values[1][i] : 1; });
    if (mm_.gated) {
#pragma unroll
      for (float& value : values[1]) value = 0;
    } else {
      activate<kCount>(mm_.activation, values[1]);
    }
    if (!mm_.out_smooth.data) return;
    const int column = lesser(first_column + panel_row(mm_, lane_ % kPanelRows).column, mm_.n - 1);
    const float own = load_float(mm_.out_smooth, tile_.group * i64(mm_.n) + column);
#pragma unroll
    for (int i = 0; i < 2 * kAccumRows; ++i) {
      const int tile = i / kAccumRows, row = i % kAccumRows;
      const float by = as_float(read_lane(as_bits(own), tile * 16 + mma_accum_row(lane_, row * kLaneRows)));
#pragma unroll
      for (int token = 0; token < kLaneTokens; ++token) values[tile][token * kAccumRows + row] *= by;
    }
  }

  // The panels of a block of columns tell each other their largest values. Strips take turns at two tables,
  // so that one barrier is enough.
  ITFS_DEVICE void requantize(Values& values, int panel, int strip, int column, const bool* live) const {
    constexpr int kTablePanels = 8;
    float* const table = reinterpret_cast<float*>(stage_.x) + strip % 2 * kStripRows * kTablePanels;
#pragma unroll
    for (int token = 0; token < kLaneTokens; ++token) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 2 * kAccumRows; ++i)
        largest = max_or_nan(largest, magnitude(values[i % 2][token * kAccumRows + i / 2]));
      if (!live[token]) largest = 0;
#pragma unroll
      for (int mask = kMmaTokens / kLaneRows; mask < kLanes; mask *= 2)
        largest = max_or_nan(largest, as_float(read_xor_lane(as_bits(largest), mask)));
      if (lane_ < kMmaTokens / kLaneRows) table[lane_token(lane_, token) * kTablePanels + panel] = largest;
    }
    sync_block();
#pragma unroll
    for (int token = 0; token < kLaneTokens; ++token) {
      const Vec16* const fours =
          reinterpret_cast<const Vec16*>(table + lane_token(lane_, token) * kTablePanels);
      const Vec16 own = fours[panel / 4], other = fours[panel / 4 ^ mm_.gated];
      u32 largest = 0;  // magnitudes order as their bits do, and NaN comes last
#pragma unroll
      for (int i = 0; i < 4; ++i) largest = greater(largest, greater(own.words[i], other.words[i]));
      const float scale =
          kOperand == kFp16 ? fp16_scale_for(as_float(largest)) : narrow_scale_for(as_float(largest));
      const float inverse = kOperand == kFp16 ? inverse_of_power(scale) : fast_reciprocal(scale);
#pragma unroll
      for (int i = 0; i < 2 * kAccumRows; ++i) values[i % 2][token * kAccumRows + i / 2] *= inverse;
      if (!live[token] || column % kScaleBlock) continue;
      const int block = tile_.batch * ceil_div(mm_.n, kScaleBlock) + column / kScaleBlock;
      mm_.out_scales[block * scale_pitch(mm_.groups.rows) + tile_.first_row + strip * kStripRows +
                     lane_token(lane_, token)] = scale;
    }
  }

  // `pack` makes two values of kBits each.
  template <int kTiles, int kBits, class Pack>
  ITFS_DEVICE void store(const Values& values, int strip, int column, const bool* live, Pack pack) const {
    constexpr int kPairs = kTiles * kAccumRows / 2, kBytes = kPairs * kBits / 4;
    struct alignas(kBytes) Packed {
      Select<kBytes == 2, u16, u32> words[ceil_div(kBytes, 4)];
    };
    const int first_row = tile_.first_row + strip * kStripRows + lane_token(lane_, 0);
    u8* const first =
        mm_.out + tile_.batch * mm_.out_group_stride + first_row * mm_.out_stride + u32(column) * (kBits / 8);
#pragma unroll
    for (int token = 0; token < kLaneTokens; ++token) {
      Packed packed = {};
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float* pair = values[2 * i / kAccumRows] + token * kAccumRows + 2 * i % kAccumRows;
        packed.words[i * kBits / 16] |= pack(pair[0], pair[1]) << i * 2 * kBits % 32;
      }
      const int rows_on = token / kLaneRows * kMmaTokens + token % kLaneRows;
      if (live[token]) *reinterpret_cast<Packed*>(first + rows_on * mm_.out_stride) = packed;
    }
  }

  const Matmul& mm_;
  const typename Layout::Stage stage_;
  const StagedTile tile_;
  const int warp_;
  const u32 lane_ = cold_thread_index() % kLanes;
  float scales_[kPanels][2 * kAccumRows], biases_[kPanels][2 * kAccumRows];
};

}  // namespace itfs
