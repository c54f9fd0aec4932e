// The logits of FP8 keys on Hopper. Blocks are persistent, and their warps have two roles:
//   loader     one warp, which has TMA fill a ring of stages with keys and their scales
//   consumers  two warpgroups, which each keep some tokens' heads in shared memory and their weights in registers
// Without pages the tensor cores are the limit, so the warpgroups have different tokens and share every key. With pages
// memory is, so they have the same tokens and half of each stage.
// Each stage has a `full` barrier that the consumers wait on, and an `empty` one that the loader waits on.
#include "common/barrier.cuh"
#include "common/wgmma.cuh"
#include "indexer/heads.cuh"

constexpr int kStages = STAGES, kStageKeys = kSpanKeys;
constexpr int kWarpgroups = 2, kWarpgroupThreads = 128, kConsumerWarps = 4 * kWarpgroups;
constexpr int kPieceTokens = kPaged ? kTokens : kWarpgroups * kTokens;
constexpr int kTileKeys = 64, kOwnKeys = kPaged ? kStageKeys / kWarpgroups : kStageKeys;
constexpr int kBatchColumns = BATCH_COLUMNS, kTileBatches = kColumns / kBatchColumns, kSums = kBatchColumns / 2;
static_assert(!kMx && kHeads == kStoredHeads && kColumns % kBatchColumns == 0 && kOwnKeys % kTileKeys == 0);
static_assert(THREADS == (kWarpgroups + 1) * kWarpgroupThreads);

// Swizzled matrices start on a multiple of 1024 bytes.
struct alignas(1024) Shared {
  u8 keys[kStages][kStageKeys * kDim];
  u8 q[kWarpgroups][align_up(kColumns * kDim, 1024)];
  float scales[kStages][kStageKeys];
  u64 full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Ring {
  u32 stage = 0, parity = 0;

  void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

class Loader {
 public:
  Loader(const Params& p, Shared& shared) : p(p), shared(shared) {}

  void run() {
    for_each_piece<kPieceTokens>(p, true, [&](const Piece& piece) { kPaged ? load_pages(piece) : load_run(piece); });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  // Returns its `full` barrier. A new barrier passes a wait for parity 1, so the first round does not wait.
  u32 claim_stage() const {
    barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1, p.stalled);
    return shared_address(&shared.full[ring.stage]);
  }

  // Scales come word by word, because a bulk copy could not stop at the tensor's end.
  void load_run(const Piece& piece) {
#pragma unroll 1
    for (int key = piece.first_key; key < piece.end_key; key += kStageKeys, ring.advance()) {
      const u32 full = claim_stage();
      const float* scales = reinterpret_cast<const float*>(p.key_scales) + key + lane_index();
#pragma unroll
      for (int i = 0; i < kStageKeys; i += kLanes) {
        load_word(key + lane_index() + i < piece.end_key, shared_address(&shared.scales[ring.stage][lane_index() + i]),
                  scales + i);
      }
      hold_for_words(full);
      __syncwarp();  // every hold comes before the one arrival
      if (one_lane()) {
        barrier_arrive_expecting(full, kStageKeys * kDim);
        load_box(shared_address(shared.keys[ring.stage]), p.key_map, 0, key, 0, full, kDefaultPolicy);
      }
      __syncwarp();
    }
  }

  // The lanes look up 32 pages at once. A piece's last stage keeps old bytes past its end, whose logits are dropped.
  void load_pages(const Piece& piece) {
    const int page_keys = 1 << p.page_shift;
    int own_page = 0;
#pragma unroll 1
    for (int key = piece.first_key; key < piece.end_key; key += kStageKeys, ring.advance()) {
      const int first_lane = ((key - piece.first_key) >> p.page_shift) % kLanes;
      if (const int own_key = key + lane_index() * page_keys; first_lane == 0 && own_key < piece.end_key) {
        own_page = checked_page(p, piece.request, page_of(p, piece.request, own_key));
      }
      __syncwarp();
      const int pages = (min(piece.end_key - key, kStageKeys) + page_keys - 1) >> p.page_shift;
      const u32 full = claim_stage();
      if (one_lane()) barrier_arrive_expecting(full, pages * page_keys * (kDim + 4));
#pragma unroll 1
      for (int i = 0; i < pages; i++) {
        const int page = __shfl_sync(kAllLanes, own_page, first_lane + i);
        if (one_lane()) {
          load_box(shared_address(&shared.keys[ring.stage][i * page_keys * kDim]), p.key_map, 0, 0,
                   page_with_keys(page), full, kReadOnce);
          load_bytes(shared_address(&shared.scales[ring.stage][i * page_keys]), scales_of(p, page), page_keys * 4,
                     full);
        }
      }
      __syncwarp();
    }
  }

  const Params& p;
  Shared& shared;
  Ring ring;
};

// Rows are swizzled over their whole width, and groups of 8 follow each other. A descriptor counts units of 16 bytes.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
constexpr int kRowUnits = kDim / 16;
constexpr u64 kDescriptorLayout = u64(kDim == 128 ? 1 : kDim == 64 ? 2 : 3) << 62 | u64(8 * kRowUnits) << 32;

inline u32 descriptor_of(const void* shared) { return uniform(shared_address(shared) / 16 % (1 << 14) | 1 << 16); }

// The number of a 128-byte line flips the low bits of its units' numbers, as many as count the units of a row.
inline u32 swizzled(u32 unit) { return unit ^ (unit / 8 % kRowUnits); }

inline void start_batch(float (&sums)[kSums], u32 keys_descriptor, u32 q_descriptor) {
  pin(sums);
  begin_multiplying();
#pragma unroll
  for (int unit = 0; unit < kRowUnits; unit += 2) {
    u64 left = kDescriptorLayout | (keys_descriptor + unit), right = kDescriptorLayout | (q_descriptor + unit);
    int adds = unit > 0;
    // The three inputs pose as outputs so that their numbers do not depend on the width.
    asm volatile("{ .reg .pred adds; setp.ne.s32 adds, %2, 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE
                 ".f32.e4m3.e4m3 {" WGMMA_REGISTERS "}, %0, %1, adds, 1, 1; }"
                 : "+l"(left), "+l"(right), "+r"(adds), WGMMA_OPERANDS(sums));
  }
  commit_batch();
}

class Consumer {
 public:
  Consumer(const Params& p, Shared& shared, int warp)
      : p(p),
        shared(shared),
        warpgroup(warp / 4),
        first_token(kPaged ? 0 : warpgroup * kTokens),
        first_key(kPaged ? warpgroup * kOwnKeys : 0),
        lane_key(first_key + warp % 4 * 16 + lane_index() / 4) {}

  void run() {
    for_each_piece<kPieceTokens>(p, false, [&](const Piece& piece) {
      // The weights are asked for first, so that they travel beside the heads.
      Cursor cursor(p, piece, first_token, piece.first_key + lane_key);
      const Column own(lane_index() % 4 * 2);
      float weights[kLaneHeads];
      read_weights(p, row_of(p, piece, first_token + own.token), own.head, weights);
      sync_warpgroup();  // no warp still multiplies by the last piece's heads
      load_q(piece);
      asm volatile("cp.async.wait_all;" ::: "memory");
      publish_to_tma();  // wgmma reads through the same proxy as TMA
      sync_warpgroup();

#pragma unroll 1
      for (int left = piece.end_key - piece.first_key; left > 0; left -= kStageKeys, ring.advance()) {
        barrier_wait(shared_address(&shared.full[ring.stage]), ring.parity, p.stalled);
        score_stage(weights, cursor);
        __syncwarp();  // every lane has read its scales
        if (one_lane()) barrier_arrive(shared_address(&shared.empty[ring.stage]));
        cursor.advance(kStageKeys);
      }
    });
  }

 private:
  void sync_warpgroup() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroupThreads) : "memory");
  }

  void load_q(const Piece& piece) const {
#pragma unroll 4  // at which no shape spills
    for (u32 unit = threadIdx.x % kWarpgroupThreads; unit < kColumns * kRowUnits; unit += kWarpgroupThreads) {
      const Column column(unit / kRowUnits);
      const i64 head = row_of(p, piece, first_token + column.token) * kHeads + column.head;
      load_vector(shared_address(shared.q[warpgroup]) + swizzled(unit) * 16, p.q + head * kDim + unit % kRowUnits * 16);
    }
    __syncwarp();
  }

  // One batch is multiplied while the one before is summed. None stays in flight at the end, because ptxas serialises a
  // wgmma that crosses a loop's back edge; the other warpgroup fills that gap.
  void score_stage(const float (&weights)[kLaneHeads], const Cursor& cursor) const {
    constexpr int kBatches = kOwnKeys / kTileKeys * kTileBatches;
    const u32 keys = descriptor_of(&shared.keys[ring.stage][first_key * kDim]), q = descriptor_of(shared.q[warpgroup]);
    const float* scales = &shared.scales[ring.stage][lane_key];
    float sums[2][kSums], quarters[2][kTokens];
    auto start = [&](int batch) {
      start_batch(sums[batch % 2], keys + batch / kTileBatches * kTileKeys * kRowUnits,
                  q + batch % kTileBatches * kBatchColumns * kRowUnits);
    };
    start(0);
#pragma unroll
    for (int batch = 0; batch < kBatches; batch++) {
      if (batch + 1 < kBatches) {
        start(batch + 1);
        wait_for_batches<1>();
      } else {
        wait_for_batches<0>();
      }
      pin(sums[batch % 2]);
#pragma unroll
      for (int i = 0; i < kSums; i++) {
        const int head = batch % kTileBatches * kSums / 2 + i / 4 * 2 + i % 2;
        float& quarter = quarters[i / 2 % 2][head / kQuarterHeads];
        quarter = add_head(head % kQuarterHeads == 0 ? 0 : quarter, sums[batch % 2][i], weights[head]);
      }
      if (batch % kTileBatches == kTileBatches - 1) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const int key = batch / kTileBatches * kTileKeys + half * 8;
          cursor.store(key, add_quarters(quarters[half]) * scales[key]);
        }
      }
    }
  }

  const Params& p;
  Shared& shared;
  const int warpgroup, first_token;
  const int first_key, lane_key;  // within a stage
  Ring ring;
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ Shared shared[];
  const int warp = warp_index();

  // Set-up, which overlaps the previous kernel.
  if (warp == kConsumerWarps && one_lane()) prefetch_map(p.key_map);
  static_assert(kStages <= kLanes);
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared->full[threadIdx.x]), 1);
    barrier_init(shared_address(&shared->empty[threadIdx.x]), kConsumerWarps);
  }
  if (threadIdx.x < kLanes) publish_barriers();
  __syncthreads();

  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    wait_for_previous_kernel();
    if (warp == kConsumerWarps) Loader(p, *shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    wait_for_previous_kernel();
    allow_next_kernel();
    Consumer(p, *shared, warp).run();
  }
}
