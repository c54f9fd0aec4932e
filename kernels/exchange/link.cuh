// How ranks signal each other. docs/exchange.md describes the protocol; pkg/ep holds the Go twins of these structs.
#pragma once

#include "common/basics.cuh"

constexpr int kThreads = THREADS;
constexpr int kMaxRanks = MAX_RANKS;
constexpr int kPartChannels = PART_CHANNELS;  // rows travel in parts of this many channels, a warp to a part
constexpr int kSignatureFields = SIGNATURE_FIELDS;
constexpr int kKindField = 0, kOriginField = ORIGIN_FIELD, kTokensField = kSignatureFields - 1;
constexpr int kRefusal = REFUSAL_KIND;
constexpr int kBadExpert = BAD_EXPERT_SIGNAL;

// The start of each rank's memory. Only that rank uses it.
struct State {
  u64 broken;             // set for good by a missed deadline
  u64 calls[MAX_BLOCKS];  // completed calls. Each block has its own copy, so counting needs no sync across the grid
  u64 rings_are_current;  // 0 in a new or zeroed buffer, whose rings may have marks from calls that it has forgotten
};

struct Faults {
  u64 timed_out;
  u64 refusing_rank;    // plus one
  u64 disagreement;     // 16 bits each: rank + 1, our kind << 8 | field, its value, our value
  u64 bad_expert;       // the id itself, never 0
  u64 bad_expert_rank;  // plus one
  u64 overflow;         // rows received << 32 | rows that there was room for
  u64 rerouted_token;   // plus one
};

// What every call has in common. Offsets are in bytes from the start of an area.
struct Call {
  u8* const* memories;  // of all ranks; null for those that this one cannot map
  u8* own_memory;
  Faults* faults;
  u64* missing_ranks;  // a flag for each, beside the faults
  i64* wait_cycles;
  i64 timeout_ns;
  i64 first_area, area_bytes;
  i64 counts_at, experts_at, positions_at, flags_at, rows_at, row_bytes;
  int rank, ranks;
  int capacity, hidden, experts, topk, tokens;
  int local_experts, parts;
  bool sends, receives;
  bool admits_next_kernel;
  bool continues;  // the launch before has announced and counted this call
  int signature[kSignatureFields];
};

inline u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Work is dealt to warps across the blocks first, so that a few tokens still use many SMs.
inline int worker_index() { return warp_index() * gridDim.x + blockIdx.x; }
inline int worker_count() { return kThreads / kLanes * gridDim.x; }

// Rows written by peers must not come through L1 or the non-coherent path.
inline uint4 load_delivered(const void* address) { return __ldcg(static_cast<const uint4*>(address)); }

// One call's view of the ranks' memories.
//
// A signal is a word with the call's tag above a 16-bit value. It is complete in itself, so it needs neither clearing
// nor a fence; only the flags that stand for rows do.
class Link {
 public:
  // Shared memory starts with the ranks' addresses and token counts; `scratch` is what follows.
  Link(const Call& call, u8* shared, bool* failed_in_block)
      : call(call),
        memories(reinterpret_cast<u8**>(shared)),
        rank_tokens(reinterpret_cast<int*>(memories + call.ranks)),
        scratch(rank_tokens + call.ranks),
        state(reinterpret_cast<State*>(call.own_memory)),
        failed(failed_in_block) {
    // The table of addresses never changes, so it may be read while the previous kernel runs.
    for (int rank = threadIdx.x; rank < call.ranks; rank += kThreads) memories[rank] = call.memories[rank];
    if (threadIdx.x == 0) *failed = false;
    __syncthreads();
    wait_for_previous_kernel();
    if (call.admits_next_kernel && !call.receives) allow_next_kernel();
    number = __ldcg(&state->calls[blockIdx.x]) + !call.continues;
    broken = __ldcg(&state->broken);
  }

  u8* at_rank(int rank, i64 offset) const { return memories[rank] + area() + offset; }
  const u8* here(i64 offset) const { return call.own_memory + area() + offset; }
  const u64* signals(i64 offset) const { return reinterpret_cast<const u64*>(here(offset)); }

  // A broken buffer is out of step with its peers, and could overwrite an area that they are reading.
  bool may_send() const { return !broken; }
  bool reaches(int rank) const { return may_send() && memories[rank]; }

  void post(int rank, i64 offset, i64 index, u32 value) const {
    if (!reaches(rank)) return;
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at_rank(rank, offset + 8 * index)), "l"(tag() | value)
                 : "memory");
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
    return spin<kAcquire, kOutlastsFailure>(signal, word, sender, tag(), 16) ? u16(word) : -1;
  }

  // A wide signal has a 24-bit value under a shorter tag, and lies outside the two areas.
  void post_wide(u64* signal, u32 value) const {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(signal), "l"(wide_tag() | value % (1 << kWideBits))
                 : "memory");
  }

  // Like an acquiring `await`. If a value is wanted, it waits on until the signal has that one.
  int await_wide(const u64* signal, int sender, int wanted = -1) const {
    u64 word = peek<true>(signal);
    const bool came = spin<true, false>(signal, word, sender, wide_tag() | max(wanted, 0), wanted < 0 ? kWideBits : 0);
    return came ? int(word % (1 << kWideBits)) : -1;
  }

  // Tells every rank which call this is. `origin` is the number of the dispatch that a combine answers.
  void announce(u16 origin) const {
    if (blockIdx.x != gridDim.x - 1) return;
    for (int i = threadIdx.x; i < call.ranks * kSignatureFields; i += kThreads) {
      const int field = i % kSignatureFields;
      post(i / kSignatureFields, 0, call.rank * kSignatureFields + field, own_field(field, origin));
    }
  }

  // Waits for every rank's announcement, whether or not it sends rows here, and even after a failure. That keeps any
  // rank from getting two calls ahead, to where it would reuse an area that another still reads.
  template <bool kAcquire = false>
  void hear_announcements(u16 origin) const {
    const bool reports = blockIdx.x == 0 && call.signature[kKindField] != kRefusal;
    const i64 start = clock64();
    // From the last thread down, because the first warps are the likeliest to be still sending.
    for (int i = kThreads - 1 - threadIdx.x; i < call.ranks * kSignatureFields; i += kThreads) {
      const int rank = i / kSignatureFields, field = i % kSignatureFields, ours = own_field(field, origin);
      const int theirs = await<kAcquire, true>(signals(0) + i, peek<kAcquire>(signals(0) + i), rank);
      if (theirs >= 0 && field == kTokensField) {
        rank_tokens[rank] = theirs;
        if (reports && call.wait_cycles) call.wait_cycles[rank] += clock64() - start;
      } else if (theirs != ours) {
        *failed = true;
        if (theirs >= 0 && reports) report_difference(rank, origin);
      }
    }
  }

  // Ends the hearing for the whole block, and says whether the call can go on.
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
    if (copy < MAX_BLOCKS) state->calls[copy] = number;
  }

  void break_down() const {
    *failed = true;
    state->broken = 1;
    __threadfence_system();  // the host reads the missing ranks after it has seen the flag
    record_fault(&call.faults->timed_out, 1);
  }

  const Call& call;
  u8** const memories;
  int* const rank_tokens;
  int* const scratch;
  u64 number;

 private:
  u64 tag() const { return (number | 1ull << 47) << 16; }  // the top bit keeps every tag apart from zeroed memory
  static constexpr int kWideBits = 24;
  u64 wide_tag() const { return number << kWideBits | 1ull << 63; }
  i64 area() const { return call.first_area + (number % 2 ? call.area_bytes : 0); }

  // Polls until the word equals `expected` in all but its lowest bits, and says whether it came to.
  template <bool kAcquire, bool kOutlastsFailure>
  bool spin(const u64* signal, u64& word, int sender, u64 expected, int free_bits) const {
    u64 start = 0;
    for (u32 tries = 1; (word ^ expected) >> free_bits; tries++) {
      if (tries % 64 == 0) {
        if (broken || (!kOutlastsFailure && *failed)) return false;
        if (start == 0) start = now_ns();
        if (i64(now_ns() - start) > call.timeout_ns) return give_up_on(sender), false;
      }
      word = peek<kAcquire>(signal);
    }
    return true;
  }

  int own_field(int field, u16 origin) const { return field == kOriginField ? origin : call.signature[field]; }

  // Names the first field that differs, since later ones may differ only because of it.
  void report_difference(int rank, u16 origin) const {
#pragma unroll 1
    for (int field = 0; field < kTokensField; field++) {
      const u64* signal = signals(0) + rank * kSignatureFields + field;
      const int theirs = await<false, true>(signal, peek(signal), rank), ours = own_field(field, origin);
      if (theirs < 0) return;
      if (field == kKindField && theirs == kRefusal) return record_fault(&call.faults->refusing_rank, rank + 1);
      if (theirs != ours) {
        return record_fault(&call.faults->disagreement, u64(rank + 1) << 48 |
                                                            u64(call.signature[kKindField] << 8 | field) << 32 |
                                                            u32(theirs) << 16 | ours);
      }
    }
  }

  void give_up_on(int sender) const {
    record_fault(call.missing_ranks + sender, 1);
    break_down();
  }

  State* const state;
  volatile bool* const failed;
  bool broken;
};

// The lowest of the lanes that hold the same value as this one. It stands for them all.
inline int first_lane_with(int value) { return lowest_lane(__match_any_sync(kAllLanes, value)); }

// What dispatch leaves for combine, in one int32 tensor.
struct Routes {
  int* data;

  // [ranks][capacity][topk]: the row among this rank's experts that a sender's slot went to, or -1.
  int* rows() const { return data; }
  // [capacity][topk]: the expert that each of this rank's own slots chose, or -1.
  int* choices(const Call& call) const { return data + call.ranks * call.capacity * call.topk; }
  // The dispatch's call number.
  int* origin(const Call& call) const { return choices(call) + call.capacity * call.topk; }
};
