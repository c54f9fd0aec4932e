// Across islands a call begins with a header from every rank to every rank, which carries its signature. One block does
// each job. pkg/ep/internal/protocol/headers.go has the twins of these constants, and docs/internals/hosts.md
// describes the protocol.
#pragma once

#include "exchange/route.cuh"

namespace exchange {

// A header is the call's signature, and then these.
constexpr int kStampWord = kSignatureFields, kRowsWord = kStampWord + 1, kIslandRowsWord = kRowsWord + 1;
constexpr int kExpertsWord = kIslandRowsWord + 1;
enum Stamp {
  kAbsent,
  kChecked,
  kOptimistic,
  kExcludes = 4,
  kFitsTokens = 8
};  // the last two are added to one of the others

// In mapped host memory, where a thread of the host gives transfers their deadline.
STRUCT(Watch);

STRUCT(HeaderParams);

inline bool is_aborted(const HeaderParams& p) { return read_afresh(p.watch->aborted); }

// Whether what has come from this thread's rank may be garbage.
inline bool is_dropped(const HeaderParams& p) {
  return p.communicators > 1 && threadIdx.x < p.communicators && read_afresh(p.watch->dropped[threadIdx.x]);
}

// A job "sends" if a transfer follows it. The second bit says that ranks may end that far apart.
inline void set_transfer_id(const HeaderParams& p, bool uneven = false) {
  const u64 transfer_id = p.call.sends ? now_ns() << 2 | uneven << 1 | 1 : 0;
  if (threadIdx.x < p.communicators) record_fault(p.watch->transfer_ids + threadIdx.x, transfer_id);
}

// For one whole block. Masks this thread's rank if it is missing and the call can, and says whether the call is lost.
inline bool leave_out(const HeaderParams& p, bool missing) {
  if (missing && p.call.mask()) p.call.mask()->masked[threadIdx.x] = 1;
  if (missing && !p.call.mask()) record_fault(p.call.faults->wait_statuses + threadIdx.x, kNoHeader);
  return __syncthreads_or((missing && !p.call.mask()) || (threadIdx.x == 0 && is_aborted(p)));
}

// An aborted transfer may deliver the headers of an earlier call, so a stamp has the call's number too. With a
// communicator for each peer, an aborted one is never read again, and masked ranks may have counted other calls. Then
// only local peers compare numbers, since those are the tags of what they write to each other.
inline int stamp_number(const HeaderParams& p, const Link& link, int rank) {
  return p.communicators > 1 && !p.call.is_local_peer(rank) ? 0 : u16(link.number);
}

inline int stamp_for(const HeaderParams& p, const Link& link, int rank) {
  const int flags = kExcludes * p.call.masks(rank) | kFitsTokens * p.fits_tokens;
  return stamp_number(p, link, rank) << 8 | (p.optimistic ? kOptimistic : kChecked) | flags;
}

inline int header_word(const HeaderParams& p, const Link& link, int rank, int word) {
  const Call& call = p.call;
  if (word == kDispatchIdField) return p.repeats ? dispatch_id_to_post(call, p.handle) : call.caller();
  if (word < kSignatureFields) return call.signature[word];
  // A header promises that this rank has written its rows to its local peers, and a broken rank has written none.
  if (word == kStampWord) return link.may_send() ? stamp_for(p, link, rank) : kAbsent;
  if (word == kRowsWord) return p.handle.sent ? p.handle.sent[rank] : 0;
  if (word == kIslandRowsWord) return p.handle.sent ? p.handle.sent[call.ranks + call.islands->island_of[rank]] : 0;
  const int expert = word - kExpertsWord;
  return p.expert_counts && expert < call.local_experts ? expert_count(p, rank, expert) : 0;
}

inline void write_headers(const HeaderParams& p, const Link& link) {
  if (p.rings.depth) clear_outdated_rings(p.call, p.rings);
  const bool has_bad_expert = p.expert_counts && finds_bad_expert(p.call, p.tokens.topk_idx);  // as in `handshake`
  const int total = p.call.ranks * p.words;
  for (int i = threadIdx.x; i < total; i += kThreads) {
    p.headers[i] = header_word(p, link, i / p.words, i % p.words) | (has_bad_expert && i % p.words == kTokensField);
    p.headers[total + i] = kAbsent;
  }
  set_transfer_id(p);
}

// Whether two ranks have optimistically queued transfers of different sizes.
inline bool sizes_differ(const HeaderParams& p, const int* incoming) {
  __shared__ int first;
  const int* header = incoming + threadIdx.x * p.words;
  const bool queued = threadIdx.x < p.call.ranks && (header[kStampWord] & kOptimistic);
  if (threadIdx.x == 0) first = kMaxRanks;
  __syncthreads();
  if (queued) atomicMin(&first, threadIdx.x);
  __syncthreads();
  bool differs = false;
  for (int field = 0; queued && field < kDispatchIdField; field++) {
    differs |= header[field] != incoming[first * p.words + field];
  }
  return __syncthreads_or(differs);
}

// Posts the signature of each rank that this one forwards for to this island's ranks. With a direct map it posts them
// all to itself instead, since a local peer may have died since it sent its header.
inline void post_forwarded_signatures(const HeaderParams& p, const Link& link, const int* incoming) {
  const Call& call = p.call;
  for (int i = threadIdx.x; i < call.ranks * kSignatureFields; i += kThreads) {
    const int sender = i / kSignatureFields, field = i % kSignatureFields, value = incoming[sender * p.words + field];
    if (call.islands->is_direct) {
      link.post(const_cast<u64*>(link.signature_of(sender)) + field, value);
    } else if (call.writers[sender] == call.rank) {
      for (int rank = 0; rank < call.ranks; rank++) link.post(rank, 0, i, value);
    }
  }
}

inline void write_routing(const HeaderParams& p, const Link& link, const int* incoming) {
  const int ranks = p.call.ranks, source = threadIdx.x;
  if (source >= ranks) return;
  int rows = 0;
  for (int earlier = 0; earlier <= source; earlier++) rows += incoming[earlier * p.words + kRowsWord];
  for (int column = 0; column < ranks; column++) p.handle.source_ends[source * ranks + column] = rows;
  if (source == 0) store_dispatch_id(p.call, p.handle, dispatch_id_to_store(p.call, link.number + p.nonce));
}

// Counts the call, unless a launch that receives will follow.
inline void read_headers(const HeaderParams& p, const Link& link) {
  const Call& call = p.call;
  int* const incoming = p.headers + call.ranks * p.words;
  if (link.may_send()) {
    int* const stamp = threadIdx.x < call.ranks ? incoming + threadIdx.x * p.words + kStampWord : nullptr;
    if (is_dropped(p) || (stamp && *stamp >> 8 != stamp_number(p, link, threadIdx.x))) *stamp = kAbsent;
    const bool lost = leave_out(p, stamp && (*stamp == kAbsent || (call.mask() && *stamp & kExcludes)));
    const bool mismatched = !lost && sizes_differ(p, incoming);
    for (int i = threadIdx.x; (mismatched || !p.optimistic) && i < 2 * call.ranks * p.words; i += kThreads) {
      p.watch->headers[i] = p.headers[i];
    }
    if (!lost && !mismatched) post_forwarded_signatures(p, link, incoming);
    if (p.expert_counts) write_routing(p, link, incoming);
    __syncthreads();
    if (!call.receives) link.count_call();
    if (threadIdx.x == 0 && mismatched) __threadfence_system(), record_fault(&p.watch->mismatched, 1);
    if (threadIdx.x == 0 && (lost || mismatched)) link.break_down();
  }
  if (threadIdx.x == 0 && !p.optimistic) {
    record_fault(&p.watch->call_number, link.number);
    __threadfence_system();  // the host reads the headers and the faults after it has seen the ticket
    record_fault(&p.watch->ticket, p.ticket);
  }
  set_transfer_id(p);
}

// Comes before a checked transfer of rows, and after every transfer of rows. An aborted transfer leaves garbage, which
// is never read once the buffer is broken or its sender masked.
inline void watch_transfer(const HeaderParams& p, const Link& link) {
  if (leave_out(p, is_dropped(p)) && threadIdx.x == 0) link.break_down();
  set_transfer_id(p, p.rings.depth > 0);
}

}  // namespace exchange
