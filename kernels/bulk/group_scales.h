// The scales and zero points of a format with groups. Those of an item's rows are contiguous in memory (a
// stretch), so TMA loads them with the item's first stage, into a ring of buffers.
//
// The ring needs no barriers of its own. The launcher gives it so many buffers that, by the time a stage is
// free for an item's first weights, the consumers have finished the item that last used its buffer.
#pragma once
#include "bulk/block.h"
#include "epilogue/gate.h"
#include "formats/dequantize.h"

namespace itfs {

ITFS_DEVICE int scale_size(const BulkParams& p) {
  return kFormat.dtype == kUint4 && p.scales.values.dtype == kFp32 ? 4 : kFormat.dtype == kUint4 ? 2 : 1;
}

ITFS_DEVICE bool has_zero_points(const BulkParams& p) { return kFormat.zero_points && p.mm.zero_points; }

// How many scales one stretch of an item has. The item starts at `column`.
ITFS_DEVICE int stretch_scales(const BulkParams& p, int column) {
  return lesser(1 << p.column_shift, p.mm.n - column) * p.scales.row_stride;
}

ITFS_DEVICE int stretch_bytes(const BulkParams& p, int column) {
  return stretch_scales(p, column) * (scale_size(p) + has_zero_points(p));
}

// One thread calls it, after stretch_bytes() have been added to what `full` expects.
ITFS_DEVICE void load_stretch(const BulkBlock& block, int buffer, int stretch, int group, int column,
                              bool is_up, Barrier& full) {
  const BulkParams& p = block.p;
  const BulkLayout& layout = p.layout;
  const int count = stretch_scales(p, column), size = scale_size(p);
  const GroupArrays arrays(p.mm, group);
  const i64 from = weight_scale_index(p.scales, arrays.index, column, is_up);
  const int to = (buffer * layout.stretches + stretch) * layout.scale_pitch;
  load_bytes(block.at<u8>(layout.scales) + to * size,
             static_cast<const u8*>(arrays.scales(p.scales).data) + from * size, count * size, full);
  if (has_zero_points(p))
    load_bytes(block.at<u8>(layout.zero_points) + to, arrays.zero_points() + from, count, full);
}

// Where the scales of a row start, counted from its item's buffer. `column` counts from the item's first.
ITFS_DEVICE int row_in_buffer(const BulkParams& p, int column, bool is_up) {
  return column * p.scales.row_stride + (!is_up                   ? 0
                                         : p.layout.stretches > 1 ? p.layout.scale_pitch
                                                                  : p.scales.up_stride);
}

// The scales of 16 bytes of weights: two for NVFP4, and otherwise one.
struct PieceScales {
  static constexpr int kCount = kFormat.dtype == kNvfp4 ? 2 : 1;
  GroupScale groups[kCount];
};

// `index` counts scales from the start of the ring.
template <Dtype kOperand> ITFS_DEVICE PieceScales read_piece_scales(const BulkBlock& block, u32 index) {
  const BulkParams& p = block.p;
  const Dtype dtype = p.scales.values.dtype;
  if constexpr (kFormat.dtype == kUint4) {
    const u32 bits =
        dtype == kFp32 ? block.at<u32>(p.layout.scales)[index] : block.at<u16>(p.layout.scales)[index];
    return {{group_scale<kOperand>(dtype, bits,
                                   has_zero_points(p) ? block.at<u8>(p.layout.zero_points)[index] : 8)}};
  } else {
    PieceScales scales;
    const u32 bits = PieceScales::kCount == 2 ? *block.at<u16>(p.layout.scales + index)
                                              : *block.at<u8>(p.layout.scales + index);
#pragma unroll
    for (int i = 0; i < PieceScales::kCount; ++i)
      scales.groups[i] = group_scale<kOperand>(dtype, u8(bits >> 8 * i), 0);
    return scales;
  }
}

}  // namespace itfs
