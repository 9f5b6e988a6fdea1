// The end of a tile: each consumer warp finishes its own 16 rows of a block and stores them.
#pragma once
#include "activation.h"
#include "tile_block.h"

namespace itfs {

template <class Block> class TileEpilogue {
  static constexpr int kWidth = Block::kOwnWidth, kColumns = Block::kColumns;
  static constexpr bool kRequantizes = kQuantized && Block::kEnding != kPlain;
  static constexpr int kElementBytes = kRequantizes ? 1 : 2;
  static constexpr int kPassBytes = store_bytes(Block::kEnding, Block::kWidth),
                       kPassColumns = kPassBytes / kElementBytes;

 public:
  // `warp` counts the consumers' warps.
  ITFS_DEVICE TileEpilogue(const Block& block, int warp) : block_(block), warp_(warp) {}

  // `row` is the warp's first, within the tile.
  ITFS_DEVICE void finish(const Slot& slot, int row, float (&values)[kWidth / 2]) {
    const int lane = lane_index(), consumer = warp_ / 4;
    if (block_.is_affine()) {
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        const Unit affine =
            *reinterpret_cast<const Unit*>(slot.affine[consumer * kWidth / 2 + 4 * j + lane % 4]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[4 * j + i] =
              values[4 * j + i] * as_float(affine.words[i % 2]) + as_float(affine.words[2 + i % 2]);
        }
      }
    }
    if constexpr (Block::kEnding != kPlain) {
      activate_and_smooth(slot, values);
    } else if constexpr (!kIsGemm) {
      const float weights[2] = {slot.factors[row + lane / 4], slot.factors[row + lane / 4 + 8]};
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) values[i] *= weights[i / 2 % 2];
    }
    if constexpr (kRequantizes) requantize(slot, row, values);

    const u32 live_rows = ballot(slot.sources[row + lane % 16] >= 0);
#pragma unroll
    for (int pass = 0; pass < kColumns / kPassColumns; ++pass) {
      u8* buffer = next_buffer();
      write_buffer(buffer, values + pass * kPassColumns / 2);
      const int column = block_.first_column(slot.tile) + consumer * kColumns + pass * kPassColumns;
      store(buffer, {column * kElementBytes, slot.tile.first_row + row, slot.tile.batch}, live_rows);
    }
  }

  ITFS_DEVICE void drain() const { wait_for_stores<0>(); }

 private:
  ITFS_DEVICE void activate_and_smooth(const Slot& slot, float* values) const {
    const Matmul& mm = block_.p.mm;
    activate<kColumns / 2>(mm.activation, values);
#pragma unroll
    for (int i = 0; Block::kEnding == kGated && i < kColumns / 2; ++i) values[i] *= values[kColumns / 2 + i];
    if (!block_.has_column_factors()) return;
    const float* factors = slot.factors + warp_ / 4 * kColumns + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) values[i] *= factors[i / 4 * 8 + i % 2];
  }

  // Scales each row's block of 128 columns to the range of the weights' dtype.
  ITFS_DEVICE void requantize(const Slot& slot, int row, float* values) {
    const Matmul& mm = block_.p.mm;
    const int lane = lane_index(), column = block_.first_column(slot.tile) + warp_ / 4 * kColumns;
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      largest[i / 2 % 2] = max_or_nan(largest[i / 2 % 2], magnitude(values[i]));
#pragma unroll
    for (int half = 0; half < 2; ++half) largest[half] = max_of_lanes<4>(largest[half]);
    if constexpr (kColumns < kScaleBlock) {
      // The other consumer has the rest of the block. Two mailboxes make one barrier enough.
      auto& mailbox = block_.control.largest[mailbox_ ^= 1];
      if (lane % 4 < 2) mailbox[warp_][lane / 4 + lane % 4 * 8] = lane % 4 ? largest[1] : largest[0];
      sync_warps(1 + warp_ % 4, 2);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        largest[half] = max_or_nan(largest[half], mailbox[warp_ ^ 4][lane / 4 + half * 8]);
    }
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = scale_for(kOperand, largest[half]);
      const int own_row = row + lane / 4 + half * 8;
      inverses[half] = fast_reciprocal(scale);
      if (lane % 4 == 0 && column % kScaleBlock == 0 && column < mm.n && own_row < slot.tile.rows) {
        mm.out_scales[column / kScaleBlock * i64(mm.groups.rows) + slot.tile.first_row + own_row] = scale;
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) values[i] *= inverses[i / 2 % 2];
  }

  ITFS_DEVICE u8* next_buffer() {
    const int buffers = block_.p.store_buffers;
    if (buffers == 1) wait_for_stores<0>();
    if (buffers == 2) wait_for_stores<1>();
    wait_for_stores<3>();
    sync_warp();
    buffer_ = (buffer_ + 1) & (buffers - 1);
    return block_.store_buffer(warp_, buffer_);
  }

  // Where 16 bytes of a row lie in a buffer, under the copy engine's swizzle.
  static ITFS_DEVICE int place(int row, int unit) {
    return row * kPassBytes + (unit ^ (row * kPassBytes / 128 & (kPassBytes / 16 - 1))) * 16;
  }

  ITFS_DEVICE void write_buffer(u8* buffer, const float* values) const {
    const int lane = lane_index();
    if constexpr (kRequantizes) {
#pragma unroll
      for (int i = 0; i < kPassColumns / 4; ++i) {
        u8* to = buffer + place(lane / 4 + i % 2 * 8, i / 4) + i / 2 % 2 * 8 + lane % 4 * 2;
        *reinterpret_cast<u16*>(to) = pack_bytes<kOperand>(values[2 * i], values[2 * i + 1]);
      }
    } else if (kQuantized ? block_.p.mm.out_dtype == kBf16 : kWeights == kBf16) {
      write_16_bit<kBf16>(buffer, values);
    } else {
      write_16_bit<kFp16>(buffer, values);
    }
  }

  template <Dtype kDtype> ITFS_DEVICE void write_16_bit(u8* buffer, const float* values) const {
    const int lane = lane_index();
    u32 words[kPassColumns / 4];
#pragma unroll
    for (int i = 0; i < kPassColumns / 4; ++i) words[i] = pack_pair<kDtype>(values[2 * i], values[2 * i + 1]);
    if (kIsGemm && block_.p.mm.prepared) {
      // The prepared order leaves a lane with eight adjacent columns of every 32.
#pragma unroll
      for (int i = 0; i < kPassColumns / 16; ++i) {
        const u32* w = words + i / 2 * 8 + i % 2;
        *reinterpret_cast<Unit*>(buffer + place(lane / 4 + i % 2 * 8, i / 2 * 4 + lane % 4)) = {
            {pick_bytes<0x5410>(w[0], w[2]), pick_bytes<0x5410>(w[4], w[6]), pick_bytes<0x7632>(w[0], w[2]),
             pick_bytes<0x7632>(w[4], w[6])}};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPassColumns / 16; ++i) {
        store_matrices(shared_address(buffer + place(lane % 16, 2 * i + lane / 16)), words + 4 * i);
      }
    }
  }

  // The copy engine takes whole buffers. Rows beside a group's end, or beside padding, go by hand.
  ITFS_DEVICE void store(const u8* buffer, Box box, u32 live_rows) const {
    constexpr int kUnits = kPassBytes / 16;
    const Matmul& mm = block_.p.mm;
    const int lane = lane_index();
    publish_shared_writes();
    sync_warp();
    if (live_rows == ~0u) {
      if (lane == 0) store_box(block_.p.maps[kMapOfOut], box, shared_address(buffer));
    } else {
      const int byte = box.byte + lane % kUnits * 16;
      u8* start = mm.out + box.group * mm.out_group_stride + box.row * mm.out_stride + byte;
#pragma unroll 1
      for (int row = lane / kUnits; row < 16; row += kLanes / kUnits) {
        if (!(live_rows >> row & 1) || byte >= block_.n() * kElementBytes) continue;
        *reinterpret_cast<Unit*>(start + row * mm.out_stride) =
            *reinterpret_cast<const Unit*>(buffer + place(row, lane % kUnits));
      }
    }
    commit_stores();
  }

  const Block& block_;
  const int warp_;
  int buffer_ = 0, mailbox_ = 0;
};

}  // namespace itfs
