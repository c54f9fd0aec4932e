// A receiver adds up the senders' counts into the offsets of their rows, and describes those in the handle.
#pragma once

#include "exchange/handle.cuh"

namespace exchange {

// Where rows go, in shared memory. Columns are the local experts, and then the tokens as a whole.
struct Offsets {
  int* const table;
  const int ranks, columns;

  explicit Offsets(const Link& link)
      : table(link.scratch), ranks(link.call.ranks), columns(link.call.local_experts + 1) {}

  int& before(int sender, int column) const { return table[sender * columns + column]; }
  int& total(int column) const { return before(ranks, column); }
  int& first_row(int expert) const { return before(ranks + 1, expert); }  // of packed rows
  int tokens_before(int sender) const { return before(sender, columns - 1); }
  int tokens() const { return tokens_before(ranks); }
  int expanded_rows() const { return first_row(columns - 1); }

  // Among all the packed rows, or among an expert's padded ones.
  int row_of(int sender, int expert, int position) const {
    return (kPacked ? first_row(expert) : 0) + before(sender, expert) + position;
  }
};

// Returns whether this thread has seen that a sender has an id out of range.
inline bool await_counts(const Link& link, const Offsets& offsets, bool reports) {
  const Call& call = link.call;
  const int width = offsets.columns + 1;
  bool peer_has_bad_id = false;
#pragma unroll 1
  for (int i = kThreads - 1 - threadIdx.x; i < call.ranks * width; i += kThreads) {
    const int sender = i / width, column = i % width;
    const u64* signal = link.signals(sender, call.counts_at) + i;
    const int value = call.masks(sender) ? 0 : link.await(signal, Link::peek(signal), sender);
    if (column < offsets.columns) {
      offsets.before(sender, column) = value;
    } else if (value > 0 && reports) {
      record_fault(&call.faults->bad_expert_rank, sender + 1);
      peer_has_bad_id = true;
    }
  }
  return peer_has_bad_id;
}

// For one whole block: turns the senders' counts into Offsets. A call that has failed has no rows.
inline void add_up(const Offsets& offsets, int alignment, bool agreed) {
  __shared__ int chunk_rows[kPacked ? kMaxExperts / kLanes + 1 : 1];  // of each 32 experts
#pragma unroll 1
  for (int column = threadIdx.x; column - lane_index() < offsets.columns; column += kThreads) {
    int sum = 0;
#pragma unroll 1
    for (int sender = 0; column < offsets.columns && sender < offsets.ranks; sender++) {
      const int count = agreed ? offsets.before(sender, column) : 0;
      offsets.before(sender, column) = sum;
      sum += count;
    }
    if (column < offsets.columns) offsets.total(column) = sum;
    if constexpr (kPacked) {
      const int rows = column < offsets.columns - 1 ? align_up(sum, alignment) : 0;
      const int through = sum_through_this_lane(rows);
      if (column < offsets.columns) offsets.first_row(column) = through - rows;
      if (lane_index() == kLanes - 1) chunk_rows[column / kLanes] = through;
    }
  }
  __syncthreads();
  if constexpr (kPacked) {
#pragma unroll 1
    for (int column = threadIdx.x; column - lane_index() < offsets.columns; column += kThreads) {
      int earlier = 0;
#pragma unroll 1
      for (int chunk = lane_index(); chunk < column / kLanes; chunk += kLanes) earlier += chunk_rows[chunk];
      earlier = __reduce_add_sync(kAllLanes, earlier);
      if (column < offsets.columns) offsets.first_row(column) += earlier;
    }
    __syncthreads();
  }
}

// What every block of a dispatch knows once it has counted.
struct Count {
  Offsets offsets;
  int most_tokens;  // of any rank
  bool agreed;      // by all the ranks
  bool delivers;    // and the outputs have room
  bool streams;     // the rows come through the rings
};

// For one whole block.
inline void describe(const DispatchParams& p, const Count& count) {
  const Call& call = p.call;
  const Handle& handle = p.handle;
  const Offsets& offsets = count.offsets;
#pragma unroll 1
  for (int expert = threadIdx.x; expert < call.local_experts; expert += kThreads) {
    const int rows = count.delivers ? offsets.total(expert) : 0;
    if (p.cumulative_counts) atomicAdd(p.cumulative_counts + expert, rows);
    if (kPacked && p.host_counts) p.host_counts->totals[1 + expert] = rows;
    if (p.repeats) continue;
    handle.counts[expert] = rows;
    if constexpr (kPacked) {
      const int first_row = count.delivers ? offsets.first_row(expert) : 0;
      handle.ends[expert] = first_row + (p.expands ? rows : align_up(rows, p.alignment));
    } else {
#pragma unroll 1
      for (int sender = 0; sender < call.ranks; sender++) {
        const int first = offsets.before(sender, expert), end = offsets.before(sender + 1, expert);
        handle.runs[expert * call.ranks + sender] = i64(first) << 32 | (end - first);
      }
    }
  }
  if (p.repeats) return;
  if (const int group = kThreads - 1 - threadIdx.x; kPacked && group < p.groups) {
    int tokens = 0;
#pragma unroll 1
    for (int sender = 0; count.delivers && sender < call.ranks; sender++) {
      const int its_group = kCrosses && p.groups < call.ranks ? call.islands->forwarder_of[sender] : sender;
      if (its_group <= group) tokens += offsets.tokens_before(sender + 1) - offsets.tokens_before(sender);
    }
    handle.source_ends[group] = tokens;
  }
  if (threadIdx.x == kThreads - kLanes) {
    *handle.arrivals = count.delivers ? offsets.tokens() : 0;
    *handle.most_tokens = count.most_tokens;
    if (!count.delivers) *handle.dispatch_id = kInvalidDispatchId;
  }
}

inline u16 dispatch_id_to_post(const DispatchParams& p) {
  return kPacked && p.repeats ? dispatch_id_to_post(p.call, p.handle) : p.call.caller();
}

// For every block. A later launch of the same call counts again, from the signals that are still there.
inline Count count_arrivals(const DispatchParams& p, const Link& link, u16 dispatch_id) {
  const Call& call = p.call;
  const bool host_waits = kPacked && p.host_counts;
  // The first blocks have rows to place, but only block 0 has recorded all the faults that a waiting host must see.
  const bool reports = !call.continues && blockIdx.x == (host_waits ? 0 : gridDim.x - 1);
  // Before the waits, which hide its load. The same thread takes it back if the call fails.
  if (reports && !p.repeats && threadIdx.x == kThreads - kLanes) {
    *p.handle.dispatch_id = dispatch_id_to_store(call, link.number + p.nonce);
  }
  const Offsets offsets(link);
  link.await_signatures(dispatch_id);
  __syncwarp();
  const bool peer_has_bad_id = await_counts(link, offsets, reports);
  const bool agreed = link.agree() && dispatch_id != kInvalidDispatchId;
  const int most_tokens = agreed ? most_posted_tokens(link) : call.tokens;
  add_up(offsets, p.alignment, agreed);

  const int rows = !kPacked ? 0 : p.expands ? offsets.expanded_rows() : offsets.tokens();
  const bool overflows = kPacked && !host_waits && (rows > p.received.count || offsets.tokens() > p.handle.route_count);
  const Count count = {offsets, most_tokens, agreed, agreed && !overflows,
                       kPacked && most_tokens > p.rings.most_slot_tokens};
  if (!reports) return count;
  if (threadIdx.x == 0 && dispatch_id == kInvalidDispatchId) record_fault(&call.faults->invalid_handle, 1);
  if (threadIdx.x == 0 && overflows) record_fault(&call.faults->packed_overflow, u64(rows) << 32 | p.received.count);
  describe(p, count);
  if (host_waits) {
    const bool fails = __syncthreads_or(peer_has_bad_id) || !agreed;
    if (threadIdx.x == 0) p.host_counts->totals[0] = fails ? -1 : offsets.tokens();
    if (threadIdx.x == 0) p.host_counts->most_tokens = most_tokens;
    p.host_counts->publish(p.ticket, link.number);
  }
  return count;
}

}  // namespace exchange
