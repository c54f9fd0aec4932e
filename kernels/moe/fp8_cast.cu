// Casts BF16 matrices to FP8 for training: as they are, transposed, or both. A block takes one square.
#include "moe/ends.cuh"
#include "moe/kept.cuh"
#include "moe/square.cuh"
#include "moe/swiglu_gradients.cuh"

STRUCT(CastParams);  // castParams in pkg/moe/fp8_cast.go

inline void cast_weights(const CastParams& p) {
  const SquarePlace place(p.height, p.width);
  Rows in = p.in;
  in.values += place.matrix * p.matrix_pitch;
  Square<true> square;
  FOR_EACH_CHANNEL(i) square.load(i, in, place.own_row(i), place.own_column());
  square.cast(p.out, place);
}

// Rows past the expert's end become zeros.
inline void cast_packed_rows(const CastParams& p) {
  const SquarePlace place(p.height, p.width);
  const int end_row = p.ends.end_of(p.ends.expert_of(place.first_row));
  if (place.first_row >= end_row) return;
  int sources[kSide];
  FOR_EACH_CHANNEL(i) {
    const int row = place.own_row(i);
    sources[i] = row >= end_row ? -1 : p.slots ? p.slots[row] / p.topk : row;
  }
  Square<false> square;
  FOR_EACH_CHANNEL(i) square.load(i, p.in, sources[i], place.own_column());
  square.cast(p.out, place);
}

STRUCT(SwigluCastParams);  // swigluCastParams in pkg/moe/swiglu_cast.go

// It is activate_backward in activation.cuh and the casts of its results, which never reach memory as BF16.
inline void cast_swiglu_gradients(const SwigluCastParams& p) {
  SquarePlace place(p.ends.capacity, p.width);
  const int end_row = p.ends.end_of(p.ends.expert_of(place.first_row));
  if (place.first_row >= end_row) return;

  // The three squares leave few registers, so all else waits in shared memory.
  __shared__ int kept_rows[kScaleBlock];
  __shared__ float weights[kScaleBlock], totals[kScaleBlock];
  __shared__ int2 corner;
  if (threadIdx.x < kScaleBlock) {
    const int row = place.first_row + threadIdx.x, slot = row < end_row ? p.slots[row] : -1;
    kept_rows[threadIdx.x] = slot >= 0 ? p.kept.positions[slot] : -1;
    weights[threadIdx.x] = slot >= 0 ? p.weights[slot] : 0;
  }
  if (threadIdx.x == 0) corner = {place.first_row, place.first_column};
  __syncthreads();

  Square<false> gates, ups, activations;
  FOR_EACH_CHANNEL(i) {
    const int row = kept_rows[place.in_square(i)];
    gates.load(i, p.kept.rows, row, place.own_column());
    ups.load(i, p.kept.rows, row, p.width + place.own_column());
    activations.load(i, p.gradients, row >= 0 ? place.own_row(i) : -1, place.own_column());
  }

  FOR_EACH_CHANNEL(i) {
    float total = 0;
    if (kept_rows[place.in_square(i)] >= 0) {  // without a branch ptxas works on all the rows at once, and spills
      const float weight = weights[place.in_square(i)];
#pragma unroll
      for (int j = 0; j < kPairs; j++) {
        total += differentiate_pairs(gates.pairs[i][j], ups.pairs[i][j], activations.pairs[i][j], weight, p.swiglu);
      }
    }
#pragma unroll
    for (int distance = 1; distance < kThreadsAcross; distance *= 2) {
      total += __shfl_xor_sync(kAllLanes, total, distance);
    }
    if (threadIdx.x % kThreadsAcross == 0) totals[place.in_square(i)] = total;
  }
  __syncthreads();

  place.first_row = corner.x, place.first_column = corner.y;
  if (threadIdx.x < kScaleBlock) {
    const i64 square = place.first_column / kScaleBlock;
    p.partial_sums[square * p.ends.capacity + place.first_row + threadIdx.x] = totals[threadIdx.x];
  }
  activations.cast(p.activations, place);
  gates.cast(p.gate_up, place);
  place.first_column += p.width;
  ups.cast(p.gate_up, place);
}

// Adds up the squares' shares of each slot's weight's gradient, in the order of their columns.
inline void sum_weight_gradients(const SwigluCastParams& p) {
  for (i64 slot = first_unit() * kLanes + lane_index(); slot < p.slot_count; slot += unit_step() * kLanes) {
    const int row = p.positions[slot];
    float total = 0;
#pragma unroll 8
    for (i64 square = 0; square < (row >= 0 ? p.width / kScaleBlock : 0); square++) {
      total += p.partial_sums[square * p.ends.capacity + row];
    }
    p.weight_gradients[slot] = total;
  }
}

#define ENTRY(blocks_per_sm) extern "C" __global__ __launch_bounds__(kThreads, blocks_per_sm) void

ENTRY(4) moego_cast_weights(const __grid_constant__ CastParams p) { take_turn(), cast_weights(p); }

ENTRY(4) moego_cast_packed_rows(const __grid_constant__ CastParams p) { take_turn(), cast_packed_rows(p); }

ENTRY(2) moego_cast_swiglu_gradients(const __grid_constant__ SwigluCastParams p) {
  take_turn(), cast_swiglu_gradients(p);
}

ENTRY(4) moego_sum_weight_gradients(const __grid_constant__ SwigluCastParams p) {
  take_turn(), sum_weight_gradients(p);
}
