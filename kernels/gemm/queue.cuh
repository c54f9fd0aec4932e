// The short queue through which the scheduler's warp hands tiles to all the others.
#pragma once

#include "gemm/setup.cuh"

class TileQueue {
 public:
  TileQueue(const Params& p, Shared& shared) : p(p), shared(shared) {}

  void put(const Tile& tile) {
    ring.wait_for_release(p, shared.tile_taken);
    if (one_lane()) {
      shared.tiles[ring.slot] = tile;
      barrier_arrive(shared_address(&shared.tile_ready[ring.slot]));
    }
    __syncwarp();
    ring.advance();
  }

  // Calls `work` on each tile in turn.
  template <class Work>
  void for_each(Work work) {
    // With a plain `break` instead of the vote, ptxas suspects divergence and the main loop loses its uniform
    // registers.
    Tile tile;
    do {
      tile = take();
      if (tile.k_stages > 0) work(tile);
    } while (__all_sync(kAllLanes, tile.k_stages > 0));
  }

  // The work of the tile that comes next, or 0 if there is none yet.
  int next_work() const {
    const bool is_queued = barrier_has_passed(shared_address(&shared.tile_ready[ring.slot]), ring.parity);
    return is_queued ? uniform(shared.tiles[ring.slot].work()) : 0;
  }

  // Waits for what comes after the tile in hand, and says whether that is the end.
  bool has_ended() const {
    ring.wait_for_filling(p, shared.tile_ready);
    return __all_sync(kAllLanes, shared.tiles[ring.slot].k_stages == 0);
  }

 private:
  Tile take() {
    ring.wait_for_filling(p, shared.tile_ready);
    const Tile t = shared.tiles[ring.slot];
    __syncwarp();
    if (one_lane()) barrier_arrive(shared_address(&shared.tile_taken[ring.slot]));
    ring.advance();
    Tile tile = {uniform(t.group),           uniform(t.first_row), uniform(t.first_column), uniform(t.rows),
                 uniform(t.multiplied_rows), uniform(t.k_stages),  uniform(t.loaded_rows)};
    if constexpr (kGroupsAlongK) {
      tile.first_block = uniform(t.first_block), tile.first_scale_block = uniform(t.first_scale_block);
    }
    tile.first_scale_row = kForm == Form::kOffsets ? uniform(t.first_scale_row) : tile.first_row;
#if RAGGED_K
    tile.end_k = uniform(t.end_k);
#endif
#if MULTICAST_EITHER
    tile.stacked = uniform(t.stacked);
#endif
    return tile;
  }

  const Params& p;
  Shared& shared;
  Ring<kQueuedTiles> ring;
};
