// How ranks signal each other. docs/internals/exchange.md describes the protocol.
#pragma once

#include "exchange/deadline.cuh"
#include "exchange/dispatch_id.cuh"
#include "exchange/trace.cuh"

namespace exchange {

// Rows written by peers must not come through L1 or the non-coherent path.
inline uint4 load_delivered(const void* address) { return __ldcg(static_cast<const uint4*>(address)); }

// The same for the last read of a row, which L2 should then drop before those that have not been read.
inline uint4 load_delivered_once(const void* address) {
  u64 policy;
  uint4 v;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "l"(policy)
               : "memory");
  return v;
}

// One call's view of the ranks' memories.
//
// A signal is a word with the call's tag above a 24-bit value. It is complete in itself, so it needs neither clearing
// nor a fence; only the flags that stand for rows do.
class Link {
 public:
  // Shared memory starts with the ranks' addresses and token counts; `scratch` is what follows.
  Link(const Call& call, u8* shared, bool* failed_in_block)
      : call(call),
        memories(reinterpret_cast<u8**>(shared)),
        rank_tokens(reinterpret_cast<int*>(memories + call.ranks)),
        scratch(rank_tokens + call.ranks),
        failed(failed_in_block) {
    // The table of addresses never changes, so it may be read while the previous kernel runs.
    if (threadIdx.x < call.ranks) memories[threadIdx.x] = call.memories[threadIdx.x];
    if (threadIdx.x == 0) *failed = false;
    start_trace(call);
    __syncthreads();
    wait_for_previous_kernel();
    if (call.admits_next_kernel && !call.receives) allow_next_kernel();
    number = __ldcg(&call.state()->calls[blockIdx.x]) + !call.continues;
    broken = __ldcg(&call.state()->broken);
    if (call.mask()) {
      const int rank = threadIdx.x;
      if (rank < call.ranks && call.masks(rank) && memories[rank] != call.own_memory) memories[rank] = nullptr;
      __syncthreads();
    }
  }

  i64 area() const { return call.first_area + (number % 2 ? call.area_bytes : 0); }
  u8* at_rank(int rank, i64 offset) const {
    return memories[rank] + area() + call.sender_region_of(call.rank) + offset;
  }
  const u8* here(int sender, i64 offset) const {
    return call.own_memory + area() + call.sender_region_of(sender) + offset;
  }
  const u64* signals(int sender, i64 offset) const { return reinterpret_cast<const u64*>(here(sender, offset)); }
  const u64* signature_of(int sender) const { return signals(sender, 0) + sender * kSignatureFields; }
  bool is_current(u64 word) const { return (word ^ tag()) >> kValueBits == 0; }

  bool may_send() const { return !broken; }
  bool reaches(int rank) const { return may_send() && memories[rank]; }

  void post(u64* signal, u32 value) const {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(signal), "l"(tag() | value) : "memory");
  }

  void post(int rank, i64 offset, i64 index, u32 value) const {
    if (reaches(rank)) post(reinterpret_cast<u64*>(at_rank(rank, offset)) + index, value);
  }

  // Orders the rows that this warp has stored before the flags that it posts next. The warp sync extends the fence to
  // every lane's stores. Pairs with the acquiring load of a flag in `peek`.
  static void release_rows() {
    __syncwarp();
    asm volatile("fence.acq_rel.sys;" ::: "memory");
  }

  template <bool kAcquire = false>
  static u64 peek(const u64* signal) {
    u64 word;
    if constexpr (kAcquire) {
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(signal) : "memory");
    } else {
      asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(signal) : "memory");
    }
    return word;
  }

  // Returns a signal's value, or -1 if it will not come. `word` is an earlier peek, so that several can overlap.
  template <bool kAcquire = false, bool kOutlastsFailure = false>
  int await(const u64* signal, u64 word, int sender) const {
    auto poll = [&] { return is_current(word = peek<kAcquire>(signal)); };
    return is_current(word) || spin<kOutlastsFailure>(sender, poll) ? int(word % (1 << kValueBits)) : -1;
  }

  // It acquires.
  bool has_value(const u64* signal, u32 value) const { return peek<true>(signal) == (tag() | value); }

  // The next two acquire too, and say whether the wait has ended well. This one waits until the signal has some value.
  bool await_value(const u64* signal, u32 value, int sender) const {
    auto poll = [&] { return has_value(signal, value); };
    return poll() || spin<false>(sender, poll);
  }

  // Waits for one signal, or for another to have some value.
  bool await_either(const u64* signal, const u64* other, u32 value, int sender) const {
    const u64* found;
    auto poll = [&] {
      const u64 word = peek(signal), other_word = peek(other);
      found = is_current(word) ? signal : other;
      return is_current(word) || other_word == (tag() | value);
    };
    if (is_current(peek<true>(signal))) return true;
    return (poll() || spin<false>(sender, poll)) && is_current(peek<true>(found));
  }

  // Tells every rank which call this is. A call that has no handle passes its caller as the `dispatch_id`.
  void post_signature(u16 dispatch_id) const { post_signature(dispatch_id, call.signature[kTokensField]); }
  void post_signature(u16 dispatch_id, int tokens) const {
    if (blockIdx.x != gridDim.x - 1) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < call.ranks * kSignatureFields; i += kThreads) {
      const int field = i % kSignatureFields;
      const int value = field == kTokensField ? tokens : own_field(field, dispatch_id);
      post(i / kSignatureFields, 0, call.rank * kSignatureFields + field, value);
    }
  }

  // Waits for every rank's signature, whether or not it sends rows here, and even after a failure. That keeps any rank
  // from getting two calls ahead, to where it would reuse an area that another still reads.
  template <bool kAcquire = false>
  void await_signatures(u16 dispatch_id) const {
    const bool reports = blockIdx.x == 0 && call.signature[kKindField] != kRefusal && !call.continues;
    const i64 start = clock64();
    // From the last thread down, because the first warps are the likeliest to be still sending.
#pragma unroll 1
    for (int i = kThreads - 1 - threadIdx.x; i < call.ranks * kSignatureFields; i += kThreads) {
      const int rank = i / kSignatureFields, field = i % kSignatureFields, ours = own_field(field, dispatch_id);
      if (call.masks(rank) && rank != call.rank) {
        rank_tokens[rank] = 0;
        continue;
      }
      const u64* signal = signature_of(rank) + field;
      const int theirs = await<kAcquire, true>(signal, peek<kAcquire>(signal), rank);
      if (theirs >= 0 && field == kTokensField) {
        rank_tokens[rank] = theirs;
        if (reports && call.wait_cycles) call.wait_cycles[rank] += clock64() - start;
      } else if (theirs != ours) {
        *failed = true;
        if (theirs >= 0 && reports) report_difference(rank, dispatch_id);
      }
    }
  }

  // For the whole block, after await_signatures. Counts the call, and says whether it can go on.
  bool agree() const {
    __syncthreads();
    // Not sooner: the next kernel would sit on room that another stream may need before a peer can get to this call.
    if (call.admits_next_kernel) allow_next_kernel();
    count_call();
    return !__syncthreads_or(*failed || broken);
  }

  // Follows a sync of the block, so that every thread has read the old count. Copies past the grid are kept up too,
  // for calls with more blocks.
  void count_call() const {
    static_assert(MAX_BLOCKS <= kThreads);
    const u32 copy = blockIdx.x + threadIdx.x * gridDim.x;
    if (copy < MAX_BLOCKS) call.state()->calls[copy] = number;
  }

  void break_down() const {
    *failed = true;
    break_buffer(call);
  }

  const Call& call;
  u8** const memories;
  int* const rank_tokens;
  int* const scratch;
  u64 number;

 private:
  static constexpr int kValueBits = SIGNAL_VALUE_BITS;
  u64 tag() const { return number << kValueBits | 1ull << 63; }  // the top bit keeps every tag apart from zeroed memory

  // Repeats `poll` until it is true, and says whether it came to be.
  template <bool kOutlastsFailure, class Poll>
  bool spin(int sender, Poll poll) const {
    u64 start = 0;
#pragma unroll 1
    for (u32 polls = 1;; polls++) {
      WaitStatus wait_status = kKeepWaiting;
      if (polls % 64 == 0) {
        if (broken || (!kOutlastsFailure && *failed)) return false;
        if (start == 0) start = now_ns();
        if (polls % kPollsPerCheck == 0) {
          wait_status = status_of_wait(call, call.writers[sender], now_ns() - start, call.timeout_ns);
        }
      }
      if (poll()) return true;
      if (wait_status != kKeepWaiting) {
        *failed = true;
        return give_up_on(call, sender, wait_status), false;
      }
    }
  }

  int own_field(int field, u16 dispatch_id) const {
    return field == kDispatchIdField ? dispatch_id : call.signature[field];
  }

  // Names the first field that differs, since later ones may differ only because of it.
  void report_difference(int rank, u16 dispatch_id) const {
#pragma unroll 1
    for (int field = 0; field < kTokensField; field++) {
      const u64* signal = signature_of(rank) + field;
      const int theirs = await<false, true>(signal, peek(signal), rank), ours = own_field(field, dispatch_id);
      if (theirs < 0) return;
      if (field == kKindField && theirs == kRefusal) return record_fault(&call.faults->refusing_rank, rank + 1);
      if (theirs != ours) {
        return record_fault(&call.faults->disagreement, u64(rank + 1) << 48 |
                                                            u64(call.signature[kKindField] << 8 | field) << 32 |
                                                            u32(theirs) << 16 | ours);
      }
    }
  }

  volatile bool* const failed;
  bool broken;
};

// For a whole warp.
inline int most_posted_tokens(const Link& link) {
  int most = 0;
#pragma unroll 1
  for (int rank = lane_index(); rank < link.call.ranks; rank += kLanes) most = max(most, link.rank_tokens[rank]);
  return __reduce_max_sync(kAllLanes, most);
}

}  // namespace exchange
