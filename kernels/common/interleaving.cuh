// Weights that have 8 gates and 8 ups in turn: see pkg/gemm/interleaving.go.
#pragma once

#include "common/basics.cuh"

constexpr int kBandGates = 8;

// The gate of an output column, or its up.
struct InterleavedRow {
  int column;
  bool is_up;

  constexpr int in_weights() const { return column / kBandGates * kBandGates + column + in_band(); }

  // TMA's coordinates, for a column that is a multiple of 8.
  constexpr int in_band() const { return is_up * kBandGates; }
  int band(int group, int bands_per_group) const { return group * bands_per_group + u32(column) / kBandGates; }

  // Its row of block scales, if those take turns too.
  int scale_block() const { return u32(column) / kScaleBlock * 2 + is_up; }
};
