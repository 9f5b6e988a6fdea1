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

#include "decoders.h"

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

#include "gate.h"

ITFS_VECTOR_CODE Floats weights_at(const Strip* panel, int row, int column) {
  return load(panel[row] + column);
}

ITFS_VECTOR_CODE Floats weights_at(const StoredPanel& panel, int row, int column) {
  constexpr int kBits = bits_per_element(kFormat.dtype);
  const Floats values = decode_lanes<kFormat.dtype>(panel.rows[row] + unsigned(column) * kBits / 8);
  return kBits == 16 ? values : values * panel.scales[row];
}

ITFS_VECTOR_CODE Floats weights_at(const GroupedPanel* panel, int row, int column) {
  const unsigned group = unsigned(column) >> panel->shift;
  Floats values = decode_lanes<kFormat.dtype>(panel->rows[row] + unsigned(column) * kFormat.bits / 8);
  if (kFormat.zero_points) values -= panel->zero_points[row][group];
  return values * panel->scales[row][group];
}

ITFS_VECTOR_CODE void widen_groups(Strip* to, const GroupedPanel* panel, int depth) {
  for (int w = 0; w < kPanelRows; ++w) {
#pragma GCC unroll 2
    for (int k = 0; k < depth; k += kLanes) store(to[w] + k, weights_at(panel, w, k));
  }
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

static constexpr Loops kLoops = {decode, multiply,     add_scaled, quantise,   activate,
                                 gate,   widen_groups, accumulate, accumulate, accumulate};
