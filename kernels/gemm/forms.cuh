// What the Hopper GEMM and the portable one have in common about their problems.
#pragma once

#include "common/basics.cuh"

// What `layout` holds. The forms differ mainly in which tiles they have.
enum class Form {
  kDense,        // nothing
  kMasked,       // each group's number of rows
  kContiguous,   // each row's group, or -1
  kPsum,         // each group's end row; the next starts at a multiple of `alignment`
  kOffsets,      // each group's first row, in 64 bits, and then the last one's end
  kKGrouped,     // each group's share of K
  kKGroupedPsum  // each group's end along K; the next starts at a multiple of `alignment`
};

STRUCT(Scales);  // scales in pkg/gemm/hopper.go

// UE8M0's NaN is the byte 255, which the main loops read as infinity to save work. A total that has met one is infinite
// or NaN, and this makes it NaN. Any finite total is kept exactly.
inline float nan_if_infinite(float total) { return fmaf(total, 0, total); }

// The offset form starts each group's scales at a multiple of 32.
inline int offset_scale_row(int first_row, int group) { return (first_row + 31 * group) / 32 * 32; }
