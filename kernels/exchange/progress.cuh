// A combine that sends each expert's rows as the GEMM that writes them, on another stream, reports them finished. It
// runs on a few SMs and admits no later kernel, since the GEMM needs the others.
#pragma once

#include "common/search.cuh"
#include "exchange/slots_combine.cuh"

namespace exchange {

STRUCT(ProgressParams);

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

inline int end_of_run(const ProgressParams& p, int expert, int sender) {
  const i64 run = p.combine.handle.runs[expert * p.combine.call.ranks + sender];
  return int(run >> 32) + int(run);
}

// Where one of the rows goes back to. They are numbered expert by expert, and `ends` has each expert's.
struct FinishedRow {
  int expert = 0, row = 0;
  ReturnSlot slot;

  FinishedRow(const ProgressParams& p, const Link& link, const int* ends, int number) {
    const Call& call = p.combine.call;
    const Handle& handle = p.combine.handle;
    if (number >= ends[call.local_experts - 1]) return;
    expert = first_above(number, call.local_experts, [&](int i) { return ends[i]; });
    // An expert's rows are in the order of their sources. Each rank starts elsewhere, so that not all write to one at
    // once.
    const int first = expert ? ends[expert - 1] : 0, rows = ends[expert] - first;
    row = (number - first + u32(rows * call.rank) / call.by_ranks) % rows;
    const int wanted = expert * p.combine.results.count + row, arrivals = handle.routes_in_use();
    const int rank = first_above(row, call.ranks, [&](int sender) { return end_of_run(p, expert, sender); });
    const int source_slot = rank * call.capacity + handle.source_tokens[wanted];
    const int arrival =
        first_above(source_slot - 1, arrivals, [&](int i) { return handle.route_of(call, i)[kSlotColumn]; });
    if (arrival == arrivals) return;
    for (int topk_slot = 0; topk_slot < call.topk; topk_slot++) {
      if (handle.route_of(call, arrival)[kRouteColumns + topk_slot] != wanted) continue;
      const int own_expert = call.rank * call.local_experts + expert;
      slot = ReturnSlot(p.combine, link, source_slot, return_slot_of_padded(call, topk_slot, own_expert));
    }
  }
};

inline void copy_finished_row(const Call& call, const u8* from, u8* to) {
  constexpr int kBytesInFlight = 16 * 16 * kLanes;
#pragma unroll 1
  for (int part = 0; part * kBytesInFlight < 2 * call.hidden; part++) {
    Vectors<kBytesInFlight> vectors(part, 2 * call.hidden);
    vectors.load(from);
    vectors.store(to);
  }
}

// Warps take rows in the order that the GEMM does, and each lane looks one up beforehand.
inline void send_finished_rows(const ProgressParams& p, const Link& link) {
  const Call& call = p.combine.call;
  if (!kCrosses && !call.mask()) link.post_signature(dispatch_id_to_post(call, p.combine.handle));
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
    const FinishedRow mine(p, link, ends, first + lane_index() * worker_count());
#pragma unroll 1
    for (u32 lanes = __ballot_sync(kAllLanes, mine.slot.rank >= 0); lanes; lanes &= lanes - 1) {
      const int next = lowest_lane(lanes);
      const int expert = __shfl_sync(kAllLanes, mine.expert, next), row = __shfl_sync(kAllLanes, mine.row, next);
      if (!__all_sync(kAllLanes, await_tile(p, expert, row))) return;
      copy_finished_row(call, p.combine.results.values_of(expert, row), mine.slot.of_lane(next).address(link));
    }
    Link::release_rows();
    for (int part = 0; part < call.parts; part++) mine.slot.flag(link, part * kPartStrips).post(link, kWholePart);
  }
}

}  // namespace exchange
