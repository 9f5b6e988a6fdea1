// Chooses a token's experts from its logits, with one warp.
//
// A lone warp is slow at long chains of steps, so it does not take the best expert k times over. Each lane
// finds its own best. At least k experts are as good as the k-th of those, and seldom many more, so only they
// are listed and ranked.
#pragma once
#include "numbers/numbers.h"
#include "routing/router_params.h"

namespace itfs {

constexpr u32 kInfinityBits = 0x7f800000, kMinusInfinityBits = 0xff800000;

// A key is a float's bits, changed so that keys and floats have the same order. No float has the key 0.
ITFS_DEVICE u32 key_of(float value) {
  const u32 bits = as_bits(value);
  return bits ^ (int(bits) >> 31 | 1u << 31);
}

ITFS_DEVICE float value_of(u32 key) { return as_float(key ^ (int(~key) >> 31 | 1u << 31)); }

// Clears the sign of a NaN, so that its key is above every number's.
ITFS_DEVICE float without_negative_nan(float value) { return value == value ? value : as_float(kNanBits); }

// An entry joins a key and an index. Of two with the same key, the one with the lower index is greater.
ITFS_DEVICE u64 entry_of(u32 key, int index) { return u64(key) << 32 | ~u32(index); }

ITFS_DEVICE float exponential(float x) { return fast_exp2(x * 1.44269504f); }

// log(1 + e^x) is max(x, 0) + 2 atanh(t), where t is at most 1/3. The series keeps the digits of small
// results, which a logarithm of 1 + e^x would lose.
ITFS_DEVICE float softplus(float x) {
  const float small = exponential(-magnitude(x)), t = small * fast_reciprocal(2 + small);
  float series = 2.f / 13;
#pragma unroll
  for (int power = 11; power > 0; power -= 2) series = series * (t * t) + 2.f / power;
  return max_or_nan(x, 0) + series * t;
}

ITFS_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) value += as_float(read_xor_lane(as_bits(value), mask));
  return value;
}

class TokenRouter {
 public:
  // A lane has a run of adjacent experts, all in one group.
  ITFS_DEVICE TokenRouter(const Router& router, int token, u8* memory)
      : router_(router),
        token_(token),
        team_(lane_index() >> router.team_shift),
        keys_(reinterpret_cast<u32*>(memory)),
        list_(reinterpret_cast<u64*>(memory + router.list_offset)) {
    const int before = (lane_index() - (team_ << router.team_shift)) * router.run;
    first_ = team_ * router.team_experts + before;
    count_ = first_ < router.experts ? router.team_experts - before : 0;
  }

  // Lane i gets the id of the token's i-th best expert.
  ITFS_DEVICE int choose(bool will_weigh) {
    const bool is_padding = router_.padding && router_.padding[token_];
    if (has_sum() && (will_weigh || !by_logits() || router_.group_top > 1)) sum_exponentials();
    has_nan_ = make_keys();
    if (is_padding) return -1;
    if (has_nan_) return lane_index();
    if (router_.top_groups < router_.groups) router_.teams_are_groups ? drop_teams() : drop_groups();
    return take_best(list_from(least_key()));
  }

  // Each lane passes what choose() gave it.
  ITFS_DEVICE float weigh(int id) {
    const bool is_chosen = lane_index() < router_.topk && id >= 0;
    const float logit = logit_of(is_chosen ? id : 0), best = as_float(read_lane(as_bits(logit), 0));
    if (!has_sum()) largest_ = best;
    const float own = is_chosen ? score(logit) : 0, sum = sum_over_lanes(own);
    if (id < 0) return 0;
    if (has_nan_) return as_float(kNanBits);
    return own * (router_.normalizes ? fast_reciprocal(sum + 1e-20f) : 1) * router_.scale;
  }

 private:
  // Scores have the order of their logits, so without a bias the keys are those of the logits.
  ITFS_DEVICE bool by_logits() const { return !router_.bias.data; }
  // Whether a softmax needs its sum over all experts. Normalising cancels it in the weights.
  ITFS_DEVICE bool has_sum() const {
    return router_.scores == kSoftmax && !(router_.normalizes && by_logits() && router_.group_top == 1);
  }

  ITFS_DEVICE float logit_of(int expert) const {
    return load_float(router_.logits, token_ * router_.stride + expert);
  }

  // The branches stay outside the loops here and in load(), so that the loops' steps overlap.
  template <int kCount> ITFS_DEVICE void to_scores(float (&values)[kCount]) const {
    if (router_.scores == kSigmoid) {
      for (float& value : values) value = fast_reciprocal(1 + exponential(-value));
    } else if (router_.scores == kSoftmax) {
      for (float& value : values) value = exponential(value - largest_) * inverse_sum_;
    } else {
      for (float& value : values) value = square_root(softplus(value));
    }
  }

  ITFS_DEVICE float score(float logit) const {
    float values[] = {logit};
    to_scores(values);
    return values[0];
  }

  ITFS_DEVICE void sum_exponentials() {
    float largest = as_float(kMinusInfinityBits), sum = 0;
#pragma unroll 1
    for (int first = 0; first < router_.experts; first += kLanes)
      largest = max_or_nan(largest, logit_of(lesser(first + lane_index(), router_.experts - 1)));
    largest_ = value_of(largest_of_lanes(key_of(largest)));
#pragma unroll 1
    for (int first = 0; first < router_.experts; first += kLanes) {
      const float term = exponential(logit_of(lesser(first + lane_index(), router_.experts - 1)) - largest_);
      sum += first + lane_index() < router_.experts ? term : 0;
    }
    inverse_sum_ = fast_reciprocal(sum_over_lanes(sum));
  }

  ITFS_DEVICE void load(const Array& array, i64 first, int count, u32 (&bits)[kRouterStep]) const {
    const auto from = [&](const auto* row) {
#pragma unroll
      for (int i = 0; i < kRouterStep; ++i) bits[i] = i < count ? row[first + i] : 0;
    };
    array.dtype == kFp32 ? from(static_cast<const u32*>(array.data))
                         : from(static_cast<const u16*>(array.data));
  }

  static ITFS_DEVICE void decode_all(Dtype dtype, const u32 (&bits)[kRouterStep],
                                     float (&values)[kRouterStep]) {
    const int shift = dtype == kBf16 ? 16 : 0;
#pragma unroll
    for (int i = 0; i < kRouterStep; ++i)
      values[i] = dtype == kFp16 ? fp16_to_float(bits[i]) : as_float(bits[i] << shift);
  }

  ITFS_DEVICE Vec16& own_keys(int done) const {
    return *reinterpret_cast<Vec16*>(keys_ + lane_index() * router_.run + done);
  }

  // Says whether any key is NaN.
  ITFS_DEVICE bool make_keys() {
#pragma unroll 1
    for (int done = 0; done < router_.run; done += kRouterStep) {
      u32 logit_bits[kRouterStep], bias_bits[kRouterStep];
      float values[kRouterStep], biases[kRouterStep] = {};
      load(router_.logits, token_ * router_.stride + first_ + done, count_ - done, logit_bits);
      if (!by_logits()) load(router_.bias, first_ + done, count_ - done, bias_bits);
      decode_all(router_.logits.dtype, logit_bits, values);
      if (!by_logits()) to_scores(values), decode_all(router_.bias.dtype, bias_bits, biases);
      Vec16 keys;
#pragma unroll
      for (int i = 0; i < kRouterStep; ++i) {
        const u32 key = keys.words[i] =
            i < count_ - done ? key_of(without_negative_nan(values[i] + biases[i])) : 0;
        second_ = greater(second_, lesser(best_, key)), best_ = greater(best_, key);
      }
      own_keys(done) = keys;
    }
    // A softmax with an infinite logit is NaN too.
    return ballot(best_ >= key_of(as_float(kInfinityBits)) + !(router_.scores == kSoftmax && by_logits()));
  }

  // The usual groups: a team of lanes has one, and it ranks by its best one or two.
  ITFS_DEVICE void drop_teams() {
    u32 best = best_, second = second_;
#pragma unroll 1
    for (int mask = 1; mask >> router_.team_shift == 0; mask *= 2) {
      const u32 other_best = read_xor_lane(best, mask), other_second = read_xor_lane(second, mask);
      second = greater(greater(second, other_second), lesser(best, other_best));
      best = greater(best, other_best);
    }
    float terms[] = {value_of(best), value_of(second)};
    if (router_.group_top == 2 && by_logits()) to_scores(terms);
    const u32 own = router_.group_top == 2 ? key_of(terms[0] + terms[1]) : best;
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < router_.groups; first += 8) {
#pragma unroll
      for (int team = first; team < first + 8; ++team) {
        const u64 other = entry_of(read_lane(own, team << router_.team_shift), team);
        rank += (team < router_.groups) & (other > entry_of(own, team_));
      }
    }
    if (rank >= router_.top_groups) best_ = 0;
  }

  // Any other groups. No known model has them, so this is short rather than quick. The keys lie in the order
  // of their experts.
  ITFS_DEVICE void drop_groups() {
    const int size = router_.group_size;
    sync_warp();
#pragma unroll 1
    for (int group = lane_index(); group < router_.groups; group += kLanes) {
      float sum = 0;
      u64 last = ~u64(0);
#pragma unroll 1
      for (int taken = 0; taken < router_.group_top; ++taken) {
        u64 best = 0;
#pragma unroll 1
        for (int i = group * size; i < (group + 1) * size; ++i)
          best = entry_of(keys_[i], i) < last ? greater(best, entry_of(keys_[i], i)) : best;
        const float value = value_of((last = best) >> 32);
        sum += by_logits() && router_.group_top > 1 ? score(value) : value;
      }
      list_[group] = entry_of(key_of(sum), group);
    }
    sync_warp();
#pragma unroll 1
    for (int group = lane_index(); group < router_.groups; group += kLanes) {
      int rank = 0;
#pragma unroll 1
      for (int i = 0; i < router_.groups; ++i) rank += list_[i] > list_[group];
#pragma unroll 1
      for (int i = 0; rank >= router_.top_groups && i < size; ++i) keys_[group * size + i] = 0;
    }
    sync_warp();
    best_ = 0;
#pragma unroll 1
    for (int i = 0; i < router_.run; ++i) best_ = greater(best_, keys_[lane_index() * router_.run + i]);
  }

  // The least key of this lane's that can be among the best k. The lanes' best keys are taken from the top,
  // with the lane in place of their lowest bits, so that no two are equal.
  ITFS_DEVICE u32 least_key() const {
    constexpr u32 kLow = kLanes - 1;
    const u32 own = (best_ | kLow) - lane_index();
    u32 last = 0;
#pragma unroll 1
    for (int taken = 0; taken < router_.topk; ++taken) last += largest_of_lanes(own - last);
    // An equal key in a later lane has a higher id.
    const u32 least = (last & ~kLow) + ((own & kLow) < (last & kLow));
    return best_ ? greater(least, 1u) : ~0u;
  }

  // Lists the entries from `least` upward, and counts them.
  ITFS_DEVICE int list_from(u32 least) const {
    int count = 0;
#pragma unroll 1
    for (int done = 0; done < router_.run; done += kRouterStep) {
      const Vec16 keys = own_keys(done);
#pragma unroll
      for (int i = 0; i < kRouterStep; ++i) {
        const bool is_listed = keys.words[i] >= least;
        const LaneMask listed = ballot(is_listed);
        if (is_listed)
          list_[count + count_lanes(listed & lanes_below(lane_index()))] =
              entry_of(keys.words[i], first_ + done + i);
        count += count_lanes(listed);
      }
    }
    if (lane_index() < kRankedAtOnce) list_[count + lane_index()] = 0;
    sync_warp();
    return count;
  }

  // The keys are no longer needed, so the ids take their place.
  ITFS_DEVICE int take_best(int count) const {
#pragma unroll 1
    for (int done = 0; done < count; done += kLanes) {
      const u64 own = list_[lesser(done + lane_index(), count)];
      int rank = 0;
#pragma unroll 1
      for (int first = 0; first < count; first += kRankedAtOnce) {
#pragma unroll
        for (int i = 0; i < kRankedAtOnce; ++i) rank += list_[first + i] > own;
      }
      if (rank < router_.topk) keys_[rank] = ~u32(own);
    }
    sync_warp();
    return keys_[lesser(lane_index(), router_.topk - 1)];
  }

  const Router& router_;
  const int token_, team_;
  u32* const keys_;  // a run for each lane
  u64* const list_;
  int first_, count_;          // the lane's first expert, and how many its team has from there on
  u32 best_ = 0, second_ = 0;  // of the lane's keys
  bool has_nan_;
  float largest_ = 0, inverse_sum_ = 1;  // of a softmax
};

// Routes one token with this warp, and gives lane i its i-th id. Only one that `stores` needs the weights.
ITFS_DEVICE int route_token(const Router& router, int token, u8* memory, bool stores) {
  TokenRouter chooser(router, token, memory + warp_index() * router.warp_bytes);
  const int id = chooser.choose(stores), index = token * router.topk + lane_index();
  if (!stores) return id;
  const float weight = chooser.weigh(id);
  if (lane_index() < router.topk) router.ids[index] = id, router.weights[index] = weight;
  return id;
}

// The bias is a weight of the model, so it is seldom in L2. This may be called before the previous kernel
// ends.
ITFS_DEVICE void prefetch_bias(const Router& router) {
  const int byte = thread_index() * kLineBytes;
  if (router.bias.data && byte < router.experts * (router.bias.dtype == kFp32 ? 4 : 2))
    prefetch_line(static_cast<const u8*>(router.bias.data) + byte);
}

// For a layer's first kernel, in which every block needs the ids at once and so finds them itself. It gets
// them in `ids`, [tokens, slots]. One block also stores the routing for the later kernels. Those read it
// before they wait for this one to end, so the whole block calls this before it lets them start.
ITFS_DEVICE void route_in_block(const Router& router, u8* memory, short* ids, int slots, bool stores) {
  const int token = warp_index();
  if (token < router.tokens) {
    const int id = route_token(router, token, memory, stores);
    if (lane_index() < router.topk) ids[token * slots + lane_index()] = id;
    if (stores) publish_to_device();
  }
}

// The router's own kernel.
ITFS_DEVICE void route(const Router& router) {
  ITFS_DYNAMIC_SHARED(Vec16, memory);
  prefetch_bias(router);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int token = block_x() * router.warps + warp_index();
  if (warp_index() < router.warps && token < router.tokens)
    route_token(router, token, reinterpret_cast<u8*>(memory), true);
}

}  // namespace itfs
