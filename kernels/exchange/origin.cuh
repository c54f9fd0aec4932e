// A handle's origin says which dispatch it comes from, so that ranks which pass different handles fail their call.
// pkg/ep/origin.go has the twins of these functions.
//
//   bits 0 to 15    the dispatch's call number, which is all that ranks compare; kVoidOrigin if the dispatch failed
//   bits 16 to 24   the mask's era if the dispatch left a rank out, or else 0
//   bits 25 to 31   the buffer's generation, since a reset numbers the calls afresh
#pragma once

#include "exchange/call.cuh"

constexpr int kEraShift = 16, kGenerationShift = GENERATION_SHIFT;

inline u64 next_generation(const Call& call) {
  return *static_cast<const volatile u64*>(&call.faults->last_generation) + 1;
}

// For one thread of a dispatch.
inline int origin_to_store(const Call& call, u64 number) {
  u64 generation = __ldcg(&call.state()->generation);
  if (generation == 0) {
    generation = next_generation(call);
    call.state()->generation = generation;
    record_fault(&call.faults->last_generation, generation);
  }
  bool leaves_out_a_rank = false;
  for (int rank = 0; call.mask() && rank < call.ranks; rank++) leaves_out_a_rank |= call.masks(rank);
  const u32 era = leaves_out_a_rank ? call.mask()->era() : 0;
  return u32(generation) << kGenerationShift | era << kEraShift | number % kVoidOrigin;
}

// A handle from before a reset could pass for a peer's newer one. And a rank that a dispatch left out has no rows to
// return, so that handle is of no use once ranks have been unmasked. Elastic calls need neither check: they have no
// mask, and an ElasticBuffer has no reset.
inline u16 origin_to_announce(const Call& call, u32 stored) {
  u64 generation = __ldcg(&call.state()->generation);
  if (generation == 0) generation = next_generation(call);
  if ((stored ^ u32(generation) << kGenerationShift) >> kGenerationShift) return kVoidOrigin;
  const u32 era = stored >> kEraShift & kEras;
  return call.mask() && era && era != call.mask()->era() ? kVoidOrigin : stored;
}
