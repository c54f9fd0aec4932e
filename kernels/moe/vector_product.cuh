// A block of one warpgroup that multiplies rows of the experts' matrices by vectors, on Hopper's tensor cores.
//
// Each warp loads a strip of 16 rows into a ring of stages, and wgmma multiplies the four strips by eight columns. Up
// to four of those columns are vectors, side by side, and each warp keeps the column of its own. With more vectors than
// that there are several passes along K.
#pragma once

#include "common/barrier.cuh"
#include "common/copy.cuh"
#include "common/wgmma.cuh"
#include "moe/rows.cuh"

constexpr bool kFp8 = FP8;
constexpr int kProductThreads = 4 * kLanes, kStripRows = 16, kProductRows = 4 * kStripRows;
constexpr int kBlockBytes = 128, kValueBytes = kFp8 ? 1 : 2, kBlockK = kBlockBytes / kValueBytes;
constexpr int kStageBlocks = 2;  // memory delivers 256 bytes of a row at a time
constexpr int kChunkBytes = 16;

STRUCT(Matrices);  // matricesParams in pkg/moe/few_tokens.go

// Where a strip starts in its expert's matrix: TMA's two coordinates, and the row of its block scales.
struct Strip {
  int row, bundle, scale_block;

  static Strip at(int row) { return {row, 0, row / kScaleBlock}; }
};

using Stage = u8[kStageBlocks][kProductRows][kBlockBytes];

// The stages follow it, then the vectors, and then their scales.
struct alignas(1024) Shared {
  u16 results[MAX_TOPK * kStripRows];  // as BF16, [vector][row]
  float scales[MAX_STAGES][4][kStageBlocks];
  u64 full[MAX_STAGES];
};
static_assert(sizeof(Shared) == HEADER_BYTES);

class VectorProduct {
 public:
  // The strip is the warp's. Warp w has the vectors w % side_by_side, and every side_by_side-th after.
  VectorProduct(const Matrices& m, Shared& shared, Strip strip, int side_by_side, int passes, u64* stalled)
      : m(m),
        shared(shared),
        stalled(stalled),
        warp(warp_index()),
        strip(strip),
        side_by_side(side_by_side),
        passes(passes),
        column(warp & (side_by_side - 1)),
        k_stages(ceil_div(m.k, kStageBlocks * kBlockK)),
        stages(reinterpret_cast<Stage*>(&shared + 1)),
        vectors(stages[m.stages][0][0]),
        vector_scales(
            reinterpret_cast<float*>(vectors + passes * k_stages * kStageBlocks * side_by_side * kBlockBytes)) {
    if (threadIdx.x < m.stages) barrier_init(shared_address(&shared.full[threadIdx.x]), 4);
    if (threadIdx.x == kLanes) prefetch_map(m.map);
    publish_barriers();
    __syncthreads();
  }

  // Fills the ring. Lane i gives the expert of vector i, or a negative number.
  void start(int lane_expert) {
    experts = lane_expert;
#pragma unroll 1
    for (int stage = 0; stage < m.stages; stage++) load_next(stage);
  }

  // Takes rows as the vectors, and casts BF16 ones for FP8 matrices. The vectors of a pass take turns, 16 bytes each.
  template <bool kFp8Rows>
  void take_vectors(const Rows& rows, int first_row, int count) const {
    constexpr int kInFlight = 8;
    const int pieces = k_stages * kStageBlocks * kBlockK / kLaneChannels;
    const int shift = __ffs(side_by_side) - 1;
#pragma unroll 1
    for (int first = 0; first < count * pieces; first += kInFlight * kProductThreads) {
      Piece taken[kInFlight];
      int places[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const u32 index = first + i * kProductThreads + threadIdx.x, vector = index / pieces;
        const int channel = (index - vector * pieces) * kLaneChannels;
        if (vector < count && channel < m.k) taken[i].load(rows, first_row + vector, channel, kFp8Rows);
        const u32 byte = ((vector >> shift) * pieces * kLaneChannels + channel) * kValueBytes;
        const u32 chunk = (byte / kChunkBytes << shift) + (vector & (side_by_side - 1));
        places[i] = vector < count ? int(chunk * kChunkBytes + byte % kChunkBytes) : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (first + i / 2 * 2 * kProductThreads >= count * pieces) break;
        if constexpr (kFp8 && !kFp8Rows) taken[i].cast(false);
        if (places[i] >= 0) put(taken[i], places[i], shift);
      }
    }
    publish_to_tma();  // wgmma reads through the same proxy
    __syncthreads();
  }

  // Leaves the results in shared memory, for the whole block.
  void multiply() {
    int stage = 0, block = 0;
    u32 parity = 0;
#pragma unroll 1
    for (int pass = 0; pass < passes; pass++) {
      float upper = 0, lower = 0;  // of the lane's two rows
      float accum[kFp8 ? kStageBlocks : 1][4] = {};
#pragma unroll 1
      for (int step = 0; step < k_stages; step++, block += kStageBlocks) {
        barrier_wait(shared_address(&shared.full[stage]), parity, stalled);
#pragma unroll
        for (auto& sums : accum) pin(sums);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < kStageBlocks; i++) multiply_block(accum[kFp8 ? i : 0], stages[stage][i], block + i);
        commit_batch();
        wait_for_batches<0>();
#pragma unroll
        for (auto& sums : accum) pin(sums);
#pragma unroll
        for (int i = 0; kFp8 && i < kStageBlocks; i++) {
          const float scale = vector_scales[(block + i) * side_by_side + column] * shared.scales[stage][warp][i];
          if ((step * kStageBlocks + i) * kBlockK >= m.k) continue;
          upper = fmaf(scale, column % 2 ? accum[i][1] : accum[i][0], upper);
          lower = fmaf(scale, column % 2 ? accum[i][3] : accum[i][2], lower);
        }
        // Only this warp's accumulators depend on its strip, so it need not wait for the others.
        __syncwarp();
        load_next(stage);
        if (++stage == m.stages) stage = 0, parity ^= 1;
      }
      if constexpr (!kFp8)
        upper = column % 2 ? accum[0][1] : accum[0][0], lower = column % 2 ? accum[0][3] : accum[0][2];
      keep_results(pass, pack_bf16(upper, lower));
    }
    __syncthreads();
  }

 private:
  // It lets the next kernel start once all but a few of the loads are under way, so that memory stays busy.
  void load_next(int stage) {
    if ((passes - loading_pass) * k_stages - loading_step <= m.last_loads) allow_next_kernel();
    if (loading_pass == passes) return;
    const int expert = __shfl_sync(kAllLanes, experts, loading_pass * side_by_side + column);
    const int first_block = loading_step * kStageBlocks;
    const u32 full = shared_address(&shared.full[stage]);
    if constexpr (kFp8) {
      const int block = first_block + lane_index();
      const bool wanted = expert >= 0 && lane_index() < kStageBlocks && block * kBlockK < m.k;
      load_word(wanted, shared_address(&shared.scales[stage][warp][lane_index() % kStageBlocks]),
                m.scales + expert * m.scale_expert_stride + strip.scale_block * m.scale_row_stride +
                    block * m.scale_word_stride);
      hold_for_words(full);
      __syncwarp();
    }
    if (one_lane()) {
#pragma unroll
      for (int i = 0; i < kStageBlocks; i++) {
        if (expert < 0) break;
        load_box(shared_address(stages[stage][i][warp * kStripRows]), m.map, (first_block + i) * kBlockK, strip.row,
                 expert * m.bundles_per_expert + strip.bundle, full, kReadOnce);
      }
      barrier_arrive_expecting(full, expert < 0 ? 0 : sizeof(Stage) / 4);
    }
    __syncwarp();
    if (++loading_step == k_stages) loading_step = 0, loading_pass++;
  }

  void put(const Piece& piece, int place, int shift) const {
    if constexpr (kFp8) {
      *reinterpret_cast<uint2*>(vectors + place) = {piece.vector.x, piece.vector.y};
      const int block = place / kBlockBytes >> shift, own_column = place / kChunkBytes & (side_by_side - 1);
      if (lane_index() % 16 == 0) vector_scales[block * side_by_side + own_column] = __uint_as_float(piece.scale);
    } else {
      *reinterpret_cast<uint4*>(vectors + place) = piece.vector;
    }
  }

  // The vectors have no swizzle. wgmma then takes eight adjacent chunks for the eight columns, and finds their next
  // chunks a given distance on. The columns past the last vector so read whatever follows, and are dropped.
  // https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
  void multiply_block(float (&accum)[4], const void* rows, int block) const {
    constexpr u64 kSwizzled = u64(1) << 62 | u64(8 * kBlockBytes / kChunkBytes) << 32 | 1 << 16;
    constexpr int kBlockChunks = kBlockBytes / kChunkBytes;
    const u32 left = shared_address(rows) / kChunkBytes % (1 << 14);
    const u32 right = shared_address(vectors) / kChunkBytes % (1 << 14) + block * kBlockChunks * side_by_side;
    const u64 unswizzled = u64(side_by_side) << 32 | side_by_side << 16;
#pragma unroll
    for (int chunk = 0; chunk < kBlockChunks; chunk += 2) {
      asm volatile(
          "{ .reg .pred adds; setp.ne.s32 adds, %6, 0; wgmma.mma_async.sync.aligned."
#if FP8
          "m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %5, adds, 1, 1; }"
#else
          "m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, adds, 1, 1, 0, 0; }"
#endif
          : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
          : "l"(kSwizzled | (left + chunk)), "l"(unswizzled | (right + chunk * side_by_side)),
            "r"(int(!kFp8 || chunk > 0)));
    }
  }

  // Accumulator i of lane l is at row l / 4 + 8 * (i / 2), and at column 2 * (l % 4) + i % 2.
  void keep_results(int pass, u32 pair) const {
    const int strips = 4 / side_by_side, own_strip = warp / side_by_side;
    u16* results =
        shared.results + ((pass * side_by_side + column) * strips + own_strip) * kStripRows + lane_index() / 4;
    if (lane_index() % 4 == column / 2) results[0] = pair, results[8] = pair >> 16;
  }

  const Matrices& m;
  Shared& shared;
  u64* const stalled;
  const int warp;
  const Strip strip;
  const int side_by_side, passes, column, k_stages;
  Stage* const stages;
  u8* const vectors;
  float* const vector_scales;
  int experts;
  int loading_pass = 0, loading_step = 0;
};
