// One step of K. A warp keeps its panel's weights in registers, widened once, while the strips of x pass by.
// So a tile's time follows its rows, and scaling a strip's sums needs few registers.
#pragma once
#include "formats/dequantize.h"
#include "staged/layout.h"

namespace itfs {

constexpr int kStripTiles = kStripRows / kMmaTokens;
constexpr int kLaneTokens = kStripTiles * kLaneRows;  // of a strip, in a lane's accumulators

// Which row of a strip that is.
ITFS_DEVICE int lane_token(u32 lane, int i) {
  return i / kLaneRows * kMmaTokens + mma_accum_token(lane, i % kLaneRows);
}

// A panel times a strip.
template <class Number> struct PanelSums {
  Number sums[2][kStripTiles][4];

  ITFS_DEVICE Number& at(int tile, int row, int token) {
    return sums[tile][token / kLaneRows][row * kLaneRows + token % kLaneRows];
  }
};

template <class Layout> class StagedLoop {
  static constexpr Dtype kOperand = Layout::kOperand;
  static constexpr int kStrips = Layout::kStrips;

  // A fragment is the stretch of K that is read from shared memory at once: for a lane, kVecs vectors a row.
  static constexpr int kVecs = ITFS_AMD && kOperand == kFp8 ? 2 : 1, kWords = 4 * kVecs;
  static constexpr int kFragments = 2 * Layout::kXLines / kVecs;
  // The fragments of weights that are in registers together.
  static constexpr int kHeld = 2 / kVecs;

  // A wave has fewer multiplies in a strip. So on AMD a branch skips two strips, and the fragments of the
  // next two are read before them. On NVIDIA a fragment's registers are read into again as soon as they are
  // free.
  static constexpr int kRun = ITFS_AMD && kOperand != kFp8fnuz ? 2 : 1;
  static constexpr int kAhead = ITFS_AMD ? kRun * kHeld : 2, kXHeld = ITFS_AMD ? 2 * kAhead : kAhead;
  static constexpr bool kLoadsMatrices = !ITFS_AMD && !Layout::kWidensWeights;

  // So many strips are multiplied even if empty. With no branch, their multiplies hide the other work of a
  // step.
  static constexpr int kSureStrips = ITFS_AMD ? 0 : Layout::kPanels / 4;

  template <int kCount> struct alignas(4 * kCount) Floats {
    float values[kCount];
  };
  using FloatPair = Floats<2>;
  using LaneFloats = Floats<kLaneRows>;
  using XFragment = u32[kStripTiles][kWords];
  using WeightFragment = u32[2][kLaneRows][kWords];

 public:
  PanelSums<float> accums[kStrips] = {};

  // Where a lane reads in a stage. XOR leads from its first vectors of x and w to the others.
  // Where weights are widened, it has an unbroken quarter of the step, which is one vector of weights.
  struct Places {
    u32 x, w, scales, x_scales;

    ITFS_DEVICE explicit Places(u32 stage) {
      const u32 thread = thread_index(), warp = thread / kLanes, lane = thread % kLanes;
      const u32 line = mma_line(lane), quarter = mma_quarter(lane);
      if (kLoadsMatrices) {
        x = Layout::x_offset(lane % 8, lane / 8), w = Layout::w_offset(lane % 16, lane / 16);
      } else {
        x = Layout::x_offset(line, quarter * (Layout::kWidensWeights ? kFragments : 1));
        w = Layout::w_offset(line, quarter);
      }
      w += warp * kPanelRows * Layout::kWeightBytes;
      scales = kFormat.has_groups ? thread * sizeof(LaneScales) : warp * 8;
      x_scales = lane_token(lane, 0) * 4;
      move(stage);
    }

    ITFS_DEVICE void move(u32 bytes) { x += bytes, w += bytes, scales += bytes, x_scales += bytes; }
  };

  // Multiplies at least the first `strips` strips. It calls between(i) before strip i, empty or not.
  template <class Between>
  ITFS_DEVICE void multiply(u8* shared, const Places& places, int strips, Between between) {
    Vec16 packed[2 * kLaneRows];
#pragma unroll
    for (int i = 0; Layout::kWidensWeights && i < 2 * kLaneRows; ++i)
      packed[i] = at<Vec16>(shared, places.w, i * (16 / kLaneRows) * Layout::kWeightBytes);
    const LaneScales group_scales =
        kFormat.has_groups ? at<LaneScales>(shared, places.scales, Layout::kGroupScales) : LaneScales{};
    const FloatPair block_scales =
        kScalesAccums ? at<FloatPair>(shared, places.scales, Layout::kBlockScales) : FloatPair{};
    // A wave's lane has one token in each strip, so it can hold all of their scales.
    float x_scales[kStrips][kLaneTokens];
    const auto read_x_scales = [&](int strip) {
#pragma unroll
      for (int i = 0; i < kLaneTokens; i += kLaneRows) {
        const int offset = Layout::kXScales + (strip * kStripRows + lane_token(0, i)) * 4;
        const auto read = at<LaneFloats>(shared, places.x_scales, offset);
#pragma unroll
        for (int j = 0; j < kLaneRows; ++j) x_scales[strip][i + j] = read.values[j];
      }
    };
#pragma unroll
    for (int strip = 0; kScalesAccums && ITFS_AMD && strip < kStrips; ++strip) read_x_scales(strip);

#pragma unroll
    for (int first = 0; first < kFragments; first += kHeld) {
      WeightFragment w[kHeld];
      XFragment x[kXHeld];
      // At worst this reads from just past the last strip.
      const auto read_ahead = [&](int i) {
        if (i / kHeld < kStrips) read_x(shared, places.x, i / kHeld, first + i % kHeld, x[i % kXHeld]);
      };
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        read_ahead(i);
        if (i >= kHeld) continue;
        if constexpr (Layout::kWidensWeights) {
          widen_weights(packed, group_scales, first + i, w[i]);
        } else {
          read_weights(shared, places.w, first + i, w[i]);
        }
      }
#pragma unroll
      for (int run = 0; run < kStrips; run += kRun) {
        if (first == 0) between(run);
        if (run >= kSureStrips && run >= strips) continue;
#pragma unroll
        for (int i = 0; ITFS_AMD && i < kAhead; ++i) read_ahead(run * kHeld + kAhead + i);
        keep_order();
#pragma unroll
        for (int strip = run; strip < run + kRun; ++strip) {
          const auto multiply_into = [&](auto& sums) {
#pragma unroll
            for (int i = 0; i < kHeld; ++i) {
              const int place = strip * kHeld + i;
#pragma unroll
              for (int t = 0; t < 2 * kStripTiles; ++t) {
                const int tile = t / kStripTiles, x_tile = t % kStripTiles;
                mma_words<kOperand>(sums.sums[tile][x_tile], w[i][tile], x[place % kXHeld][x_tile]);
              }
              if (!ITFS_AMD) read_ahead(place + kAhead);
            }
          };
          if constexpr (kScalesAccums) {
            Part part = empty_part();
            if (!ITFS_AMD) read_x_scales(strip);
            multiply_into(part);
            add_scaled(part, block_scales.values, x_scales[strip], accums[strip]);
          } else {
            multiply_into(accums[strip]);
          }
        }
      }
    }
  }

 private:
  using Part = PanelSums<Select<kOperand == kInt8, int, float>>;
  // Integer sums start from this float's bits, so that a subtraction converts them. They stay within 2^21.
  static constexpr float kRounder = 0x1.8p23f;

  static ITFS_DEVICE Part empty_part() {
    Part part = {};
#pragma unroll
    for (int i = 0; kOperand == kInt8 && i < 8 * kStripTiles; ++i)
      part.sums[i / 4 % 2][i / 8][i % 4] = int(as_bits(kRounder));
    return part;
  }

  static ITFS_DEVICE float value_of(float sum) { return sum; }
  static ITFS_DEVICE float value_of(int sum) { return as_float(sum) - kRounder; }

  static ITFS_DEVICE void add_scaled(Part& part, const float (&block_scales)[2], const float* x_scales,
                                     PanelSums<float>& accums) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneTokens; ++i) {
      const int tile = i % 2, token = i / 2;
      const float factor = block_scales[tile] * x_scales[token];
#pragma unroll
      for (int row = 0; row < kAccumRows; ++row)
        accums.at(tile, row, token) += value_of(part.at(tile, row, token)) * factor;
    }
  }

  static ITFS_DEVICE void read_vec(const u8* from, u32* words) {
    const Vec16 vec = *reinterpret_cast<const Vec16*>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = vec.words[i];
  }

  static ITFS_DEVICE void read_x(u8* shared, u32 place, int strip, int fragment, XFragment& x) {
#pragma unroll
    for (int i = 0; i < kStripTiles * kVecs; ++i) {
      const int tile = i / kVecs, vec = Layout::kWidensWeights ? fragment : 4 * (fragment + i % kVecs);
      const u8* const from =
          &at<u8>(shared, place ^ vec * 16,
                  Layout::kX + strip * Layout::kStripBytes + tile * kMmaTokens * kLineBytes);
      if constexpr (kLoadsMatrices) {
        load_matrices(from, x[tile]);
      } else {
        read_vec(from, x[tile] + i % kVecs * 4);
      }
    }
  }

  static ITFS_DEVICE void read_weights(u8* shared, u32 place, int fragment, WeightFragment& w) {
    constexpr int kParts = kVecs * kLaneRows;
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int tile = i / kParts, part = i % kParts, vec = 4 * fragment + part * 4 / kLaneRows;
      const u8* const from = &at<u8>(shared, place ^ vec * 16, tile * 16 * Layout::kWeightBytes);
      auto& to = w[tile];
      if constexpr (kLoadsMatrices) {
        // In this order the four registers are those of one mma.
        u32 words[4];
        load_matrices(from, words);
#pragma unroll
        for (int j = 0; j < 4; ++j) to[j % 2][2 * part + j / 2] = words[j];
      } else {
        read_vec(from, to[0] + 4 * part);
      }
    }
  }

  static ITFS_DEVICE void widen_weights(const Vec16 (&packed)[2 * kLaneRows], const LaneScales& scales,
                                        int fragment, WeightFragment& w) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      const u32* const words = packed[i].words + fragment * kFormat.bits / 4;
      const u32 low = pick_bytes<0x1010>(scales.words[i], 0), high = pick_bytes<0x3232>(scales.words[i], 0);
      const Vec16 vec =
          dequantize<kOperand>(words, {fragment * LaneScales::kGroups < kFragments ? low : high, high});
#pragma unroll
      for (int j = 0; j < 4; ++j) w[i / kLaneRows][i % kLaneRows][j] = vec.words[j];
    }
  }
};

}  // namespace itfs
