/* The C interface of the itfs libraries. Each library holds one operation.
 *
 * Zero a call's struct, set struct_size, then fill in what you need. A call returns an itfs_status,
 * never aborts, and on a GPU only enqueues work on `stream`. */
#ifndef ITFS_H
#define ITFS_H

#include <stdint.h>

#define ITFS_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum itfs_dtype {
  ITFS_DTYPE_NONE = 0,
  ITFS_DTYPE_BF16 = 1,
  ITFS_DTYPE_FP16 = 2,
  ITFS_DTYPE_FP8 = 3,
  ITFS_DTYPE_FP8FNUZ = 4,
  ITFS_DTYPE_INT8 = 5,
  ITFS_DTYPE_INT4 = 6,
  ITFS_DTYPE_FP32 = 7,
  ITFS_DTYPE_INT32 = 8,
  ITFS_DTYPE_INT64 = 9,
};

enum itfs_activation {
  ITFS_ACTIVATION_SILU = 0,
  ITFS_ACTIVATION_GELU = 1,
  ITFS_ACTIVATION_GELU_TANH = 2,
  ITFS_ACTIVATION_RELU2 = 3,
};

enum itfs_layout {
  ITFS_LAYOUT_BATCHED = 0,
  ITFS_LAYOUT_CONTIGUOUS = 1,
  ITFS_LAYOUT_MASKED = 2,
  ITFS_LAYOUT_OFFSETS = 3,
};

enum itfs_mainloop {
  ITFS_MAINLOOP_AUTO = 0,
  ITFS_MAINLOOP_STREAM = 1,
  ITFS_MAINLOOP_STAGED = 2,
  ITFS_MAINLOOP_TILE = 3,
};

enum itfs_status {
  ITFS_STATUS_OK = 0,
  ITFS_STATUS_BAD_ARGUMENT = 1,
  ITFS_STATUS_DRIVER_ERROR = 2,
};

typedef struct itfs_plan {
  int64_t tactic;
  int64_t workspace_bytes; /* enough for any tactic, and for fewer tokens */
  char description[240];
} itfs_plan;

/* The message of this thread's last failed call into this library. */
ITFS_EXPORT const char* itfs_last_error(void);

/* A hash of the library's sources. A tactic holds only for the id that it was found with. */
ITFS_EXPORT const char* itfs_build_id(void);

/* GPU libraries only: before the first call, names a driver to open instead of the system's. */
ITFS_EXPORT void itfs_use_driver(const char* path);

typedef struct itfs_moe_args {
  int64_t struct_size; /* sizeof(itfs_moe_args) */
  void* stream; /* a CUstream or hipStream_t */
  const void* hidden_states; /* [tokens, hidden] */
  const void* w1; /* [experts, (1 + gated) * inter, hidden], dense */
  const void* w2; /* [experts, hidden, inter], dense */
  const void* topk_weight; /* [tokens, topk] */
  const void* topk_ids; /* [tokens, topk] */
  void* output; /* [tokens, hidden]; may be hidden_states */
  void* workspace; /* 16-byte aligned, with any contents */
  const void* fc1_scale; /* [experts, row blocks, column blocks], dense; NULL for 16-bit weights */
  const void* fc2_scale; /* likewise */
  const void* fc1_smooth_scale; /* [experts, hidden], or NULL */
  const void* fc2_smooth_scale; /* [experts, inter], or NULL */
  const void* per_tensor_quant_scale; /* one float, or NULL */
  const void* expert_mask; /* [global_experts], or NULL */
  const void* a8_scale; /* floats: the scales of 8-bit hidden_states, else NULL */
  const void* w1_bias; /* [experts, rows of w1], or NULL */
  const void* w2_bias; /* [experts, hidden], or NULL */
  int64_t tactic; /* 0: the library chooses */
  int64_t workspace_bytes;
  int64_t hidden_states_stride; /* between rows; every stride counts elements */
  int64_t output_stride;
  int64_t topk_weight_stride;
  int64_t topk_ids_stride;
  int64_t a8_scale_stride;
  int64_t a8_scale_block_stride; /* between blocks of 128 columns; 0: one scale a token */
  int32_t device; /* the GPU's ordinal; on the CPU, the number of threads (0: all cores) */
  int32_t tokens;
  int32_t topk;
  int32_t experts;
  int32_t global_experts; /* entries of expert_mask, at most 4096 */
  int32_t hidden;
  int32_t inter;
  int32_t gated;
  int32_t activation;
  int32_t a16;
  int32_t batch_invariant;
  int32_t fc1_block_rows; /* rows that share a scale: 1, 32, 64 or 128; 0: all */
  int32_t fc1_block_columns; /* 32, 64 or 128; 0: all */
  int32_t fc2_block_rows;
  int32_t fc2_block_columns;
  int32_t hidden_states_dtype;
  int32_t output_dtype;
  int32_t topk_weight_dtype;
  int32_t topk_ids_dtype;
  int32_t fc1_scale_dtype;
  int32_t fc2_scale_dtype;
  int32_t fc1_smooth_scale_dtype;
  int32_t fc2_smooth_scale_dtype;
  int32_t expert_mask_dtype; /* INT8 (also for bool), INT32 or INT64 */
  int32_t w1_bias_dtype;
  int32_t w2_bias_dtype;
} itfs_moe_args;

ITFS_EXPORT int itfs_moe(const itfs_moe_args* args);

/* What a call would do. `processors` is the GPU's number of SMs or CUs; 0 asks the device. */
ITFS_EXPORT int itfs_moe_plan(const itfs_moe_args* args, int32_t processors, itfs_plan* plan);

/* The tactics that can serve a call, the default first. `count`: the capacity in, the number out. */
ITFS_EXPORT int itfs_moe_tactics(const itfs_moe_args* args, int32_t processors, int64_t* tactics,
    int32_t* count);

typedef struct itfs_gemm_args {
  int64_t struct_size; /* sizeof(itfs_gemm_args) */
  void* stream; /* a CUstream or hipStream_t */
  const void* a; /* [m, k]; [groups, m, k] when batched or masked */
  const void* a_scale; /* floats, one for each row and 128 columns; or NULL */
  const void* b; /* [groups, n, k] */
  const void* b_scale; /* floats, one for each 128 x 128 block; NULL exactly when a_scale is */
  const void* alpha; /* one float that scales the result, or NULL */
  const void* selector; /* m_indices, masked_m or offsets */
  void* out; /* a's leading sizes, then n */
  int64_t tactic; /* 0: the library chooses */
  int64_t a_stride; /* between rows; every stride counts elements */
  int64_t a_group_stride;
  int64_t a_scale_stride;
  int64_t a_scale_block_stride;
  int64_t a_scale_group_stride;
  int64_t b_stride;
  int64_t b_group_stride;
  int64_t b_scale_stride;
  int64_t b_scale_block_stride;
  int64_t b_scale_group_stride;
  int64_t out_stride;
  int64_t out_group_stride;
  int32_t device; /* the GPU's ordinal; on the CPU, the number of threads (0: all cores) */
  int32_t layout;
  int32_t groups;
  int32_t m;
  int32_t n;
  int32_t k;
  int32_t expected_m; /* a hint: live rows of a masked group */
  int32_t b_prepared; /* b is in the low-latency layout [k / 128, n, 128] */
  int32_t alpha_bits; /* a float's bits, used when alpha is NULL; 0 means 1.0 */
  int32_t a_dtype; /* FP8 or FP8FNUZ */
  int32_t out_dtype; /* BF16 or FP16 */
  int32_t selector_dtype;
} itfs_gemm_args;

ITFS_EXPORT int itfs_gemm(const itfs_gemm_args* args);

/* What a call would do. `processors` is the GPU's number of SMs or CUs; 0 asks the device. */
ITFS_EXPORT int itfs_gemm_plan(const itfs_gemm_args* args, int32_t processors, itfs_plan* plan);

/* The tactics that can serve a call, the default first. `count`: the capacity in, the number out. */
ITFS_EXPORT int itfs_gemm_tactics(const itfs_gemm_args* args, int32_t processors, int64_t* tactics,
    int32_t* count);

typedef struct itfs_sorting_args {
  int64_t struct_size; /* sizeof(itfs_sorting_args) */
  void* stream; /* a CUstream or hipStream_t */
  const void* topk_ids; /* [tokens, topk] */
  const void* topk_weight; /* [tokens, topk] */
  const void* expert_mask; /* [experts], or NULL */
  void* sorted_token_ids; /* int32 [tokens * topk + experts * block_size - topk] */
  void* sorted_weights; /* float, as long */
  void* sorted_expert_ids; /* int32, one for each block */
  void* num_valid_ids; /* int32 [num_valid_count] */
  int64_t topk_ids_stride; /* between rows, in elements */
  int64_t topk_weight_stride;
  int32_t device; /* the GPU's ordinal; on the CPU, the number of threads (0: all cores) */
  int32_t tokens;
  int32_t topk;
  int32_t experts;
  int32_t block_size;
  int32_t num_valid_count; /* 1 or 2 */
  int32_t topk_ids_dtype;
  int32_t topk_weight_dtype;
  int32_t expert_mask_dtype;
} itfs_sorting_args;

ITFS_EXPORT int itfs_sorting(const itfs_sorting_args* args);

#ifdef __cplusplus
}
#endif

#endif /* ITFS_H */
