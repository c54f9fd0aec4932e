// A scale warp for large tiles with block scales, which reads scales into registers several stages ahead.
//
// It issues no cp.async from a single lane, as scales.cuh does for B. That costs the whole warp its uniform registers.
#pragma once

#include "gemm/scales.cuh"

#if SCALES_AHEAD
static_assert(kFp8 && !kBRowScales && kStageBlocks == 1 && kTileRows > kSlabRows && kTileRows % kLanes == 0);

// These have no branch, since lanes that could part ways would cost the warp its uniform registers too.
inline void read_words(bool wanted, const u32* source, u32 (&to)[1]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.u32 %0, [%2]; }"
               : "+r"(to[0])
               : "r"(u32(wanted)), "l"(source)
               : "memory");
}

inline void read_words(bool wanted, const u32* source, u32 (&to)[2]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.v2.u32 {%0, %1}, [%3]; }"
               : "+r"(to[0]), "+r"(to[1])
               : "r"(u32(wanted)), "l"(source)
               : "memory");
}

inline void read_words(bool wanted, const u32* source, u32 (&to)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
               : "r"(u32(wanted)), "l"(source)
               : "memory");
}

inline void write_word(bool wanted, u32 target, u32 word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.u32 [%1], %2; }" ::"r"(u32(wanted)), "r"(target),
               "r"(word)
               : "memory");
}

// B's scales for the next kSteps stages, a scale in each lane.
class BScalesAhead {
 public:
  static constexpr int kSteps = kLanes / kBScales;

  BScalesAhead(const Scales& scales, const Tile& tile) : scales(scales), tile(tile) {}

  void read_if_due(int step) {
    if (step % kSteps > 0) return;
    const int row = tile.first_column / kScaleBlock + lane_index() % kBScales,
              own_step = step + lane_index() / kBScales;
    const u32* source = scales.data + tile.group * scales.group_stride + row * scales.row_stride +
                        (tile.first_scale_block + own_step) * scales.word_stride;
    read_words(row < scales.rows & own_step < tile.k_stages, source, word);
  }

  void write(int step, StageScales& target) const {
    write_word(lane_index() / kBScales == step % kSteps, shared_address(&target.b[lane_index() % kBScales]), word[0]);
  }

 private:
  const Scales& scales;
  const Tile& tile;
  u32 word[1] = {};
};

// A's scales as engines pass them in prefill, with a row's scales adjacent. Word by word, each stage would read from as
// many cache lines as the tile has rows. So a lane reads kSteps stages' scales of each of its rows at once.
class AScalesAhead {
 public:
  static constexpr int kLaneRows = kTileRows / kLanes;
  static constexpr int kSteps = kLaneRows <= 4 ? 4 : 2;  // a loading warp can spare 16 registers

  static bool can_read(const Params& p, const Tile& tile) {
    return !kAPacked && p.a_scale_rows_aligned & tile.first_scale_block % kSteps == 0 & tile.k_stages % kSteps == 0;
  }

  AScalesAhead(const Scales& scales, const Tile& tile)
      : rows_from_own(tile.rows - lane_index()),
        row_stride(scales.row_stride),
        source(scales.data + tile.group * scales.group_stride + (tile.first_scale_row + lane_index()) * row_stride +
               tile.first_scale_block) {}

  void read_next() {
#pragma unroll
    for (int i = 0; i < kLaneRows; i++)
      read_words(i * kLanes < rows_from_own, source + i * kLanes * row_stride, words[i]);
    source += kSteps;
  }

  // `step` is counted from the last read.
  void write(int step, StageScales& target) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; i++) target.a[i * kLanes + lane_index()] = words[i][step];
  }

 private:
  const int rows_from_own;
  const i64 row_stride;
  const u32* source;
  u32 words[kLaneRows][kSteps] = {};
};

// Fills the ring's next stage. `load_a` takes its scales and its barrier, and announces `bulk_bytes`.
template <class LoadA>
inline void fill_stage_scales(const Params& p, Shared& shared, Ring<kStages>& ring, const BScalesAhead& b, int step,
                              int bulk_bytes, LoadA load_a) {
  ring.wait_for_release(p, shared.empty);
  const u32 full = shared_address(&shared.full[ring.slot]);
  load_a(shared.scales[ring.slot][0], full);
  b.write(step, shared.scales[ring.slot][0]);
  __syncwarp();  // extends the arrival's release to every lane's writes
  if (one_lane()) barrier_arrive_expecting(full, bulk_bytes);
  ring.advance();
}

inline void load_row_major_scales(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile) {
  AScalesAhead a(p.a_scales, tile);
  BScalesAhead b(p.b_scales, tile);
#pragma unroll 1
  for (int step = 0; step < tile.k_stages; step += AScalesAhead::kSteps) {
    a.read_next();
    b.read_if_due(step);
#pragma unroll
    for (int i = 0; i < AScalesAhead::kSteps; i++) {
      fill_stage_scales(p, shared, ring, b, step + i, 0, [&](StageScales& target, u32) { a.write(i, target); });
    }
  }
}

inline void load_other_scales(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile) {
  ScaleColumn<kTileRows, kAPacked> a(p.a_scales, tile.group, tile.first_scale_row, tile.rows, tile.first_scale_block);
  BScalesAhead b(p.b_scales, tile);
  const bool by_words = __any_sync(kAllLanes, a.needs_all_lanes());
  if (by_words) a.spread_over_lanes();
#pragma unroll 1
  for (int step = 0; step < tile.k_stages; step++) {
    b.read_if_due(step);
    fill_stage_scales(p, shared, ring, b, step, a.bulk_bytes, [&](StageScales& target, u32 full) {
      if (by_words) {
        a.load_from_all_lanes(shared_address(target.a));
        hold_for_words(full);
      } else if (one_lane()) {
        a.load_from_one_lane(shared_address(target.a), full);
      }
    });
    a.move_to(tile.first_scale_block + step + 1);
  }
}

inline void load_scales_ahead(const Params& p, Shared& shared) {
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    if (__all_sync(kAllLanes, AScalesAhead::can_read(p, tile))) {
      load_row_major_scales(p, shared, ring, tile);
    } else {
      load_other_scales(p, shared, ring, tile);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}
#endif
