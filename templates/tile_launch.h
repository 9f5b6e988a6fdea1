// Launches Hopper's tile kernel.
#pragma once
#include "tile_plan.h"

namespace itfs {

#ifdef ITFS_CUDA
// A tensor of [groups][rows][bytes], copied in swizzled boxes.
struct Extent {
  const void* data;
  i64 bytes, rows, groups, stride, group_stride;
};

inline int encode(TensorMap& map, const Extent& tensor, int box_bytes, int box_rows, int box_groups,
                  bool fetch_256) {
  constexpr int kBytes = 0, kSwizzle64 = 2, kSwizzle128 = 3, kFetch128 = 2, kFetch256 = 3;
  // The stride of an axis of one is never used, but must still look valid.
  const u64 stride = tensor.rows > 1 ? tensor.stride : tensor.bytes;
  const u64 sizes[] = {u64(tensor.bytes), u64(tensor.rows), u64(tensor.groups)};
  const u64 strides[] = {stride, tensor.groups > 1 ? u64(tensor.group_stride) : stride};
  const u32 box[] = {u32(box_bytes), u32(box_rows), u32(box_groups)}, steps[] = {1, 1, 1};
  ITFS_CUDA(cuTensorMapEncodeTiled, &map, kBytes, 3, tensor.data, sizes, strides, box, steps, 0,
            box_bytes == 64 ? kSwizzle64 : kSwizzle128, fetch_256 ? kFetch256 : kFetch128, 0);
  return 0;
}

// The gates and their partners are a group each, so that one copy brings both.
inline Extent weights_of(const Matmul& mm) {
  return {mm.w, row_bytes(mm), mm.n, mm.groups.count << mm.gated, mm.w_stride, mm.w_group_stride >> mm.gated};
}

inline int encode_maps(Tiled& p, const TilePlan& plan) {
  const Matmul& mm = p.mm;
  const int batches = is_one_of(mm.groups.layout, kBatched, kMasked) ? mm.groups.count : 1;
  const Extent prepared = {mm.w,         kTileStepBytes, mm.n,
                           steps_of(mm), kTileStepBytes, mm.n * i64(kTileStepBytes)};
  const int box_rows =
      plan.is_short_down ? plan.width : weight_box_rows(plan.ending, plan.width, plan.pairing);
  ITFS_TRY(encode(p.maps[kMapOfW], mm.prepared ? prepared : weights_of(mm), kWeightStepBytes,
                  box_rows >> mm.gated, 1 << mm.gated, plan.fetch_256));
  if (!mm.source_rows) {
    ITFS_TRY(encode(p.maps[kMapOfX],
                    {mm.x.data, operand_bytes(mm), mm.groups.rows, batches, mm.x.stride, mm.x.group_stride},
                    kTileStepBytes, p.x_box_rows, 1, plan.fetch_256));
  }
  if (plan.ending == kByteParts) return 0;
  const i64 out_bytes = mm.n * i64(bits_of(mm.out_dtype)) / 8;
  return encode(p.maps[kMapOfOut],
                {mm.out, out_bytes, mm.groups.rows, batches, mm.out_stride, mm.out_group_stride},
                store_bytes(plan.ending, plan.width), 16, 1, false);
}

// Scales that threads copy in every step take some 3% of the tensor cores' time.
inline bool can_copy_scales_in_bulk(const Tiled& p, bool is_padded) {
  const Matmul& mm = p.mm;
  const Scales &x = mm.x.scales, &w = mm.block_scales;
  // An affine tile needs the table's place.
  const bool fits_table = w.values.dtype == kFp32 && p.part_steps <= kTableSteps && !p.is_affine;
  return x.values.data && !mm.source_rows && x.row_stride == 1 && is_aligned(x.values.data) &&
         (x.column_stride | x.group_stride) % 4 == 0 && is_padded && (!w.values.data || fits_table);
}

// `is_padded`: x's scales may be read up to a multiple of four rows.
inline Tiled tiled(const Matmul& mm, const TilePlan& plan, bool is_padded) {
  Tiled p = {{}, mm};
  p.blocks = plan.blocks, p.stages = plan.stages, p.stores_whole = plan.stores_whole;
  p.split = plan.split, p.part_steps = ceil_div(steps_of(mm), plan.split);
  p.pairing = plan.pairing;
  p.x_box_rows = lesser(round_up(mm.groups.rows, 8), kTileBlockRows);
  p.read_once = plan.read_once, p.prefetch_steps = plan.prefetch_steps;
  p.is_affine = mm.channel_scales.values.data || mm.bias.data || mm.alpha || mm.host_alpha != 1;
  p.bulk_scales = !plan.only_tile && can_copy_scales_in_bulk(p, is_padded);
  p.only_tile = plan.only_tile, p.row_tile_shift = row_tiles(mm, plan) == 2;
  return p;
}

inline i64 most_tiles(const Matmul& mm, const TilePlan& plan) {
  return i64(mm.groups.count) * row_tiles(mm, plan) * column_tiles(mm, plan);
}

inline int shared_bytes(const TilePlan& plan) {
  if (plan.is_short_down) return sizeof(TileControl) + kShortBytes;
  return fixed_bytes(plan) + plan.stages * stage_bytes(plan.width, plan.blocks);
}

// Of a kernel that takes tensor maps.
inline Shape mapped_shape(int blocks, int threads, int shared_bytes, int cluster = 1) {
  Shape shape = overlapping(blocks, 1, threads);
  shape.cluster = cluster, shape.shared_bytes = shared_bytes, shape.over_aligned = true;
  return shape;
}

inline int launch_tile_gemm(Gpu& gpu, const Matmul& mm, const TilePlan& plan) {
  static Kernel kernels[] = {{"itfs_tile_32"}, {"itfs_tile_64"}, {"itfs_tile_96"}, {"itfs_tile_128"}};
  const int cluster = cluster_size(plan);
  const i64 tiles = most_tiles(mm, plan);
  const int clusters = plan.split > 1 ? tiles : lesser(tiles, i64(gpu.processors() / cluster));
  Tiled p = tiled(mm, plan, mm.groups.rows % 4 == 0);
  ITFS_TRY(encode_maps(p, plan));
  return gpu.launch(kernels[plan.width / 32 - 1],
                    mapped_shape(clusters * cluster, kTileThreads, shared_bytes(plan), cluster), &p,
                    sizeof p);
}

inline int launch_tile_layer(Gpu& gpu, const Matmul& up, const Matmul& down, const TilePlan (&plans)[2],
                             TileCounters* counters, bool long_blocks) {
  static Kernel kernel{"itfs_tile_layer"};
  TiledLayer p = {tiled(up, plans[0], true), tiled(down, plans[1], true), plans[1].ending, plans[1].width,
                  plans[1].is_short_down};
  ITFS_REQUIRE(!p.down_is_short || p.down.bulk_scales, "the short down has no threads that copy scales");
  p.up.sums_two_steps = long_blocks;
  for (int i = 0; i < 2; ++i) {
    Tiled& matmul = i ? p.down : p.up;
    matmul.claimed = counters->claimed + i, matmul.rows_done = counters->rows_done;
    matmul.early_groups = up.groups.count / 2;
    matmul.counts_per_row = column_tiles(up, plans[0]) * kConsumerWarps;
    ITFS_TRY(encode_maps(matmul, plans[i]));
  }
  const int blocks =
      lesser(greater(most_tiles(up, plans[0]), most_tiles(down, plans[1])), i64(gpu.processors()));
  return gpu.launch(
      kernel, mapped_shape(blocks, kTileThreads, greater(shared_bytes(plans[0]), shared_bytes(plans[1]))), &p,
      sizeof p);
}
#else
template <class... Any> int launch_tile_gemm(Any&&...) {
  return fail(ITFS_STATUS_BAD_ARGUMENT, "the tile mainloop needs sm_90a");
}
template <class... Any> int launch_tile_layer(Any&&...) { return launch_tile_gemm(); }
#endif

}  // namespace itfs
