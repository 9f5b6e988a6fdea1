// The kernels of a MoE layer, for the weight type ITFS_WEIGHTS.
#include "combine.h"
#include "prepare.h"
#include "staged.h"
#include "stream.h"
#ifdef ITFS_HOPPER
#include "bulk.h"
#include "sort_rows.h"
#include "tile.h"
#endif

using namespace itfs;

ITFS_KERNEL(itfs_prepare, Prepare, kPrepareThreads, 3) { prepare(p); }
ITFS_KERNEL(itfs_combine, Combine, kCombineThreads, 4) { combine<false>(p); }

ITFS_STREAM_KERNEL(itfs_stream_up_1, kUp, 1, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_up_8, kUp, 8, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_up_16, kUp, 16, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_up_24, kUp, 24, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_up_blocks, kUp, 16, kBlocks)
ITFS_STREAM_KERNEL(itfs_stream_up_fine, kUp, 16, kFine)
ITFS_STREAM_KERNEL(itfs_stream_down_8, kDown, 8, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_down_16, kDown, 16, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_down_24, kDown, 24, kUsual)
ITFS_STREAM_KERNEL(itfs_stream_down_blocks, kDown, 16, kBlocks)
ITFS_STREAM_KERNEL(itfs_stream_down_light, kDown, 8, kLight)
ITFS_STREAM_KERNEL(itfs_stream_down_fine, kDown, 16, kFine)
ITFS_STREAM_KERNEL(itfs_stream_down_by_token, kDownByToken, 8, kUsual)

#ifdef ITFS_HOPPER
ITFS_BULK_KERNEL(itfs_stream_bulk_up_1, kUp, SlotSegments)
ITFS_BULK_KERNEL(itfs_stream_bulk_up, kUp, ExpertSegments)
ITFS_BULK_KERNEL(itfs_stream_bulk_down, kDown, ExpertSegments)
ITFS_BULK_KERNEL(itfs_stream_bulk_by_token, kDownByToken, SlotSegments)
#endif

ITFS_KERNEL(itfs_staged, Staged, kStagedThreads, 2) { staged<kWidened>(p); }
ITFS_KERNEL(itfs_staged_fine, Staged, kStagedThreads, 2) { staged<kWidenedFine>(p); }

#ifdef ITFS_HOPPER
ITFS_KERNEL(itfs_sort_rows, Prepare, kPrepareThreads, 2) { sort_rows(p); }
ITFS_TILE_KERNEL(itfs_tile_layer, TiledLayer, tile_layer)
ITFS_KERNEL(itfs_combine_bytes, Combine, kCombineThreads / 2, 6) { combine<true>(p); }
#else
// On Hopper the tile kernel multiplies 8-bit operands.
ITFS_KERNEL(itfs_staged_bytes, Staged, kStagedThreads, 2) { staged<kBytes>(p); }
#endif
