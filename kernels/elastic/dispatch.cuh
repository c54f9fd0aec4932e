// An elastic dispatch sends as a low-latency one does, and packs the rows that arrive: one for each token, or if it
// expands them, one for each top-k slot, by expert. Top-k slots that repeat an expert all count.
//
// Its signals are `experts` and `flags`, which exchange/dispatch.cuh describes, and those of numbering.cuh.
//
// It may be two launches: one counts, and a second, which `continues`, places the rows. That is for a host that waits
// for the counts, and for a call on a few SMs, which takes them all to place rows once these have come.
#pragma once

#include "elastic/handle.cuh"
#include "elastic/numbering.cuh"
#include "elastic/payload.cuh"

struct ElasticDispatchParams {
  FIELDS(ElasticDispatchParams);
};

template <bool kForwarded>
inline void send_payload(const ElasticDispatchParams& p, const Link& link) {
  post_numbers<kForwarded>(link, p.topk_idx);
  send_tokens<PayloadPart, kForwarded, false>(p, link);
}

// Where rows go, in shared memory. Columns are the local experts, and then the tokens as a whole.
struct Places {
  int* const table;
  const int ranks, columns;

  Places(const Call& call, const Link& link)
      : table(link.scratch), ranks(call.ranks), columns(call.local_experts + 1) {}

  int& before(int sender, int column) const { return table[sender * columns + column]; }
  int& total(int column) const { return before(ranks, column); }
  int& first_row(int expert) const { return before(ranks + 1, expert); }
  int tokens() const { return total(columns - 1); }
  int expanded_rows() const { return first_row(columns - 1); }
};

// Returns whether this thread has seen that a sender has an id out of range.
inline bool await_counts(const Link& link, const Places& places) {
  const Call& call = link.call;
  const int width = places.columns + 1;
  bool peer_has_bad_id = false;
  for (int i = kThreads - 1 - threadIdx.x; i < call.ranks * width; i += kThreads) {
    const int sender = i / width, column = i % width;
    const u64* signal = link.signals(sender, call.counts_at) + i;
    const int value = link.await_number(signal, Link::peek(signal), sender);
    if (column < places.columns) {
      places.before(sender, column) = value;
    } else if (value > 0 && blockIdx.x == 0 && !call.continues) {
      record_fault(&call.faults->bad_expert_rank, sender + 1);
      peer_has_bad_id = true;
    }
  }
  return peer_has_bad_id;
}

// Turns the senders' counts into Places. A call that has failed has no rows.
inline void add_up(const Places& places, int alignment, bool agreed) {
  for (int column = threadIdx.x; column < places.columns; column += kThreads) {
    int sum = 0;
    for (int sender = 0; sender < places.ranks; sender++) {
      const int count = agreed ? places.before(sender, column) : 0;
      places.before(sender, column) = sum;
      sum += count;
    }
    places.total(column) = sum;
  }
  __syncthreads();
  for (int first = 0, start = 0; warp_index() == 0 && first < places.columns; first += kLanes) {
    const int expert = first + lane_index();
    const int room = expert < places.columns - 1 ? align_up(places.total(expert), alignment) : 0;
    const int through = start + sum_through_this_lane(room);
    if (expert < places.columns) places.first_row(expert) = through - room;
    start = __shfl_sync(kAllLanes, through, kLanes - 1);
  }
  __syncthreads();
}

// For one whole block.
inline void describe(const ElasticDispatchParams& p, const Link& link, const Places& places, bool delivers) {
  const Handle& handle = p.handle;
  const int locals = p.call.local_experts;
  for (int expert = threadIdx.x; expert < locals; expert += kThreads) {
    const int count = delivers ? places.total(expert) : 0, start = delivers ? places.first_row(expert) : 0;
    if (p.cumulative_counts) atomicAdd(p.cumulative_counts + expert, count);
    if (p.host_counts.totals) p.host_counts.totals[1 + expert] = count;
    if (p.repeats) continue;
    handle.counts[expert] = count;
    handle.ends[expert] = start + (p.expands ? count : align_up(count, p.alignment));
  }
  if (p.repeats) return;
  if (const int group = kThreads - 1 - threadIdx.x; group < p.groups) {
    int tokens = 0;
    for (int sender = 0; delivers && sender < p.call.ranks; sender++) {
      if (p.group_of[sender] <= group) tokens += places.before(sender + 1, locals) - places.before(sender, locals);
    }
    handle.source_ends[group] = tokens;
  }
  if (threadIdx.x == 0) {
    *handle.arrivals = delivers ? places.tokens() : 0;
    if (!delivers) *handle.dispatch_id = kInvalidDispatchId;
  }
}

inline i64 thread_index() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
inline int thread_count() { return gridDim.x * kThreads; }

inline void keep_expert_ids(const ElasticDispatchParams& p) {
  for (int i = thread_count() - 1 - thread_index(); i < p.call.tokens * p.call.topk; i += thread_count()) {
    p.handle.expert_ids[i] = p.topk_idx[i];
  }
}

// A forwarder needs the expert ids of the ranks that it forwards for, to sum their rows.
inline void keep_forwarded_expert_ids(const ElasticDispatchParams& p, const Link& link, bool delivers) {
  const Call& call = p.call;
  const int slots = call.capacity * call.topk;
  for (int forwarded_rank = 0; forwarded_rank < call.ranks; forwarded_rank++) {
    if (p.return_region_of[forwarded_rank] == 0 && forwarded_rank != call.rank) continue;
    for (int i = thread_index(); i < slots; i += thread_count()) {
      const u64* signal = link.signals(forwarded_rank, call.experts_at) + forwarded_rank * slots + i;
      const bool exists = delivers && i < link.rank_tokens[forwarded_rank] * call.topk;
      p.handle.forwarded_expert_ids[p.return_region_of[forwarded_rank] * slots + i] =
          exists ? link.await(signal, Link::peek(signal), forwarded_rank) - 1 : -1;
    }
  }
}

// Copies some parts of a token's slot to its rows, if it has any here.
inline void place_token(const ElasticDispatchParams& p, const Link& link, const Places& places, int sender, int token,
                        int first_part, int parts) {
  const Call& call = p.call;
  const Outputs& to = p.outputs;
  const int lane = lane_index(), slot = sender * call.capacity + token, topk_slot = min(lane, call.topk - 1);
  const u64* expert_id = link.signals(sender, call.experts_at) + slot * call.topk + topk_slot;
  const u64* positions = link.signals(sender, call.positions_at) + slot * (call.topk + 1);
  const u64* flags = link.signals(sender, call.flags_at) + slot * call.parts + first_part;
  const u64 early_expert_id = Link::peek(expert_id), early_position = Link::peek(positions + topk_slot),
            early_number = Link::peek(positions + call.topk), early_flag = Link::peek<true>(flags + lane % parts);

  const int local = link.await(expert_id, early_expert_id, sender) - 1 - call.rank * call.local_experts;
  const bool wanted = lane < call.topk && u32(local) < u32(call.local_experts);
  if (!__any_sync(kAllLanes, wanted)) return;
  const int position = wanted ? link.await_number(positions + topk_slot, early_position, sender) : 0;
  const int number = link.await_number(positions + call.topk, early_number, sender);
  int arrived = link.await<true>(flags + lane % parts, early_flag, sender);
  for (int part = kLanes + lane; part < parts; part += kLanes) {
    arrived |= link.await<true>(flags + part, Link::peek<true>(flags + part), sender);
  }
  const int row = wanted ? places.first_row(local) + places.before(sender, local) + position : -1;
  const int arrival_index = places.before(sender, call.local_experts) + number;
  // A row can be out of bounds only if topk_idx has changed under its sender.
  if (__any_sync(kAllLanes, (position | number | arrived) < 0 || (p.expands ? row : arrival_index) >= to.rows)) return;
  __syncwarp();  // passes each lane's acquire on to the others

  if (first_part == 0 && !p.repeats && arrival_index < p.handle.source_rows) {
    int* source = p.handle.sources + i64(arrival_index) * (kRowColumns + call.topk);
    if (lane < call.topk) source[kRowColumns + lane] = row;
    if (lane == 0) source[kSlotColumn] = slot, source[kRankColumn] = sender;
  }
  const i64 entry = p.expands ? row : i64(arrival_index) * call.topk + lane;
  const bool has_entry = first_part == 0 && (p.expands ? wanted : lane < call.topk);
  if (has_entry && to.topk_idx) to.topk_idx[entry] = wanted ? local : -1;
  const u32 copies = p.expands ? __ballot_sync(kAllLanes, wanted) : 1;
#pragma unroll 1
  for (int part = first_part; part < first_part + parts; part++) {
    PayloadPart piece(part, 0, p.casting);
    piece.receive(link.here(sender, call.rows_at + slot * call.row_bytes));
    for (u32 lanes = copies; lanes; lanes &= lanes - 1) {
      piece.place(to, __shfl_sync(kAllLanes, p.expands ? row : arrival_index, lowest_lane(lanes)));
    }
    if (part == 0 && has_entry && to.weights) to.weights[entry] = piece.weight;
  }
}

// A few tokens are shared out by the part, which is quicker, and many by the token, which reads their signals once.
inline void place_tokens(const ElasticDispatchParams& p, const Link& link, const Places& places) {
  const Call& call = p.call;
  const int most = most_posted_tokens(link), splits = call.ranks * most > worker_count() ? 1 : call.parts;
  const int parts = call.parts / splits;
  for (int unit = worker_index(); unit < call.ranks * most * splits; unit += worker_count()) {
    const int sender = unit / splits % call.ranks, token = unit / splits / call.ranks;
    if (token < link.rank_tokens[sender]) place_token(p, link, places, sender, token, unit % splits, parts);
  }
}

// Waits for the senders' last tokens, and so for about as long as the next launch would have to on all its SMs.
inline void await_last_tokens(const Link& link) {
  const Call& call = link.call;
  const int sender = worker_index() % call.ranks, token = link.rank_tokens[sender] - 1 - worker_index() / call.ranks;
  if (token < 0) return;
  const int slot = sender * call.capacity + token;
  const u64* expert_id = link.signals(sender, call.experts_at) + slot * call.topk + min(lane_index(), call.topk - 1);
  const u64* flag = link.signals(sender, call.flags_at) + slot * call.parts;
  const int local = link.await(expert_id, Link::peek(expert_id), sender) - 1 - call.rank * call.local_experts;
  if (u32(local) < u32(call.local_experts)) link.await(flag, Link::peek(flag), sender);
}

inline void fill_row(const ElasticDispatchParams& p, int row, u32 bits) {
  for (int part = 0; part < p.call.parts; part++) {
    PayloadPart piece(part, 0, p.casting);
    piece.fill(bits);
    piece.place(p.outputs, row);
  }
  if (p.expands && p.outputs.weights && lane_index() == 0) p.outputs.weights[row] = bits;
}

inline void zero_gaps(const ElasticDispatchParams& p, const Places& places) {
  const int widest = p.alignment - 1;
  for (int unit = worker_count() - 1 - worker_index(); unit < p.call.local_experts * widest; unit += worker_count()) {
    const int expert = unit / widest, row = places.first_row(expert) + places.total(expert) + unit % widest;
    if (row < places.first_row(expert + 1)) fill_row(p, row, 0);
  }
}

// Engines route whatever ids they find, so the rows that no token has must have none.
inline void clear_spare_rows(const ElasticDispatchParams& p, i64 used) {
  const int topk = p.call.topk, width = kRowColumns + topk;
  for (i64 i = used * topk + thread_index(); !p.expands && i < i64(p.outputs.rows) * topk; i += thread_count()) {
    p.outputs.topk_idx[i] = -1;
    if (p.outputs.weights) p.outputs.weights[i] = 0;
  }
  for (i64 i = used * width + thread_index(); !p.repeats && i < i64(p.handle.source_rows) * width;
       i += thread_count()) {
    p.handle.sources[i] = -1;
  }
}

inline void elastic_dispatch(const ElasticDispatchParams& p, const Link& link) {
  const Call& call = p.call;
  const u16 dispatch_id = p.repeats ? *p.handle.dispatch_id : call.caller();
  if (call.sends) {
    link.post_signature(dispatch_id);
    send_payload<false>(p, link);
  }
  if (!call.receives) return;

  // Count.
  if (!p.repeats && !call.continues) {
    keep_expert_ids(p);
    // Before the waits, which hide its load. The same thread takes it back if the call fails.
    if (thread_index() == 0) *p.handle.dispatch_id = dispatch_id_to_store(call, link.number + p.nonce);
  }
  const Places places(call, link);
  link.await_signatures(dispatch_id);
  __syncwarp();
  const bool peer_has_bad_id = await_counts(link, places), agreed = link.agree() && dispatch_id != kInvalidDispatchId;
  add_up(places, p.alignment, agreed);
  const int rows = p.expands ? places.expanded_rows() : places.tokens();
  const bool overflows = !p.host_counts.totals && (rows > p.outputs.rows || places.tokens() > p.handle.source_rows);
  const bool delivers = agreed && !overflows;
  if (blockIdx.x == 0 && !call.continues) {
    if (threadIdx.x == 0 && dispatch_id == kInvalidDispatchId) record_fault(&call.faults->invalid_handle, 1);
    if (threadIdx.x == 0 && overflows) record_fault(&call.faults->elastic_overflow, u64(rows) << 32 | p.outputs.rows);
    describe(p, link, places, delivers);
    if (p.host_counts.totals) {
      const bool fails = __syncthreads_or(peer_has_bad_id) || !delivers;
      if (threadIdx.x == 0) p.host_counts.totals[0] = fails ? -1 : places.tokens();
      p.host_counts.publish();
    }
  }
  if (!p.places) {
    if (delivers) await_last_tokens(link);
    return;
  }

  // Place.
  clear_spare_rows(p, delivers ? places.tokens() : 0);
  if (delivers && p.zeroes_gaps) zero_gaps(p, places);
  if (delivers) place_tokens(p, link, places);
  if (p.handle.forwarded_expert_ids && !p.repeats) keep_forwarded_expert_ids(p, link, delivers);
  // The handle of a repeat still counts its rows, so they become NaN.
  for (int row = worker_index(); !delivers && p.repeats && row < p.outputs.rows; row += worker_count()) {
    fill_row(p, row, ~0u);
  }
}
