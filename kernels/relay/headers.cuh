// Across islands a call begins with a header from every rank to every rank, which takes the place of its announcement.
// One block does each job. pkg/ep/headers.go has the twins of these constants, and docs/hosts.md describes the
// protocol.
#pragma once

#include "exchange/route.cuh"

// A header is the call's signature, and then these.
constexpr int kStampWord = kSignatureFields, kRowsWord = kStampWord + 1, kStackWord = kRowsWord + 1;
constexpr int kExpertsWord = kStackWord + 1;
enum Stamp { kAbsent, kLooks, kCommits, kExcludes = 4 };  // the last is added to one of the others

// In mapped host memory, where a thread of the host gives transfers their deadline.
struct Watch {
  FIELDS(Watch);
};

struct HeaderParams {
  FIELDS(HeaderParams);
};

inline bool is_severed(const HeaderParams& p) { return read_afresh(p.watch->severed); }

// Whether what has come from this thread's rank may be garbage.
inline bool is_dropped(const HeaderParams& p) {
  return p.lines > 1 && threadIdx.x < p.lines && read_afresh(p.watch->dropped[threadIdx.x]);
}

// The second bit says that ranks may end the transfer far apart.
inline void set_pulse(const HeaderParams& p, bool transfers_next, bool uneven = false) {
  const u64 pulse = transfers_next ? now_ns() << 2 | uneven << 1 | 1 : 0;
  if (threadIdx.x < p.lines) record_fault(p.watch->pulses + threadIdx.x, pulse);
}

// For one whole block. Masks this thread's rank if it is missing and the call can, and says whether the call is lost.
inline bool leave_out(const HeaderParams& p, bool missing) {
  if (missing && p.call.mask()) p.call.mask()->masked[threadIdx.x] = 1;
  if (missing && !p.call.mask()) record_fault(p.call.faults->verdicts + threadIdx.x, kUnheard);
  return __syncthreads_or((missing && !p.call.mask()) || (threadIdx.x == 0 && is_severed(p)));
}

// An aborted transfer may deliver the headers of an earlier call, so a stamp has the call's number too. Lines to single
// peers need none, and their ranks may have counted differently.
inline int stamp_number(const HeaderParams& p, const Link& link) { return p.lines > 1 ? 0 : u16(link.number); }

inline int stamp_for(const HeaderParams& p, const Link& link, int rank) {
  return stamp_number(p, link) << 8 | (p.commits ? kCommits : kLooks) | kExcludes * p.call.masks(rank);
}

inline int header_word(const HeaderParams& p, const Link& link, int rank, int word) {
  const Call& call = p.call;
  if (word == kOriginField) return p.origin ? origin_to_announce(call, *p.origin) : call.caller();
  if (word < kSignatureFields) return call.signature[word];
  // A header vouches for the rows that this rank has written to its neighbours, and a broken rank has written none.
  if (word == kStampWord) return link.may_send() ? stamp_for(p, link, rank) : kAbsent;
  if (word == kRowsWord) return p.sent ? p.sent[rank] : 0;
  if (word == kStackWord) return p.sent ? p.sent[call.ranks + p.island_of[rank]] : 0;
  const int expert = word - kExpertsWord;
  return p.expert_counts && expert < call.local_experts ? p.expert_counts[rank * call.local_experts + expert] : 0;
}

inline void write_headers(const HeaderParams& p, const Link& link) {
  if (p.rings.depth) clear_outdated_rings(p.call, p.rings);
  const bool has_bad_expert = p.topk_idx && finds_bad_expert(p.call, p.topk_idx);  // told as `greet` tells it
  const int total = p.call.ranks * p.words;
  for (int i = threadIdx.x; i < total; i += kThreads) {
    p.headers[i] = header_word(p, link, i / p.words, i % p.words) | (has_bad_expert && i % p.words == kTokensField);
    p.headers[total + i] = kAbsent;
  }
  set_pulse(p, true);
}

// Whether two ranks have committed to transfers of different sizes.
inline bool is_torn(const HeaderParams& p, const int* incoming) {
  __shared__ int first;
  const int* header = incoming + threadIdx.x * p.words;
  const bool committed = threadIdx.x < p.call.ranks && (header[kStampWord] & kCommits);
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
  if (source == 0) store_origin(p.routing, origin_to_store(p.call, link.number + p.salt));
}

// Counts the call, unless a launch that receives will follow.
inline void read_headers(const HeaderParams& p, const Link& link) {
  const Call& call = p.call;
  int* const incoming = p.headers + call.ranks * p.words;
  if (link.may_send()) {
    int* const stamp = threadIdx.x < call.ranks ? incoming + threadIdx.x * p.words + kStampWord : nullptr;
    if (is_dropped(p) || (stamp && *stamp >> 8 != stamp_number(p, link))) *stamp = kAbsent;
    const bool lost = leave_out(p, stamp && (*stamp == kAbsent || (call.mask() && *stamp & kExcludes)));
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
// garbage, which is never read once the buffer is broken or its sender masked.
inline void watch_transfer(const HeaderParams& p, const Link& link) {
  if (leave_out(p, is_dropped(p)) && threadIdx.x == 0) link.break_down();
  set_pulse(p, p.call.sends, p.rings.depth != 0);
}
