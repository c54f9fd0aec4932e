// The portable GEMM's compile-time tile and formats, and its run-time parameters. pkg/gemm/portable.go sets them.
#pragma once

#include "gemm/forms.cuh"

constexpr int kTileRows = TILE_ROWS, kTileColumns = TILE_COLUMNS;
constexpr int kStages = STAGES, kStageBlocks = STAGE_BLOCKS;
constexpr int kOutputBytes = OUTPUT_BYTES;
constexpr bool kGated = GATED;

// One mma gives 16 rows by 8 columns. Four warps lie side by side, and one or two bands of them take turns at the rows.
constexpr int kMmaRows = 16, kMmaColumns = 8;
constexpr int kWarpsAcross = 4, kWarpsDown = WARPS_DOWN, kThreads = kWarpsAcross * kWarpsDown * kLanes;
constexpr int kStrips = kTileRows / kMmaRows / kWarpsDown;           // of a warp
constexpr int kSquares = kTileColumns / kMmaColumns / kWarpsAcross;  // of a strip
constexpr int kLaneColumns = 2 * kSquares;

// A step is 32 values along K. A block is four steps, or two of BF16.
constexpr int kStepK = 32;
constexpr bool kScaled = A_BITS < 16;
constexpr int kBlockSteps = kScaled ? 4 : 2, kBlockK = kBlockSteps * kStepK;
constexpr int kStageK = kStageBlocks * kBlockK;

// The values that are summed before their scales are applied.
constexpr int kAccumK = !kScaled ? kBlockK : A_SCALE_K < B_SCALE_K ? A_SCALE_K : B_SCALE_K;

constexpr bool kMultipliesFp8 = FP8_MMA && ARCH >= 89;  // or else widens it to FP16

enum class ScaleKind { kFloat, kExponents, kE4m3 };  // the last two come four to a word

static_assert(kSquares <= 4 && (kSquares & (kSquares - 1)) == 0, "a lane's columns are one vector");
static_assert(kThreads % kTileRows == 0 && kThreads % kTileColumns == 0, "a thread loads the scales of one row");
static_assert(!kGated || !kScaled || kTileColumns == kScaleBlock, "a gated tile has a whole block of d");

// Values are K-major. Strides of values count bytes, and those of scales words.
STRUCT(Operand);  // operandParams in pkg/gemm/portable.go

STRUCT(Params);  // portableParams in pkg/gemm/portable.go

constexpr int kBadGroup = -1;

// A block's share of the output.
struct Tile {
  int group, first_row, first_column, rows;
  int first_k, k_size;  // 0 for rows that become zeros, or NaN if the group is kBadGroup
  int first_scale_row, first_scale;
  int gap_rows;  // that follow it and become zeros
};
