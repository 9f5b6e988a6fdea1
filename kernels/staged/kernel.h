// The portable kernel for many rows an expert. Its blocks stay resident and take tiles in turn, through
// one ring of stages. A row's bits depend neither on its place, nor on the other rows, nor on the tile.
#pragma once
#include "staged/epilogue.h"
#include "staged/loader.h"

#define ITFS_STAGED_KERNEL(name, size, operand)                                              \
  ITFS_KERNEL(name, StagedParams, staged_shape(size).threads(), staged_shape(size).blocks) { \
    staged<StagedLayout<size, operand>>(p);                                                  \
  }

namespace itfs {

// A scale block that is narrower than a step takes a pass of its own.
template <class Layout> ITFS_DEVICE int passes_of(const Matmul& mm) {
  if (kIsGemm || !kScalesAccums || !Layout::kWidensWeights || !mm.block_scales.values.data) return 1;
  return greater(Layout::kStepK >> mm.block_scales.column_shift, 1);
}

template <class Layout> ITFS_DEVICE void staged(const StagedParams& p) {
  using Stage = typename Layout::Stage;
  using Loop = StagedLoop<Layout>;
  using Loader = StageLoader<Layout>;
  using Epilogue = StagedEpilogue<Layout>;
  ITFS_DYNAMIC_SHARED(Vec16, vecs);
  u8* const shared = reinterpret_cast<u8*>(vecs);
  const Matmul& mm = p.mm;
  const int warp = warp_index(), steps = ceil_div(u32(mm.k), Layout::kStepK), passes = passes_of<Layout>(mm);
  const int stage_bytes = Layout::stage_bytes(p.strips), last_stage = (p.stages - 1) * stage_bytes;
  // With a single stage, the next step waits in registers.
  const bool is_single = !kCopiesToShared && p.stages == 1;
  const int ahead = is_single ? 1 : p.stages - 1;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Loader loader(p);
  const typename Loop::Places places;
  // Offsets of the stage that is multiplied, and of the one before it, which is filled meanwhile.
  int multiplied = last_stage, filled = last_stage;
  // The first turn has no tile, and only fills the ring.
  for (bool has_tile = false;; has_tile = true) {
    Loop loop;
    PanelChannels channels[Layout::kWarpPanels];
    int strips = 0, multiplied_strips = 0;  // of this warp

    // Unless it is told that the stages are apart, AMD's compiler waits for the copies before it reads.
    const auto multiply_and_copy = [&](u8* __restrict__ from, u8* __restrict__ to) {
      // On NVIDIA, copies share a queue with reads of shared memory, so they are spread over some strips.
      constexpr int kSpread = ITFS_AMD ? 1 : lesser(Layout::kWarpStrips, 5);
      constexpr int kAtOnce = ceil_div(Loader::kCopies, kSpread);
      int pass = 0;
#pragma unroll 1
      do {
        loop.multiply(Stage(from, p.strips), places, multiplied_strips, pass, passes, [&](int strip) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            const int copy = strip * kAtOnce + i;
            if (copy < Loader::kCopies) loader.start_copy(Stage(to, p.strips), copy, pass == 0);
          }
        });
      } while (++pass < passes);
    };

#pragma unroll 1
    for (int left = has_tile ? steps : ahead, is_first = has_tile; left > 0; --left, is_first = false) {
      if (is_single) sync_block();
      loader.finish(Stage(shared + filled, p.strips));
      loader.advance();
      filled = multiplied, multiplied = multiplied < last_stage ? multiplied + stage_bytes : 0;
      wait_for_copy_groups(ahead - 1);
      sync_block();

      if (is_first) {
        const StagedTile& tile = Stage(shared + multiplied, p.strips).tail->tile;
        const int rows = read_lane(tile.rows, 0);
        if (rows == 0) return;
        const auto first_column = [&](int i) {
          return Epilogue::first_column(mm, tile, Loop::first_panel(warp) + i);
        };
        strips = ceil_div(ceil_div(u32(rows), kStripRows) - Loop::first_strip(warp), Layout::kWarpPanels);
        multiplied_strips = read_lane(first_column(0) < mm.n ? strips : 0, 0);
#pragma unroll
        for (int i = 0; i < Layout::kWarpPanels; ++i) channels[i].load(mm, tile.group, first_column(i));
      }
      loader.start_scales();
      multiply_and_copy(shared + multiplied, shared + filled);
      end_copy_group();
    }
    if (has_tile) Epilogue(mm, Stage(shared + multiplied, p.strips), warp, channels).run(loop, strips);
  }
}

}  // namespace itfs
