// From the ids in topk_ids to local experts, for asm_moe and moe_sorting alike.
#pragma once
#include "scalars.h"

namespace itfs::cpu {

constexpr int kSkipped = -1;

struct Routing {
  const void* ids;
  int ids_dtype;
  int64_t ids_stride;
  int global_experts, local_experts = 0;
  int16_t local_index[kMaxGlobalExperts];

  Routing(const void* ids, int ids_dtype, int64_t ids_stride, int global_experts)
      : ids(ids), ids_dtype(ids_dtype), ids_stride(ids_stride), global_experts(global_experts) {}

  // Numbers the experts that the mask keeps: all of them, if there is none. Returns a status.
  int apply_mask(const void* mask, int dtype) {
    for (int expert = 0; expert < global_experts; ++expert) {
      const long long kept = mask ? read_integer(mask, dtype, expert) : 1;
      if (kept != 0 && kept != 1)
        return fail(
            ITFS_STATUS_BAD_ARGUMENT,
            "expert_mask must hold only 0 and 1, got %lld at index %d. If it maps global to local ids, "
            "pass expert_map >= 0.",
            kept, expert);
      local_index[expert] = kept ? local_experts++ : kSkipped;
    }
    return ITFS_STATUS_OK;
  }

  int apply_map(const void* map, int dtype, int experts) {
    local_experts = experts;
    for (int expert = 0; expert < global_experts; ++expert) {
      const long long local = read_integer(map, dtype, expert);
      if (local < kSkipped || local >= experts)
        return fail(ITFS_STATUS_BAD_ARGUMENT,
                    "expert_map must hold -1 or a place among w1's %d experts, got %lld at index %d.",
                    experts, local, expert);
      local_index[expert] = local;
    }
    return ITFS_STATUS_OK;
  }

  int expert(int64_t token, int slot) const {
    const int64_t id = ids ? read_integer(ids, ids_dtype, token * ids_stride + slot) : 0;
    return id >= 0 && id < global_experts ? local_index[id] : kSkipped;
  }

  // Calls visit(token, slot, expert) for the slots that are not skipped, in their order.
  template <class Visit> void for_each_slot(int first_token, int tokens, int topk, const Visit& visit) const {
    for (int token = first_token; token < first_token + tokens; ++token)
      for (int slot = 0; slot < topk; ++slot)
        if (const int local = expert(token, slot); local != kSkipped) visit(token, slot, local);
  }
};

// The routing of a shared expert, and of rows that are grouped by expert already.
struct OneExpert {
  int expert;

  template <class Visit> void for_each_slot(int first_token, int tokens, int, const Visit& visit) const {
    for (int token = first_token; token < first_token + tokens; ++token) visit(token, 0, expert);
  }
};

}  // namespace itfs::cpu
