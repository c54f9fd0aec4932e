// A handle's dispatch id says which dispatch it comes from, so that ranks which pass different handles fail the call.
// pkg/ep/internal/cpu/dispatch_id.go has the twins of these functions.
//
//   bits 0 to 15    the dispatch's call number, or kInvalidDispatchId if it failed. Ranks compare only these
//   bits 16 to 24   the mask generation if the dispatch left a rank out, or else 0
//   bits 25 to 31   the buffer's generation, since a reset numbers the calls afresh
#pragma once

#include "exchange/call.cuh"

namespace exchange {

constexpr int kMaskGenerationShift = 16, kGenerationShift = GENERATION_SHIFT;

inline u64 next_generation(const Call& call) {
  return *static_cast<const volatile u64*>(&call.faults->last_generation) + 1;
}

// For one thread of a dispatch.
inline int dispatch_id_to_store(const Call& call, u64 number) {
  u64 generation = __ldcg(&call.state()->generation);
  if (generation == 0) {
    generation = next_generation(call);
    call.state()->generation = generation;
    record_fault(&call.faults->last_generation, generation);
  }
  bool leaves_out_a_rank = false;
  for (int rank = 0; call.mask() && rank < call.ranks; rank++) leaves_out_a_rank |= call.masks(rank);
  const u32 mask_generation = leaves_out_a_rank ? call.mask()->mask_generation() : 0;
  return u32(generation) << kGenerationShift | mask_generation << kMaskGenerationShift | number % kInvalidDispatchId;
}

// A handle from before a reset could pass for a peer's newer one. And a rank that a dispatch left out has no rows to
// return, so that handle is of no use once ranks have been unmasked.
inline u16 dispatch_id_to_post(const Call& call, u32 stored) {
  u64 generation = __ldcg(&call.state()->generation);
  if (generation == 0) generation = next_generation(call);
  if ((stored ^ u32(generation) << kGenerationShift) >> kGenerationShift) return kInvalidDispatchId;
  const u32 mask_generation = stored >> kMaskGenerationShift & kMaskGenerations;
  return call.mask() && mask_generation && mask_generation != call.mask()->mask_generation() ? kInvalidDispatchId
                                                                                             : stored;
}

}  // namespace exchange
