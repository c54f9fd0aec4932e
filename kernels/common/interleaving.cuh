// Weights that have 8 gates and 8 ups in turn: see pkg/gemm/interleaving.go.
#pragma once

#include "common/basics.cuh"

constexpr int kBundleGates = 8;

// The gate of an output column, or its up.
struct InterleavedRow {
  int column;
  bool is_up;

  constexpr int in_weights() const { return column / kBundleGates * kBundleGates + column + in_bundle(); }

  // TMA's coordinates, for a column that is a multiple of 8.
  constexpr int in_bundle() const { return is_up * kBundleGates; }
  int bundle(int group, int bundles_per_group) const { return group * bundles_per_group + u32(column) / kBundleGates; }

  // Its row of block scales, if those take turns too.
  int scale_block() const { return u32(column) / kScaleBlock * 2 + is_up; }
};
