// Carrying on without some ranks. All the blocks that receive must leave out the same ones, and a rank may stop halfway
// through its rows. So with a mask a call is three launches. The first sends. The second, of one block, posts the
// signature, which then also means that the rows are complete, and masks each rank whose own does not come. The third
// receives what is known to be there.
#pragma once

#include "exchange/handle.cuh"

namespace exchange {

inline bool has_posted_signature(const Link& link, int rank) {
  bool whole = true;
#pragma unroll
  for (int field = 0; field < kSignatureFields; field++) {
    whole &= link.is_current(Link::peek(link.signature_of(rank) + field));
  }
  return whole;
}

inline bool arrives_in_time(const Link& link, int rank) {
  const Call& call = link.call;
  const u64 start = now_ns();
  bool has_warned = false;
  for (u32 polls = 1; !has_posted_signature(link, rank); polls++) {
    if (polls % kPollsPerCheck) continue;
    // A peer that is waiting out another's timeout will be that late itself, and must not be masked for it.
    const i64 waited = now_ns() - start;
    if (!has_warned && waited > call.timeout_ns / 2) {
      has_warned = true;
      for (int peer = 0; peer < call.ranks; peer++) {
        if (peer != rank && !call.masks(peer)) notify(call, peer, held_up_in(link.number));
      }
    }
    const bool extended = read_afresh(call.state()->notices[rank]) == held_up_in(link.number - 1);
    if (status_of_wait(call, rank, waited, call.timeout_ns << extended) != kKeepWaiting)
      return has_posted_signature(link, rank);
  }
  return true;
}

inline void check_liveness(const DispatchParams& p, const Link& link) {
  const Call& call = p.call;
  if (call.sends) {
    __threadfence_system();  // orders the rows of the launch before ahead of the signature
    link.post_signature(p.repeats ? dispatch_id_to_post(call, p.handle) : 0);
  }
  const int rank = threadIdx.x;
  const bool awaited = call.receives && link.may_send() && rank < call.ranks && rank != call.rank && !call.masks(rank);
  const i64 start = clock64();
  const bool silent = awaited && !arrives_in_time(link, rank);
  if (awaited && call.wait_cycles) call.wait_cycles[rank] += clock64() - start;
  __syncthreads();  // so that no warning overwrites the notice
  if (silent) call.mask()->masked[rank] = 1, notify(call, rank, kLeft);
}

STRUCT(MaskParams);

inline void edit_mask(const MaskParams& p) {
  const int rank = p.first + threadIdx.x;
  if (rank >= p.end) return;
  if (p.status) {
    p.status[rank] = p.mask->masked[rank];
    return;
  }
  if (p.mask->masked[rank] && !p.masks) atomicAdd(&p.mask->unmaskings, 1);
  if (!p.masks) p.state->notices[rank] = 0;
  p.mask->masked[rank] = p.masks;
}

}  // namespace exchange
