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

  float at(int64_t row, int column) const {
    if (!array) return 1;
    const int64_t row_block = block_rows ? row / block_rows : 0;
    const int64_t column_block = block_columns ? column / block_columns : 0;
    return read_float(array, dtype, first + row_block * row_stride + column_block * column_stride);
  }
};

// A matrix where the caller has it: operands are widened a strip at a time, never copied.
struct Matrix {
  const void* array;
  int dtype;
  int64_t first, row_stride;
  Scales scales = {};
  int64_t prepared_rows = 0;  // not 0: the low-latency layout [columns / 128, prepared_rows, 128]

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
    const bool streams = rows <= kRegisterRows && weights.run_length() >= count;
    for (int c = 0; c < spacing; ++c) {
      if (streams) {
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
