// Numbers the output tiles of a grouped matmul. The groups' sizes are read on the device, so a captured graph
// follows them when they change. A MoE layer's sorted rows use the offsets layout.
#pragma once
#include "numbers/numbers.h"

namespace itfs {

// A whole warp calls seek(), with indices that never decrease. Each lane holds one group's range of rows.
class TileCursor {
 public:
  // A tile has up to `tile_blocks` blocks of `block_rows` rows. In the contiguous layout, that makes 128 rows
  // or a divisor of 128.
  ITFS_DEVICE TileCursor(const Groups& groups, int block_rows, int tile_blocks, int column_tiles)
      : groups_(groups), block_rows_(block_rows), tile_blocks_(tile_blocks), column_tiles_(column_tiles) {}

  // The index to seek next. In the contiguous layout a tile's rows may belong to several groups, so its index
  // repeats until seek() has returned it once for each of them.
  ITFS_DEVICE int after(int index, int step) const {
    return kIsGemm && group_limit_ != kNoLimit ? index : index + step;
  }

  // Leaves out every group but those with over `above` and up to `most` rows. Called before the first seek().
  ITFS_DEVICE void take_only(int above, int most) { above_ = above, most_ = most; }

  // After seek() has returned false, how many tiles there were.
  ITFS_DEVICE int tiles_passed() const { return read_lane(end_, kLanes - 1); }

  // A lane's registers, for a caller that keeps them elsewhere from one seek() to the next.
  ITFS_DEVICE Vec16 save() const { return {{u32(start_), u32(rows_), u32(row_tiles_), u32(end_)}}; }
  ITFS_DEVICE void restore(const Vec16& saved) {
    start_ = saved.words[0], rows_ = saved.words[1], row_tiles_ = saved.words[2], end_ = saved.words[3];
  }

  // False when `index` is past the last tile.
  ITFS_DEVICE bool seek(int index, Tile& tile) {
    while (!ballot(index < end_)) {
      first_group_ += kLanes;
      if (first_group_ >= group_count()) return false;
      load_groups();
    }
    const int holder = count_lanes(ballot(end_ <= index));
    const u32 rows = read_lane(rows_, holder), blocks = ceil_div(rows, block_rows_);
    const u32 row_tiles = read_lane(row_tiles_, holder);
    u32 place = index - read_lane(end_, holder) + row_tiles * column_tiles_;

    u32 offset = 0;
    tile.rows = rows, tile.column = place;
    if (row_tiles > 1) {
      // Tiles that run at the same time cover a band of rows, so that L2 holds both operands.
      const u32 band = place / (kBand * column_tiles_) * kBand,
                band_tiles = lesser(u32(kBand), row_tiles - band);
      place -= band * column_tiles_;
      const u32 row_tile = band + place % band_tiles;
      tile.column = place / band_tiles;

      // Rows are spread evenly over the tiles, since a nearly empty tile would still read all its weights.
      const u32 least = blocks / row_tiles, longer = blocks % row_tiles;
      offset = (row_tile * least + lesser(row_tile, longer)) * block_rows_;
      tile.rows = lesser((least + (row_tile < longer)) * block_rows_, rows - offset);
    }
    tile.first_row = read_lane(start_, holder) + offset;
    tile.group = kIsGemm && layout() == kContiguous ? contiguous_group(tile) : first_group_ + holder;
    tile.batch = layout() == kBatched || layout() == kMasked ? tile.group : 0;
    tile.shared = row_tiles > 1;
    return true;
  }

 private:
  static constexpr int kBand = 16, kNoLimit = 0x7fffffff;

  ITFS_DEVICE Layout layout() const {
    return kIsGemm || groups_.layout == kMasked ? groups_.layout : kOffsets;
  }
  ITFS_DEVICE int group_count() const { return kIsGemm && layout() == kContiguous ? 1 : groups_.count; }

  // Clamped, so that a wrong selector can't reach outside the tensors.
  ITFS_DEVICE int select(int index) const {
    if (!kIsGemm) return static_cast<const int*>(groups_.selector.data)[index];
    return lesser(greater(load_integer(groups_.selector, index), i64(0)), i64(groups_.rows));
  }

  ITFS_DEVICE void load_groups() {
    const int group = first_group_ + lane_index();
    start_ = rows_ = 0;
    if (group < group_count()) {
      // A MoE layer's selector holds offsets in its masked layout too.
      if (!kIsGemm || layout() == kOffsets) {
        start_ = select(group);
        rows_ = greater(select(group + 1) - start_, 0);
        if (layout() == kMasked) start_ = 0;
      } else {
        rows_ = layout() == kMasked ? select(group) : groups_.rows;
      }
    }
    if ((above_ && rows_ <= above_) || rows_ > most_) rows_ = 0;
    row_tiles_ = ceil_div(u32(rows_), u32(block_rows_ * tile_blocks_));
    end_ = read_lane(end_, kLanes - 1) + sum_up_to_lane(row_tiles_ * column_tiles_);
  }

  // The highest group in the tile's rows that has not been returned for this tile yet, or -1.
  ITFS_DEVICE int contiguous_group(const Tile& tile) {
    int highest = -1, lowest = kNoLimit;
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += kLanes) {
      const i64 named = load_integer(groups_.selector, tile.first_row + row);
      if (named < 0 || named >= lesser(groups_.count, group_limit_)) continue;
      highest = greater(highest, int(named)), lowest = lesser(lowest, int(named));
    }
    for (int mask = 1; mask < kLanes; mask *= 2) highest = greater(highest, read_xor_lane(highest, mask));
    group_limit_ = ballot(lowest < highest) ? highest : kNoLimit;
    return highest;
  }

  const Groups& groups_;
  const int block_rows_, tile_blocks_, column_tiles_;
  int above_ = 0, most_ = kNoLimit;
  int first_group_ = -kLanes;
  int group_limit_ =
      kNoLimit;  // groups from this one on have already been returned for the current contiguous tile
  int start_ = 0, rows_ = 0, row_tiles_ = 0;
  int end_ = 0;  // one past the last tile index of this lane's group
};

// Broadcasts the tile from lane 0, so that the compiler keeps values derived from it in uniform registers.
ITFS_DEVICE Tile uniform(const Tile& tile) {
  return {read_lane(tile.group, 0), read_lane(tile.batch, 0),  read_lane(tile.first_row, 0),
          read_lane(tile.rows, 0),  read_lane(tile.column, 0), bool(read_lane(tile.shared, 0))};
}

// The row of x that a tile's row reads, or -1 if that row is not to be computed.
ITFS_DEVICE int source_row(const Matmul& mm, const Tile& tile, int row) {
  if (row >= tile.rows) return -1;
  row += tile.first_row;
  if (!kIsGemm) return mm.source_rows ? mm.source_rows[row] : row;
  return mm.groups.layout == kContiguous && load_integer(mm.groups.selector, row) != tile.group ? -1 : row;
}

}  // namespace itfs
