// The members of Loops. vectors.h includes this file once for each instruction set.

typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));
typedef float LooseFloats __attribute__((vector_size(sizeof(Floats)), aligned(4), may_alias));

ITFS_VECTOR_CODE Floats load(const void* from) { return *static_cast<const LooseFloats*>(from); }
ITFS_VECTOR_CODE void store(void* to, Floats values) { *static_cast<LooseFloats*>(to) = values; }
ITFS_VECTOR_CODE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
// These two keep a NaN.
ITFS_VECTOR_CODE Floats at_least(Floats values, float low) { return values < low ? Floats{} + low : values; }
ITFS_VECTOR_CODE Floats at_most(Floats values, float high) {
  return values > high ? Floats{} + high : values;
}

// FP8's bits fit into an fp16, subnormals too; only the exponent's bias and the NaN differ.
ITFS_VECTOR_CODE Floats from_fp8(Shorts bytes, Shorts is_nan) {
  return from_fp16((bytes * 128 & ~0x4000) | is_nan);
}

ITFS_VECTOR_CODE Floats from_int4(const char* from) {
  uint32_t word = 0;
  __builtin_memcpy(&word, from, kLanes / 2);
  constexpr uint32_t kToTop[] = {28, 24, 20, 16, 12, 8, 4, 0};
  return to_floats(Ints((Words{} + word) << Words(load(kToTop))) >> 28);
}

template <int kDtype>
ITFS_VECTOR_CODE Floats decode_lanes(const char* from) {
  if (kDtype == ITFS_DTYPE_FP32) return load(from);
  if (kDtype == ITFS_DTYPE_BF16) return Floats(Words(widen(read<Shorts>(from))) << 16);
  if (kDtype == ITFS_DTYPE_FP16) return from_fp16(read<Shorts>(from));
  if (kDtype == ITFS_DTYPE_INT4) return from_int4(from);
  const Shorts bytes = load_bytes(from);
  if (kDtype == ITFS_DTYPE_FP8) return from_fp8(bytes, (bytes & 0x7f) == 0x7f) * 256;
  if (kDtype == ITFS_DTYPE_FP8FNUZ) return from_fp8(bytes, bytes == -0x80) * 128;
  return to_floats(widen(bytes));
}

template <int kDtype>
ITFS_VECTOR_CODE void decode_as(float* to, const void* array, int64_t index, int count, float scale) {
  const int bits = bits_per_element(kDtype);
  const char* from = static_cast<const char*>(array) + index * bits / 8;
#pragma GCC unroll 2
  for (int i = 0; i < count; i += kLanes, from += kLanes * bits / 8)
    store(to + i, decode_lanes<kDtype>(from) * scale);
}

ITFS_VECTOR_CODE void decode(float* to, const void* array, int dtype, int64_t index, int count, float scale) {
  switch (dtype) {
    case ITFS_DTYPE_BF16: return decode_as<ITFS_DTYPE_BF16>(to, array, index, count, scale);
    case ITFS_DTYPE_FP16: return decode_as<ITFS_DTYPE_FP16>(to, array, index, count, scale);
    case ITFS_DTYPE_FP8: return decode_as<ITFS_DTYPE_FP8>(to, array, index, count, scale);
    case ITFS_DTYPE_FP8FNUZ: return decode_as<ITFS_DTYPE_FP8FNUZ>(to, array, index, count, scale);
    case ITFS_DTYPE_INT8: return decode_as<ITFS_DTYPE_INT8>(to, array, index, count, scale);
    case ITFS_DTYPE_INT4: return decode_as<ITFS_DTYPE_INT4>(to, array, index, count, scale);
    default: return decode_as<ITFS_DTYPE_FP32>(to, array, index, count, scale);
  }
}

ITFS_VECTOR_CODE void multiply(float* values, const float* by, int count) {
  for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) * load(by + i));
}

ITFS_VECTOR_CODE void add_scaled(float* values, const float* terms, float scale, int count) {
  for (int i = 0; i < count; i += kLanes)
    store(values + i, multiply_add(load(terms + i), Floats{} + scale, load(values + i)));
}

// Adding this many steps to a small float rounds it to a whole number of steps, ties to even.
constexpr float kRounder = 0x1.8p23f;

// Replaces each value by the nearest of scale * grid.
ITFS_VECTOR_CODE void quantise(float* values, int count, float scale, Grid grid) {
  const float divisor = scale == 0 ? 1 : scale;
  for (int i = 0; i < count; i += kLanes) {
    const Floats clamped = at_most(at_least(load(values + i) / divisor, -grid.largest), grid.largest);
    const Floats power_of_two = Floats(Ints(clamped) & 0x7f800000);
    const Floats shift = at_least(power_of_two * grid.relative_step, grid.smallest_step) * kRounder;
    store(values + i, (clamped + shift - shift) * scale);
  }
}

// e^x as 2^n * e^r, with Taylor's series for r. It gives 0 and infinity at the two ends.
ITFS_VECTOR_CODE Floats exponential(Floats x) {
  x = at_most(at_least(x, -88.f), 89.f);
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = Floats{} + 1;
#pragma GCC unroll 7
  for (int term = 7; term > 0; --term) series = series * r * (1.f / term) + 1;
  return series * Floats((Words(shifted) + 127) << 23);
}

// The normal distribution, by Abramowitz and Stegun's formula 7.1.26: within 1e-7.
ITFS_VECTOR_CODE Floats normal_cdf(Floats x) {
  const Floats z = (x < 0 ? -x : x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  const Floats series =
      0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const Floats tail = 0.5f * t * series * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}

ITFS_VECTOR_CODE Floats times_sigmoid(Floats x, Floats y) { return x / (1 + exponential(-y)); }

// (1 + tanh(z)) / 2 is the sigmoid of 2z.
ITFS_VECTOR_CODE Floats gelu(Floats x, bool erf) {
  return erf ? x * normal_cdf(x) : times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
}

#include "epilogue/activation.h"

ITFS_VECTOR_CODE void activate(float* values, int count, int activation) {
  for (int i = 0; i < count; i += kLanes) {
    Floats vector = load(values + i);
    activate<1>(Activation(activation), &vector);
    store(values + i, vector);
  }
}

ITFS_VECTOR_CODE Floats weights_at(const Strip* panel, int row, int column) {
  return load(panel[row] + column);
}

ITFS_VECTOR_CODE Floats weights_at(const StoredPanel& panel, int row, int column) {
  constexpr int kBits = bits_per_element(kFormat.dtype);
  const Floats values = decode_lanes<kFormat.dtype>(panel.rows[row] + unsigned(column) * kBits / 8);
  return kBits == 16 ? values : values * panel.scales[row];
}

template <int kRows, class Panel>
ITFS_VECTOR_CODE void accumulate_rows(Target to, const Strip* rows, int first_row, Panel panel, int depth) {
  Floats products[kRows][kPanelRows] = {};
  for (int k = 0; k < depth; k += kLanes) {
#pragma GCC unroll 4
    for (int w = 0; w < kPanelRows; ++w) {
      const Floats weights = weights_at(panel, w, k);
#pragma GCC unroll 3
      for (int r = 0; r < kRows; ++r)
        products[r][w] = multiply_add(load(rows[first_row + r] + k), weights, products[r][w]);
    }
  }
#pragma GCC unroll 3
  for (int r = 0; r < kRows; ++r) {
    const PanelTotals totals = totals_of(products[r]);
#pragma GCC unroll 4
    for (int w = 0; w < kPanelRows; ++w) to.sums[first_row + r][to.first + w * to.spacing] += totals[w];
  }
}

// Each dot product is summed in the same order whichever rows are beside it: batch invariance is free.
template <class Panel>
ITFS_VECTOR_CODE void accumulate(Target to, const Strip* rows, int row_count, Panel panel, int depth) {
  static_assert(kRegisterRows == 3);
  int r = 0;
  for (; r + 3 <= row_count; r += 3) accumulate_rows<3>(to, rows, r, panel, depth);
  if (row_count - r == 2) accumulate_rows<2>(to, rows, r, panel, depth);
  if (row_count - r == 1) accumulate_rows<1>(to, rows, r, panel, depth);
}

static constexpr Loops kLoops = {decode, multiply, add_scaled, quantise, activate, accumulate, accumulate};
