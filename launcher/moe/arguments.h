// What the GPUs and the CPU both make of a MoE call's arguments.
#pragma once
#include "common/matmul.h"

namespace itfs {

// The ids that a routing may name, and so the columns of the logits.
inline int id_count(const itfs_moe_args& a) {
  return a.expert_mask || a.expert_map ? a.global_experts : a.experts;
}

// A layer of one expert needs no ids.
inline bool is_lone_expert(const itfs_moe_args& a) {
  return a.experts == 1 && !(a.topk_ids || a.logits || a.counts);
}

// A layer's shared expert, as a layer of one expert that every token visits.
inline itfs_moe_args shared_layer(itfs_moe_args a) {
  a.w1 = a.shared_w1, a.w2 = a.shared_w2;
  a.fc1_scale = a.shared_fc1_scale, a.fc2_scale = a.shared_fc2_scale;
  a.fc1_zero_point = a.shared_fc1_zero_point, a.fc2_zero_point = a.shared_fc2_zero_point;
  a.fc1_global_scale = a.shared_fc1_global_scale, a.fc2_global_scale = a.shared_fc2_global_scale;
  a.topk_weight = a.shared_weight, a.topk_weight_dtype = a.shared_weight_dtype;
  a.topk_weight_stride = a.shared_weight_stride;
  a.shared_w1 = a.topk_ids = a.logits = a.expert_mask = a.expert_map = a.w1_bias = a.w2_bias = nullptr;
  a.experts = a.topk = 1;
  a.routed_scale = a.weight_on_input = a.tactic = 0;
  return a;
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
