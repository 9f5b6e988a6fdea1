// Checks a MoE call. Python has already done so in its own words; a C caller has only this.
#pragma once
#include "core/arguments.h"
#include "formats/format.h"

namespace itfs {

inline int check_scales(const char* name, const void* scales, int dtype, int rows, int columns) {
  ITFS_REQUIRE(bool(scales) == kFormat.has_scales,
               "%s_scale must be given with quantised weights, and only then", name);
  if (!scales) return 0;
  ITFS_REQUIRE(u32(dtype) < kDtypeCount && kFormat.scale_dtypes >> dtype & 1,
               "%s_scale_dtype must be FP32 or BF16", name);
  ITFS_REQUIRE(
      columns ? is_one_of(rows, 32, 64, 128) && is_one_of(columns, 32, 64, 128) : is_one_of(rows, 0, 1),
      "%s scales must be by tensor (0 x 0), channel (1 x 0) or block (32, 64 or 128 each way), got %d x %d",
      name, rows, columns);
  return 0;
}

// All that a plan depends on.
inline int check_sizes(const itfs_moe_args& a) {
  constexpr int kMultiple = 128 / kFormat.bits;
  ITFS_TRY(check_routing_sizes(a));
  ITFS_REQUIRE(a.experts >= 1 && a.experts <= kMaxExperts, "experts must be 1 to %d, got %d", kMaxExperts,
               a.experts);
  ITFS_REQUIRE(!a.expert_mask || (a.global_experts >= 1 && a.global_experts <= kMaxGlobalExperts),
               "global_experts must be 1 to %d, got %d", kMaxGlobalExperts, a.global_experts);
  ITFS_REQUIRE(a.hidden > 0 && a.hidden <= kMaxSize && a.hidden % kMultiple == 0,
               "hidden must be a multiple of %d up to %d, got %d", kMultiple, kMaxSize, a.hidden);
  ITFS_REQUIRE(a.inter > 0 && a.inter <= kMaxSize && a.inter % kMultiple == 0,
               "inter must be a multiple of %d up to %d, got %d", kMultiple, kMaxSize, a.inter);
  ITFS_REQUIRE(u32(a.activation) < kActivationCount, "activation %d is unknown", a.activation);

  const bool wide_input = is_one_of(a.hidden_states_dtype, kBf16, kFp16);
  if (kFormat.bits < 16) {
    ITFS_REQUIRE(wide_input || is_one_of(a.hidden_states_dtype, kFp8, kFp8fnuz, kInt8),
                 "hidden_states_dtype must be BF16, FP16, FP8, FP8FNUZ or INT8");
    ITFS_REQUIRE(is_one_of(a.output_dtype, kBf16, kFp16), "output_dtype must be BF16 or FP16");
  } else {
    ITFS_REQUIRE(a.hidden_states_dtype == kFormat.dtype && a.output_dtype == kFormat.dtype,
                 "hidden_states_dtype and output_dtype must be the dtype of this library's 16-bit weights");
  }
  ITFS_REQUIRE(wide_input || a.a8_scale || !a.tokens, "a8_scale must be given with 8-bit hidden_states");
  ITFS_REQUIRE(!a.per_tensor_quant_scale || (kFormat.has_narrow_input && wide_input && !a.a16),
               "per_tensor_quant_scale needs quantised weights, 16-bit hidden_states and no a16");
  ITFS_TRY(check_scales("fc1", a.fc1_scale, a.fc1_scale_dtype, a.fc1_block_rows, a.fc1_block_columns));
  ITFS_TRY(check_scales("fc2", a.fc2_scale, a.fc2_scale_dtype, a.fc2_block_rows, a.fc2_block_columns));
  ITFS_TRY(check_floats("fc1_smooth_scale", a.fc1_smooth_scale, a.fc1_smooth_scale_dtype));
  ITFS_TRY(check_floats("fc2_smooth_scale", a.fc2_smooth_scale, a.fc2_smooth_scale_dtype));
  ITFS_TRY(check_floats("w1_bias", a.w1_bias, a.w1_bias_dtype));
  return check_floats("w2_bias", a.w2_bias, a.w2_bias_dtype);
}

inline int check_memory(const itfs_moe_args& a, i64 workspace_bytes) {
  const i64 row_bytes = a.hidden_states_stride * bits_of(Dtype(a.hidden_states_dtype)) / 8;
  ITFS_REQUIRE(a.hidden_states && is_aligned(a.hidden_states) && (a.tokens == 1 || row_bytes % 16 == 0),
               "the rows of hidden_states must be 16-byte aligned");
  ITFS_REQUIRE(a.tokens == 1 || (row_bytes >= 0 && row_bytes < i64(1) << 32),
               "hidden_states_stride must be under 4 GiB");
  ITFS_REQUIRE(a.output && is_aligned(a.output) &&
                   (a.tokens == 1 || (a.output_stride % 8 == 0 && a.output_stride >= a.hidden)),
               "the rows of output must be 16-byte aligned and must not overlap");
  ITFS_REQUIRE(a.w1 && a.w2 && (kIsCpu || (is_aligned(a.w1) && is_aligned(a.w2))),
               "w1 and w2 must be 16-byte aligned");
  ITFS_REQUIRE(is_aligned(a.fc1_smooth_scale), "fc1_smooth_scale must be 16-byte aligned");
  ITFS_REQUIRE(a.a8_scale_stride >= 0 && a.a8_scale_block_stride >= 0,
               "the strides of a8_scale must not be negative");
  ITFS_TRY(check_routing_memory(a));
  ITFS_TRY(check_elements("fc1_scale", a.fc1_scale, a.fc1_scale_dtype));
  ITFS_TRY(check_elements("fc2_scale", a.fc2_scale, a.fc2_scale_dtype));
  ITFS_TRY(check_elements("fc2_smooth_scale", a.fc2_smooth_scale, a.fc2_smooth_scale_dtype));
  ITFS_TRY(check_elements("w1_bias", a.w1_bias, a.w1_bias_dtype));
  ITFS_TRY(check_elements("w2_bias", a.w2_bias, a.w2_bias_dtype));
  ITFS_TRY(check_elements("a8_scale", a.a8_scale, kFp32));
  ITFS_TRY(check_elements("per_tensor_quant_scale", a.per_tensor_quant_scale, kFp32));
  ITFS_TRY(check_span("a8_scale", (a.tokens - 1) * a.a8_scale_stride +
                                      (a.hidden - 1) / kScaleBlock * a.a8_scale_block_stride));
  ITFS_REQUIRE(a.workspace && is_aligned(a.workspace) && a.workspace_bytes >= workspace_bytes,
               "workspace must be 16-byte aligned and hold %lld bytes, got %lld", workspace_bytes,
               i64(a.workspace_bytes));
  return 0;
}

}  // namespace itfs
