// The FP8 GEMMs on the CPU. The layouts differ only in which group, if any, a row belongs to.
#pragma once
#include "threads.h"
#include "tile.h"

namespace itfs::cpu {

constexpr int kNoGroup = -1;

// `batch` counts the matrices of a 3-D `a`, and is 0 for a 2-D one.
inline int group_of(const itfs_gemm_args& args, int batch, int64_t row) {
  const auto selector = [&](int64_t index) {
    return read_integer(args.selector, args.selector_dtype, index);
  };
  if (args.layout == ITFS_LAYOUT_BATCHED) return batch;
  if (args.layout == ITFS_LAYOUT_MASKED) return row < selector(batch) ? batch : kNoGroup;
  if (args.layout == ITFS_LAYOUT_CONTIGUOUS)
    return selector(row) >= 0 && selector(row) < args.groups ? selector(row) : kNoGroup;
  if (row < selector(0) || row >= selector(args.groups)) return kNoGroup;
  int low = 0;
  for (int high = args.groups; high - low > 1;) {
    const int middle = (low + high) / 2;
    (selector(middle) <= row ? low : high) = middle;
  }
  return low;
}

inline void gemm_tile(const itfs_gemm_args& args, int batch, int group, int64_t first_row, int rows,
                      int first_column, int columns) {
  Matrix a{args.a, args.a_dtype, batch * args.a_group_stride, args.a_stride};
  Matrix b{args.b, kFormat.dtype, group * args.b_group_stride, args.b_stride};
  if (args.b_prepared) b.prepared_rows = args.n;
  if (args.a_scale) {
    a.scales = {args.a_scale, ITFS_DTYPE_FP32, batch * args.a_scale_group_stride, args.a_scale_stride,
                args.a_scale_block_stride, 1, kScaleBlock};
    b.scales = {args.b_scale, ITFS_DTYPE_FP32, group * args.b_scale_group_stride, args.b_scale_stride,
                args.b_scale_block_stride, kScaleBlock, kScaleBlock};
  }
  alignas(64) Sums sums[kTileRows];
  const auto load_row = [&](float* to, int r, int k, int count) { a.decode(to, first_row + r, k, count); };
  multiply_tile(sums, rows, columns, args.k, load_row, b, [&](int c) { return first_column + c; });

  const float alpha = args.alpha ? read<float>(args.alpha) : args.alpha_bits ? float_of(args.alpha_bits) : 1;
  for (int r = 0; r < rows; ++r) {
    const int64_t index = batch * args.out_group_stride + (first_row + r) * args.out_stride + first_column;
    write_row(args.out, args.out_dtype, index, sums[r], columns, alpha);
  }
}

inline void gemm(const itfs_gemm_args& args) {
  const int threads = thread_count(args.device);
  const bool is_3d = args.layout == ITFS_LAYOUT_BATCHED || args.layout == ITFS_LAYOUT_MASKED;
  const int64_t batches = is_3d ? args.groups : 1, row_tiles = blocks_of(args.m, kTileRows);
  const int width = tile_width(kTileColumns, args.n, batches * row_tiles, threads);
  const int64_t column_tiles = blocks_of(args.n, width);
  // Neighbouring tasks share their weights, which then stay in the cache.
  parallel_for(threads, batches * column_tiles * row_tiles, [&](int64_t task) {
    const int batch = task / row_tiles / column_tiles, column = task / row_tiles % column_tiles * width;
    const int64_t first = task % row_tiles * kTileRows, last = least(first + kTileRows, args.m);
    for (int64_t row = first, end; row < last; row = end) {
      const int group = group_of(args, batch, row);
      for (end = row + 1; end < last && group_of(args, batch, end) == group;) ++end;
      if (group != kNoGroup)
        gemm_tile(args, batch, group, row, end - row, column, least(width, args.n - column));
    }
  });
}

}  // namespace itfs::cpu

namespace itfs {

inline int run(const itfs_gemm_args& args) {
  cpu::gemm(args);
  return ITFS_STATUS_OK;
}

}  // namespace itfs
