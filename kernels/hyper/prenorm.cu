// The hyper-connection's GEMM: d = a * b^T in TF32, and the sum of each row's squares. b has few rows, so it only
// streams its operands. A block takes one tile of one split of K, in steps of 128 values.
//
// Warps:  all copy. Warp w multiplies values 16w to 16w + 15 of every step for the whole tile, so each byte leaves
//         shared memory once. The warps' accumulators are added in order at the end, which is the same for every tile.
// Shared: a ring of stages, and then the warps' accumulators in its place.
// Sync:   a step has a barrier once its stage has landed, and another once that is in registers. So the stage is
//         refilled before the multiplying, and the whole ring stays in flight.
#include "common/barrier.cuh"

constexpr int kRows = TILE_ROWS, kColumns = TILE_COLUMNS, kStages = STAGES;
constexpr int kThreads = THREADS, kWarps = kThreads / kLanes, kStepK = STEP_K, kSplitUnit = SPLIT_UNIT;
constexpr int kRowFragments = kRows / 16, kColumnFragments = kColumns / 8, kChunkBytes = 16;
static_assert(kRows % 16 == 0 && kColumns % 8 == 0 && kRows <= kThreads && kStepK == 16 * kWarps);

STRUCT(Params);  // params in pkg/hyper/gpu.go

// A step's values of some rows. A lane reads four neighbours, so the rows that the banks serve together take 32 bytes
// each of a, or 64 of b. The swizzle gives each of those rows its own part of the 128.
template <class Element, int kCount>
struct Panel {
  static constexpr int kRowBytes = kStepK * sizeof(Element), kQuadBytes = 16 * sizeof(Element);

  static int offset(int row, int k) { return row * kRowBytes + (k * int(sizeof(Element)) ^ row * kQuadBytes % 128); }

  // The distance down is a multiple of 8, which leaves the swizzle as it is.
  template <class Four>
  Four read(int row, int k, int rows_down) const {
    return *reinterpret_cast<const Four*>(bytes + offset(row, k) + rows_down * kRowBytes);
  }

  alignas(128) u8 bytes[kCount * kRowBytes];
};

struct Stage {
  Panel<u16, kRows> a;
  Panel<float, kColumns> b;
};

union Shared {
  Stage stages[kStages];
  struct {
    float accum[kWarps][kRows][kColumns | 8];  // an odd multiple of 32 bytes keeps four rows in different banks
    float squares[kWarps][kRows];
  } final_accum;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Task {
  int split, first_row, first_column, first_k, k_size;

  explicit Task(const Params& p) {
    const u32 row_tile = blockIdx.x / p.column_tiles;
    split = row_tile / p.row_tiles;
    first_row = row_tile % p.row_tiles * kRows, first_column = blockIdx.x % p.column_tiles * kColumns;
    first_k = (split * p.split_units + min(split, p.longer_splits)) * kSplitUnit;
    k_size = max(0, min((p.split_units + (split < p.longer_splits)) * kSplitUnit, p.k - first_k));
  }
};

// A thread's share of the copies into a panel. What lies outside the operand or the split is not read, but zeroed.
template <class Element, int kCount>
class Loader {
  using Target = Panel<Element, kCount>;
  static constexpr int kRowChunks = Target::kRowBytes / kChunkBytes, kRowsAtOnce = kThreads / kRowChunks;
  static_assert(kCount % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);

 public:
  Loader(const Element* first, i64 row_stride, int rows, int k_size) : pass_stride(kRowsAtOnce * row_stride) {
    const int row = threadIdx.x / kRowChunks, k = threadIdx.x % kRowChunks * (kChunkBytes / sizeof(Element));
    source = first + row * row_stride + k, offset = Target::offset(row, k);
    rows_left = rows - row, k_left = k_size - k;
  }

  // Safe while the previous kernel runs. It also keeps ptxas from putting off the set-up until after the wait for that.
  void prefetch_first_chunk() const {
    if (k_left > 0 && rows_left > 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(source) : "memory");
  }

  void load_next_step(Target& panel) {
#pragma unroll
    for (int pass = 0; pass < kCount / kRowsAtOnce; pass++) {
      const bool outside = k_left <= 0 || pass * kRowsAtOnce >= rows_left;
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                       shared_address(&panel) + offset + pass * kRowsAtOnce * Target::kRowBytes),
                   "l"(source + pass * pass_stride), "r"(u32(outside))
                   : "memory");
    }
    source += kStepK, k_left -= kStepK;
  }

 private:
  const i64 pass_stride;
  const Element* source;
  int offset, rows_left, k_left;
};

// The tensor core would drop the spare bits, which doubles the error and biases it.
inline u32 round_to_tf32(float value) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// Lane 4g + t holds rows g and g + 8 of a fragment of a, and row g of one of b, at two places along K that depend on t
// alone. Which two does not matter while a and b agree. Its accumulators are columns 2t and 2t + 1 of its two rows.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-1688
struct Accum {
  float products[kRowFragments][kColumnFragments][4] = {};
  float squares[kRowFragments][2] = {};

  void add(int fragment, u32 upper_pair, u32 lower_pair, const u32 (&b)[kColumnFragments][2]) {
    const float a[4] = {low_bf16(upper_pair), low_bf16(lower_pair), high_bf16(upper_pair), high_bf16(lower_pair)};
#pragma unroll
    for (int i = 0; i < 4; i++) squares[fragment][i % 2] = fmaf(a[i], a[i], squares[fragment][i % 2]);
#pragma unroll
    for (int j = 0; j < kColumnFragments; j++) {
      float (&accum)[4] = products[fragment][j];
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
          " {%0, %1, %2, %3};"
          : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
          : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
            "r"(__float_as_uint(a[3])), "r"(b[j][0]), "r"(b[j][1]));
    }
  }
};

// A lane's four values along K of each of its rows.
struct Fragments {
  uint2 a[kRowFragments][2];
  float4 b[kColumnFragments];

  Fragments(const Stage& stage, int warp) {
    const int row = lane_index() / 4, k = 16 * warp + lane_index() % 4 * 4;
#pragma unroll
    for (int j = 0; j < kColumnFragments; j++) b[j] = stage.b.read<float4>(row, k, 8 * j);
#pragma unroll
    for (int i = 0; i < 2 * kRowFragments; i++) a[i / 2][i % 2] = stage.a.read<uint2>(row, k, 8 * i);
  }

  void multiply_into(Accum& accum) const {
    u32 first[kColumnFragments][2], second[kColumnFragments][2];
#pragma unroll
    for (int j = 0; j < kColumnFragments; j++) {
      first[j][0] = round_to_tf32(b[j].x), first[j][1] = round_to_tf32(b[j].y);
      second[j][0] = round_to_tf32(b[j].z), second[j][1] = round_to_tf32(b[j].w);
    }
#pragma unroll
    for (int i = 0; i < kRowFragments; i++) accum.add(i, a[i][0].x, a[i][1].x, first);
#pragma unroll
    for (int i = 0; i < kRowFragments; i++) accum.add(i, a[i][0].y, a[i][1].y, second);
  }
};

inline void save_accum(const Accum& accum, int warp, Shared& shared) {
#pragma unroll
  for (int i = 0; i < 2 * kRowFragments; i++) {
    const int row = 8 * i + lane_index() / 4;
#pragma unroll
    for (int j = 0; j < kColumnFragments; j++) {
      const float* pair = accum.products[i / 2][j] + i % 2 * 2;
      *reinterpret_cast<float2*>(&shared.final_accum.accum[warp][row][8 * j + lane_index() % 4 * 2]) = {pair[0],
                                                                                                        pair[1]};
    }
    float squares = accum.squares[i / 2][i % 2];
    squares += __shfl_xor_sync(kAllLanes, squares, 1);
    squares += __shfl_xor_sync(kAllLanes, squares, 2);
    if (lane_index() % 4 == 0) shared.final_accum.squares[warp][row] = squares;
  }
}

inline void write_final_accum(const Params& p, const Task& task, const Shared& shared) {
#pragma unroll
  for (int first = 0; first < kRows * kColumns; first += kThreads) {
    const int row = (first + threadIdx.x) / kColumns, column = (first + threadIdx.x) % kColumns;
    if (row >= kRows || task.first_row + row >= p.m || task.first_column + column >= p.n) continue;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++) total += shared.final_accum.accum[warp][row][column];
    p.d[task.split * p.d_split_stride + (task.first_row + row) * p.d_row_stride + task.first_column + column] = total;
  }
  const int row = threadIdx.x;
  if (row >= kRows || task.first_row + row >= p.m || task.first_column > 0) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; warp++) total += shared.final_accum.squares[warp][row];
  p.squares[task.split * p.squares_split_stride + (task.first_row + row) * p.squares_row_stride] = total;
}

extern __shared__ Shared memory[];

extern "C" __global__ __launch_bounds__(kThreads, 1) void moego_tf32_hc_prenorm_gemm(const __grid_constant__ Params p) {
  Shared& shared = memory[0];
  const Task task(p);
  const int warp = warp_index(), steps = ceil_div(task.k_size, kStepK);
  Loader<u16, kRows> a(p.a + task.first_row * p.a_row_stride + task.first_k, p.a_row_stride, p.m - task.first_row,
                       task.k_size);
  Loader<float, kColumns> b(p.b + task.first_column * p.b_row_stride + task.first_k, p.b_row_stride,
                            p.n - task.first_column, task.k_size);
  // Steps past the end commit empty groups, so that the wait below always counts the same.
  const auto load = [&](int step, Stage& stage) {
    if (step < steps) a.load_next_step(stage.a), b.load_next_step(stage.b);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  a.prefetch_first_chunk(), b.prefetch_first_chunk();
  wait_for_previous_kernel();
  allow_next_kernel();

  // Fill the ring.
#pragma unroll 1
  for (int step = 0; step < kStages; step++) load(step, shared.stages[step]);

  // Multiply.
  Accum accum;
#pragma unroll 1
  for (int step = 0, slot = 0; step < steps; step++, slot = slot + 1 == kStages ? 0 : slot + 1) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncthreads();
    const Fragments fragments(shared.stages[slot], warp);
    __syncthreads();
    load(step + kStages, shared.stages[slot]);
    fragments.multiply_into(accum);
  }

  // Add up the warps. The last step's second barrier has freed the ring, and no copy is left in flight.
  save_accum(accum, warp, shared);
  __syncthreads();
  write_final_accum(p, task, shared);
}
