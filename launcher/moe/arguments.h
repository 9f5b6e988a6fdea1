// What the GPUs and the CPU both make of a MoE call's arguments.
#pragma once
#include "common/matmul.h"

namespace itfs {

// The ids that a routing may name, and so the columns of the logits.
inline int id_count(const itfs_moe_args& a) {
  return a.expert_mask || a.expert_map ? a.global_experts : a.experts;
}

inline GateNumbers gate_numbers_of(const itfs_moe_args& a) {
  constexpr float kNone = __builtin_inff();
  const float limit = a.gate_limit ? a.gate_limit : kNone;
  return {!(a.gate_limit || a.gate_alpha || a.up_offset || a.gate_soft_cap || a.up_soft_cap),
          a.limit_after ? kNone : limit,
          a.limit_after ? limit : kNone,
          limit,
          a.gate_alpha ? a.gate_alpha : 1,
          a.up_offset,
          a.gate_soft_cap,
          a.up_soft_cap};
}

}  // namespace itfs
