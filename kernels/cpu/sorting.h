// moe_sorting on the CPU, as a counting sort, and the router alone.
#pragma once
#include "router.h"
#include "routing.h"

namespace itfs {

inline int run(const itfs_sorting_args& args) {
  cpu::Routing routing(args.topk_ids, args.topk_ids_dtype, args.topk_ids_stride, args.experts);
  if (const int status = routing.apply_mask(args.expert_mask, args.expert_mask_dtype)) return status;

  int32_t* token_ids = static_cast<int32_t*>(args.sorted_token_ids);
  int32_t* expert_ids = static_cast<int32_t*>(args.sorted_expert_ids);
  float* weights = static_cast<float*>(args.sorted_weights);
  const int64_t block = args.block_size, length = sorted_length(args);

  int64_t next[kMaxGlobalExperts] = {}, blocks = 0;
  routing.for_each_slot(0, args.tokens, args.topk, [&](int, int, int expert) { ++next[expert]; });
  for (int64_t i = 0; i < length; ++i) token_ids[i] = args.topk << 24 | args.tokens, weights[i] = 0;
  for (int64_t i = 0; i < cpu::blocks_of(length, block); ++i) expert_ids[i] = -1;
  for (int expert = 0; expert < routing.local_experts; ++expert) {
    const int64_t end = blocks + cpu::blocks_of(next[expert], block);
    next[expert] = blocks * block;
    while (blocks < end) expert_ids[blocks++] = expert;
  }

  routing.for_each_slot(0, args.tokens, args.topk, [&](int token, int slot, int expert) {
    const int64_t at = next[expert]++;
    token_ids[at] = slot << 24 | token;
    weights[at] =
        cpu::read_float(args.topk_weight, args.topk_weight_dtype, token * args.topk_weight_stride + slot);
  });
  const int32_t counts[] = {int32_t(blocks * block), args.tokens};
  __builtin_memcpy(args.num_valid_ids, counts, args.num_valid_count * sizeof(int32_t));
  return ITFS_STATUS_OK;
}

inline int run(const itfs_router_args& args) {
  cpu::route(args, args.experts, static_cast<float*>(args.topk_weight), static_cast<int32_t*>(args.topk_ids));
  return ITFS_STATUS_OK;
}

}  // namespace itfs
