// What a call is given, and what lasts between calls. pkg/ep declares the fields of the exchange's structs.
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
  u32 era() const { return __ldcg(&unmaskings) % kEras + 1; }
};

// In mapped host memory.
struct Faults {
  FIELDS(Faults);
};

// What every call has in common.
struct Call {
  FIELDS(Call);

  State* state() const { return reinterpret_cast<State*>(own_memory); }
  // What a call that has no handle announces in place of its origin: the layer that makes it, or 0.
  u16 caller() const { return signature[kOriginField]; }
  Mask* mask() const { return kMayMask ? mask_if_any : nullptr; }
  bool masks(int peer) const { return mask() && __ldcg(mask()->masked + peer); }
  i64 bay_of(int sender) const { return kMayMask ? sender * bay_bytes : 0; }
};

// What dispatch leaves for combine, in one int32 tensor.
struct Routes {
  FIELDS(Routes);

  // [ranks][capacity][topk]: the row among this rank's experts that a sender's slot went to, or -1.
  int* rows() const { return data; }
  // [capacity][topk]: the expert that each of this rank's own slots chose, or -1.
  int* choices(const Call& call) const { return data + call.ranks * call.capacity * call.topk; }
  // From origin_to_store, or kVoidOrigin if the dispatch failed.
  int* origin(const Call& call) const { return choices(call) + call.capacity * call.topk; }
};
