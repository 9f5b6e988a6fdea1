// The bulk mainloop, for few rows on Hopper. It is persistent, and each block has an equal run of items. A
// producer warp loads their weights by TMA, and the consumer warps multiply them.
#pragma once
#include "bulk/consumer.h"
#include "routing/router.h"

namespace itfs {

ITFS_DEVICE void load_stage(const BulkBlock& block, int stage, int first_slice, int column, int group,
                            int scale_buffer) {
  const BulkParams& p = block.p;
  const int stretches = kFormat.has_groups && first_slice == 0 ? p.layout.stretches : 0;
  const int slices = lesser(block.split(), p.slices - first_slice), bytes = block.item_rows() * kSliceBytes;
  Barrier& full = block.control().full[stage];
  arrive_and_expect(full, slices * bytes + stretches * stretch_bytes(p, column));
#pragma unroll 1
  for (int i = 0; i < stretches; ++i) load_stretch(block, scale_buffer, i, group, column, i, full);
  const GroupArrays arrays(p.mm, group);
  u32 to = shared_address(block.memory) + stage * kBulkStageBytes;
#pragma unroll 1
  for (int slice = first_slice; slice < first_slice + slices; ++slice, to += bytes)
    tma_load<1>(to, p.maps[arrays.is_shared], {slice * kSliceBytes, column, arrays.index}, full,
                cache_policy(p.read_again));
}

// Loads one slice of K for several slots. The whole warp calls it. Lane i holds the group of slot i, so it
// loads that slot's weights.
ITFS_DEVICE void load_stage_of_slots(const BulkBlock& block, int stage, int slice, int column,
                                     const Segment& slots, int first_slot, int scale_buffer) {
  const BulkParams& p = block.p;
  const u32 count = lesser(block.split(), slots.rows - first_slot), part = lane_index() - first_slot,
            bytes = block.item_rows() * kSliceBytes;
  Barrier& full = block.control().full[stage];
  if (part == 0) arrive_and_expect(full, count * (bytes + (slice == 0 ? stretch_bytes(p, column) : 0)));
  sync_warp();
  if (part >= count) return;
  if (slice == 0) load_stretch(block, scale_buffer, part, slots.group, column, false, full);
  const GroupArrays arrays(p.mm, slots.group);
  tma_load<1>(shared_address(block.memory) + stage * kBulkStageBytes + part * bytes, p.maps[arrays.is_shared],
              {slice * kSliceBytes, column, arrays.index}, full, cache_policy(p.read_again));
}

// The producer. The SM's other loads, and even the end of a kernel, queue behind its TMA copies, so it keeps
// only `depth` stages in flight, which is enough to keep memory busy.
template <StreamRole kRole, class Segments>
ITFS_DEVICE void produce(const BulkBlock& block, Segments& segments, int slots, Share share) {
  const BulkParams& p = block.p;
  const int stages = share.left * ((p.slices + block.split() - 1) >> p.split_shift);
  const bool splits_slots = block.splits_slots(kRole);
  const int slot_step = splits_slots ? block.split() : 1, slice_step = splits_slots ? 1 : block.split();
  Ring newest, oldest, scales;
  for (int issued = 0, entered = -1, group = 0; share.left > 0; share.next(p)) {
    const int column = share.item << p.column_shift;
    for (int slot = 0; slot < slots; slot += slot_step, scales.advance(p.layout.scale_buffers)) {
      const int segment = kRole == kDownByToken ? slot : share.segment;
      if (segment != entered) group = segments.group_of(entered = segment);
#pragma unroll 1
      for (int slice = 0; slice < p.slices; slice += slice_step, ++issued, newest.advance(p.stages)) {
        if (issued >= p.depth)
          wait(block.control().full[oldest.index], oldest.phase), oldest.advance(p.stages);
        if (issued >= p.stages) wait(block.control().empty[newest.index], newest.phase ^ 1);
        sync_warp();
        if constexpr (kRole == kDownByToken) {
          if (splits_slots)
            load_stage_of_slots(block, newest.index, slice, column, segments.all(), slot, scales.index);
        }
        if (!splits_slots && is_elected())
          load_stage(block, newest.index, slice, column, group, scales.index);
        if (kRole == kUp && stages - issued <= p.lead) let_next_kernel_start();
      }
    }
  }
}

// The first read of each line of a kernel's parameters is a cache miss. Reading all the lines at once, while
// the previous kernel ends, avoids taking those misses one after another later. The store stops the compiler
// from removing the reads.
ITFS_DEVICE void prefetch_parameters(const BulkParams& p, u16* unused) {
  constexpr int kLineWords = 16;
  u32 all = 0;
#pragma unroll
  for (u32 word = sizeof p.maps / 4; word < sizeof p / 4; word += kLineWords)
    all ^= reinterpret_cast<const u32*>(&p)[word];
  *unused = all;
}

template <StreamRole kRole, class Segments> ITFS_DEVICE void bulk(const BulkParams& p) {
  constexpr bool kByToken = kRole == kDownByToken, kOneToken = Segments::kOneToken;
  ITFS_DYNAMIC_SHARED(Vec16, memory);
  const BulkBlock block = {p, reinterpret_cast<u8*>(memory), warp_index()};
  const bool is_consumer = block.warp < kStreamWarps;
  if (is_elected()) {
    if (!is_consumer) prefetch_map(p.maps[0]);
    if (!is_consumer && p.mm.shared.w) prefetch_map(p.maps[1]);
#pragma unroll 1
    for (int stage = block.warp; stage < p.stages; stage += kStreamWarps + 1)
      init(block.control().full[stage], 1), init(block.control().empty[stage], kStreamWarps);
    publish_barriers();
  }
  if (block.warp == kStreamWarps - 1) prefetch_parameters(p, block.control().pairs[block.warp]);
  const bool routes = kRole == kUp && p.router.logits.data;
  if (routes) prefetch_bias(p.router);
  Segments segments(block);
  // A token's slots are usually all computed on this GPU. Assuming so lets the divisions in Share start
  // before the token's ids have been read.
  Share share(p, kByToken ? 1 : p.routing.topk);
  if (kOneToken) share.segment = opaque(u32(share.segment)), share.item = opaque(u32(share.item));
  sync_block();

  // Down waits later, since everything that it reads is ready by now, except for up's result.
  kRole == kUp ? wait_for_previous_kernel() : let_next_kernel_start();
  if (routes) {
    static_assert(kBulkRouterBytes <= 3 * kBulkStageBytes);
    // The last block has the least to do, so it stores the routing. The router works in the stages' memory,
    // which TMA writes next.
    route_in_block(p.router, block.memory, segments.room_for_ids(), p.routing.topk,
                   block_x() == grid_x() - 1);
    fence_proxy_async();
    sync_block();
  }
  const int count = segments.count(routes ? segments.room_for_ids() : nullptr);
  if (!kByToken && (!kOneToken || count != p.routing.topk)) share = Share(p, count);
  if (is_consumer) {
    BulkConsumer<kRole, kOneToken>(block).run(segments, share);
  } else {
    produce<kRole>(block, segments, kByToken ? count : 1, share);
  }
  // Without this wait, a kernel with no items could end before the previous one does.
  if (kRole != kUp) wait_for_previous_kernel();
}

}  // namespace itfs

// The launch bounds leave enough registers for a block of the next kernel on the same SM.
#define ITFS_BULK_KERNEL(name, role, Segments) \
  ITFS_KERNEL(name, BulkParams, kBulkThreads, 2) { bulk<role, Segments>(p); }
