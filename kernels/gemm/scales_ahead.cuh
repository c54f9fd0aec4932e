// The scale warp of large tiles with block scales, which reads scales into registers several stages ahead. Its loop is
// shorter than that of scales.cuh, whose copies each take a dozen instructions.
#pragma once

#include "gemm/queue.cuh"
#include "gemm/scale_column.cuh"

#if SCALES_AHEAD
static_assert(kFp8 && !kBRowScales && kStageBlocks == 1 && kTileRows % kLanes == 0);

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

// B's scales for kSteps stages, a scale in each lane.
class BScalesAhead {
 public:
  static constexpr int kSteps = kLanes / kBScales;

  BScalesAhead(const Params& p, const Tile& tile, int first_step)
      : segment_scale(u32(tile.first_column) % kScaleBlock + lane_index() * kSegmentColumns >= kScaleBlock) {
    const Scales& scales = p.b_scales;
    const int step = first_step + lane_index() / kBScales;
    const int row = p.b_scale_block(tile.first_column + lane_index() % kBScales * (kPairsGates ? p.n : kScaleBlock));
    const int block = tile.first_scale_block + step;
    const u32* source =
        scales.data + tile.group * scales.group_stride + row * scales.row_stride + block * scales.word_stride;
    read_words(row < scales.rows & step < tile.k_stages, source, word);
  }

  // Gives each of the tile's segments its scale.
  void write(int step, StageScales& target) const {
    if constexpr (kSegments == kBScales) {
      write_word(u32(step) % kSteps == lane_index() / kBScales, shared_address(&target.b[lane_index() % kBScales]),
                 word[0]);
    } else {
      const u32 scale = __shfl_sync(kAllLanes, word[0], step * kBScales + segment_scale);
      write_word(lane_index() < kSegments, shared_address(&target.b[lane_index()]), scale);
    }
  }

 private:
  const int segment_scale;  // which of a stage's two the lane writes, for the segment that has its index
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

  AScalesAhead(const Params& p, const Tile& tile)
      : rows_from_own(tile.rows - lane_index()),
        lane_rows(p.a_scales),
        source(p.a_scales.data + (kGathers ? 0 : tile.group * p.a_scales.group_stride) +
               lane_rows.find(p, tile.first_scale_row, tile.rows) + tile.first_scale_block) {}

  void read_next() {
#pragma unroll
    for (int i = 0; i < kLaneRows; i++)
      read_words(kGathers || i * kLanes < rows_from_own, source + lane_rows[i], words[i]);
    if constexpr (kGathers) {
      lane_rows.move_on(kSteps);  // so that `source` needs no registers
    } else {
      source += kSteps;
    }
  }

  // `step` is counted from the last read.
  void write(int step, StageScales& target) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; i++) target.a[i * kLanes + lane_index()] = words[i][step];
  }

 private:
  const int rows_from_own;
  LaneRows<kTileRows, kGathers> lane_rows;
  const u32* source;
  u32 words[kLaneRows][kSteps] = {};
};

// Fills a tile's stages, `kRun` at a time. `load_a` takes a stage's place in the run, its scales and its barrier.
template <int kRun, class StartRun, class LoadA>
inline void fill_stages(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile, StartRun start_run,
                        LoadA load_a) {
  wait_for_previous_kernel();
  int step = 0;
#pragma unroll 1
  do {
    const BScalesAhead b(p, tile, step);
    const int end = min(step + BScalesAhead::kSteps, tile.k_stages);
#pragma unroll 1
    do {
      start_run();
#pragma unroll
      for (int i = 0; i < kRun; i++, step++, ring.advance()) {
        ring.wait_for_release(p, shared.empty);
        const u32 full = shared_address(&shared.full[ring.slot]);
        load_a(i, shared.scales[ring.slot][0], full);
        b.write(step, shared.scales[ring.slot][0]);
        __syncwarp();  // extends the arrival's release to every lane's writes
        if (one_lane()) barrier_arrive(full);
      }
    } while (step < end);
  } while (step < tile.k_stages);
}

inline void load_row_major_scales(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile) {
  AScalesAhead a(p, tile);
  fill_stages<AScalesAhead::kSteps>(
      p, shared, ring, tile, [&] { a.read_next(); }, [&](int i, StageScales& target, u32) { a.write(i, target); });
}

inline void load_scales_by_words(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile) {
  AScaleColumn a = a_scales_of(p, tile);
  a.spread_over_lanes(p);
  int block = tile.first_scale_block;
  auto load_a = [&](int, StageScales& target, u32 full) {
    a.load_words(target.a + lane_index());
    hold_for_words(full);
    a.move_to(p, ++block);
  };
  fill_stages<1>(p, shared, ring, tile, [] {}, load_a);
}

inline void load_scales_ahead(const Params& p, Shared& shared) {
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    if (__all_sync(kAllLanes, bulk_scale_bytes(p, tile) > 0)) {
      fill_stages<1>(p, shared, ring, tile, [] {}, [](int, StageScales&, u32) {});  // the operand warp loads A's
    } else if (__all_sync(kAllLanes, AScalesAhead::can_read(p, tile))) {
      load_row_major_scales(p, shared, ring, tile);
    } else {
      load_scales_by_words(p, shared, ring, tile);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}
#endif
