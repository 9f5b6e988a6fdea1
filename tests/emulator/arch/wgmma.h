// Takes the place of kernels/arch/wgmma.h on the host. A multiply reads its operands, and writes its
// accumulators, only when it is waited for. It adds in FP32, where the FP8 tensor core keeps fewer bits.
#pragma once
#include "arch/hopper.h"

namespace itfs {

inline u32 operand_address(const void* pointer) { return in_block(0, shared_address(pointer)) / 16; }
inline u64 describe_operand(u32 address) { return address; }
inline void wgmma_fence() { sync_warp(); }
inline void wgmma_commit() { own_state().multiplies.commit(); }
template <class Accums> void pin(Accums&) {}

template <int kPending> void wgmma_wait() {
  emulator::give_way();
  sync_warp();
  own_state().multiplies.finish_all_but(kPending);
}

// One warp's 16 rows of a warpgroup's multiply.
template <Dtype kDtype, int kWidth, class Accum> struct WarpProduct {
  static constexpr int kBytes = bits_of(kDtype) / 8, kDepth = 32 / kBytes;

  Accum* accums;
  u64 x, w;
  bool add;
  const u32* registers;  // if set, they take the place of `x`

  ITFS_HOT static void read(WarpProduct* const* lanes, float (&values)[kDepth][16]) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        for (int byte = 0; byte < 4; byte += kBytes) {
          const u16 bits = lanes[lane]->registers[i] >> 8 * byte;
          // e5m2 is the high byte of FP16.
          values[(i / 2 * 16 + lane % 4 * 4 + byte) / kBytes][lane / 4 + i % 2 * 8] =
              kBytes == 1 ? kTable<kFp16>.values[u16(bits << 8)] : kTable<kDtype>.values[bits];
        }
      }
    }
  }

  // Decodes kRows rows from `first` on, as [k][row].
  template <int kRows> ITFS_HOT static void read(u64 operand, int first, float (&values)[kDepth][kRows]) {
    const u32 start = operand * 16 + first * 128, within = start % 128;
    const u8* const rows = shared_bytes(in_block(cluster_rank(), start - within), kRows * 128, 1024);
    for (int row = 0; row < kRows; ++row) {
      for (int half = 0; half < 2; ++half) {
        const auto* const vec = reinterpret_cast<const Select<kBytes == 1, u8, u16>*>(
            rows + swizzled(row * 128 + within + half * 16, 128));
        for (int k = 0; k < kDepth / 2; ++k)
          values[half * kDepth / 2 + k][row] = kTable<kDtype>.values[vec[k]];
      }
    }
  }

  ITFS_HOT static void apply(WarpProduct* const* lanes) {
    float x[kDepth][16], w[kDepth][kWidth], products[16][kWidth] = {};
    lanes[0]->registers ? read(lanes, x) : read(lanes[0]->x, thread_index() / kLanes % 4 * 16, x);
    read(lanes[0]->w, 0, w);
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < kDepth; ++k)
        for (int column = 0; column < kWidth; ++column) products[row][column] += x[k][row] * w[k][column];
    for (int lane = 0; lane < kLanes; ++lane) {
      const WarpProduct& own = *lanes[lane];
      if (own.x != lanes[0]->x || own.w != lanes[0]->w) fail("a warp's lanes name different operands");
      for (int i = 0; i < kWidth / 2; ++i) {
        const Accum product = products[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
        own.accums[i] = own.add ? own.accums[i] + product : product;
      }
    }
  }
};

template <Dtype kDtype, int kWidth, class Accum>
void wgmma(Accum (&accums)[kWidth / 2], u64 x, u64 w, bool add) {
  own_state().multiplies.add(
      [=, &accums] { in_warp(WarpProduct<kDtype, kWidth, Accum>{accums, x, w, add}); });
}

template <Dtype kDtype, int kWidth>
void wgmma_from_registers(float* accums, const u32* rows, u64 columns, bool add) {
  own_state().multiplies.add(
      [=] { in_warp(WarpProduct<kDtype, kWidth, float>{accums, 0, columns, add, rows}); });
}

}  // namespace itfs
