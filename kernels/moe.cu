// The kernels of a MoE layer, for the weight type ITFS_WEIGHTS.
#include "combine.h"
#include "prepare.h"
#include "stream.h"
#ifdef ITFS_HOPPER
#include "tile.h"
#endif

using namespace itfs;

ITFS_KERNEL(itfs_prepare, Prepare, kPrepareThreads, 2) { prepare(p); }
ITFS_KERNEL(itfs_combine, Combine, kCombineThreads, 4) { combine(p); }
ITFS_KERNEL(itfs_stream, Stream, kStreamThreads, 2) { stream<false>(p); }

ITFS_KERNEL(itfs_stream_fine, Stream, kStreamThreads, 2) {
  if constexpr (kQuantized) stream<true>(p);
}

#ifdef ITFS_HOPPER
ITFS_TILE_KERNEL(itfs_tile_gated, kGated, 128)
ITFS_TILE_KERNEL(itfs_tile_ungated, kUngated, 128)
ITFS_TILE_KERNEL(itfs_tile_128, kPlain, 128)
ITFS_TILE_KERNEL(itfs_tile_64, kPlain, 64)
#endif
