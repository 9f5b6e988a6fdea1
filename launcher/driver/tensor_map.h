// Encodes the tensor maps that Hopper's TMA reads.
#pragma once
#include "common/matmul.h"
#include "common/pipeline.h"
#include "driver/cuda.h"
#include "formats/format.h"

namespace itfs {

// A tensor of [groups][halves][rows][bytes], copied in swizzled boxes. Only gated weights have two halves.
struct Extent {
  const void* data;
  i64 bytes, rows, groups, stride, group_stride, half_stride;
};

// How many aligned bytes L2 fetches around those that are asked for. The values are the driver's.
enum class Fetch { kNoMore = 0, k128 = 2, k256 = 3 };

inline Fetch fetch_of(bool is_256) { return is_256 ? Fetch::k256 : Fetch::k128; }

inline int encode(TensorMap& map, const Extent& tensor, int box_bytes, int box_rows, int halves,
                  Fetch fetch) {
  constexpr int kBytes = 0, kSwizzle64 = 2, kSwizzle128 = 3;
  // The stride of an axis of length one is never used, but the driver still checks it.
  const u64 stride = tensor.rows > 1 ? tensor.stride : tensor.bytes;
  const u64 sizes[] = {u64(tensor.bytes), u64(tensor.rows), u64(halves), u64(tensor.groups)};
  const u64 strides[] = {stride, halves > 1 ? u64(tensor.half_stride) : stride,
                         tensor.groups > 1 ? u64(tensor.group_stride) : stride};
  const u32 box[] = {u32(box_bytes), u32(box_rows), u32(halves), 1}, steps[] = {1, 1, 1, 1};
  ITFS_CUDA(cuTensorMapEncodeTiled, &map, kBytes, 4, tensor.data, sizes, strides, box, steps, 0,
            box_bytes == 64 ? kSwizzle64 : kSwizzle128, int(fetch), 0);
  return 0;
}

// The weights as a tensor in which one box holds some columns' gate rows, and then their up rows.
inline Extent weights_of(const Matmul& mm) {
  const int groups = mm.groups.count - bool(mm.shared.w);
  return {mm.w, mm.k * i64(kFormat.bits) / 8, mm.n, groups, mm.w_stride, mm.w_group_stride, mm.w_up_offset};
}

inline Extent shared_weights_of(const Matmul& mm) {
  Extent weights = weights_of(mm);
  weights.data = mm.shared.w, weights.groups = 1;
  return weights;
}

// The launch shape of a kernel whose parameters hold tensor maps.
inline Shape mapped_shape(int blocks, int threads, int shared_bytes, int cluster = 1) {
  Shape shape = overlapping(blocks, 1, threads);
  shape.cluster = cluster, shape.shared_bytes = shared_bytes, shape.over_aligned = true;
  return shape;
}

}  // namespace itfs
