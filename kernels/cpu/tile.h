// One tile of a matrix product in floats: the mainloop of a MoE layer's two matmuls and of the GEMMs.
#pragma once
#include "vectors.h"

namespace itfs::cpu {

// One value for each block of a matrix. A block size of 0 spans its whole axis.
struct Scales {
  const void* array = nullptr;
  int dtype = ITFS_DTYPE_FP32;
  int64_t first = 0, row_stride = 0, column_stride = 0;
  int block_rows = 0, block_columns = 0;
  // Not 0: the rows are a gate's and an up's, so many of each, and each half has its own scales.
  int half_rows = 0;
  bool interleaved = false;

  int64_t row_blocks(int64_t rows) const { return block_rows ? blocks_of(rows, block_rows) : 1; }

  int64_t index(int64_t row, int column) const {
    const bool is_up = half_rows && (interleaved ? row % 2 : row >= half_rows);
    int64_t row_block = block_rows ? (row - is_up * half_rows) / block_rows : 0;
    if (is_up) row_block += row_blocks(half_rows);
    const int64_t column_block = block_columns ? column / block_columns : 0;
    return first + row_block * row_stride + column_block * column_stride;
  }

  float at(int64_t row, int column) const { return array ? read_float(array, dtype, index(row, column)) : 1; }
};

// Decodes any number of scales, up to a GroupedPanel's most, and reads nothing past the last.
inline void decode_exactly(float* to, const void* array, int dtype, int64_t index, int count) {
  const int whole = count / 8 * 8, bytes = bits_per_element(dtype) / 8;
  if (whole) best_loops().decode(to, array, dtype, index, whole, 1);
  if (whole == count) return;
  float rest[8] = {};
  __builtin_memcpy(rest, static_cast<const char*>(array) + (index + whole) * bytes, (count - whole) * bytes);
  best_loops().decode(to + whole, rest, dtype, 0, 8, 1);
}

// A matrix where the caller has it: operands are widened a strip at a time, never copied.
struct Matrix {
  const void* array;
  int dtype;
  int64_t first, row_stride;
  Scales scales = {};
  int64_t prepared_rows = 0;          // not 0: the low-latency layout [columns / 128, prepared_rows, 128]
  const void* zero_points = nullptr;  // a byte for each scale

  int64_t index(int64_t row, int column) const {
    if (!prepared_rows) return first + row * row_stride + column;
    return first + (column / 128 * prepared_rows + prepared_row(row)) * 128 + column % 128;
  }

  // Columns that lie side by side and share a scale.
  int run_length() const {
    return scales.block_columns ? scales.block_columns : prepared_rows ? 128 : kDepth;
  }

  void decode(float* to, int64_t row, int column, int depth) const {
    for (int k = 0, run = run_length(); k < depth; k += run)
      best_loops().decode(to + k, array, dtype, index(row, column + k), least(run, depth - k),
                          scales.at(row, column + k));
  }

  const char* address(int64_t row, int column) const {
    return static_cast<const char*>(array) + index(row, column) * bits_per_element(dtype) / 8;
  }

  // Whether the rows are read as a GroupedPanel, which needs a row's weights side by side, and its scales
  // too.
  bool is_grouped() const {
    return kFormat.zero_points || (scales.block_columns && scales.column_stride == 1 && !prepared_rows);
  }

  void load_groups(GroupedPanel& panel, int place, int64_t row, int column, int depth) const {
    panel.shift = __builtin_ctz(scales.block_columns ? scales.block_columns : kDepth);
    panel.rows[place] = address(row, column);
    const int groups = ((depth - 1) >> panel.shift) + 1;
    const int64_t index = scales.index(row, column);
    decode_exactly(panel.scales[place], scales.array, scales.dtype, index, groups);
    if (zero_points)
      decode_exactly(panel.zero_points[place], zero_points, ITFS_DTYPE_INT8, index, groups);
    else if (kFormat.zero_points)
      for (int group = 0; group < groups; ++group) panel.zero_points[place][group] = 8;
  }
};

// sums[r][c] = activation row r . weight row weight_row(c), over `depth` columns.
// load_row(strip, r, column, count) writes a part of an activation row as floats.
template <class LoadRow, class WeightRow>
void multiply_tile(Sums* sums, int rows, int columns, int depth, const LoadRow& load_row,
                   const Matrix& weights, const WeightRow& weight_row) {
  // A panel's rows lie far apart, so memory is read as a few long streams, which prefetchers follow best.
  const int spacing = columns / kPanelRows;
  alignas(64) Strip strips[kTileRows], panel[kPanelRows];
  __builtin_memset(sums, 0, rows * sizeof(Sums));
  for (int k = 0; k < depth; k += kDepth) {
    const int count = least(kDepth, depth - k);
    for (int r = 0; r < rows; ++r) load_row(strips[r], r, k, count);
    // With few rows, memory is the limit, and it would idle while a widened panel is multiplied.
    const bool streams = rows <= kRegisterRows;
    for (int c = 0; c < spacing; ++c) {
      if (weights.is_grouped()) {
        GroupedPanel grouped;
        for (int w = 0; w < kPanelRows; ++w)
          weights.load_groups(grouped, w, weight_row(c + w * spacing), k, count);
        if (streams) {
          best_loops().stream_groups({sums, c, spacing}, strips, rows, &grouped, count);
        } else {
          best_loops().widen_groups(panel, &grouped, count);
          best_loops().accumulate({sums, c, spacing}, strips, rows, panel, count);
        }
      } else if (streams && weights.run_length() >= count) {
        StoredPanel stored;
        for (int w = 0; w < kPanelRows; ++w) {
          stored.rows[w] = weights.address(weight_row(c + w * spacing), k);
          stored.scales[w] = weights.scales.at(weight_row(c + w * spacing), k);
        }
        best_loops().stream({sums, c, spacing}, strips, rows, stored, count);
      } else {
        for (int w = 0; w < kPanelRows; ++w) weights.decode(panel[w], weight_row(c + w * spacing), k, count);
        best_loops().accumulate({sums, c, spacing}, strips, rows, panel, count);
      }
    }
  }
}

// The widest tile, up to `widest` columns, that still leaves each thread a few tasks.
inline int tile_width(int widest, int columns, int64_t row_tiles, int threads) {
  int width = widest;
  while (width > 16 && row_tiles * blocks_of(columns, width) < 4 * int64_t(threads)) width /= 2;
  return width;
}

}  // namespace itfs::cpu
