// The GEMM's compile-time tile and format, its run-time parameters and its shared memory. pkg/gemm sets them.
#pragma once

#include "common/barrier.cuh"
#include "common/copy.cuh"
#include "common/interleaving.cuh"
#include "common/swiglu.cuh"
#include "gemm/forms.cuh"

// The operand that the two blocks of a cluster have in common. With kEither the scheduler chooses for each unit.
enum class Multicast { kNone, kA, kB, kEither };

constexpr int kTileRows = TILE_ROWS;        // of A and of d
constexpr int kTileColumns = TILE_COLUMNS;  // rows of B, which are columns of d unless kPairsGates
constexpr int kStages = STAGES;
constexpr int kStageBlocks = STAGE_BLOCKS;
constexpr int kWarpgroups = WARPGROUPS;  // consumers only
constexpr bool kStagedStore = STAGED_STORE;
constexpr bool kSwapped = SWAPPED;
constexpr Multicast kMulticast = Multicast(MULTICAST);
constexpr bool kSplitsColumns = SPLITS_COLUMNS;  // see kSubtiles
constexpr bool kMayHalve = MAY_HALVE;            // see units.cuh
constexpr bool kClaims = CLAIMS;                 // see claims.cuh
constexpr int kGroupMaps = GROUP_MAPS;           // see pkg/gemm/packed_k_grouped.go

// The form is a constant so that only its code is compiled, which shortens the first call.
constexpr Form kForm = Form(FORM);
constexpr bool kGroupsAlongK = kForm == Form::kKGrouped || kForm == Form::kKGroupedPsum;

constexpr bool kFp8 = FP8;  // or BF16, which has no scales
constexpr bool kAMnMajor = A_MN_MAJOR, kBMnMajor = B_MN_MAJOR;
constexpr bool kAPacked = A_PACKED, kBPacked = B_PACKED;  // scales come as exponent bytes, four blocks to a word
constexpr bool kBRowScales = B_ROW_SCALES;                // B has a scale for each row, as A does, not for each 128
constexpr bool kBWordPerBlock = B_WORD_PER_BLOCK;         // B's packed scales have an exponent for each 32 values
constexpr bool kBShuffled = B_SHUFFLED;                   // see b_scale_row
constexpr bool kFp4 = FP4;                                // B is widened to FP8: see widening.cuh
constexpr int kOutputBytes = OUTPUT_BYTES;
constexpr bool kGated = GATED;              // see gating.cuh
constexpr bool kPairsGates = PAIRS_GATES;   // likewise
constexpr bool kInterleaved = INTERLEAVED;  // B has 8 gates and 8 ups in turn
constexpr bool kGathers = GATHERS;          // see gather.cuh
constexpr bool kHasAlpha = HAS_ALPHA;

// A block is 128 bytes of each row along K: one swizzle wide, and in FP8 what one scale covers.
constexpr int kBlockBytes = 128;
constexpr int kBlockK = kFp8 ? kBlockBytes : kBlockBytes / 2;

// In FP4 a block of B has half as many bytes, and two share a swizzled line.
constexpr int kBLineBlocks = kFp4 ? 2 : 1, kBBlockBytes = kBlockBytes / kBLineBlocks;

// wgmma multiplies a subtile of 64 rows of its left operand by all of its right one. A is on the left unless the tile
// is swapped, which suits few rows, and FP4. Subtile s belongs to warpgroup s % kWarpgroups, so a half-empty tile is
// shared evenly. A tile lower than a subtile multiplies whatever follows it in shared memory, and drops those rows.
// Warpgroups that split the columns each take every subtile instead, by their own half.
constexpr int kLeftRows = kSwapped ? kTileColumns : kTileRows;
constexpr int kRightRows = kSwapped ? kTileRows : kTileColumns;
constexpr int kSubtileRows = 64;
constexpr int kWarpRows = 16;
// The rows from a warpgroup's subtile to its next, and how many it has.
constexpr int kSubtileStep = kSplitsColumns ? kSubtileRows : kWarpgroups * kSubtileRows;
constexpr int kSubtiles = ceil_div(kLeftRows, kSubtileStep);
constexpr int kWidth = kSplitsColumns ? kRightRows / kWarpgroups : kRightRows;  // of a warpgroup's accumulators
constexpr int kAccumulators = kWidth / 2;                                       // per thread and subtile
constexpr int kOutputColumns = kPairsGates ? kTileColumns / 2 : kTileColumns;
constexpr int kConsumerWarps = 4 * kWarpgroups;
constexpr int kThreads = (kConsumerWarps + 4) * kLanes;
constexpr int kClusterBlocks = kMulticast == Multicast::kNone ? 1 : 2;

constexpr int lowest_bit(int x) { return x & -x; }

// Tiles start at multiples of their width, so a block scale of B can change only between segments of this many columns.
// Paired gates and ups are two segments, of which each warpgroup has a half.
constexpr int kSegmentColumns = kPairsGates ? kWidth / 2 : lowest_bit(kTileColumns | kScaleBlock);
constexpr int kSegments = kPairsGates ? 2 : kTileColumns / kSegmentColumns;
constexpr int kBScales = kBRowScales ? kTileColumns : kSegments > 1 ? 2 : 1;  // of B, in a block of a tile

// The output goes to TMA in boxes of one warp's rows, as wide as a swizzle can be.
constexpr int kStoreColumns = lowest_bit(kTileColumns | 128 / kOutputBytes);

// It is staged in strips of one warp's rows, each of which is a row of boxes.
constexpr int kStrips = (kSwapped ? kTileRows : kSubtiles * kSubtileStep) / kWarpRows;
constexpr int kStripBoxes = kTileColumns / kStoreColumns;
constexpr int kBoxRowBytes = kOutputBytes * kStoreColumns, kBoxBytes = kWarpRows * kBoxRowBytes;

static_assert(kLeftRows % kWarpRows == 0 && kRightRows % 8 == 0, "whole warps, and whole 8-row swizzle atoms");
static_assert(kLeftRows == kSubtiles * kSubtileStep || (kLeftRows < kSubtileRows && !kSwapped), "whole subtiles");
static_assert(!kFp8 || kBRowScales || kOutputColumns - kSegmentColumns <= kScaleBlock, "at most two block scales");
static_assert(!kStagedStore || (kTileColumns % 16 == 0 && kSwapped == kFp4), "stmatrix moves 16 columns");
static_assert(!kSwapped || (kFp8 && kBRowScales == kFp4 && kOutputBytes == 2), "the formats that can be swapped");
static_assert(!kFp4 || (kSwapped && kTileRows % kWarpRows == 0), "only the left operand can come from registers");
static_assert(!(kAMnMajor && (kFp8 || kTileRows % 64)) && !(kBMnMajor && (kFp8 || kTileColumns % 64)),
              "wgmma transposes only 16-bit values, which come in squares of 64");
static_assert(!kGated || !(kStagedStore || kSwapped != kFp4 || (kFp8 && kOutputColumns != kScaleBlock)),
              "a tile has a whole block");
static_assert(!kSplitsColumns || (kFp8 && !kBRowScales && (kStagedStore || kPairsGates) && kWidth == kScaleBlock),
              "each warpgroup has whole segments");
static_assert(!kGathers || (kGated && kTileRows % kWarpRows == 0), "the output warp is free to gather");

struct Params {
  FIELDS(Params);  // params in pkg/gemm/hopper.go

  static constexpr Form form = kForm;  // for the code shared with the portable kernel, which gets it at run time

  bool reports_tiles() const { return kForm == Form::kMasked && signals; }

  // Tiles count the rows of a gated GEMM's B as if the gates came first.
  InterleavedRow interleaved(int b_row) const { return {b_row >= n ? b_row - n : b_row, b_row >= n}; }

  int b_scale_block(int b_row) const {
    return kInterleaved && interleaves_scale_blocks ? interleaved(b_row).scale_block() : b_row / kScaleBlock;
  }

  // Rows past a tile's last have that one's source.
  u32 source_of(int first_row, int rows, int row) const {
    return sources[rows > 0 ? first_row + min(row, rows - 1) : 0];
  }
};

// One block's share of the output.
struct alignas(16) Tile {
  int group, first_row, first_column;
  int rows;  // that exist; none if the block only helps its cluster with the loads
  int multiplied_rows;
  int k_stages;                        // none once the work has ended
  int loaded_rows;                     // of A, on which the blocks of a cluster agree if they have it in common
  int first_block, first_scale_block;  // 0 unless the groups lie along K
  int first_scale_row;                 // queued only in the offset form; otherwise `take` sets it to `first_row`
#if RAGGED_K
  int end_k;  // a group may start anywhere, so `first_block` then counts values of k: see pkg/gemm/ragged.go
#endif
#if MULTICAST_EITHER
  bool stacked;  // the cluster's two tiles lie one above the other, and have B in common
#endif

  // Roughly in proportion to the tile's time.
  int work() const { return k_stages * max(1, ceil_div(multiplied_rows, kSubtileRows)); }
};

constexpr int kQueuedTiles = 2;

// Where a stage keeps the scale of B's row `row`. Of 16 columns, a thread's accumulators have two adjacent ones and the
// two that are 8 further on. Their scales are kept together, so that one read fetches all four.
// In FP4 it has just two, which are 8 apart.
inline int place_of_b_scale(int row) {
  if constexpr (kFp4) return (row & ~15) | (row & 7) << 1 | (row & 8) >> 3;
  return kBRowScales ? (row & ~14) | (row & 6) << 1 | (row & 8) >> 2 : row;
}
static_assert(!kBRowScales || kTileColumns % 16 == 0);

struct alignas(16) StageScales {
  u32 a[kTileRows];
  u32 b[kBRowScales ? kTileColumns : kSegments];  // each segment's block scale, so consumers need not pick it
};

struct alignas(1024) Shared {
  // Swizzled arrays first: the pattern follows address bits, and repeats every 1024 bytes.
  u8 a[kStages][kStageBlocks][kTileRows * kBlockBytes];
  u8 b[kStages][kStageBlocks][kTileColumns * kBBlockBytes];
#if STAGED_STORE || FP4
  u8 d[kStripBoxes][kStrips][kBoxBytes];
#endif
#if PAIRS_GATES
  u32 largest[2][kWarpgroups][kTileRows];  // by the parity of their barrier
  u64 largest_written[kConsumerWarps / kWarpgroups];
#elif GATED && !FP4
  uint4 gates[kConsumerWarps * kSubtiles][kAccumulators / 8][kLanes];
#endif
#if CLAIMS
  u64 unit_ending[1], claim_sent[1], claim_taken[1];
  u32 claim;
#endif
  Tile tiles[kQueuedTiles];
  u64 tile_ready[kQueuedTiles], tile_taken[kQueuedTiles];
  u64 output_staged[1], output_taken[1];
  u64 full[kStages], empty[kStages];
#if FP8
  StageScales scales[kStages][kStageBlocks];
#endif
};
static_assert(sizeof(Shared) == SHARED_BYTES);
static_assert(sizeof(Shared::b) >= kSubtileRows * kBlockBytes, "a low tile's subtile stays inside the operands");

// A position in a ring of slots, each with a barrier whose phase flips at every lap.
template <int kSlots>
struct Ring {
  int slot = 0;
  u32 parity = 0;

  void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
  void advance_if(bool wanted) {
    slot += wanted;
    if (slot == kSlots) slot = 0, parity ^= 1;
  }
  template <bool kMultiplying = false>
  void wait_for_filling(const Params& p, u64 (&barriers)[kSlots]) const {
    barrier_wait<kMultiplying>(shared_address(barriers + slot), parity, p.stalled);
  }
  // The first lap finds every slot free.
  void wait_for_release(const Params& p, u64 (&barriers)[kSlots]) const {
    barrier_wait(shared_address(barriers + slot), parity ^ 1, p.stalled);
  }
};

// For a consumer warp that has finished with a stage.
inline void release_stage(Shared& shared, int stage) {
  const u32 empty = shared_address(&shared.empty[stage]);
  __syncwarp();  // every lane has read its scales
  if constexpr (kClusterBlocks == 1) {
    if (one_lane()) barrier_arrive(empty);
  } else {
    if (lane_index() < kClusterBlocks) barrier_arrive_in_block(empty, lane_index());
  }
}
