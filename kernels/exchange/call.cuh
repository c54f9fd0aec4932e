// What a call is given, and what lasts between calls. pkg/ep holds the Go twins of these structs.
#pragma once

#include "common/basics.cuh"

constexpr int kThreads = THREADS;
constexpr int kMaxRanks = MAX_RANKS;
constexpr int kPartChannels = PART_CHANNELS;  // rows travel in parts of this many channels, a warp to a part
constexpr int kSignatureFields = SIGNATURE_FIELDS;
constexpr int kKindField = 0, kOriginField = ORIGIN_FIELD, kTokensField = kSignatureFields - 1;
constexpr int kRefusal = REFUSAL_KIND;
constexpr int kBadExpert = BAD_EXPERT_SIGNAL;
constexpr int kVoidOrigin = VOID_ORIGIN;
constexpr u32 kEras = ERAS;
constexpr bool kMayMask = MAY_MASK;  // low-latency calls are short enough to feel even the tests for a mask
static_assert(kMaxRanks <= kThreads);

// The start of each rank's memory. Zeroing it resets the buffer.
struct State {
  u64 broken;              // set by a wait that gave up
  u64 calls[MAX_BLOCKS];   // completed calls. Each block has its own copy, so counting needs no sync across the grid
  u64 rings_are_current;   // 0 in a new or zeroed buffer, whose rings may have marks from calls that it has forgotten
  u64 generation;          // which reset this is, counted from 1; 0 until the first dispatch after it
  u32 notices[kMaxRanks];  // the only part that peers write: see deadline.cuh
};

// The ranks that low-latency calls leave out. It lies outside the memory that users zero.
struct Mask {
  u32 masked[kMaxRanks];
  u32 unmaskings;

  // Differs before and after an unmasking, and is never 0.
  u32 era() const { return __ldcg(&unmaskings) % kEras + 1; }
};

// In mapped host memory.
struct Faults {
  u64 timed_out;
  u64 refusing_rank;    // plus one
  u64 disagreement;     // 16 bits each: rank + 1, our kind << 8 | field, its value, our value
  u64 bad_expert;       // the id itself, never 0
  u64 bad_expert_rank;  // plus one
  u64 overflow;         // rows received << 32 | rows that there was room for
  u64 rerouted_token;   // plus one
  u64 void_handle;
  u64 unfinished;           // local expert + 1 << 32 | the signal that a combine gave up on
  u64 crowding;             // like overflow, for the rows of an elastic dispatch
  u64 last_generation;      // no fault, but here it outlasts a reset
  u64 verdicts[kMaxRanks];  // on the ranks that waits gave up on
  u64 absences[kMaxRanks];  // written by the host: the rank's process or buffer has gone
};

// What every call has in common. Offsets are in bytes from the start of an area.
struct Call {
  u8* const* memories;  // of the call's ranks; null for those that this one cannot map
  u8* own_memory;
  Faults* faults;
  i64* wait_cycles;
  Mask* mask_if_any;  // null unless the call may leave ranks out

  // The call's ranks may be a part of the group, or be relayed. Whoever is waited for is known by its rank in the
  // group.
  u8* const* group_memories;
  const u64* writers;  // the rank that writes each sender's signals here
  int group_rank, group_size;
  i64 timeout_ns;

  i64 first_area, area_bytes;
  i64 bay_bytes;  // between senders, where each has areas of its own; otherwise 0
  i64 counts_at, experts_at, positions_at, flags_at, rows_at, row_bytes;
  int rank, ranks;
  int capacity, hidden, experts, topk, tokens;
  int local_experts, parts;
  bool sends, receives;
  bool admits_next_kernel;
  bool continues;  // the launch before has announced and counted this call
  int signature[kSignatureFields];

  State* state() const { return reinterpret_cast<State*>(own_memory); }
  // What a call that has no handle announces in place of its origin: the layer that makes it, or 0.
  u16 caller() const { return signature[kOriginField]; }
  Mask* mask() const { return kMayMask ? mask_if_any : nullptr; }
  bool masks(int peer) const { return mask() && __ldcg(mask()->masked + peer); }
  i64 bay_of(int sender) const { return kMayMask ? sender * bay_bytes : 0; }
};

// What dispatch leaves for combine, in one int32 tensor.
struct Routes {
  int* data;

  // [ranks][capacity][topk]: the row among this rank's experts that a sender's slot went to, or -1.
  int* rows() const { return data; }
  // [capacity][topk]: the expert that each of this rank's own slots chose, or -1.
  int* choices(const Call& call) const { return data + call.ranks * call.capacity * call.topk; }
  // From origin_to_store, or kVoidOrigin if the dispatch failed.
  int* origin(const Call& call) const { return choices(call) + call.capacity * call.topk; }
};
