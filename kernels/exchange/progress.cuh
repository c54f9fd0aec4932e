// A combine that sends each expert's rows as the GEMM that writes them, on another stream, reports them finished. It
// runs on a few SMs and admits no later kernel, since the GEMM needs the others.
#pragma once

#include "exchange/combine.cuh"

struct ProgressParams {
  FIELDS(ProgressParams);
};

// For a whole warp. The acquire pairs with the release in the GEMM's report_tile.
inline bool await_tile(const ProgressParams& p, int expert, int row) {
  const Call& call = p.combine.call;
  const int* signal = p.signals + expert * p.tiles + row / p.tile_rows;
  for (u64 start = 0;; __nanosleep(200)) {
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(signal) : "memory");
    if (value == p.finished) return true;
    if (read_afresh(call.state()->broken)) return false;
    if (start == 0) start = now_ns();
    if ((p.counts && value > p.finished) || i64(now_ns() - start) > call.timeout_ns) {
      record_fault(&call.faults->unfinished, expert, value);
      return break_buffer(call), false;
    }
  }
}

// The first of some rising values that is above `limit`.
template <class Value>
inline int first_above(int limit, int count, Value value) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = (low + high) / 2;
    value(middle) > limit ? high = middle : low = middle + 1;
  }
  return low;
}

inline int end_of_run(const ProgressParams& p, int expert, int sender) {
  const i64 run = p.runs[expert * p.combine.call.ranks + sender];
  return int(run >> 32) + int(run);
}

// Where one of the rows goes back to. They are numbered expert by expert, and `ends` has each expert's.
struct FinishedRow {
  int expert = 0, row = 0, rank = 0, slot = -1;

  FinishedRow(const ProgressParams& p, const int* ends, int number) {
    const Call& call = p.combine.call;
    if (number >= ends[call.local_experts - 1]) return;
    expert = first_above(number, call.local_experts, [&](int i) { return ends[i]; });
    row = number - (expert ? ends[expert - 1] : 0);
    const int found = expert * call.ranks * call.capacity + row;
    const u32 token = p.source_tokens[found];
    rank = first_above(row, call.ranks, [&](int sender) { return end_of_run(p, expert, sender); });
    if (rank == call.ranks || token >= call.capacity) return;
    const int* routes = p.combine.routes.rows() + (rank * call.capacity + token) * call.topk;
    for (int topk_slot = 0; topk_slot < call.topk; topk_slot++) {
      if (routes[topk_slot] == found)
        slot = return_slot(call, token, topk_slot, call.rank * call.local_experts + expert);
    }
  }
};

inline void copy_row(const Call& call, const u8* from, u8* to) {
  constexpr int kInFlight = 16;
#pragma unroll 1
  for (int first = 16 * lane_index(); first < call.row_bytes; first += kInFlight * 16 * kLanes) {
    uint4 vectors[kInFlight];
#pragma unroll
    for (int i = 0, byte = first; i < kInFlight; i++, byte += 16 * kLanes) {
      if (byte < call.row_bytes) vectors[i] = load_delivered(from + byte);
    }
#pragma unroll
    for (int i = 0, byte = first; i < kInFlight; i++, byte += 16 * kLanes) {
      if (byte < call.row_bytes) *reinterpret_cast<uint4*>(to + byte) = vectors[i];
    }
  }
}

// Warps take rows in the order that the GEMM does, and each lane looks one up beforehand. A launch that does not send
// only waits.
inline void send_finished_rows(const ProgressParams& p, const Link& link) {
  const Call& call = p.combine.call;
  if (call.sends && !call.mask()) link.post_signature(dispatch_id_to_post(call, *p.combine.routes.dispatch_id(call)));
  int* const ends = link.scratch;
  const int expert_rows = call.ranks * call.capacity;
  for (int first = 0, start = 0; warp_index() == 0 && first < call.local_experts; first += kLanes) {
    const int expert = min(first + lane_index(), call.local_experts - 1);
    const int end = start + sum_through_this_lane(max(0, min(end_of_run(p, expert, call.ranks - 1), expert_rows)));
    if (first + lane_index() == expert) ends[expert] = end;
    start = __shfl_sync(kAllLanes, end, kLanes - 1);
  }
  __syncthreads();
  for (int first = worker_index(); first < ends[call.local_experts - 1]; first += kLanes * worker_count()) {
    const FinishedRow mine(p, ends, first + lane_index() * worker_count());
    const bool goes = mine.slot >= 0 && (call.sends ? link.reaches(mine.rank) : link.may_send());
#pragma unroll 1
    for (u32 lanes = __ballot_sync(kAllLanes, goes); lanes; lanes &= lanes - 1) {
      auto next = [&](int value) { return __shfl_sync(kAllLanes, value, lowest_lane(lanes)); };
      const int expert = next(mine.expert), row = next(mine.row);
      if (!__all_sync(kAllLanes, await_tile(p, expert, row))) return;
      if (!call.sends) continue;
      copy_row(call, p.combine.x + (expert * expert_rows + row) * call.row_bytes,
               link.at_rank(next(mine.rank), call.rows_at + next(mine.slot) * call.row_bytes));
    }
    Link::release_rows();
    for (int part = 0; goes && call.sends && part < call.parts; part++) {
      link.post(mine.rank, call.flags_at, mine.slot * call.parts + part, 0);
    }
  }
}
