// Any number of rows can stream through a ring of slots for each pair of ranks, in the receiver's memory. Row i from
// one rank to another takes slot i % depth, on lap i / depth.
//
// The signals:
//   filled  [sender][slot]     the lap whose row is in the slot
//   freed   [receiver][slot]   the lap whose row has been read
// Normal mode's rings lie after the two areas. There is only one set, so a rank writes none of it until every rank's
// signature for the call has arrived. Packed rows have theirs in the call's area, in place of the slots.
//
// Half of a block's warps take the token side: a token at a time, with all the ranks that it visits. The other half
// take the row side, each for one peer only. So the oldest token in flight can always move, and no wait forms a cycle.
// marks.cuh has how they share their fences.
#pragma once

#include "exchange/marks.cuh"

namespace exchange {

// For one whole block. Zeroing a buffer restarts its count of calls, so old marks could pass for new ones.
inline void clear_outdated_rings(const Call& call, const RingLayout& layout) {
  u64& current = call.state()->rings_are_current;
  if (__ldcg(&current)) return;
  for (i64 at = layout.counts_at + 8 * threadIdx.x; at < layout.slots_at; at += 8 * kThreads) {
    *reinterpret_cast<u64*>(call.own_memory + at) = 0;
  }
  __syncthreads();
  __threadfence_system();  // pairs with the acquiring load of this rank's signature
  current = 1;
}

// For a whole block. Begins a call, unless an earlier launch has, and says whether its rows can move.
// In normal mode the lowest bit of the tokens field says whether the rank has an expert id out of range.
inline bool handshake(const Link& link, const RingLayout& layout, u16 dispatch_id, bool has_bad_expert = false) {
  if (link.call.continues) return __syncthreads_and(dispatch_id != kInvalidDispatchId && link.may_send());
  if (!kPacked && blockIdx.x == gridDim.x - 1) clear_outdated_rings(link.call, layout);
  link.post_signature(dispatch_id, link.call.signature[kTokensField] | has_bad_expert);
  link.await_signatures<true>(dispatch_id);
  return link.agree() && dispatch_id != kInvalidDispatchId;
}

// The handshake of a call with a handle. Normal mode has already reported a routing that failed, but not one that is
// outdated.
inline bool handshake(const Link& link, const RingLayout& layout, const Handle& handle) {
  const u16 dispatch_id = dispatch_id_to_post(link.call, handle);
  const bool reports = kPacked ? dispatch_id == kInvalidDispatchId : dispatch_id != u16(*handle.dispatch_id);
  const bool is_first_round = kPacked || layout.first_source == 0;
  if (reports && is_first_round && threadIdx.x == 0) record_fault(&link.call.faults->invalid_handle, 1);
  return handshake(link, layout, dispatch_id);
}

constexpr int kSideWarps = kWarps / 2;

inline bool on_token_side() { return warp_index() < kSideWarps; }
inline int side_worker() { return warp_index() % kSideWarps * gridDim.x + blockIdx.x; }
inline int side_workers() { return kSideWarps * gridDim.x; }

class Rings {
 public:
  // For a whole block.
  Rings(const Link& link, const RingLayout& layout) : link(link), layout(layout) {
    if (kPacked && threadIdx.x < link.call.ranks) areas()[threadIdx.x] = link.memories[threadIdx.x] + link.area();
    Marks::clear();
    __syncthreads();
  }

  u8* outgoing(int receiver, u32 row) const { return slot(receiver, link.call.rank, row); }
  const u8* incoming(int sender, u32 row) const { return slot(link.call.rank, sender, row); }

  // For a whole warp: waits until the slots of some rows are filled, or else free, and is false if that will never be.
  // It acquires what the peers released before their marks. `in_lanes` is as in Destinations.
  template <MarkKind kKind, class InLanes>
  bool await(InLanes in_lanes) const {
    auto is_first_lap = [&](u32 row) { return kKind == kFreed && row < layout.depth; };
    auto signal_of = [&](int peer, u32 row) { return signal(link.call.rank, kKind, peer, row); };
    auto lap_of = [&](u32 row) { return row / layout.by_depth - (kKind == kFreed); };
    auto is_ready = [&](int peer, u32 row) {
      return is_first_lap(row) || link.has_value(signal_of(peer, row), lap_of(row));
    };
    if (in_lanes(is_ready)) return true;
    finish_marks();  // the peers may be waiting for them
    return in_lanes([&](int peer, u32 row) {
      return is_first_lap(row) || link.await_value(signal_of(peer, row), lap_of(row), peer);
    });
  }

  // For a whole warp, after it has written or read the slots of some rows.
  template <MarkKind kKind, class InLanes>
  void mark(InLanes in_lanes) const {
    Marks::release();
    in_lanes([&](int peer, u32 row) { return Marks::leave({kKind, peer, row}, poster()), true; });
    Marks::try_to_post(poster());
  }

  // For a whole warp, before it waits or ends.
  void finish_marks() const { Marks::finish(poster()); }

  // Spares L2 from writing back a row that has been read. It counts as a write, so it too comes before the mark.
  void forget(int sender, u32 row) const {
    __syncwarp();
    for (int byte = 128 * lane_index(); byte < layout.slot_bytes; byte += 128 * kLanes) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(incoming(sender, row) + byte) : "memory");
    }
  }

  // Calls work(peer, index from that peer, row of this rank's output) for this warp's share, until one returns false.
  // The call's ranks are those with rings. Across islands they forward for others, so there are more sources.
  template <class RowsBefore, class Work>
  void for_each_row(RowsBefore rows_before, Work work) const {
    const int ranks = link.call.ranks, peer = side_worker() % ranks, sharers = layout.peer_warps;
    if (side_worker() >= sharers * ranks) return;
    if constexpr (kPacked) {  // on one island. It rereads the bounds, since its work has no register to spare
      for (int index = side_worker() / ranks; rows_before(peer) + index < rows_before(peer + 1); index += sharers) {
        if (!work(peer, index, rows_before(peer) + index)) return;
      }
    }
    for (int turn = 0, index = side_worker() / ranks, end = 0; !kPacked && turn < layout.end_source; turn++) {
      const int source = layout.source_order[turn];
      if (link.call.islands->forwarder_of[source] != peer) continue;
      const u32 shift = rows_before(source) - end;
      end = rows_before(source + 1) - shift;
      while (turn < layout.first_source && index < end) index += sharers;  // an earlier round has had those
      for (; index < end; index += sharers) {
        if (!work(peer, index, index + shift)) return;
      }
    }
  }

 private:
  struct Poster {
    const Rings& rings;
    void operator()(Mark mark) const {
      rings.link.post(rings.signal(mark.peer(), mark.kind(), rings.link.call.rank, mark.row()),
                      mark.row() / rings.layout.by_depth);
    }
  };
  Poster poster() const { return {*this}; }

  static u8** areas() {
    __shared__ u8* table[kMaxRanks];
    return table;
  }
  u8* memory_of(int owner) const { return kPacked ? areas()[owner] : link.memories[owner]; }
  u8* slot(int owner, int sender, u32 row) const {
    return memory_of(owner) + layout.slots_at + sender * layout.ring_bytes + row % layout.by_depth * layout.slot_bytes;
  }
  u64* signal(int owner, MarkKind kind, int peer, u32 row) const {
    const i64 offset = kind == kFilled ? layout.filled_at : layout.freed_at;
    return reinterpret_cast<u64*>(memory_of(owner) + offset) + peer * layout.depth + row % layout.by_depth;
  }

  const Link& link;
  const RingLayout& layout;
};

// Stands in for Destinations::in_lanes where a warp has a single row: it calls work(peer, row) in the first lane.
inline auto one_row(int peer, u32 row) {
  return [=](auto work) {
    const bool succeeded = lane_index() > 0 || work(peer, row);
    __syncwarp();  // passes the lane's acquire on to the others
    return bool(__all_sync(kAllLanes, succeeded));
  };
}

enum Direction { kIntoSlot, kOutOfSlot };

// The caller's tensors pass through once, and should not push the rings out of L2.
template <Direction kDirection>
inline uint4 load_vector(const u8* address) {
  return kDirection == kIntoSlot ? __ldcs(reinterpret_cast<const uint4*>(address)) : load_delivered(address);
}

template <Direction kDirection>
inline void store_vector(u8* address, uint4 vector) {
  if constexpr (kDirection == kIntoSlot) {
    *reinterpret_cast<uint4*>(address) = vector;
  } else {
    __stcs(reinterpret_cast<uint4*>(address), vector);
  }
}

// Calls deliver(store) for each stretch of a row, where store(target) writes that stretch of the row at target.
template <Direction kDirection, class Deliver>
inline void copy_row(const u8* source, int bytes, Deliver deliver) {
  constexpr int kInFlight = 7, kStep = 16 * kLanes;
  for (int start = 0; start < bytes; start += kInFlight * kStep) {
    const int first = start + 16 * lane_index();
    uint4 vectors[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      if (first + i * kStep < bytes) vectors[i] = load_vector<kDirection>(source + first + i * kStep);
    }
    deliver([&](u8* target) {
      trace_write(target, min(kInFlight * kStep, bytes - start));
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * kStep < bytes) store_vector<kDirection>(target + first + i * kStep, vectors[i]);
      }
    });
  }
}

}  // namespace exchange
