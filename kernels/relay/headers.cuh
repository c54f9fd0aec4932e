// Across islands a call begins with a header from every rank to every rank, which takes the place of its announcement.
// One block does each job. pkg/ep/headers.go has the twins of these constants, and docs/hosts.md describes the
// protocol.
#pragma once

#include "exchange/rings.cuh"

// A header is the call's signature, and then these.
constexpr int kStampWord = kSignatureFields, kRowsWord = kStampWord + 1, kStackWord = kRowsWord + 1;
constexpr int kExpertsWord = kStackWord + 1;
enum Stamp { kAbsent, kLooks, kCommits };

// In mapped host memory, where a thread of the host gives transfers their deadline.
struct Watch {
  u64 pulse;    // differs for each transfer, and is 0 between them
  u64 severed;  // set by the host before it aborts the transfers
  u64 torn;     // ranks have queued transfers that do not match
  u64 ticket;   // of the launch that wrote the headers below
  int headers[1];
};

struct HeaderParams {
  Call call;
  RingLayout rings;  // all zeros in low-latency mode
  Routing routing;
  int* headers;  // [outgoing, incoming][ranks][words]
  Watch* watch;
  const int* origin;         // of a combine or a handle
  const int* sent;           // tokens for each rank, and then for each island
  const int* expert_counts;  // when routing
  u64 ticket, salt;
  int words;
  int relay;  // this rank, as Routing::relays knows it
  bool commits;
  u8 island_of[kMaxRanks];
};
static_assert(sizeof(HeaderParams) == HEADER_PARAMS_BYTES);

inline bool is_severed(const HeaderParams& p) { return *static_cast<volatile u64*>(&p.watch->severed); }

inline void set_pulse(const HeaderParams& p, bool transfers_next) {
  if (threadIdx.x == 0) record_fault(&p.watch->pulse, transfers_next ? now_ns() | 1 : 0);
}

inline int header_word(const HeaderParams& p, const Link& link, int rank, int word) {
  const Call& call = p.call;
  if (word == kOriginField) return p.origin ? u16(*p.origin) : 0;
  if (word < kSignatureFields) return call.signature[word];
  // A header vouches for the rows that this rank has written to its neighbours, and a broken rank has written none.
  if (word == kStampWord) return !link.may_send() ? kAbsent : p.commits ? kCommits : kLooks;
  if (word == kRowsWord) return p.sent ? p.sent[rank] : 0;
  if (word == kStackWord) return p.sent ? p.sent[call.ranks + p.island_of[rank]] : 0;
  const int expert = word - kExpertsWord;
  return p.expert_counts && expert < call.local_experts ? p.expert_counts[rank * call.local_experts + expert] : 0;
}

inline void write_headers(const HeaderParams& p, const Link& link) {
  if (p.rings.depth) clear_outdated_rings(p.call, p.rings);
  const int total = p.call.ranks * p.words;
  for (int i = threadIdx.x; i < total; i += kThreads) {
    p.headers[i] = header_word(p, link, i / p.words, i % p.words);
    p.headers[total + i] = kAbsent;
  }
  set_pulse(p, true);
}

// Whether two ranks have committed to transfers of different sizes.
inline bool is_torn(const HeaderParams& p, const int* incoming) {
  __shared__ int first;
  const int* header = incoming + threadIdx.x * p.words;
  static_assert(kMaxRanks <= kThreads);
  const bool committed = threadIdx.x < p.call.ranks && header[kStampWord] == kCommits;
  if (threadIdx.x == 0) first = kMaxRanks;
  __syncthreads();
  if (committed) atomicMin(&first, threadIdx.x);
  __syncthreads();
  bool differs = false;
  for (int field = 0; committed && field < kOriginField; field++) {
    differs |= header[field] != incoming[first * p.words + field];
  }
  return __syncthreads_or(differs);
}

// Announces the call to this island's ranks, for each rank that this one relays.
inline void announce_guests(const HeaderParams& p, const Link& link, const int* incoming) {
  const Call& call = p.call;
  for (int i = threadIdx.x; i < call.ranks * kSignatureFields; i += kThreads) {
    const int guest = i / kSignatureFields;
    if (p.routing.relays[guest] != p.relay) continue;
    for (int rank = 0; rank < call.ranks; rank++)
      link.post(rank, 0, i, incoming[guest * p.words + i % kSignatureFields]);
  }
}

inline void write_routing(const HeaderParams& p, const Link& link, const int* incoming) {
  const int ranks = p.call.ranks, source = threadIdx.x;
  if (source >= ranks) return;
  int rows = 0;
  for (int earlier = 0; earlier <= source; earlier++) rows += incoming[earlier * p.words + kRowsWord];
  for (int column = 0; column < ranks; column++) p.routing.ends[source * ranks + column] = rows;
  p.routing.origin[source] = u16(link.number + p.salt);
}

// Counts the call, unless a launch that receives will follow.
inline void read_headers(const HeaderParams& p, const Link& link) {
  const Call& call = p.call;
  const int* incoming = p.headers + call.ranks * p.words;
  if (link.may_send()) {
    const bool absent = threadIdx.x < call.ranks && incoming[threadIdx.x * p.words + kStampWord] == kAbsent;
    if (absent) record_fault(call.missing_ranks + threadIdx.x, 1);
    const bool lost = __syncthreads_or(absent || (threadIdx.x == 0 && is_severed(p)));
    const bool torn = !lost && is_torn(p, incoming);
    for (int i = threadIdx.x; (torn || !p.commits) && i < 2 * call.ranks * p.words; i += kThreads) {
      p.watch->headers[i] = p.headers[i];
    }
    if (!lost && !torn) announce_guests(p, link, incoming);
    if (p.expert_counts) write_routing(p, link, incoming);
    __syncthreads();
    if (!call.receives) link.count_call();
    if (threadIdx.x == 0 && torn) __threadfence_system(), record_fault(&p.watch->torn, 1);
    if (threadIdx.x == 0 && (lost || torn)) link.break_down();
  }
  if (threadIdx.x == 0 && !p.commits) {
    __threadfence_system();  // the host reads the headers and the faults after it has seen the ticket
    record_fault(&p.watch->ticket, p.ticket);
  }
  set_pulse(p, p.commits);
}

// Comes before a transfer of rows that the call had not committed to, and after every one. An aborted transfer leaves
// garbage, which a broken buffer never reads.
inline void watch_transfer(const HeaderParams& p, const Link& link) {
  if (threadIdx.x == 0 && is_severed(p)) link.break_down();
  set_pulse(p, p.call.sends);
}
