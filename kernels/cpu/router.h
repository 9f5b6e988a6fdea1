// The router on the CPU: each token's experts and their weights, from its logits.
#pragma once
#include "scalars.h"
#include "threads.h"

namespace itfs::cpu {

// These two are written out because libm's symbols carry versions, which would tie a library to a glibc.
// e^x for x <= 0, as 2^n * e^r with Taylor's series for r. It keeps a NaN.
inline double exp_of_negative(double x) {
  if (!(x > -700)) return x != x ? x : 0;
  const int64_t n = int64_t(x * 1.4426950408889634 - 0.5);
  const double r = x - n * 0.6931471805599453;
  double series = 1;
  for (int term = 9; term > 0; --term) series = series * r * (1.0 / term) + 1;
  const int64_t power_bits = (n + 1023) << 52;
  return series * read<double>(&power_bits);
}

// log(1 + x) for x from 0 to 1, as the series of 2 * atanh(x / (2 + x)).
inline double log_of_one_plus(double x) {
  const double t = x / (2 + x);
  double series = 0;
  for (int power = 19; power > 0; power -= 2) series = series * t * t + 1.0 / power;
  return 2 * t * series;
}

inline void score(float* scores, const float* logits, int count, int kind) {
  if (kind == ITFS_SCORES_SOFTMAX) {
    double largest = logits[0], sum = 0;
    for (int i = 1; i < count; ++i) largest = logits[i] > largest ? logits[i] : largest;
    for (int i = 0; i < count; ++i) sum += scores[i] = exp_of_negative(logits[i] - largest);
    for (int i = 0; i < count; ++i) scores[i] /= sum;
    return;
  }
  for (int i = 0; i < count; ++i) {
    const double z = logits[i], small = exp_of_negative(-__builtin_fabs(z));
    scores[i] = kind == ITFS_SCORES_SIGMOID ? (z < 0 ? small : 1) / (1 + small)
                                            : __builtin_sqrt((z < 0 ? 0 : z) + log_of_one_plus(small));
  }
}

// The place of the largest key that is still open, the first of equals. That place is then closed.
inline int take_best(const float* keys, bool* is_open, int count) {
  int best = -1;
  for (int i = 0; i < count; ++i)
    if (is_open[i] && (best < 0 || keys[i] > keys[best])) best = i;
  is_open[best] = false;
  return best;
}

// Opens the experts of the best groups, and closes all others.
template <class Args> void open_best_groups(const Args& args, const float* keys, bool* is_open, int experts) {
  const int groups = args.router_groups, size = experts / groups;
  __builtin_memset(is_open, true, experts);
  if (args.router_top_groups == groups) return;
  float sums[kMaxGlobalExperts];
  bool is_left_out[kMaxGlobalExperts];
  for (int group = 0; group < groups; ++group) {
    const float* members = keys + group * size;
    sums[group] = 0, is_left_out[group] = true;
    for (int i = 0; i < args.router_group_top; ++i)
      sums[group] += members[take_best(members, is_open + group * size, size)];
  }
  for (int i = 0; i < args.router_top_groups; ++i) take_best(sums, is_left_out, groups);
  for (int group = 0; group < groups; ++group)
    __builtin_memset(is_open + group * size, !is_left_out[group], size);
}

template <class Args>
void route_token(const Args& args, int experts, int64_t token, float* weights, int32_t* ids) {
  if (args.padding && read<uint8_t>(args.padding, token)) {
    for (int slot = 0; slot < args.topk; ++slot) ids[slot] = -1, weights[slot] = 0;
    return;
  }
  float logits[kMaxGlobalExperts], scores[kMaxGlobalExperts], biased[kMaxGlobalExperts];
  for (int i = 0; i < experts; ++i)
    logits[i] = read_float(args.logits, args.logits_dtype, token * args.logits_stride + i);
  score(scores, logits, experts, args.router_scores);
  bool has_nan = false;
  for (int i = 0; i < experts; ++i) {
    biased[i] =
        scores[i] + (args.selection_bias ? read_float(args.selection_bias, args.selection_bias_dtype, i) : 0);
    has_nan |= biased[i] != biased[i];
  }
  if (has_nan) {
    for (int slot = 0; slot < args.topk; ++slot) ids[slot] = slot, weights[slot] = __builtin_nanf("");
    return;
  }

  // Logits have the order of their scores, and still differ where the scores have saturated.
  const float* keys = args.selection_bias ? biased : logits;
  bool is_open[kMaxGlobalExperts];
  open_best_groups(args, args.router_group_top == 1 ? keys : biased, is_open, experts);
  float sum = 0;
  for (int slot = 0; slot < args.topk; ++slot) sum += scores[ids[slot] = take_best(keys, is_open, experts)];
  const float divisor = args.router_normalize ? sum + 1e-20f : 1;
  for (int slot = 0; slot < args.topk; ++slot)
    weights[slot] = scores[ids[slot]] / divisor * args.router_scale;
}

// `args` are those of a MoE layer or of the router alone. `weights` and `ids` are dense.
template <class Args> void route(const Args& args, int experts, float* weights, int32_t* ids) {
  constexpr int kTaskTokens = 16;
  parallel_for(thread_count(args.device), blocks_of(args.tokens, kTaskTokens), [&](int64_t task) {
    for (int64_t token = task * kTaskTokens; token < least((task + 1) * kTaskTokens, args.tokens); ++token)
      route_token(args, experts, token, weights + token * args.topk, ids + token * args.topk);
  });
}

}  // namespace itfs::cpu
