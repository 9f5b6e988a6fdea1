// The bulk kernel's producer warp, which loads the weights by TMA.
//
// The SM's other loads, and even the end of a kernel, queue behind those copies, so it keeps only `depth`
// stages in flight, which is enough to keep memory busy.
#pragma once
#include "bulk/group_scales.h"
#include "bulk/segments.h"

namespace itfs {

template <StreamRole kRole> class BulkProducer {
 public:
  ITFS_DEVICE BulkProducer(const BulkBlock& block)
      : block_(block),
        p_(block.p),
        stages_(p_.stages),
        slices_(p_.slices),
        split_(block.split()),
        box_bytes_(block.item_rows() * kSliceBytes),
        policy_(cache_policy(p_.read_again)),
        // A wait for phase 1 passes at once on a new barrier, so the first stages wait for nothing.
        oldest_{stages_ - p_.depth, 1} {}

  // A lone warp waits for nearly every instruction and branch, and a stage lasts only about a thousand
  // cycles, so the loop is kept short.
  template <class Segments> ITFS_DEVICE void run(Segments& segments, int slots, Share share) {
    const bool splits_slots = block_.splits_slots(kRole);
    const int slot_step = splits_slots ? split_ : 1, slice_step = splits_slots ? 1 : split_;
    const int stages = share.left * ((slices_ + split_ - 1) >> p_.split_shift);
    // The consumers store any routing before they ask for rows, so the next kernel must not start sooner.
    int before_rows = kHeadStart, before_next_kernel = greater(stages - p_.lead, before_rows);
    for (int entered = -1, group = 0; share.left > 0; share.next(p_)) {
      const int column = share.item << p_.column_shift;
      for (int slot = 0; slot < slots; slot += slot_step, scales_.advance(p_.layout.scale_buffers)) {
        const int segment = kRole == kDownByToken ? slot : share.segment;
        if (kRole == kDownByToken || segment != entered) group = segments.group_of(entered = segment);
        const GroupArrays arrays(p_.mm, group);
        const TensorMap& map = p_.maps[arrays.is_shared];
        int slice = 0;
#pragma unroll 1
        do {
          if (kRole == kUp && before_rows-- == 0) wait(block_.control().rows_asked, 0);
          wait(block_.control().full[oldest_.index], oldest_.phase);
          wait(block_.control().empty[newest_.index], newest_.phase ^ 1);
          sync_warp();
          if constexpr (kRole == kDownByToken) {
            if (splits_slots) load_slots(slice, column, segments.all(), slot);
          }
          if (!splits_slots && is_elected()) load_slices(map, {slice, column, arrays.index}, group);
          if (kRole == kUp && before_next_kernel-- == 0) let_next_kernel_start();
          oldest_.advance(stages_), newest_.advance(stages_);
        } while ((slice += slice_step) < slices_);
      }
    }
  }

  // Memory would be idle from up's last stage until down's block has taken this one's place and found its
  // weights. So those are fetched to L2 meanwhile.
  template <class Segments> ITFS_DEVICE void prefetch_down(Segments& segments, int count) {
    const NextMatmul& next = p_.next;
    const int slots = Segments::kOneToken ? count : 1;
    Share share(next.items, Segments::kOneToken ? 1 : count);
    if (share.left <= 0) return;
    segments.rewind();
    int group = segments.group_of(share.segment);
    if (is_elected()) prefetch_map(p_.next_map);
#pragma unroll 1
    for (int i = 0; i < p_.depth; ++i, oldest_.advance(stages_))
      wait(block_.control().full[oldest_.index], oldest_.phase);
    const int end = lesser(share.item + share.left, next.items);
    for (int slot = 0, left = next.stages * next.split; left > 0 && share.item < end;) {
      const int slices = lesser(next.slices, left);
      if (group != p_.mm.shared.group && is_elected()) {
#pragma unroll 1
        for (int slice = 0; slice < slices; ++slice)
          tma_prefetch(p_.next_map, {slice * kSliceBytes, share.item << next.column_shift, group});
      }
      left -= slices;
      if (++slot == slots) slot = 0, ++share.item;
      if (Segments::kOneToken) group = segments.group_of(slot);
    }
  }

 private:
  struct Start {
    int slice, column, index;
  };

  ITFS_DEVICE u32 stage_address() const {
    return shared_address(block_.memory) + newest_.index * kBulkStageBytes;
  }

  ITFS_DEVICE void load_slices(const TensorMap& map, Start start, int group) const {
    const int stretches = kFormat.has_groups && start.slice == 0 ? p_.layout.stretches : 0;
    int left = lesser(split_, slices_ - start.slice);
    Barrier& full = block_.control().full[newest_.index];
    arrive_and_expect(full, left * box_bytes_ + stretches * stretch_bytes(p_, start.column));
#pragma unroll 1
    for (int i = 0; i < stretches; ++i) load_stretch(block_, scales_.index, i, group, start.column, i, full);
    Box box = {start.slice * kSliceBytes, start.column, start.index};
    u32 to = stage_address();
#pragma unroll 1
    do {
      tma_load<1>(to, map, box, full, policy_);
      to += box_bytes_, box.byte += kSliceBytes;
    } while (--left);
  }

  // Loads one slice of K for several slots. The whole warp calls it. Lane i holds the group of slot i, so it
  // loads that slot's weights.
  ITFS_DEVICE void load_slots(int slice, int column, const Segment& slots, int first_slot) const {
    const u32 count = lesser(split_, slots.rows - first_slot), part = lane_index() - first_slot;
    Barrier& full = block_.control().full[newest_.index];
    if (part == 0)
      arrive_and_expect(full, count * (box_bytes_ + (slice == 0 ? stretch_bytes(p_, column) : 0)));
    sync_warp();
    if (part >= count) return;
    if (slice == 0) load_stretch(block_, scales_.index, part, slots.group, column, false, full);
    const GroupArrays arrays(p_.mm, slots.group);
    tma_load<1>(stage_address() + part * box_bytes_, p_.maps[arrays.is_shared],
                {slice * kSliceBytes, column, arrays.index}, full, policy_);
  }

  const BulkBlock& block_;
  const BulkParams& p_;
  const int stages_, slices_, split_, box_bytes_;
  const u64 policy_;
  Ring oldest_, newest_, scales_;
};

}  // namespace itfs
