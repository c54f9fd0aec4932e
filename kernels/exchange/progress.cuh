// A combine that sends each expert's rows as the GEMM that writes them, on another stream, reports them finished. It
// runs on a few SMs and admits no later kernel, since the GEMM needs the others.
#pragma once

#include "exchange/combine.cuh"

struct ProgressParams {
  CombineParams combine;
  const int* signals;  // [local experts][tiles]
  const i64* runs;
  const int* source_tokens;
  int tile_rows, tiles;
  int finished;  // a signal's value by then
  bool counts;   // it only rises, so a higher value is a mistake
};
static_assert(sizeof(ProgressParams) == PROGRESS_PARAMS_BYTES);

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

inline void send_row(const ProgressParams& p, const Link& link, int expert, int row) {
  const Call& call = p.combine.call;
  const int lane = lane_index(), found = expert * call.ranks * call.capacity + row;
  const u32 token = p.source_tokens[found];
  int rank = 0;  // the runs that end at or before the row
  for (int sender = lane; sender < call.ranks; sender += kLanes) {
    const i64 run = p.runs[expert * call.ranks + sender];
    rank += int(run >> 32) + int(run) <= row;
  }
  rank = __reduce_add_sync(kAllLanes, rank);
  if (rank >= call.ranks || token >= call.capacity || !link.reaches(rank)) return;
  const int* routes = p.combine.routes.rows() + (rank * call.capacity + token) * call.topk;
  const int topk_slot = lowest_lane(__ballot_sync(kAllLanes, lane < call.topk && routes[lane] == found));
  if (topk_slot < 0) return;
  const int slot = return_slot(call, token, topk_slot, call.rank * call.local_experts + expert);
  const u8* from = p.combine.x + found * call.row_bytes;
  u8* to = link.at_rank(rank, call.rows_at + slot * call.row_bytes);
#pragma unroll 1
  for (int part = 0; part < call.parts; part += 2) {
    Vectors<16> one(part, call.hidden), other(part + 1, call.hidden);
    one.load(from), other.load(from);
    one.store(to), other.store(to);
  }
  Link::release_rows();
  for (int part = lane; part < call.parts; part += kLanes) link.post(rank, call.flags_at, slot * call.parts + part, 0);
}

// Rows are dealt to the warps in the order that the GEMM takes them. A launch that does not send only waits.
inline void send_finished_rows(const ProgressParams& p, const Link& link) {
  const Call& call = p.combine.call;
  if (call.sends && !call.mask()) link.announce(origin_to_announce(call, *p.combine.routes.origin(call)));
  int row = worker_index();
  for (int first = 0; first < call.local_experts && link.may_send(); first += kLanes) {
    const i64 last_run =
        first + lane_index() < call.local_experts ? p.runs[(first + lane_index() + 1) * call.ranks - 1] : 0;
    const int own_count = max(0, min(int(last_run >> 32) + int(last_run), call.ranks * call.capacity));
#pragma unroll 1
    for (int lane = 0; lane < kLanes; lane++) {
      const int count = __shfl_sync(kAllLanes, own_count, lane);
      for (; row < count; row += worker_count()) {
        if (!__all_sync(kAllLanes, await_tile(p, first + lane, row))) return;
        if (call.sends) send_row(p, link, first + lane, row);
      }
      row -= count;
    }
  }
}
