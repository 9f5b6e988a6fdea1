// Stream's bulk form, for Hopper: one block an SM, each with an equal run of items. One warp asks the
// TMA for their weights, and the others multiply them.
#pragma once
#include "bulk/consumer.h"

namespace itfs {

ITFS_DEVICE void load_stage(const BulkBlock& block, int stage, int first_slice, int column, int group,
                            int scale_buffer) {
  const BulkParams& p = block.p;
  const bool brings_scales = kFormat.has_groups && first_slice == 0;
  const int slices = lesser(block.split(), p.slices - first_slice), bytes = block.item_rows() * kSliceBytes;
  Barrier& full = block.control().full[stage];
  arrive_and_expect(full, slices * bytes + (brings_scales ? group_scale_bytes(p, column) : 0));
  if (brings_scales) load_group_scales(block, scale_buffer, group, column, full);
  u32 to = shared_address(block.memory) + stage * kBulkStageBytes;
#pragma unroll 1
  for (int slice = first_slice; slice < first_slice + slices; ++slice, to += bytes)
    tma_load<1>(to, p.map, {slice * kSliceBytes, column, group}, full, cache_policy(false));
}

// The SM's other loads, and even the end of a kernel, queue behind these copies. So only as many are on
// their way as keep memory busy.
template <StreamRole kRole, class Segments>
ITFS_DEVICE void produce(const BulkBlock& block, Segments& segments, int slots, Share share) {
  const BulkParams& p = block.p;
  const int stages = share.left * ((p.slices + block.split() - 1) >> p.split_shift);
  Ring newest, oldest, scales;
  for (int issued = 0, entered = -1, group = 0; share.left > 0; share.next(p)) {
    for (int slot = 0; slot < slots; ++slot, scales.advance(p.layout.scale_buffers)) {
      const int segment = kRole == kDownByToken ? slot : share.segment;
      if (segment != entered) group = segments.group_of(entered = segment);
#pragma unroll 1
      for (int slice = 0; slice < p.slices; slice += block.split(), ++issued, newest.advance(p.stages)) {
        if (issued >= p.depth)
          wait(block.control().full[oldest.index], oldest.phase), oldest.advance(p.stages);
        if (issued >= p.stages) wait(block.control().empty[newest.index], newest.phase ^ 1);
        sync_warp();
        if (is_elected())
          load_stage(block, newest.index, slice, share.item << p.column_shift, group, scales.index);
        if (kRole == kUp && stages - issued <= p.lead) let_next_kernel_start();
      }
    }
  }
}

// The first read of each line of a kernel's parameters is a cache miss. Reading them all at once, while the
// previous kernel ends, keeps those misses from following one another afterwards. The store keeps the reads.
ITFS_DEVICE void prefetch_parameters(const BulkParams& p, u16* unused) {
  constexpr int kLineWords = 16;
  u32 all = 0;
#pragma unroll
  for (u32 word = sizeof p.map / 4; word < sizeof p / 4; word += kLineWords)
    all ^= reinterpret_cast<const u32*>(&p)[word];
  *unused = all;
}

template <StreamRole kRole, class Segments> ITFS_DEVICE void bulk(const BulkParams& p) {
  constexpr bool kByToken = kRole == kDownByToken, kOneToken = Segments::kOneToken;
  ITFS_DYNAMIC_SHARED(Vec16, memory);
  const BulkBlock block = {p, reinterpret_cast<u8*>(memory), warp_index()};
  const bool is_consumer = block.warp < kStreamWarps;
  if (is_elected()) {
    if (!is_consumer) prefetch_map(p.map);
#pragma unroll 1
    for (int stage = block.warp; stage < p.stages; stage += kStreamWarps + 1)
      init(block.control().full[stage], 1), init(block.control().empty[stage], kStreamWarps);
    publish_barriers();
  }
  if (block.warp == kStreamWarps - 1) prefetch_parameters(p, block.control().pairs[block.warp]);
  Segments segments(block);
  // A token's slots are usually all computed here, so the divisions need not wait for its ids.
  Share share(p, kByToken ? 1 : p.routing.topk);
  if (kOneToken) share.segment = opaque(u32(share.segment)), share.item = opaque(u32(share.item));
  sync_block();

  // All but the up projection's result is there by the time that the down projection starts.
  kRole == kUp ? wait_for_previous_kernel() : let_next_kernel_start();
  const int count = segments.count();
  if (!kByToken && (!kOneToken || count != p.routing.topk)) share = Share(p, count);
  if (is_consumer) {
    BulkConsumer<kRole, kOneToken>(block).run(segments, share);
  } else {
    produce<kRole>(block, segments, kByToken ? count : 1, share);
  }
  // Or a kernel with no items could end before the one that it follows.
  if (kRole != kUp) wait_for_previous_kernel();
}

}  // namespace itfs

// The registers leave room for a block of the next kernel.
#define ITFS_BULK_KERNEL(name, role, Segments) \
  ITFS_KERNEL(name, BulkParams, kBulkThreads, 2) { bulk<role, Segments>(p); }
