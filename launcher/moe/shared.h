// A shared expert either joins the routed ones as one more expert in one more slot, or is a layer of its own
// whose result the routed layer adds to its sum.
#pragma once
#include "moe/arguments.h"
#include "moe/scratch.h"

namespace itfs {

// Each of these options would have to treat the shared expert's rows differently from the others. And only
// one slot may lack ids.
inline bool may_join_shared(const itfs_moe_args& a) {
  return a.shared_w1 && !is_lone_expert(a) && a.topk < kMaxTopk && a.experts < kMaxExperts &&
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
  itfs_moe_args a = shared_layer(whole);
  a.output = whole.workspace, a.output_stride = a.hidden;
  a.workspace = routed_part(whole).workspace;
  return a;
}

// With a shared expert there is room for either way, so that the size doesn't depend on the tactic.
inline i64 workspace_bytes(const itfs_moe_args& a) {
  if (!a.tokens) return 0;
  const i64 bytes = lay_out_scratch(a).bytes;
  return a.shared_w1 ? greater(bytes, shared_result_bytes(a) + lay_out_scratch(routed_part(a)).bytes) : bytes;
}

}  // namespace itfs
