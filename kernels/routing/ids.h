// Reads topk_ids, topk_weight, expert_mask and expert_map.
#pragma once
#include "numbers/numbers.h"

namespace itfs {

// pair / topk, by a multiplication, since a division takes twenty instructions. The estimate can be one too
// large, which the last line corrects.
ITFS_DEVICE int token_of_pair(const Routing& routing, int pair) {
  const int token = routing.topk_divider ? u64(u32(pair)) * routing.topk_divider >> 32 : pair;
  return token - (token * routing.topk > pair);
}

ITFS_DEVICE i64 pair_index(const Routing& routing, i64 stride, int pair) {
  return stride == routing.topk ? pair : pair + token_of_pair(routing, pair) * (stride - routing.topk);
}

ITFS_DEVICE bool is_shared_pair(const Routing& routing, int pair) {
  return routing.has_shared && pair + 1 == (token_of_pair(routing, pair) + 1) * routing.topk;
}

ITFS_DEVICE i64 load_id(const Routing& routing, i64 index) {
  const Array& ids = routing.ids;
  return ids.dtype == kInt32 ? static_cast<const u32*>(ids.data)[index]
                             : static_cast<const i64*>(ids.data)[index];
}

// The shared expert's pair has no id, and gives one that names no expert.
ITFS_DEVICE i64 id_of_pair(const Routing& routing, int pair) {
  return is_shared_pair(routing, pair) ? -1 : load_id(routing, pair_index(routing, routing.ids_stride, pair));
}

// The expert that an id names, or -1. A map is applied here, but a mask is not: with one, the result is a
// global expert, for local_expert().
ITFS_DEVICE int expert_of_id(const Routing& routing, i64 id) {
  if (u64(id) >= u64(routing.id_count)) return -1;
  if (!routing.map.data) return id;
  const i64 local = load_integer(routing.map, id);
  return u64(local) < u64(routing.experts - routing.has_shared) ? int(local) : -1;
}

// For a caller that has loaded the pair's id already.
ITFS_DEVICE int expert_of_pair(const Routing& routing, int pair, i64 id) {
  return is_shared_pair(routing, pair) ? routing.experts - 1 : expert_of_id(routing, id);
}

ITFS_DEVICE int expert_of_pair(const Routing& routing, int pair) {
  return expert_of_pair(routing, pair, id_of_pair(routing, pair));
}

// Loading and decoding are separate, as for load_bits(). But with a shared expert the weights come from two
// arrays, and then the bits are those of the finished float.
ITFS_DEVICE u32 weight_bits_of_pair(const Routing& routing, int pair) {
  const i64 index = pair_index(routing, routing.weights_stride, pair);
  if (!routing.has_shared) return load_bits(routing.weights, index);
  const bool is_shared = is_shared_pair(routing, pair);
  const Array array = is_shared ? routing.shared_weights : routing.weights;
  if (!array.data) return as_bits(1);
  const float weight =
      load_float(array, is_shared ? token_of_pair(routing, pair) * routing.shared_weights_stride : index);
  return as_bits(is_shared ? weight : weight * routing.routed_scale);
}

ITFS_DEVICE float decode_weight(const Routing& routing, u32 bits) {
  return decode(routing.has_shared ? kFp32 : routing.weights.dtype, bits);
}

// The factor for an expert's output, given the bits of its pair's routing weight.
ITFS_DEVICE float output_weight(const Routing& routing, u32 bits) {
  return routing.weight_on_input ? 1 : decode_weight(routing, bits);
}

// An FP16 addend may have saturated. The true sum is then unknown, so it becomes NaN unless it saturates too.
ITFS_DEVICE float plus_addend(Dtype dtype, float sum, float addend) {
  const bool is_unknown = magnitude(addend) == kLargestFp16 && magnitude(sum + addend) < kLargestFp16;
  return dtype == kFp16 && is_unknown ? as_float(kNanBits) : sum + addend;
}

// The same for one column of a token, whose addend has the output's dtype.
ITFS_DEVICE float plus_addend(const Routing& routing, Dtype dtype, float sum, int token, int column) {
  const u16* row = reinterpret_cast<const u16*>(routing.addend + token * routing.addend_stride);
  return plus_addend(dtype, sum, decode(dtype, row[column]));
}

ITFS_DEVICE bool is_here(const Routing& routing, int expert) {
  return load_integer(routing.mask, expert) == 1;
}

// A global expert's index in the weights, or -1. A whole warp calls it, with the same expert in every lane.
ITFS_DEVICE int local_expert(const Routing& routing, int expert) {
  if (!routing.mask.data || expert < 0) return expert;
  if (!is_here(routing, expert)) return -1;
  int local = 0;
#pragma unroll 1
  for (int first = 0; first < expert; first += kLanes) {
    const int other = first + lane_index();
    local += count_lanes(ballot(other < expert && is_here(routing, other)));
  }
  return local < routing.experts ? local : -1;
}

}  // namespace itfs
