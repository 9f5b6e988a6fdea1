// moe_sorting on a GPU.
#pragma once
#include "routing/sorting_params.h"
#include "sorting/router.h"

namespace itfs {

static Kernel sorting_kernel{"itfs_sorting_kernel"};

inline int run(const itfs_sorting_args& a) {
  Gpu gpu;
  ITFS_TRY(gpu.open(a.device, a.stream));
  const int pairs = a.tokens * a.topk, length = sorted_length(a);
  const SortingParams p = {routing_of(a, a.experts),
                           a.block_size,
                           length,
                           static_cast<int*>(a.sorted_token_ids),
                           static_cast<float*>(a.sorted_weights),
                           static_cast<int*>(a.sorted_expert_ids),
                           static_cast<int*>(a.num_valid_ids),
                           a.num_valid_count};
  // Only one warp of a block places pairs, so each block gets few of them. All its threads write padding.
  const int wanted = greater(pairs / (4 * kLanes), length / (8 * kSortingThreads)) + 1;
  return gpu.launch(sorting_kernel, overlapping(lesser(wanted, gpu.processors()), 1, kSortingThreads), &p,
                    sizeof p);
}

inline int run(const itfs_router_args& a) {
  Gpu gpu;
  ITFS_TRY(gpu.open(a.device, a.stream));
  return launch_router(gpu, router_of(a, a.experts, a.topk_ids, a.topk_weight));
}

}  // namespace itfs
