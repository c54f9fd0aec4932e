// The GEMM's compile-time tile, its run-time parameters and its shared memory. pkg/gemm holds their Go twins.
#pragma once

#include "common/barrier.cuh"
#include "common/copy.cuh"

enum class Multicast { kNone, kA, kB };  // the operand that the two blocks of a cluster have in common

constexpr int kTileRows = TILE_ROWS;
constexpr int kTileColumns = TILE_COLUMNS;
constexpr int kStages = STAGES;
constexpr int kStageBlocks = STAGE_BLOCKS;  // scale blocks along K in one stage
constexpr int kWarpgroups = WARPGROUPS;     // consumers only
constexpr bool kStagedStore = STAGED_STORE;
constexpr Multicast kMulticast = Multicast(MULTICAST);

// A slab is the 64 rows of one wgmma. Slab s belongs to warpgroup s % kWarpgroups, so a half-empty tile is still
// shared evenly. A tile lower than a slab multiplies whatever follows it in shared memory, and drops those rows.
constexpr int kSlabRows = 64;
constexpr int kWarpRows = 16;
constexpr int kSlabs = ceil_div(kTileRows, kSlabRows* kWarpgroups);  // per warpgroup
constexpr int kSums = kTileColumns / 2;                              // per thread and slab
constexpr int kConsumerWarps = 4 * kWarpgroups;
constexpr int kThreads = (kConsumerWarps + 4) * kLanes;
constexpr int kClusterBlocks = kMulticast == Multicast::kNone ? 1 : 2;

constexpr int lowest_bit(int x) { return x & -x; }

// Tiles start at multiples of their width, so the weight scale can change only between segments of this many columns.
constexpr int kSegmentColumns = lowest_bit(kTileColumns | kScaleBlock);
constexpr bool kTwoWeightScales = kScaleBlock % kTileColumns != 0;

// The output goes to TMA in boxes of one warp's rows, as wide as a swizzle can be.
constexpr int kStoreColumns = lowest_bit(kTileColumns | 64);

static_assert(kTileRows % kWarpRows == 0 && kTileColumns % 8 == 0, "whole warps, and whole 8-row swizzle atoms");
static_assert(kTileRows < kSlabRows || kTileRows == kSlabs * kWarpgroups * kSlabRows, "slabs cover the tile");
static_assert(kStages <= kLanes, "one warp sets up the barriers");
static_assert(kTileColumns - kSegmentColumns <= kScaleBlock, "a tile meets at most two weight scales");
static_assert(!kStagedStore || kStoreColumns >= 16, "stmatrix moves 16 columns");

struct Faults {
  u64 count_out_of_range;  // (group + 1) << 32 | count
  u64 stalled;
};

struct Scales {
  const float* data;
  i64 group_stride, row_stride, block_stride;
};

struct Params {
  TensorMap a, b, d;
  Scales a_scales, b_scales;
  u16* d_data;
  i64 d_group_stride, d_row_stride;
  const int* counts;  // rows of each group; null means that all have m
  Faults* faults;
  int groups, m, n;
  int k_stages;    // the stages that one tile takes
  int a_box_rows;  // A is loaded in as many boxes as the tile has rows to fill
  int band_tiles;  // see Scheduler
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// One block's share of the output. `rows` counts those that exist; it is negative once the work has ended.
struct alignas(16) Tile {
  int group, first_row, first_column, rows;
};

struct StageScales {
  float a[kTileRows];
  float b[2];
};

struct alignas(1024) Shared {
  // Swizzled arrays first: the pattern follows address bits, and repeats every 1024 bytes.
  u8 a[kStages][kStageBlocks][kTileRows * kScaleBlock];
  u8 b[kStages][kStageBlocks][kTileColumns * kScaleBlock];
#if STAGED_STORE
  u16 d[kConsumerWarps][kSlabs][kWarpRows * kTileColumns];
#endif
  Tile tile[kStages];  // written only for a tile's first stage
  StageScales scales[kStages][kStageBlocks];
  u64 full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) == SHARED_BYTES);
static_assert(sizeof(Shared::b) >= kSlabRows * kScaleBlock, "a low tile's slab stays inside the operands");

// A position in the ring of stages. It carries on from one tile to the next.
struct Ring {
  int stage = 0;
  u32 parity = 0;

  void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};
