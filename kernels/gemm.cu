// The FP8 GEMMs: a MoE layer's mainloops, without its routing and activation.
#define ITFS_GEMM
#include "staged.h"
#include "stream.h"
#ifdef ITFS_HOPPER
#include "tile.h"
#endif

using namespace itfs;

ITFS_STREAM_KERNEL(itfs_stream_1, kGemm, 1, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_8, kGemm, 8, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_16, kGemm, 16, kBlocks)
ITFS_STREAM_KERNEL(itfs_stream_24, kGemm, 24, kBlocks)
ITFS_KERNEL(itfs_staged, Staged, kStagedThreads, 2) { staged<kWidened>(p); }

#ifdef ITFS_HOPPER
ITFS_TILE_KERNEL(itfs_tile_128, Tiled, tile_gemm<128>)
ITFS_TILE_KERNEL(itfs_tile_96, Tiled, tile_gemm<96>)
ITFS_TILE_KERNEL(itfs_tile_64, Tiled, tile_gemm<64>)
ITFS_TILE_KERNEL(itfs_tile_32, Tiled, tile_gemm<32>)
#else
ITFS_KERNEL(itfs_staged_bytes, Staged, kStagedThreads, 2) { staged<kBytes>(p); }
#endif
