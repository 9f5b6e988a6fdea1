// The portable mainloop for many rows: both operands pass through shared memory, 128 bytes of K at a
// time, and the next step waits in registers meanwhile.
//
// Four warps, two by two, each multiply 64 weight rows by kLanes tokens. One buffer is enough, since
// a second block on the same processor computes while this one is at its barriers.
#pragma once
#include "epilogue/gate.h"
#include "numbers/tile_cursor.h"
#include "staged/params.h"
#include "steps/prepare.h"

namespace itfs {

constexpr int kStagedThreads = kStagedWarps * kLanes;
constexpr int kRowVecs = 8;

template <int kRows> struct SwizzledRows {
  Vec16 vecs[kRows * kRowVecs];

  // Spreads the lanes that access memory together over the banks, on both vendors. The pattern
  // repeats every 8 rows, so a constant multiple of 8 in `rows_on` costs no register.
  ITFS_DEVICE Vec16& at(u32 row, u32 vec, int rows_on) {
    return (vecs + row * kRowVecs + (vec ^ row % 2 * 5 ^ row / 2 % 4))[rows_on * kRowVecs];
  }
};

struct StagedOperands {
  SwizzledRows<kStagedWeights> w;
  SwizzledRows<kStagedTokens> x;
};

// One thread's share of an operand's step: 16 bytes of some rows, which become kGrowth vectors each.
template <int kRows, int kGrowth> class OperandLoader {
  static constexpr int kChunks = kRowVecs / kGrowth, kRowsAtOnce = kStagedThreads / kChunks;
  static constexpr int kLoads = kRows / kRowsAtOnce;

 public:
  // `source(i)` is the row in memory that is the tile's row i.
  template <class Source> ITFS_DEVICE explicit OperandLoader(Source source) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) sources_[i] = source(first_row() + i * kRowsAtOnce);
  }

  // Past the end of a row, `bytes_left` on, come zeros.
  ITFS_DEVICE void load(const u8* step, i64 stride, int bytes_left) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) held_[i] = {};
    if (chunk() * int(sizeof(Vec16)) >= bytes_left) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      held_[i] = reinterpret_cast<const Vec16*>(step + sources_[i] * stride)[chunk()];
  }

  // `convert` makes a vector from 4 / kGrowth words.
  template <class Convert> ITFS_DEVICE void store(SwizzledRows<kRows>& to, Convert convert) const {
#pragma unroll
    for (int i = 0; i < kLoads * kGrowth; ++i) {
      const int load = i / kGrowth, part = i % kGrowth;
      to.at(first_row(), chunk() * kGrowth + part, load * kRowsAtOnce) =
          convert(held_[load].words + part * 4 / kGrowth);
    }
  }

 private:
  static ITFS_DEVICE int chunk() { return u32(thread_index()) % kChunks; }
  static ITFS_DEVICE int first_row() { return u32(thread_index()) / kChunks; }

  u32 sources_[kLoads];
  Vec16 held_[kLoads];
};

// The rows of w that a tile reads. When gated, a warp has 32 gate rows and then their 32 up rows.
struct TileWeights {
  int first_column, n;
  bool gated;

  ITFS_DEVICE int column(int i) const {
    return lesser(first_column + (gated ? i / 64 * 32 + i % 32 : i), n - 1);
  }
  ITFS_DEVICE bool is_up(int i) const { return gated && i % 64 >= 32; }
};

template <StagedMode kMode> class StagedLoop {
  static constexpr Dtype kOperand = kMode == kBytes ? kNarrow : kWide;
  static constexpr int kOperandBits = bits_of(kOperand);
  static constexpr int kStepK = kRowVecs * 128 / kOperandBits;
  // A MoE layer's rows were rewritten as operands beforehand. A GEMM has no workspace for that.
  static constexpr int kInputBits = kIsGemm ? 8 : kOperandBits;
  static constexpr int kScales = kMode == kWidenedFine ? 2 : 1;  // of a row of w, in a step
  static constexpr int kBlockWords = 8 / kScales;                // of a lane, for one row and one scale
  static constexpr bool kHalves = kOperand == kFp8fnuz;

 public:
  float accums[4][4][4] = {};  // [16 weight rows][kMmaTokens tokens]

  static ITFS_DEVICE int first_weight() { return u32(thread_index()) / kLanes % 2 * 64; }
  static ITFS_DEVICE int first_token() { return u32(thread_index()) / kLanes / 2 * kLanes; }

  ITFS_DEVICE void run(const StagedParams& p, const Tile& tile, const TileWeights& weights,
                       StagedOperands& shared) {
    const Matmul& mm = p.mm;
    const bool prepared = kIsGemm && mm.prepared;
    // Interleaved up rows lie half a stride after their gates, so rows are counted in half strides.
    const int w_rows = 1 << (!kIsGemm && mm.w_up_offset && mm.w_up_offset < mm.w_stride),
              up_rows = w_rows > 1 ? 1 : mm.n;
    const auto x_row = [&](int i) { return greater(source_row(mm, tile, i), 0); };
    OperandLoader<kStagedWeights, kOperandBits / kFormat.bits> w([&](int i) {
      return prepared ? prepared_row(weights.column(i))
                      : weights.column(i) * w_rows + weights.is_up(i) * up_rows;
    });
    OperandLoader<kStagedTokens, kOperandBits / kInputBits> x(x_row);

    // A lane loads one scale of each operand, and the warp shares them by shuffles.
    const int lane = lane_index(), w_scale_row = first_weight() + lane % 4 * 16;
    const int x_scale_row = x_row(first_token() + lane);
    [[maybe_unused]] const float* x_scales = static_cast<const float*>(mm.x.scales.values.data);
    u32 w_scale = 0;
    float x_scale = 1;
    const auto load = [&](int k) {
      const i64 w_offset = prepared ? k / 128 * i64(mm.n) * 128 + k % 128 : k / 8 * kFormat.bits;
      const i64 x_offset = k / 8 * i64(!kIsGemm && p.spread ? 16 : kInputBits);
      const int eights = lesser(mm.k - k, int(kStepK)) / 8;
      w.load(mm.w + tile.group * mm.w_group_stride + w_offset, mm.w_stride >> (w_rows - 1),
             eights * kFormat.bits);
      x.load(mm.x.data + tile.batch * mm.x.group_stride + x_offset, mm.x.stride, eights * kInputBits);
      if constexpr (kFormat.has_scales) {
        const int column = lesser(k + lane / 4 % kScales * 32, mm.k - 1);
        const Scales& of_w = mm.block_scales;
        if (of_w.values.data)
          w_scale =
              load_scale_bits(of_w.values, weight_scale_index(of_w, tile.group, weights.column(w_scale_row),
                                                              weights.is_up(w_scale_row), column));
        if (x_scales) x_scale = x_scales[scale_index(mm.x.scales, tile.batch, x_scale_row, k)];
      }
    };

    const bool has_tokens = warp_index() / 2 * kLanes < tile.rows;
    const float doubling =
        (kHalves && kFormat.dtype == kFp8 ? 2 : 1) * (kHalves && mm.x.dtype == kFp8 ? 2 : 1);
    load(0);
    for (int k = 0; k < mm.k; k += kStepK) {
      sync_block();
      w.store(shared.w, [](const u32* words) { return as_operand<kFormat.dtype>(words); });
      store_input(x, mm.x.dtype, shared.x);
      const float w_factor = decode_scale_or_1(mm.block_scales.values, w_scale) * doubling;
      const float x_factor = x_scale;
      sync_block();
      if (k + kStepK < mm.k) load(k + kStepK);
      if (!has_tokens) continue;
#pragma unroll 1
      for (int block = 0; block < kScales; ++block) multiply(shared, block, w_factor, x_factor);
    }
  }

 private:
  template <Dtype kDtype> static ITFS_DEVICE Vec16 as_operand(const u32* words) {
    if constexpr (kMode != kBytes) return widen<kDtype>(words);
    return kHalves && kDtype == kFp8 ? halved_as_fnuz(words) : vec_of(words);
  }

  template <class X>
  static ITFS_DEVICE void store_input(const X& x, Dtype dtype, SwizzledRows<kStagedTokens>& to) {
    if constexpr (!kIsGemm && !kHalves) {
      x.store(to, [](const u32* words) { return vec_of(words); });
    } else if (dtype == kFp8) {
      x.store(to, [](const u32* words) { return as_operand<kFp8>(words); });
    } else {
      x.store(to, [](const u32* words) { return as_operand<kFp8fnuz>(words); });
    }
  }

  // Of every four vectors in a row, a lane takes one.
  template <int kRows>
  static ITFS_DEVICE void read_row(SwizzledRows<kRows>& from, int first, int row, int block,
                                   u32 (&words)[kBlockWords]) {
#pragma unroll
    for (int i = 0; i < kBlockWords / 4; ++i) {
      const Vec16 vec =
          from.at(first + mma_line(lane_index()), (block + i) * 4 + mma_quarter(lane_index()), row);
#pragma unroll
      for (int word = 0; word < 4; ++word) words[4 * i + word] = vec.words[word];
    }
  }

  ITFS_DEVICE void multiply(StagedOperands& shared, int block, float w_factor, float x_factor) {
    constexpr int kAccumTokens = kLaneRows;  // that a lane has in one mma's accumulators
    u32 x[4][kBlockWords];
    float x_factors[4][kAccumTokens];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      read_row(shared.x, first_token(), t * kMmaTokens, block, x[t]);
#pragma unroll
      for (int i = 0; kFormat.has_scales && i < kAccumTokens; ++i) {
        x_factors[t][i] =
            as_float(read_lane(as_bits(x_factor), t * kMmaTokens + mma_accum_token(lane_index(), i)));
      }
    }
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      u32 w[kLaneRows][kBlockWords];
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) read_row(shared.w, first_weight(), tile * 16 + r * 8, block, w[r]);
      const float factor = kFormat.has_scales ? as_float(read_lane(as_bits(w_factor), block * 4 + tile)) : 1;
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        float part[4] = {};
        mma_words<kOperand>(kFormat.has_scales ? part : accums[tile][t], w, x[t]);
#pragma unroll
        for (int i = 0; kFormat.has_scales && i < 4; ++i)
          accums[tile][t][i] += part[i] * (factor * x_factors[t][i % kAccumTokens]);
      }
    }
  }
};

}  // namespace itfs
