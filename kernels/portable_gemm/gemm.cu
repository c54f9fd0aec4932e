// d = A * B^T on any GPU from the A100 on, and on Hopper for the formats that its own kernel lacks: see
// suitsHopperKernel in pkg/gemm/operand.go.
//
// Blocks are persistent, and all their warps do the same: they fill a ring of stages with cp.async, with one sync of
// the block a stage, widen what they read to FP16 where the tensor cores need it, and multiply with mma.sync. Each sum
// under one pair of scales starts from zero, and is added to an FP32 total in the order of K. So a row's bits depend
// neither on the tile nor on the form.
#include "gemm/nan_fill.cuh"
#include "portable_gemm/epilogue.cuh"
#include "portable_gemm/tiles.cuh"

using Nan = NanFill<Params, kOutputBytes, kGated && kScaled, kTileRows, kTileColumns>;

extern "C" __global__ __launch_bounds__(kThreads,
                                        BLOCKS_PER_SM) void moego_gemm_portable(const __grid_constant__ Params p) {
  extern __shared__ Shared shared[];
  wait_for_previous_kernel();
  Tiles tiles(p);
  for (Tile tile; tiles.next(tile);) {
    if (tile.k_size == 0) {
      if (tile.group != kBadGroup) {
        if constexpr (!kGated) zero_rows(p, tile, 0, tile.rows);
      } else if (tile.first_column == 0 && warp_index() == 0) {
        Nan::rows(p, 0, tile.first_row, tile.first_row + tile.rows);
      }
      continue;
    }
    FinalAccum final_accum;
    if constexpr (kGated) {
      Pairs gates;
#pragma unroll 1
      for (int pass = 0; pass < 2; pass++) {
        multiply(p, *shared, tile, tile.first_column + pass * p.n, final_accum);
        if (pass == 0) round_to_pairs(final_accum, gates);
      }
      store_gated(p, *shared, tile, gates, final_accum);
    } else {
      multiply(p, *shared, tile, tile.first_column, final_accum);
      store(p, tile, final_accum);
      zero_rows(p, tile, tile.rows, tile.gap_rows);
      if (p.signals) report_tile(p, tile);
    }
  }
  if (tiles.found_bad_group()) {
    __syncthreads();  // orders every warp's zeros before the NaN that may overwrite them
    if (warp_index() == 0) Nan::groups(p, tiles.first_bad_group());
  }
}
