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

ITFS_DEVICE i64 id_of_pair(const Routing& routing, int pair) {
  const i64 index = pair_index(routing, routing.ids_stride, pair);
  const Array& ids = routing.ids;
  return ids.dtype == kInt32 ? static_cast<const u32*>(ids.data)[index]
                             : static_cast<const i64*>(ids.data)[index];
}

// The expert that an id names, or -1. A map is applied here, but a mask is not: with one, the result is a
// global expert, for local_expert().
ITFS_DEVICE int expert_of_id(const Routing& routing, i64 id) {
  if (u64(id) >= u64(routing.id_count)) return -1;
  if (!routing.map.data) return id;
  const i64 local = load_integer(routing.map, id);
  return u64(local) < u64(routing.experts) ? int(local) : -1;
}

ITFS_DEVICE int expert_of_pair(const Routing& routing, int pair) {
  return expert_of_id(routing, id_of_pair(routing, pair));
}

ITFS_DEVICE u32 weight_bits_of_pair(const Routing& routing, int pair) {
  return load_bits(routing.weights, pair_index(routing, routing.weights_stride, pair));
}

// The factor for an expert's output, given the bits of its pair's routing weight.
ITFS_DEVICE float output_weight(const Routing& routing, u32 bits) {
  return routing.weight_on_input ? 1 : decode(routing.weights.dtype, bits);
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
