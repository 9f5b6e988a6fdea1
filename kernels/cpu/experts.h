// An expert's weights and the layer's gate, from a call's arguments.
#pragma once
#include "tile.h"

namespace itfs::cpu {

// Byte strides of 0 are the dense ones.
inline Matrix expert_matrix(const void* array, int expert, int rows, int columns, int64_t row_bytes,
                            int64_t expert_bytes, Scales scales, const void* zero_points) {
  scales.column_stride = 1;
  scales.row_stride = scales.block_columns ? blocks_of(columns, scales.block_columns) : 1;
  const int64_t scale_rows =
      scales.half_rows ? 2 * scales.row_blocks(scales.half_rows) : scales.row_blocks(rows);
  scales.first = expert * scales.row_stride * scale_rows;
  const int64_t row_stride = row_bytes ? row_bytes * 8 / kFormat.bits : columns;
  const int64_t expert_stride = expert_bytes ? expert_bytes * 8 / kFormat.bits : rows * row_stride;
  return {array, kFormat.dtype, expert * expert_stride, row_stride, scales, 0, zero_points};
}

inline int w1_rows(const itfs_moe_args& args) { return args.gated ? 2 * args.inter : args.inter; }

// The row of w1 and of w1_bias that gives a column of the gate, or of up.
inline int w1_row(const itfs_moe_args& args, int column, bool is_up) {
  return args.interleaved ? 2 * column + is_up : column + is_up * args.inter;
}

inline Matrix w1_of(const itfs_moe_args& args, int expert) {
  Scales scales{args.fc1_scale, args.fc1_scale_dtype, 0, 0, 0, args.fc1_block_rows, args.fc1_block_columns};
  if (args.split_scales) scales.half_rows = args.inter, scales.interleaved = args.interleaved;
  return expert_matrix(args.w1, expert, w1_rows(args), args.hidden, args.w1_row_bytes, args.w1_expert_bytes,
                       scales, args.fc1_zero_point);
}

inline Matrix w2_of(const itfs_moe_args& args, int expert) {
  const Scales scales{args.fc2_scale,      args.fc2_scale_dtype,  0, 0, 0,
                      args.fc2_block_rows, args.fc2_block_columns};
  return expert_matrix(args.w2, expert, args.hidden, args.inter, args.w2_row_bytes, args.w2_expert_bytes,
                       scales, args.fc2_zero_point);
}

inline float global_scale(const void* array, int index) { return array ? read<float>(array, index) : 1; }

inline int check_zero_points(const char* name, const Matrix& weights, int rows) {
  if (!weights.zero_points) return ITFS_STATUS_OK;
  const uint8_t* bytes = static_cast<const uint8_t*>(weights.zero_points) + weights.scales.first;
  const int64_t count = rows * weights.scales.row_stride;  // a multiple of 32, as the rows are
  uint64_t seen = 0;
  for (int64_t i = 0; i < count / 8; ++i) seen |= read<uint64_t>(bytes, i);
  ITFS_REQUIRE(!(seen & 0xf0f0f0f0f0f0f0f0), "%s's zero_point must hold one value from 0 to 15 in each byte.",
               name);
  return ITFS_STATUS_OK;
}

inline int check_zero_points(const itfs_moe_args& args, int expert) {
  ITFS_TRY(check_zero_points("w1", w1_of(args, expert), w1_rows(args)));
  return check_zero_points("w2", w2_of(args, expert), args.hidden);
}

}  // namespace itfs::cpu
