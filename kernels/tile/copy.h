// The two warps that copy what TMA can't: rows that must be gathered, and scales whose layout doesn't suit
// it. Every instruction here delays a consumer that runs on the same warp scheduler.
#pragma once
#include "tile/producer.h"

namespace itfs {

constexpr int kCopyThreads = 64;
constexpr int kRowsApart = kCopyThreads / 8;  // of one thread

// One thread's share of gathering a tile of up to kRows rows: eight threads fetch 128 bytes of a row, and
// swizzle them as TMA would.
template <int kRows> class RowGatherer {
  static constexpr int kCopies = kRows / kRowsApart;
  // An address for each row leaves a step with nothing but its copies, if the registers can hold them.
  // Otherwise a few addresses hop from row to row. With only one, each copy would wait until the last had
  // read it.
  static constexpr bool kHops = !kByteOperands;
  static constexpr int kAddresses = !kHops ? kCopies : kCopies > 16 ? 2 : 4;

 public:
  // So many steps use the same addresses, with constant offsets.
  static constexpr int kStepsAtOnce = kHops ? 1 : 4;

  template <class Block>
  ITFS_DEVICE RowGatherer(const Block& block, const Tile& tile, const Slot& slot, int thread)
      : x_(block.p.mm.x),
        sources_(slot.input.sources + thread / 8),
        place_(opaque(u32(thread / 8 * kTileStepBytes + (thread % 8 ^ thread / 8) * 16))),
        k_bytes_(block.k_bytes()),
        live_copies_(ceil_div(tile.rows - thread / 8, kRowsApart)),
        byte_(thread % 8 * 16) {
    if constexpr (kHops) {
      find_addresses();
#pragma unroll
      for (int i = 0; i < kCopies; ++i) hops_[i] = 16 * (source((i + kAddresses) % kCopies) - source(i));
    }
  }

  // `step` counts from the last advance().
  ITFS_DEVICE void copy(int step, u32 stage) {
    const u32 to = opaque(stage + place_);
    const bool is_inside = byte_ + step * kTileStepBytes < k_bytes_;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      // Rows past the tile's last repeat it. The smallest tiles have mostly those, so it pays to skip them.
      const bool is_live = is_inside && (kCopies > 4 || i < live_copies_);
      const u8*& address = addresses_[i % kAddresses];
      copy_16_bytes(to + i * kRowsApart * kTileStepBytes, address + step * kTileStepBytes, is_live);
      if (kHops)
        address = opaque(address + i64(int(opaque(u32(hops_[i])))) * int(opaque(u32(x_.stride >> 4))));
    }
  }

  // Making each address anew takes fewer instructions than adding to it.
  ITFS_DEVICE void start_steps() {
    if (!kHops) find_addresses();
  }

  ITFS_DEVICE void advance() {
    byte_ += kStepsAtOnce * kTileStepBytes;
#pragma unroll
    for (int i = 0; kHops && i < kAddresses; ++i) addresses_[i] = opaque(addresses_[i] + kTileStepBytes);
  }

 private:
  ITFS_DEVICE int source(int copy) const { return sources_[copy * kRowsApart]; }

  ITFS_DEVICE void find_addresses() {
    const u8* const first = opaque(x_.data + byte_);
#pragma unroll
    for (int i = 0; i < kAddresses; ++i)
      addresses_[i] = opaque(first + u64(u32(source(i))) * opaque(u32(x_.stride)));
  }

  const Input& x_;
  const int* const sources_;
  const u32 place_;
  const int k_bytes_, live_copies_;
  int byte_;
  const u8* addresses_[kAddresses];
  int hops_[kHops ? kCopies : 1];  // to the address's next row, in sixteenths of the stride
};

// For rows that come by TMA.
template <> class RowGatherer<0> {
 public:
  static constexpr int kStepsAtOnce = 1;

  template <class... Any> ITFS_DEVICE explicit RowGatherer(const Any&...) {}
  ITFS_DEVICE void copy(int, u32) {}
  ITFS_DEVICE void start_steps() {}
  ITFS_DEVICE void advance() {}
};

// One thread's share of copying a tile's scales. kAreFloats is true if the weights' block scales are FP32, or
// there are none. Other dtypes must be converted, which takes a longer loop.
template <bool kAreFloats> class ScaleCopier {
  static constexpr int kRows = kTileMaxBlocks * kTileBlockRows / kCopyThreads;

 public:
  template <class Block>
  ITFS_DEVICE ScaleCopier(const Block& block, const Tile& tile, const Slot& slot, int thread)
      : mm_(block.p.mm),
        place_(read_lane(thread, lane_index()) * sizeof(float)),
        rows_left_(tile.rows - thread),
        has_w_(mm_.block_scales.values.data && thread < 4) {
    const int first = block.first_step();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i * kCopyThreads + thread;
      const int source = block.gathers() ? slot.input.sources[row] : tile.first_row + row;
      x_[i] = static_cast<const float*>(mm_.x.scales.values.data) +
              scale_index(mm_.x.scales, tile.batch, source, first * kScaleBlock);
    }
    const i64 index = block.block_scale_index(tile, thread % 4) + first * mm_.block_scales.column_stride;
    w_ = static_cast<const u8*>(block.arrays(tile).scales(mm_.block_scales).data) + index * w_bytes();
  }

  // Called once for each step, in order.
  ITFS_DEVICE void copy(StageScales& to) {
    const u32 x_to = opaque(shared_address(to.x) + place_);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      copy_float_if(i * kCopyThreads < rows_left_, x_to + i * kCopyThreads * sizeof(float), x_[i]);
    if constexpr (kAreFloats) {
      copy_float_if(has_w_, x_to + sizeof to.x, reinterpret_cast<const float*>(w_));
    } else if (has_w_) {
      to.w[place_ / sizeof(float)] = load_scale({w_, mm_.block_scales.values.dtype}, 0);
      publish_to_block();
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) x_[i] = opaque(x_[i] + mm_.x.scales.column_stride);
    w_ = opaque(w_ + i64(mm_.block_scales.column_stride) * w_bytes());
  }

 private:
  ITFS_DEVICE int w_bytes() const { return kAreFloats ? 4 : bits_of(mm_.block_scales.values.dtype) / 8; }

  const Matmul& mm_;
  const u32 place_;
  const int rows_left_;
  const bool has_w_;
  const float* x_[kRows];
  const u8* w_;
};

// kRows is how many rows it gathers.
template <bool kAreFloats, int kRows, class Block>
ITFS_DEVICE void copy_tile(const Block& block, const Tile& tile, int slot_index, ProducerRing& stages) {
  TileControl& control = block.control;
  const int thread = u32(thread_index()) % kCopyThreads;
  ScaleCopier<kAreFloats> scales(block, tile, control.slots[slot_index], thread);
  RowGatherer<kRows> rows(block, tile, control.slots[slot_index], thread);
  if (block.has_only_tile()) wait_for_previous_kernel();
#pragma unroll 1
  for (int left = block.end_step() - block.first_step(); left > 0;
       left -= rows.kStepsAtOnce, rows.advance()) {
    rows.start_steps();
#pragma unroll
    for (int step = 0; step < rows.kStepsAtOnce; ++step) {
      if (step >= left) break;
      stages.wait_for_rows(block.p, control);
      rows.copy(step, shared_address(block.row_stage(stages.row_index)));
      if (kByteOperands) scales.copy(control.scales[stages.index]);
      sync_warp();
      arrive_after_copies((kRelaysRows && kRows ? control.gathered : control.full)[stages.index]);
      stages.advance(block.p);
    }
  }
  if (is_elected()) arrive(control.freed[slot_index]);
}

// Each size of tile has a loop of its own, because a branch among the copies costs four instructions more.
template <bool kAreFloats, class Block> ITFS_DEVICE void copy_by_threads(const Block& block) {
  ProducerRing stages;
  for (Ring slots;; slots.advance(kTileSlots)) {
    const Tile tile = wait_for_tile(block, slots);
    if (tile.group < 0) break;
    if (!block.gathers()) {
      copy_tile<kAreFloats, 0>(block, tile, slots.index, stages);
    } else if constexpr (Block::kIsUp) {
      tile.rows <= 32   ? copy_tile<kAreFloats, 32>(block, tile, slots.index, stages)
      : tile.rows <= 64 ? copy_tile<kAreFloats, 64>(block, tile, slots.index, stages)
      : kTileMaxBlocks == 2 || tile.rows <= 128
          ? copy_tile<kAreFloats, 128>(block, tile, slots.index, stages)
          : copy_tile<kAreFloats, kTileMaxBlocks * kTileBlockRows>(block, tile, slots.index, stages);
    }
  }
  wait_for_copies();
}

}  // namespace itfs
