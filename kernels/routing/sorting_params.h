// What the launcher passes to moe_sorting's kernel.
#pragma once
#include "common/matmul.h"

namespace itfs {

constexpr int kSortingThreads = 512;

struct SortingParams {
  Routing routing;
  int block_size;
  int length;  // of token_ids and weights
  int* token_ids;
  float* weights;
  int* expert_ids;
  int* counts;  // the padded length, then the tokens
  int count_of_counts;
};

}  // namespace itfs
