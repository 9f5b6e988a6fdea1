// moe_sorting: a stable counting sort, in one launch and with no scratch memory. Every block counts
// all the ids itself, and then places its own share of the pairs.
#include "routing/ids.h"
#include "routing/router.h"
#include "routing/sorting_params.h"

namespace itfs {

// Indexed by global expert.
struct SortingShared {
  int next[kMaxGlobalExperts];  // counts the pairs before this block's share; then the next free entry
  int end[kMaxGlobalExperts];   // counts the others; then where the expert's padding starts
  short local[kMaxGlobalExperts];
};

ITFS_DEVICE void count_pairs(const Routing& routing, int share_start, SortingShared& shared) {
  constexpr int kAtOnce = 8;
  const int pairs = routing.tokens * routing.topk;
  for (int base = thread_index(); base < pairs; base += kAtOnce * kSortingThreads) {
    i64 ids[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      ids[i] = id_of_pair(routing, lesser(base + i * kSortingThreads, pairs - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = base + i * kSortingThreads, expert = expert_of_id(routing, ids[i]);
      if (pair < pairs && expert >= 0)
        add_shared((pair < share_start ? shared.next : shared.end) + expert, 1);
    }
  }
}

// One warp turns the counts into places.
ITFS_DEVICE void lay_out(const SortingParams& p, SortingShared& shared) {
  const Routing& routing = p.routing;
  int entries = 0, locals = 0;
  for (int first = 0; first < routing.global_experts; first += kLanes) {
    const int expert = first + lane_index();
    const bool here = expert < routing.global_experts && (!routing.mask.data || is_here(routing, expert));
    const int count = here ? shared.next[expert] + shared.end[expert] : 0,
              padded = round_up(count, p.block_size);
    const int start = entries + sum_up_to_lane(padded) - padded;
    const LaneMask votes = ballot(here);
    shared.local[expert] = here ? locals + count_lanes(votes & lanes_below(lane_index())) : -1;
    shared.next[expert] += start;
    shared.end[expert] = start + count;
    entries = read_lane(start + padded, kLanes - 1);
    locals += count_lanes(votes);
  }
}

// One warp places the pairs from `first` to `end`, in their order.
ITFS_DEVICE void place_pairs(const SortingParams& p, int first, int end, SortingShared& shared) {
  const Routing& routing = p.routing;
  for (; first < end; first += kLanes) {
    const int pair = lesser(first + lane_index(), end - 1), expert = expert_of_pair(routing, pair);
    const float weight = decode(routing.weights.dtype, weight_bits_of_pair(routing, pair));
    const bool placed = first + lane_index() < end && expert >= 0 && shared.local[expert] >= 0;
    LaneMask alike = ballot(placed);
    for (int bit = 1; bit < routing.global_experts; bit *= 2) {
      const LaneMask with_bit = ballot(expert & bit);
      alike &= expert & bit ? with_bit : ~with_bit;
    }
    const int rank = count_lanes(alike & lanes_below(lane_index()));
    const int leader = placed ? count_lanes(~alike & (alike - 1)) : 0;
    const int start = placed && rank == 0 ? add_shared(shared.next + expert, count_lanes(alike)) : 0;
    const int entry = read_lane(start, leader) + rank;
    if (!placed) continue;
    const int token = token_of_pair(routing, pair);
    p.token_ids[entry] = (pair - token * routing.topk) << 24 | token;
    p.weights[entry] = weight;
  }
}

// Writes all that is not a pair: the padding, each block's expert, and the counts.
ITFS_DEVICE void fill_rest(const SortingParams& p, const SortingShared& shared) {
  constexpr int kWarps = kSortingThreads / kLanes;
  const Routing& routing = p.routing;
  const auto blocks_before = [&](int expert) {
    return expert ? ceil_div(shared.end[expert - 1], p.block_size) : 0;
  };
  const auto pad = [&](int entry) {
    p.token_ids[entry] = routing.topk << 24 | routing.tokens, p.weights[entry] = 0;
  };

  for (int expert = block_x() * kWarps + warp_index(); expert < routing.global_experts;
       expert += grid_x() * kWarps) {
    const int end = blocks_before(expert + 1);
    for (int block = blocks_before(expert) + lane_index(); block < end; block += kLanes) {
      p.expert_ids[block] = shared.local[expert];
    }
    for (int entry = shared.end[expert] + lane_index(); entry < end * p.block_size; entry += kLanes)
      pad(entry);
  }

  const int used = blocks_before(routing.global_experts);
  const int thread = block_x() * kSortingThreads + thread_index(), threads = grid_x() * kSortingThreads;
  for (int entry = used * p.block_size + thread; entry < p.length; entry += threads) pad(entry);
  for (int block = used + thread; block < ceil_div(p.length, p.block_size); block += threads)
    p.expert_ids[block] = -1;
  if (thread < p.count_of_counts) p.counts[thread] = thread ? routing.tokens : used * p.block_size;
}

ITFS_DEVICE void sort(const SortingParams& p) {
  ITFS_BLOCK_SHARED SortingShared shared;
  const int pairs = p.routing.tokens * p.routing.topk, share = ceil_div(pairs, grid_x());
  const int first = block_x() * share;
  for (int i = thread_index(); i < p.routing.global_experts; i += kSortingThreads)
    shared.next[i] = shared.end[i] = 0;
  wait_for_previous_kernel();
  sync_block();
  count_pairs(p.routing, first, shared);
  sync_block();
  if (warp_index() == 0) lay_out(p, shared);
  sync_block();
  if (warp_index() == 0) place_pairs(p, first, lesser(first + share, pairs), shared);
  fill_rest(p, shared);
}

}  // namespace itfs

ITFS_KERNEL(itfs_sorting_kernel, itfs::SortingParams, itfs::kSortingThreads, 1) { itfs::sort(p); }
ITFS_KERNEL(itfs_route, itfs::Router, itfs::kRouterWarps* itfs::kLanes, 1) { itfs::route(p); }
