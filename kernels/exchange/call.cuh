// What a call is given, and what lasts between calls. pkg/ep/internal/gpu declares the fields of the structs.
#pragma once

#include "common/basics.cuh"

namespace exchange {

constexpr int kThreads = THREADS, kWarps = kThreads / kLanes;
constexpr int kMaxRanks = MAX_RANKS, kMaxExperts = MAX_EXPERTS;
constexpr int kPartChannels = PART_CHANNELS;  // rows travel in parts of this many channels, a warp to a part
constexpr int kSignatureFields = SIGNATURE_FIELDS;
constexpr int kKindField = 0, kDispatchIdField = DISPATCH_ID_FIELD, kTokensField = kSignatureFields - 1;
constexpr int kRefusal = REFUSAL_KIND;
constexpr int kInvalidDispatchId = INVALID_DISPATCH_ID;
constexpr u32 kMaskGenerations = MASK_GENERATIONS;
static_assert(kMaxRanks <= kThreads);

// These choices are compiled in, because a call of a few tokens is short enough to feel even the tests for them.
constexpr bool kPacked = PACKED;  // ByToken or PackedByExpert through slots; not so for normal mode's rows
constexpr bool kMayMask = MAY_MASK;
constexpr bool kCrosses = CROSSES;  // between islands

using RankTable = u8[kMaxRanks];
using Signature = int[kSignatureFields];

// The start of each rank's memory. Zeroing it resets the buffer.
STRUCT(State);

// The ranks that calls leave out. It lies outside the memory that users zero.
struct Mask {
  FIELDS(Mask);

  // Differs before and after an unmasking, and is never 0.
  u32 mask_generation() const { return __ldcg(&unmaskings) % kMaskGenerations + 1; }
};

// In mapped host memory.
STRUCT(Faults);

// This rank's map of the group, which never changes.
struct Trace;
STRUCT(Islands);

// Divides by multiplying, which is exact for any u32. A division takes over 100 cycles, and a short call makes a dozen
// in a row.
struct Divisor {
  FIELDS(Divisor);

  friend u32 operator/(u32 n, const Divisor& d) { return (u64(n) * d.high + __umulhi(n, d.low)) >> 31; }
  friend u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }
};

// What every call has in common.
struct Call {
  FIELDS(Call);

  State* state() const { return reinterpret_cast<State*>(own_memory); }
  // What a call that has no handle posts in place of a dispatch id: the layer that makes it, or 0.
  u16 caller() const { return signature[kDispatchIdField]; }
  Mask* mask() const { return kMayMask ? mask_if_any : nullptr; }
  bool masks(int peer) const { return mask() && __ldcg(mask()->masked + peer); }
  i64 sender_region_of(int sender) const {
    if (!kMayMask || (kCrosses && sender_region_bytes == 0)) return 0;
    return (kCrosses ? islands->forwarder_of[sender] : sender) * sender_region_bytes;
  }
  bool is_local_peer(int peer) const { return islands->island_of[peer] == islands->island_of[group_rank]; }

  // Both are -1 unless the id names an expert.
  int expert_of(i64 expert_id) const { return u64(expert_id) < u64(experts) ? int(expert_id) : -1; }
  int rank_of(i64 expert_id) const { return expert_of(expert_id) < 0 ? -1 : int(u32(expert_id) / by_local_experts); }

  bool is_bad_expert(i64 expert_id) const { return expert_of(expert_id) != expert_id; }
};

// The expert id in this lane's top-k slot of a token, as the caller wrote it.
inline i64 read_expert_id(const Call& call, const i64* topk_idx, i64 token) {
  return lane_index() < call.topk ? topk_idx[token * call.topk + lane_index()] : -1;
}

// Work goes to the first warp of every block before any second warp, so that a few tokens still use many SMs.
inline int worker_index() { return warp_index() * gridDim.x + blockIdx.x; }
inline int worker_count() { return kWarps * gridDim.x; }

inline i64 thread_index() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
inline int thread_count() { return gridDim.x * kThreads; }

// The lowest of the lanes that hold the same value as this one. It stands for them all.
inline int first_lane_with(int value) { return lowest_lane(__match_any_sync(kAllLanes, value)); }
inline int last_lane_with(int value) { return 31 - __clz(__match_any_sync(kAllLanes, value)); }

}  // namespace exchange
