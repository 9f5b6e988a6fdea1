// A shared expert either joins the routed ones as one more expert in one more slot, or is a layer of its own
// whose result the routed layer adds to its sum.
#pragma once
#include "moe/scratch.h"

namespace itfs {

// Each of these options would have to treat the shared expert's rows differently from the others.
inline bool may_join_shared(const itfs_moe_args& a) {
  return a.shared_w1 && a.topk < kMaxTopk && a.experts < kMaxExperts &&
         !(a.expert_mask || a.w1_bias || a.w2_bias || a.weight_on_input);
}

// Apart, the shared expert's result comes first in the workspace, since the output may be the input.
inline i64 shared_result_bytes(const itfs_moe_args& a) { return a.tokens * i64(a.hidden) * 2; }

inline itfs_moe_args routed_part(const itfs_moe_args& whole) {
  itfs_moe_args a = whole;
  a.shared_w1 = nullptr;
  a.addend = whole.workspace, a.addend_stride = a.hidden;
  a.workspace = reinterpret_cast<void*>(reinterpret_cast<u64>(whole.workspace) + shared_result_bytes(a));
  return a;
}

inline itfs_moe_args shared_part(const itfs_moe_args& whole) {
  itfs_moe_args a = routed_part(whole);
  a.output = whole.workspace, a.output_stride = a.hidden;
  a.addend = whole.addend, a.addend_stride = whole.addend_stride;
  a.w1 = whole.shared_w1, a.w2 = a.shared_w2;
  a.fc1_scale = a.shared_fc1_scale, a.fc2_scale = a.shared_fc2_scale;
  a.fc1_zero_point = a.shared_fc1_zero_point, a.fc2_zero_point = a.shared_fc2_zero_point;
  a.fc1_global_scale = a.shared_fc1_global_scale, a.fc2_global_scale = a.shared_fc2_global_scale;
  a.topk_weight = a.shared_weight, a.topk_weight_dtype = a.shared_weight_dtype;
  a.topk_weight_stride = a.shared_weight_stride;
  a.topk_ids = a.logits = a.expert_mask = a.expert_map = a.w1_bias = a.w2_bias = nullptr;
  a.experts = a.topk = 1;
  a.routed_scale = a.weight_on_input = a.tactic = 0;
  return a;
}

// With a shared expert there is room for either way, so that the size doesn't depend on the tactic.
inline i64 workspace_bytes(const itfs_moe_args& a) {
  if (!a.tokens) return 0;
  const i64 bytes = lay_out_scratch(a).bytes;
  return a.shared_w1 ? greater(bytes, shared_result_bytes(a) + lay_out_scratch(routed_part(a)).bytes) : bytes;
}

}  // namespace itfs
