// What a call is given, and what lasts between calls. pkg/ep declares the fields of the exchange's structs.
#pragma once

#include "common/basics.cuh"

constexpr int kThreads = THREADS;
constexpr int kMaxRanks = MAX_RANKS;
constexpr int kPartChannels = PART_CHANNELS;  // rows travel in parts of this many channels, a warp to a part
constexpr int kSignatureFields = SIGNATURE_FIELDS;
constexpr int kKindField = 0, kDispatchIdField = DISPATCH_ID_FIELD, kTokensField = kSignatureFields - 1;
constexpr int kRefusal = REFUSAL_KIND;
constexpr int kBadExpert = BAD_EXPERT_SIGNAL;
constexpr int kInvalidDispatchId = INVALID_DISPATCH_ID;
constexpr u32 kMaskGenerations = MASK_GENERATIONS;
constexpr bool kMayMask = MAY_MASK;  // low-latency calls are short enough to feel even the tests for a mask
static_assert(kMaxRanks <= kThreads);

using RankTable = u8[kMaxRanks];
using Signature = int[kSignatureFields];

// The start of each rank's memory. Zeroing it resets the buffer.
struct State {
  FIELDS(State);
};

// The ranks that low-latency calls leave out. It lies outside the memory that users zero.
struct Mask {
  FIELDS(Mask);

  // Differs before and after an unmasking, and is never 0.
  u32 mask_generation() const { return __ldcg(&unmaskings) % kMaskGenerations + 1; }
};

// In mapped host memory.
struct Faults {
  FIELDS(Faults);
};

// What every call has in common.
struct Call {
  FIELDS(Call);

  State* state() const { return reinterpret_cast<State*>(own_memory); }
  // What a call that has no handle posts in place of a dispatch id: the layer that makes it, or 0.
  u16 caller() const { return signature[kDispatchIdField]; }
  Mask* mask() const { return kMayMask ? mask_if_any : nullptr; }
  bool masks(int peer) const { return mask() && __ldcg(mask()->masked + peer); }
  i64 sender_region_of(int sender) const { return kMayMask ? sender * sender_region_bytes : 0; }
};

// What dispatch leaves for combine, in one int32 tensor.
struct Routes {
  FIELDS(Routes);

  // [ranks][capacity][topk]: the row among this rank's experts that a sender's top-k slot went to, or -1.
  int* rows() const { return data; }
  // [capacity][topk]: the expert that each of this rank's own top-k slots chose, or -1.
  int* expert_ids(const Call& call) const { return data + call.ranks * call.capacity * call.topk; }
  // From dispatch_id_to_store, or kInvalidDispatchId if the dispatch failed.
  int* dispatch_id(const Call& call) const { return expert_ids(call) + call.capacity * call.topk; }
};
