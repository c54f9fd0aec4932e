// Dispatch: each token goes once to each rank that has one of its experts, into a slot of its own there. The receiver
// copies it from the slot to the rows of those experts, in the order of source rank and then source token.
//
// The signals, in the receiver's memory:
//   counts     [sender][local expert]   how many of the sender's tokens chose the expert
//   experts    [sender][token][topk]    the top-k slot's expert plus one, 0 for none, or kBadExpert
//   positions  [sender][token][topk]    how many earlier tokens of the sender chose that expert; not for a repeated one
//   flags      [sender][token][part]    the part is in its slot
// A warp does all its sending before it waits for anything, and the grid is small enough to be resident at once.
#pragma once

#include "exchange/formats.cuh"

struct DispatchParams {
  FIELDS(DispatchParams);
};

// The expert id in this lane's top-k slot of a token, as the caller wrote it.
inline i64 read_expert_id(const Call& call, const i64* topk_idx, int token) {
  return lane_index() < call.topk ? topk_idx[token * call.topk + lane_index()] : -1;
}

inline int expert_of(const Call& call, i64 expert_id) {
  return u64(expert_id) < u64(call.experts) ? int(expert_id) : -1;
}

// The rank that this lane's top-k slot sends the token to, or -1 if there is none or an earlier one already does.
inline int destination_of(const Call& call, int expert) {
  const int rank = expert < 0 ? -1 : expert / call.local_experts;
  return first_lane_with(rank) == lane_index() ? rank : -1;
}

// Numbers the tokens that chose one expert. A warp reads several tokens at a time, a lane to a top-k slot.
inline void post_positions(const DispatchParams& p, const Link& link, int expert) {
  constexpr int kInFlight = 8;
  const Call& call = p.call;
  const int owner = expert / call.local_experts, lane = lane_index();
  if (!link.reaches(owner)) return;
  const int topk_bits = 32 - __clz(call.topk - 1), topk_slot = lane & ((1 << topk_bits) - 1),
            stride = kLanes >> topk_bits;
  const u32 earlier_topk_slots = lanes_below() >> (lane - topk_slot) << (lane - topk_slot);
  int count = 0;
  for (int first = 0; first < call.tokens; first += kInFlight * stride) {
    i64 expert_ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int token = first + i * stride + (lane >> topk_bits);
      expert_ids[i] = token < call.tokens && topk_slot < call.topk ? p.topk_idx[token * call.topk + topk_slot] : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const u32 hits = __ballot_sync(kAllLanes, expert_ids[i] == expert);
      if (hits == 0) continue;
      const bool counted = expert_ids[i] == expert && !(hits & earlier_topk_slots);
      const u32 tokens = __ballot_sync(kAllLanes, counted);
      if (counted) {
        const int token = call.rank * call.capacity + first + i * stride + (lane >> topk_bits);
        link.post(owner, call.positions_at, token * call.topk + topk_slot, count + __popc(tokens & lanes_below()));
      }
      count += __popc(tokens);
    }
  }
  if (lane == 0) link.post(owner, call.counts_at, (call.rank - owner) * call.local_experts + expert, count);
}

// Forwarded tokens are another rank's, which has cast them into slots and checked their ids.
template <class Part, bool kForwarded, bool kChecksIds = !kForwarded, class Params>
inline void send_tokens(const Params& p, const Link& link) {
  const Call& call = p.call;
  const int parts = call.parts, units = call.tokens * parts, worker = worker_index();
  for (int unit = worker; unit < units; unit += worker_count()) {
    const int token = unit / parts, part = unit % parts, slot = call.rank * call.capacity + token;
    const i64 expert_id = read_expert_id(call, p.topk_idx, token);
    Part piece(part, call.hidden, p.casting);
    kForwarded ? piece.receive(p.x + token * call.row_bytes) : piece.read(p.x, token, call.hidden);
    const int expert = expert_of(call, expert_id), destination = destination_of(call, expert);
    if (kChecksIds && expert != expert_id) record_fault(&call.faults->bad_expert, expert_id);
    if (lane_index() < call.topk) {
      for (int rank = part; rank < call.ranks; rank += parts) {
        link.post(rank, call.experts_at, slot * call.topk + lane_index(),
                  expert == expert_id ? expert + 1 : kBadExpert);
      }
    }
    for (u32 lanes = __ballot_sync(kAllLanes, destination >= 0 && link.reaches(destination)); lanes;
         lanes &= lanes - 1) {
      const int rank = __shfl_sync(kAllLanes, destination, lowest_lane(lanes));
      piece.send(link.at_rank(rank, call.rows_at + slot * call.row_bytes));
    }
  }
  if (worker >= units) return;

  // The fence is slow, so one serves all of the warp's parts.
  Link::release_rows();
  for (int unit = worker; unit < units; unit += worker_count()) {
    const int destination = destination_of(call, expert_of(call, read_expert_id(call, p.topk_idx, unit / parts)));
    if (destination >= 0) link.post(destination, call.flags_at, call.rank * call.capacity * parts + unit, 0);
  }
}

// Turns the senders' counts into the row where each sender's run starts, and writes the outputs that describe the runs.
inline bool lay_out_runs(const DispatchParams& p, const Link& link) {
  const Call& call = p.call;
  int* const starts = link.scratch;
  const bool writes = blockIdx.x == gridDim.x - 1;
  // Before the waits, which hide its load.
  if (writes && threadIdx.x == 0) *p.routes.dispatch_id(call) = dispatch_id_to_store(call, link.number);
  link.await_signatures(0);
  __syncwarp();
  for (int i = kThreads - 1 - threadIdx.x; i < call.experts; i += kThreads) {
    const int sender = i / call.local_experts;
    const u64* count = link.signals(sender, call.counts_at) + i;
    starts[i] = call.masks(sender) ? 0 : link.await(count, Link::peek(count), sender);
  }
  const bool agreed = link.agree();
  for (int expert = threadIdx.x; expert < call.local_experts; expert += kThreads) {
    int start = 0;
    for (int sender = 0; sender < call.ranks; sender++) {
      const int count = agreed ? starts[sender * call.local_experts + expert] : 0;
      starts[sender * call.local_experts + expert] = start;
      if (writes) p.runs[expert * call.ranks + sender] = i64(start) << 32 | count;
      start += count;
    }
    if (writes) p.counts[expert] = start;
    if (writes && p.cumulative_counts) atomicAdd(p.cumulative_counts + expert, start);
  }
  if (writes && threadIdx.x == 0 && !agreed) *p.routes.dispatch_id(call) = kInvalidDispatchId;
  __syncthreads();
  return agreed;
}

// Copies one part of one slot to its experts' rows. Returns the row that this lane's top-k slot went to, or -1.
template <class Part>
inline int place_part(const DispatchParams& p, const Link& link, int sender, int slot, int part, int& expert) {
  const Call& call = p.call;
  const int lane = lane_index(), expert_rows = call.ranks * call.capacity;
  const int signal = slot * call.topk + min(lane, call.topk - 1);
  const u64* expert_id = link.signals(sender, call.experts_at) + signal;
  const u64* position = link.signals(sender, call.positions_at) + signal;
  const u64* flag = link.signals(sender, call.flags_at) + slot * call.parts + part;
  const u64 early_expert_id = Link::peek(expert_id), early_position = Link::peek(position),
            early_flag = Link::peek<true>(flag);

  expert = link.await(expert_id, early_expert_id, sender) - 1;
  if (expert == kBadExpert - 1) record_fault(&call.faults->bad_expert_rank, sender + 1);
  if (lane >= call.topk || u32(expert) >= u32(call.experts)) expert = -1;
  const int local = expert - call.rank * call.local_experts;
  const bool wanted = first_lane_with(expert) == lane && u32(local) < u32(call.local_experts);
  const u32 wanting = __ballot_sync(kAllLanes, wanted);
  if (wanting == 0 || call.masks(sender)) return -1;  // a rank that masks itself still needs its own ids

  const int in_run = wanted ? link.await(position, early_position, sender) : 0;
  const int arrived = link.await<true>(flag, early_flag, sender);
  if (__any_sync(kAllLanes, in_run < 0 || arrived < 0)) return -1;
  Part piece(part, call.hidden, p.casting);
  piece.receive(link.here(sender, call.rows_at + slot * call.row_bytes));
  const int row = wanted ? link.scratch[sender * call.local_experts + local] + in_run : 0;
  for (u32 lanes = wanting; lanes; lanes &= lanes - 1) {
    const int from = lowest_lane(lanes);
    piece.place(p.received, __shfl_sync(kAllLanes, local, from), __shfl_sync(kAllLanes, row, from), expert_rows);
  }
  return wanted ? local * expert_rows + row : -1;
}

template <class Part>
inline void receive_tokens(const DispatchParams& p, const Link& link) {
  const Call& call = p.call;
  const bool agreed = lay_out_runs(p, link);
  const int parts = call.parts, lane = lane_index();
  for (int unit = worker_index(); unit < call.ranks * call.capacity * parts; unit += worker_count()) {
    const int slot = unit / parts, part = unit % parts, sender = slot / call.capacity, token = slot % call.capacity;
    int row = -1, expert = -1;
    if (agreed && token < link.rank_tokens[sender]) row = place_part<Part>(p, link, sender, slot, part, expert);
    if (part == 0 && lane < call.topk) {
      p.routes.rows()[slot * call.topk + lane] = row;
      if (sender == call.rank) p.routes.expert_ids(call)[token * call.topk + lane] = expert;
      if (row >= 0) p.source_tokens[row] = token;
    }
  }
}

template <class Part, bool kForwarded = false>
inline void send(const DispatchParams& p, const Link& link) {
  // Experts go to the last warps and tokens to the first, so that the two overlap.
  for (int expert = worker_count() - 1 - worker_index(); expert < p.call.experts; expert += worker_count()) {
    post_positions(p, link, expert);
  }
  send_tokens<Part, kForwarded>(p, link);
}

template <class Part>
inline void dispatch(const DispatchParams& p, const Link& link) {
  if (p.call.sends) {
    if (!p.call.mask()) link.post_signature(0);
    send<Part>(p, link);
  }
  if (p.call.receives) receive_tokens<Part>(p, link);
}
