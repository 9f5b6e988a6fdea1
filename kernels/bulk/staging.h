// Keeps a segment's rows, and the weights' scales for a run of items, in shared memory.
#pragma once
#include "bulk/segments.h"
#include "epilogue/gate.h"
#include "formats/input.h"

namespace itfs {

template <StreamRole kRole, bool kOneToken> class BulkStaging {
  static constexpr bool kByToken = kRole == kDownByToken, kIsTokenRow = kRole == kUp && kOneToken;
  static constexpr int kRoundSteps = kBulkConsumerThreads / kBlockVecs;

 public:
  ITFS_DEVICE BulkStaging(const BulkBlock& block) : block_(block), p_(block.p), mm_(block.p.mm) {}

  // Columns past k become zeros.
  ITFS_DEVICE void copy_rows(const Segment& segment) const {
    const int source = kRole == kUp ? token_of_pair(p_.routing, segment.pair) : segment.pair;
#pragma unroll 1
    for (int first = 2 * block_.warp; first < segment.rows * p_.steps; first += kRoundSteps) {
      const Place place = own_place(first, segment.rows);
      const u8* row = mm_.x.data + (kIsTokenRow ? 0 : read_lane(source, place.row) * mm_.x.stride);
      if (place.is_live)
        copy_16_bytes(&vec_at(place), row + place.vec * sizeof(Vec16), place.vec * 8 < mm_.k);
    }
  }

  // Called once the copies are complete. By token, lane i has row i's routing weight, which is multiplied
  // into that row's scales.
  ITFS_DEVICE void convert_rows(const Segment& segment, float weight) const {
    Input x = {mm_.x.data, mm_.x.dtype == kBf16 ? kBf16 : kFp16};
    if (kRole == kUp) x.smooth = mm_.x.smooth, x.fixed_scale = mm_.x.fixed_scale;
    if (kFormat.bits == 16 && !x.smooth.data) return;
    // The usual cases pass constants, so that their code has no branches and several vectors overlap.
    const bool is_common = kFormat.bits < 16 && x.dtype == kBf16 && !x.fixed_scale;
    const bool is_long = segment.rows * p_.steps > kRoundSteps;
    if (is_common && is_long && !x.smooth.data) {
      convert<3>({x.data, kBf16}, segment, weight);
    } else if (kByToken && is_common) {
      convert<1>({x.data, kBf16}, segment, weight);
    } else if (is_common && is_long && x.smooth.dtype == kFp32) {
      convert<4>({x.data, kBf16, 0, 0, {}, {x.smooth.data, kFp32}}, segment, weight);
    } else {
      convert<1>(x, segment, weight);
    }
  }

  // The scales of a range of columns are one contiguous stretch of their array. A gated matmul has two such
  // stretches, and by token there is one for each slot.
  ITFS_DEVICE void copy_scales(const Segment& segment, int first_column, int end_column) {
    first_column_ = first_column;
    const Scales& scales = p_.scales;
    const int stretches = kByToken ? segment.rows : 1 + (kRole == kUp && mm_.gated);
#pragma unroll 1
    for (int stretch = kByToken ? block_.warp : 0; stretch < stretches;
         stretch += kByToken ? kStreamWarps : 1) {
      const bool is_up = !kByToken && stretch;
      const int first = scales_before(first_column, is_up);
      const int count = scales_before(end_column - 1, is_up) - first + p_.row_scales;
      const GroupArrays arrays(mm_, kByToken ? read_lane(segment.group, stretch) : segment.group);
      const Array values = arrays.scales(scales);
      const int from = arrays.index * scales.group_stride + first;
      float* to = block_.at<float>(p_.layout.scales) + stretch * p_.layout.scale_pitch;
#pragma unroll 1
      for (int i = kByToken ? lane_index() : thread_index(); i < count;
           i += kByToken ? kLanes : kBulkConsumerThreads) {
        if (scales.values.dtype == kFp32) {
          copy_float(to + i, static_cast<const float*>(values.data) + from + i);
        } else {
          to[i] = load_scale(values, from + i);
        }
      }
    }
  }

  // Where a column's first scale is, counted in floats.
  ITFS_DEVICE int scale_index(int stretch, int column) const {
    return stretch * p_.layout.scale_pitch + scales_before(column, stretch) -
           scales_before(first_column_, stretch);
  }

 private:
  struct Place {
    int row, vec;
    bool is_live;
  };

  ITFS_DEVICE int scales_before(int column, bool is_up) const {
    return weight_scale_index(p_.scales, 0, column, is_up);
  }

  // A warp takes two steps at a time, counted over all rows.
  ITFS_DEVICE Place own_place(int first, int rows) const {
    const int index = first + lane_index() / kBlockVecs, step = lesser(index, rows * p_.steps - 1);
    const int row = kIsTokenRow ? 0 : u64(u32(step)) * p_.steps_divider >> 31;
    return {row, (step - row * p_.steps) * kBlockVecs + lane_index() % kBlockVecs, index == step};
  }

  ITFS_DEVICE Vec16& vec_at(const Place& place) const {
    return block_.at<Vec16>(p_.layout.rows + place.row * p_.layout.row_pitch)[place.vec];
  }

  // A thread converts the vectors that it copied.
  template <int kAtOnce>
  ITFS_DEVICE void convert(const Input& x, const Segment& segment, float weight) const {
    const int rows = segment.rows, first_factor = segment.group * mm_.k;
#pragma unroll 1
    for (int first = 2 * block_.warp; first < rows * p_.steps; first += kAtOnce * kRoundSteps) {
      ScaledVec wide[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Place place = own_place(first + i * kRoundSteps, rows);
        wide[i] = widen_vec(x, {place.is_live ? vec_at(place) : Vec16{}, 1},
                            first_factor + lesser(place.vec * 8, mm_.k - 8), mm_.operand);
        if (kByToken) wide[i].scale *= read_float_of_lane(weight, place.row);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Place place = own_place(first + i * kRoundSteps, rows);
        if (place.is_live) vec_at(place) = wide[i].vec;
        if (place.is_live && kWidens && place.vec % kBlockVecs == 0)
          block_.at<float>(p_.layout.row_scales)[place.row * p_.steps + u32(place.vec) / kBlockVecs] =
              wide[i].scale;
      }
    }
  }

  const BulkBlock& block_;
  const BulkParams& p_;
  const Matmul& mm_;
  int first_column_ = 0;  // whose scales are staged
};

}  // namespace itfs
