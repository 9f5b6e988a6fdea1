// The FP8 GEMMs: a MoE layer's mainloops, without its routing and activation.
#define ITFS_GEMM
#include "stream.h"
#ifdef ITFS_HOPPER
#include "tile.h"
#endif

using namespace itfs;

ITFS_KERNEL(itfs_stream, Stream, kStreamThreads, 2) { stream<false>(p); }

#ifdef ITFS_HOPPER
ITFS_TILE_KERNEL(itfs_tile_128, kPlain, 128)
ITFS_TILE_KERNEL(itfs_tile_96, kPlain, 96)
ITFS_TILE_KERNEL(itfs_tile_64, kPlain, 64)
ITFS_TILE_KERNEL(itfs_tile_32, kPlain, 32)
#endif
