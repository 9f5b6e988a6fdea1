// Stores a warp's 16 rows of a GEMM's results through shared memory, so that TMA writes them while the next
// tile is multiplied.
#pragma once
#include "tile/block.h"

namespace itfs {

template <class Block> class BufferedStore {
  // A piece is 16 rows of kStoreBytes.
  static constexpr int kPieces = result_bytes(Block::kWidth) / kStoreBytes, kPieceBytes = 16 * kStoreBytes;
  static constexpr int kPieceWords = kStoreBytes / 8;  // of a lane

 public:
  // `warp` counts the consumers' warps, and `row` is the warp's first in the tile.
  ITFS_DEVICE BufferedStore(const Block& block, const Slot& slot, int warp, int row, int column)
      : block_(block), slot_(slot), buffer_(block.store_buffer(warp)), row_(row), column_(column) {}

  // `b` counts the consumer's blocks of rows.
  ITFS_DEVICE void store(int b, const u32* words) const {
    const bool whole = block_.p.stores_whole;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (b + i == 0 || !whole) wait_for_stores<0>(), sync_warp();
      write_piece(buffer_ + (whole ? b * kPieces + i : 0) * kPieceBytes, words + i * kPieceWords);
      if (!whole) store_pieces<1>(i, buffer_);
    }
    if (whole) store_pieces<kPieces>(0, buffer_ + b * kPieces * kPieceBytes);
  }

 private:
  // Where 16 bytes of a row lie in a piece, under TMA's swizzle.
  static ITFS_DEVICE int place(int row, int vec) { return row * kStoreBytes + (vec ^ (row & 7)) * 16; }

  ITFS_DEVICE void write_piece(u8* piece, const u32* words) const {
    const int lane = lane_index();
    if (!block_.p.mm.prepared) {
#pragma unroll
      for (int i = 0; i < kPieceWords / 4; ++i)
        store_matrices(shared_address(piece) + place(lane % 16, 2 * i + lane / 16), words + 4 * i);
    } else {
      // The prepared order leaves a lane with eight adjacent columns of every 32.
#pragma unroll
      for (int i = 0; i < kPieceWords / 4; ++i) {
        const u32* w = words + i / 2 * 8 + i % 2;
        *reinterpret_cast<Vec16*>(piece + place(lane / 4 + i % 2 * 8, i / 2 * 4 + lane % 4)) = {
            {pick_bytes<0x5410>(w[0], w[2]), pick_bytes<0x5410>(w[4], w[6]), pick_bytes<0x7632>(w[0], w[2]),
             pick_bytes<0x7632>(w[4], w[6])}};
      }
    }
  }

  // TMA can only store whole pieces, so threads store those that hold a group's end or rows that are not to
  // be written.
  template <int kCount> ITFS_DEVICE void store_pieces(int first, const u8* pieces) const {
    const Tile tile = slot_.tile;
    const int byte = column_ * 2 + first * kStoreBytes, row = tile.first_row + row_;
    const u32 live_rows = ballot(slot_.input.sources[row_ + lane_index() % 16] >= 0);
    fence_proxy_async();
    sync_warp();
    if (live_rows != ~0u) {
#pragma unroll 1
      for (int i = 0; i < kCount; ++i)
        store_by_threads(pieces + i * kPieceBytes, {byte + i * kStoreBytes, row, tile.batch}, live_rows);
    } else if (is_elected()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        tma_store(block_.p.maps[kMapOfOut], {byte + i * kStoreBytes, row, tile.batch},
                  shared_address(pieces) + i * kPieceBytes);
      }
    }
    commit_stores();
  }

  ITFS_DEVICE void store_by_threads(const u8* piece, Box box, u32 live_rows) const {
    constexpr int kVecs = kStoreBytes / 16;
    const Matmul& mm = block_.p.mm;
    // opaque() stops the compiler from keeping values derived from the lane in registers during the mainloop.
    const int lane = opaque(u32(thread_index())) % kLanes, byte = box.byte + lane % kVecs * 16;
    u8* start = mm.out + box.group * mm.out_group_stride + box.row * mm.out_stride + byte;
    if (byte >= block_.n() * 2) live_rows = 0;
#pragma unroll
    for (int i = 0; i < 16; i += kLanes / kVecs) {
      const int row = i + lane / kVecs;
      const Vec16 vec = *reinterpret_cast<const Vec16*>(piece + place(row, lane % kVecs));
      if (live_rows >> row & 1) *reinterpret_cast<Vec16*>(start + row * mm.out_stride) = vec;
    }
  }

  const Block& block_;
  const Slot& slot_;
  u8* const buffer_;
  const int row_, column_;
};

}  // namespace itfs
