// Any number of rows can stream through a ring of slots for each pair of ranks, in the receiver's memory. Row i from
// one rank to another takes slot i % depth, on lap i / depth.
//
// The signals:
//   filled  [sender][slot]     the lap whose row is in the slot
//   freed   [receiver][slot]   the lap whose row has been read
// Normal mode's rings lie after the two areas. There is only one set, so a rank writes none of it until every rank's
// signature for the call has arrived. Packed rows have theirs in the call's area, in place of the slots.
//
// About half of a block's warps take the token side: a token at a time, with all the ranks that it visits. Half take
// the row side, each for one peer only. So the oldest token in flight can always move, and no wait forms a cycle.
//
// A mark must follow a system fence, which costs a trip over the link. So those warps leave their marks in shared
// memory and go on, and one marking warp posts all that have gathered after a single fence. It never waits for a peer.
#pragma once

#include "exchange/handle.cuh"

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

constexpr int kSideWarps = kWarps / 2, kMarkingWarp = kSideWarps - 1;  // the token side has the warps before that

inline int side_worker() { return warp_index() % kSideWarps * gridDim.x + blockIdx.x; }
inline int token_workers() { return kMarkingWarp * gridDim.x; }

class Rings {
 public:
  // For a whole block.
  Rings(const Link& link, const RingLayout& layout) : link(link), layout(layout), depth(layout.depth) {
    if (kPacked && threadIdx.x < link.call.ranks) areas()[threadIdx.x] = link.memories[threadIdx.x] + link.area();
    marks().waiting[threadIdx.x] = kNoMark;
    if (threadIdx.x == 0) marks().working_warps = kWarps - 1;
    __syncthreads();
  }

  // For a whole block: gives each warp its part.
  template <class TokenSide, class RowSide>
  void run(TokenSide token_side, RowSide row_side) const {
    if (warp_index() == kMarkingWarp) return post_marks();
    warp_index() < kMarkingWarp ? token_side() : row_side();
    release();
    if (lane_index() == 0) atomicSub(const_cast<int*>(&marks().working_warps), 1);
  }

  u8* outgoing(int receiver, u32 row) const { return slot(receiver, link.call.rank, row); }
  const u8* incoming(int sender, u32 row) const { return slot(link.call.rank, sender, row); }

  // Each wait is false if it will never end. It acquires what the peer released before the matching mark.
  bool await_room(int receiver, u32 row) const {
    return row < depth ||
           link.await_value(signal(link.call.rank, layout.freed_at, receiver, row), row / depth - 1, receiver);
  }
  bool await_row(int sender, u32 row) const {
    return link.await_value(signal(link.call.rank, layout.filled_at, sender, row), row / depth, sender);
  }

  // Comes before the marks, to order the warp's writes, or its reads, before them. Pairs with the fence in post_marks,
  // which extends that order to the peers.
  static void release() {
    __syncwarp();
    asm volatile("fence.acq_rel.cta;" ::: "memory");
  }

  // Spares L2 from writing back a row that has been read. It counts as a write, so it too comes before the release.
  void forget(int sender, u32 row) const {
    __syncwarp();
    for (int byte = 128 * lane_index(); byte < layout.slot_bytes; byte += 128 * kLanes) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(incoming(sender, row) + byte) : "memory");
    }
  }

  void mark_filled(int receiver, u32 row) const { leave_mark(receiver << kPeerShift | row); }
  void mark_freed(int sender, u32 row) const { leave_mark(sender << kPeerShift | kFreed | row); }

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
  // A mark is a peer, a bit for its kind, and a row. No row has all its bits set.
  static constexpr u32 kPeerShift = 24, kFreed = 1 << 23, kNoMark = ~0u;
  static_assert(kMaxRanks <= 1 << (32 - kPeerShift) && MAX_RING_ROWS < kFreed);

  struct Marks {
    u32 waiting[kThreads];  // a row of lanes for each warp
    int working_warps;
  };

  static volatile Marks& marks() {
    __shared__ Marks shared_marks;
    return shared_marks;
  }

  // Each warp starts at another lane, since most marks come from the first few and a lane posts its own one by one.
  static void leave_mark(u32 mark) {
    volatile u32& place = marks().waiting[threadIdx.x ^ threadIdx.x / kLanes];
    while (place != kNoMark) continue;
    place = mark;
  }

  void post_marks() const {
    volatile u32* const waiting = marks().waiting + lane_index();
    for (bool is_last = false; !is_last;) {
      is_last = __all_sync(kAllLanes, marks().working_warps == 0);
      if (is_last) release();  // pairs with that in `run`, so that the last marks are seen
      u32 warps = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; warp++) warps |= u32(waiting[warp * kLanes] != kNoMark) << warp;
      if (!__any_sync(kAllLanes, warps)) {
        __nanosleep(100);
        continue;
      }
      Link::release_rows();
      for (; warps; warps &= warps - 1) {
        volatile u32& place = waiting[lowest_lane(warps) * kLanes];
        const u32 mark = place, row = mark % kFreed;
        place = kNoMark;
        link.post(signal(mark >> kPeerShift, mark & kFreed ? layout.freed_at : layout.filled_at, link.call.rank, row),
                  row / depth);
      }
    }
  }

  static u8** areas() {
    __shared__ u8* table[kMaxRanks];
    return table;
  }
  u8* memory_of(int owner) const { return kPacked ? areas()[owner] : link.memories[owner]; }
  u8* slot(int owner, int sender, u32 row) const {
    return memory_of(owner) + layout.slots_at + sender * layout.ring_bytes + row % depth * layout.slot_bytes;
  }
  u64* signal(int owner, i64 offset, int peer, u32 row) const {
    return reinterpret_cast<u64*>(memory_of(owner) + offset) + peer * depth + row % depth;
  }

  const Link& link;
  const RingLayout& layout;
  const u32 depth;
};

// The caller's tensors pass through once, and should not push the rings out of L2.
inline uint4 load_once(const u8* address) { return __ldcs(reinterpret_cast<const uint4*>(address)); }
inline void store_once(u8* address, uint4 vector) { __stcs(reinterpret_cast<uint4*>(address), vector); }

enum Direction { kIntoSlot, kOutOfSlot };

// Calls deliver(store) for each stretch of a row, where store(target) writes that stretch of the row at target.
template <Direction kDirection, class Deliver>
inline void copy_row(const u8* source, int bytes, Deliver deliver) {
  constexpr int kInFlight = 7, kStep = 16 * kLanes;
  for (int start = 0; start < bytes; start += kInFlight * kStep) {
    const int first = start + 16 * lane_index();
    uint4 vectors[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const u8* address = source + first + i * kStep;
      if (first + i * kStep < bytes)
        vectors[i] = kDirection == kIntoSlot ? load_once(address) : load_delivered(address);
    }
    deliver([&](u8* target) {
      trace_write(target, min(kInFlight * kStep, bytes - start));
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * kStep >= bytes) continue;
        if constexpr (kDirection == kIntoSlot) {
          *reinterpret_cast<uint4*>(target + first + i * kStep) = vectors[i];
        } else {
          store_once(target + first + i * kStep, vectors[i]);
        }
      }
    });
  }
}

}  // namespace exchange
