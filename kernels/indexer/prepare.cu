// What comes before the logits: one block cuts the work into even shares, and the others write -inf.
#include "indexer/rows.cuh"

constexpr int kThreads = THREADS, kWarps = kThreads / kLanes;
static_assert(kWarps <= kLanes);

STRUCT(Params);  // prepareParams in pkg/indexer/gpu.go

// In spans. Starting on a request costs something too, which also spreads the empty ones.
inline int cost_of(const Rows& rows, int request) {
  constexpr int kLoadsInFlight = 8;
  const int tokens = rows.tokens_of(request);
  Hull hull;
#pragma unroll 1
  for (int first = 0; first < tokens; first += kLoadsInFlight) {
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; i++) hull.add(rows.range(request, min(first + i, tokens - 1)));
  }
  return REQUEST_COST + hull.spans();
}

inline void write_schedule(const Params& p) {
  __shared__ i64 warp_costs[kWarps], cost_before[kThreads + 1];

  // Each thread adds up a run of requests.
  const int run = ceil_div(p.rows.requests, kThreads), first = threadIdx.x * run;
  i64 cost = 0;
  for (int request = first; request < min(first + run, p.rows.requests); request++) cost += cost_of(p.rows, request);
  cost = sum_through_this_lane(cost);
  if (lane_index() == kLanes - 1) warp_costs[threadIdx.x / kLanes] = cost;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / kLanes; warp++) cost += warp_costs[warp];
  cost_before[threadIdx.x + 1] = cost;
  if (threadIdx.x == 0) cost_before[0] = 0;
  __syncthreads();

  // Each share finds the run that it starts in, and then the request.
  const i64 total = cost_before[kThreads];
  const bool no_work = total > 0 && total == i64(REQUEST_COST) * p.rows.requests;
  for (int share = threadIdx.x; share <= p.shares; share += kThreads) {
    i64 left = total / p.shares * share + total % p.shares * share / p.shares;
    Position position = {no_work ? kNoWork : p.rows.requests, 0};
    if (!no_work && left < total) {
      int thread = 0;
      for (int step = kThreads / 2; step > 0; step /= 2) thread += cost_before[thread + step] <= left ? step : 0;
      left -= cost_before[thread];
      int request = thread * run;
      for (const int last = min(request + run, p.rows.requests) - 1; request < last; request++) {
        const int own = cost_of(p.rows, request);
        if (left < own) break;
        left -= own;
      }
      position = {request, max(int(left) - REQUEST_COST, 0)};
    }
    p.schedule[share] = position;
  }
}

// Rows start on 16-byte boundaries.
template <class Logit>
inline void fill(Logit* row, int first, int end, u32 word) {
  constexpr int kVector = 16 / sizeof(Logit);
  const int body = min(int(align_up(first, kVector)), end), tail = max(end / kVector * kVector, body);
  if (first + threadIdx.x < body) row[first + threadIdx.x] = Logit(word);
  if (tail + threadIdx.x < end) row[tail + threadIdx.x] = Logit(word);
  for (int column = body + threadIdx.x * kVector; column < tail; column += kThreads * kVector) {
    *reinterpret_cast<uint4*>(row + column) = {word, word, word, word};
  }
}

template <class Logit>
inline void clean(const Params& p, int block, int blocks, u32 minus_infinities) {
  auto range_of = [&](int row) { return p.rows.range(row / p.rows.request_tokens, row % p.rows.request_tokens); };
  // The lanes read the bounds of 32 rows at once, so that no row waits for its own.
  for (i64 first = block; first < p.rows.count; first += i64(blocks) * kLanes) {
    const KeyRange own = range_of(min(first + i64(lane_index()) * blocks, p.rows.count - 1ll));
    for (int i = 0; i < kLanes && first + i * blocks < p.rows.count; i++) {
      const int start = __shfl_sync(kAllLanes, own.start, i), count = __shfl_sync(kAllLanes, own.count, i);
      Logit* row = reinterpret_cast<Logit*>(p.logits + (first + i * blocks) * p.pitch);
      fill(row, 0, start, minus_infinities);
      fill(row, start + count, p.rows.columns, minus_infinities);
    }
  }
}

extern "C" __global__ __launch_bounds__(kThreads) void moego_schedule_and_clean_logits(
    const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  allow_next_kernel();
  const int schedulers = p.schedule != nullptr, block = blockIdx.x - schedulers, blocks = gridDim.x - schedulers;
  if (block < 0) {
    write_schedule(p);
  } else if (p.bf16_logits) {
    clean<u16>(p, block, blocks, 0xFF80FF80);
  } else {
    clean<u32>(p, block, blocks, 0xFF800000);
  }
}
