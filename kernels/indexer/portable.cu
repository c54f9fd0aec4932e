// The logits of FP8, MXFP8 or MXFP4 keys, on any GPU from Ampere on.
//
// A block keeps some tokens' heads in shared memory, ready for mma.sync. Each warp then works alone on 32 keys of every
// span: they come through its own ring of stages into registers, and meet the heads 8 at a time.
#include "common/barrier.cuh"
#include "indexer/fragment.cuh"
#include "indexer/heads.cuh"

constexpr int kStages = STAGES, kWarps = THREADS / kLanes;
constexpr int kWarpKeys = 32, kLaneKeys = kWarpKeys / 8;  // no page is smaller, so a warp's keys lie in one
constexpr int kColumnTiles = kColumns / 8;
static_assert(kWarps * kWarpKeys == kSpanKeys);

struct Stage {
  u8 keys[kWarpKeys * kRowBytes];
  u32 scales[kWarpKeys];
};

struct alignas(16) Shared {
  Stage stages[kWarps][kStages];
  uint2 q[kColumnTiles][kSteps][kLanes];
  float weights[kColumns];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Asks for a warp's keys, a span at a time. Each call makes one group of copies, which is empty past the piece's end.
class Loader {
 public:
  Loader(const Params& p, const Piece& piece, int first_key) : p(p), piece(piece), key(first_key) { look_up_page(); }

  void load(Stage& stage) {
    if (key < piece.end_key) copy(stage);
    asm volatile("cp.async.commit_group;" ::: "memory");
    key += kSpanKeys;
    look_up_page();
  }

 private:
  // A call ahead, so that the copies do not wait for it.
  void look_up_page() {
    if (kPaged && key < piece.end_key) page = page_of(p, piece.request, key);
  }

  void copy(Stage& stage) const {
    const int source = kPaged ? checked_page(p, piece.request, page) : 0;
    const i64 slot = kPaged ? key & ((1 << p.page_shift) - 1) : key;
    const u8* keys = p.keys + page_with_keys(source) * p.page_stride + slot * kRowBytes;
    const int count = min(piece.end_key - key, kWarpKeys), bytes = count * kRowBytes;
    const u32 target = shared_address(stage.keys);
    if (!kPaged || p.aligned_pages) {
#pragma unroll
      for (int first = 0; first < sizeof stage.keys; first += kLanes * 16) {
        if (const int byte = first + lane_index() * 16; byte < bytes) load_vector(target + byte, keys + byte);
      }
    } else {
      for (int byte = lane_index() * 4; byte < bytes; byte += kLanes * 4) load_word(true, target + byte, keys + byte);
    }
    load_word(lane_index() < count, shared_address(&stage.scales[lane_index()]),
              scales_of(p, source) + (slot + lane_index()) * 4);
  }

  const Params& p;
  const Piece& piece;
  int key, page = 0;
};

inline void load_heads(const Params& p, const Piece& piece, Shared& shared) {
  for (int tile = warp_index(); tile < kColumnTiles; tile += kWarps) {
    const int index = tile * 8 + lane_index() / 4;
    const Column column(index);
    const i64 row = row_of(p, piece, column.token), head = row * kStoredHeads + column.head;
    Fragment q = {};
    float weight[1] = {};
    if (kHeads == kStoredHeads || column.head < kStoredHeads) {
      q.read(p.q + head * kRowBytes, kMx ? p.q_scales[head] : 0);
      read_weights(p, row, column.head, weight);
    }
#pragma unroll
    for (int step = 0; step < kSteps; step++) shared.q[tile][step][lane_index()] = q.steps[step];
    if (lane_index() % 4 == 0) shared.weights[index] = weight[0] * kProductGain;
  }
}

inline void score(const Shared& shared, const Fragment (&keys)[kLaneKeys], float (&quarters)[kLaneKeys][kTokens]) {
#pragma unroll
  for (int quarter = 0; quarter < kTokens; quarter++) {
#pragma unroll 2
    for (int i = 0; i < kQuarterHeads / 2; i++) {
      const int tile = quarter * kQuarterHeads / 2 + i;
      float sums[kLaneKeys / 2][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        const uint2 q = shared.q[tile][step][lane_index()];
#pragma unroll
        for (int k = 0; k < kLaneKeys; k += 2)
          multiply_step(sums[k / 2], keys[k].steps[step], keys[k + 1].steps[step], q);
      }
      const float2 weights = reinterpret_cast<const float2*>(shared.weights)[tile * 4 + lane_index() % 4];
#pragma unroll
      for (int k = 0; k < kLaneKeys; k++) {
        const float first = add_head(quarters[k][quarter], sums[k / 2][k % 2 * 2], weights.x);
        quarters[k][quarter] = add_head(first, sums[k / 2][k % 2 * 2 + 1], weights.y);
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ Shared shared[];
  const int warp = warp_index();
  Stage* stages = shared->stages[warp];
  wait_for_previous_kernel();
  allow_next_kernel();

  for_each_piece<kTokens>(p, warp == 0, [&](const Piece& piece) {
    const int first_key = piece.first_key + warp * kWarpKeys;
    Loader loader(p, piece, first_key);
#pragma unroll 1
    for (int stage = 0; stage < kStages; stage++) loader.load(stages[stage]);
    Cursor cursor(p, piece, 0, first_key + lane_index() / 4);
    __syncthreads();  // no warp still reads the last piece's heads
    load_heads(p, piece, *shared);
    __syncthreads();

#pragma unroll 1
    for (int key = first_key, stage = 0; key < piece.end_key; key += kSpanKeys, stage = (stage + 1) % kStages) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      __syncwarp();  // every lane's copies have landed
      Fragment keys[kLaneKeys];
      u32 scales[kLaneKeys];
#pragma unroll
      for (int k = 0; k < kLaneKeys; k++) {
        const int row = k * 8 + lane_index() / 4;
        scales[k] = stages[stage].scales[row];
        keys[k].read(&stages[stage].keys[row * kRowBytes], scales[k]);
      }
      __syncwarp();  // every lane has read the stage
      loader.load(stages[stage]);

      float quarters[kLaneKeys][kTokens] = {};
      score(*shared, keys, quarters);
#pragma unroll
      for (int k = 0; k < kLaneKeys; k++) {
        cursor.store(k * 8, add_quarters(quarters[k]) * (kMx ? 1 : __uint_as_float(scales[k])));
      }
      cursor.advance(kSpanKeys);
    }
  });
}
