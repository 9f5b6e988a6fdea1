/* Runs a MoE layer from a bundle, with no Python, and checks it against a plain loop.
 *
 *   itfs build --config moe_bf16 --arch cpu,sm_90a -o bundle
 *   cc moe.c -I bundle "$PWD/bundle/cpu/moe_bf16.so" -lm -o moe && ./moe
 *   nvcc -DUSE_CUDA moe.c -I bundle -Xlinker "$PWD/bundle/sm_90a/moe_bf16.so" -o moe && ./moe
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "itfs.h"

static void require(int ok, const char* message) {
  if (ok) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

#ifdef USE_CUDA
#include <cuda_runtime_api.h>

static void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

static void* allocate(size_t bytes) {
  void* memory;
  check(cudaMalloc(&memory, bytes));
  return memory;
}

/* Waits for the default stream, which is the one that a NULL `stream` names. */
static void copy(void* to, const void* from, size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}
#else
static void* allocate(size_t bytes) {
  void* memory = malloc(bytes);
  require(memory != NULL, "out of memory");
  return memory;
}

static void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#endif

static void* to_device(const void* host, size_t bytes) {
  void* memory = allocate(bytes);
  copy(memory, host, bytes);
  return memory;
}

enum { TOKENS = 5, EXPERTS = 4, TOPK = 2, HIDDEN = 256, INTER = 128 };

typedef uint16_t bf16;

static bf16 x[TOKENS][HIDDEN], out[TOKENS][HIDDEN];
static bf16 w1[EXPERTS][2 * INTER][HIDDEN], w2[EXPERTS][HIDDEN][INTER];
static int32_t topk_ids[TOKENS][TOPK];
static float topk_weight[TOKENS][TOPK];

static float to_float(bf16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

static void fill_randomly(void* tensor, size_t bytes, float limit) {
  for (size_t i = 0; i < bytes / sizeof(bf16); i++) {
    const float value = limit * (2.0f * (float)rand() / (float)RAND_MAX - 1.0f);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    ((bf16*)tensor)[i] = (bf16)(bits >> 16);
  }
}

static void run_layer(void) {
  itfs_moe_args args = {
      .struct_size = sizeof args,
      .tokens = TOKENS, .experts = EXPERTS, .topk = TOPK, .hidden = HIDDEN, .inter = INTER,
      .gated = 1, .activation = ITFS_ACTIVATION_SILU,
      .w1 = to_device(w1, sizeof w1),
      .w2 = to_device(w2, sizeof w2),
      .hidden_states = to_device(x, sizeof x),
      .hidden_states_dtype = ITFS_DTYPE_BF16, .hidden_states_stride = HIDDEN,
      .topk_ids = to_device(topk_ids, sizeof topk_ids),
      .topk_ids_dtype = ITFS_DTYPE_INT32, .topk_ids_stride = TOPK,
      .topk_weight = to_device(topk_weight, sizeof topk_weight),
      .topk_weight_dtype = ITFS_DTYPE_FP32, .topk_weight_stride = TOPK,
      .output = allocate(sizeof out),
      .output_dtype = ITFS_DTYPE_BF16, .output_stride = HIDDEN,
  };

  /* A server plans once, for its largest batch, and keeps the workspace. */
  itfs_plan plan;
  if (itfs_moe_plan(&args, 0, &plan) != ITFS_STATUS_OK) require(0, itfs_last_error());
  printf("plan: %s\n", plan.description);
  args.workspace = allocate((size_t)plan.workspace_bytes);
  args.workspace_bytes = plan.workspace_bytes;

  if (itfs_moe(&args) != ITFS_STATUS_OK) require(0, itfs_last_error());
  copy(out, args.output, sizeof out);
}

static double row_error(int token) {
  double want[HIDDEN] = {0}, error = 0, norm = 0;
  for (int slot = 0; slot < TOPK; slot++) {
    const int expert = topk_ids[token][slot];
    for (int i = 0; i < INTER; i++) {
      double gate = 0, up = 0;
      for (int j = 0; j < HIDDEN; j++) {
        gate += to_float(w1[expert][i][j]) * to_float(x[token][j]);
        up += to_float(w1[expert][INTER + i][j]) * to_float(x[token][j]);
      }
      const double h = gate / (1 + exp(-gate)) * up;
      for (int j = 0; j < HIDDEN; j++) want[j] += topk_weight[token][slot] * to_float(w2[expert][j][i]) * h;
    }
  }
  for (int j = 0; j < HIDDEN; j++) {
    error += pow(to_float(out[token][j]) - want[j], 2);
    norm += pow(want[j], 2);
  }
  return sqrt(error / norm);
}

int main(void) {
  fill_randomly(x, sizeof x, 1.0f);
  fill_randomly(w1, sizeof w1, 0.2f);
  fill_randomly(w2, sizeof w2, 0.2f);
  for (int token = 0; token < TOKENS; token++) {
    for (int slot = 0; slot < TOPK; slot++) {
      topk_ids[token][slot] = (token + slot) % EXPERTS;
      topk_weight[token][slot] = 1.0f / (float)(slot + 2);
    }
  }

  run_layer();

  for (int token = 0; token < TOKENS; token++) {
    const double error = row_error(token);
    printf("token %d: error %.2f%%\n", token, 100 * error);
    require(error < 0.01, "the result is wrong");
  }
  return 0;
}
