// When a wait for a peer ends without its signal, and who is told. pkg/ep/internal/protocol/missing.go has the twins
// of the constants.
#pragma once

#include "exchange/call.cuh"

namespace exchange {

// As calls these keep the many waits short, but the rings' kernels have no registers to spare for one.
#if BLOCKS_PER_SM > 1
#define COLD __noinline__
#else
#define COLD inline
#endif

enum WaitStatus { kKeepWaiting, kAbortedElsewhere, kGone, kNoHeader, kLate };

// Notices, which a rank leaves in its peers' states: that it will send them nothing more, or that it is still waiting
// for another rank in some call.
constexpr u32 kLeft = 1;
inline u32 held_up_in(u64 call_number) { return u32(call_number) << 2 | 2; }

// status_of_wait reads host memory, so a wait calls it only after this many polls: every few milliseconds.
constexpr u32 kPollsPerCheck = 4096;

inline u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

template <class Word>
inline Word read_afresh(const Word& word) {
  return *static_cast<const volatile Word*>(&word);
}

inline void notify(const Call& call, int rank, u32 notice) {
  if (rank == call.group_rank || !call.group_memories[rank]) return;
  *static_cast<volatile u32*>(reinterpret_cast<State*>(call.group_memories[rank])->notices + call.group_rank) = notice;
}

// The signal may have come just before its writer went, so the caller polls once more before it gives up.
COLD WaitStatus status_of_wait(const Call& call, int writer, i64 waited_ns, i64 limit_ns) {
  if (waited_ns > limit_ns) return kLate;
  if (read_afresh(call.faults->absences[writer]) || read_afresh(call.state()->notices[writer]) == kLeft) return kGone;
  if (!read_afresh(call.state()->broken)) return kKeepWaiting;
  // Another wait has given up. If that was at its deadline, this one is about to reach its own.
  return waited_ns > limit_ns - limit_ns / 4 ? kLate : kAbortedElsewhere;
}

// A broken buffer is out of step with its peers, and could overwrite an area that they are reading. So it sends nothing
// more, and spares them the wait.
inline void break_buffer(const Call& call) {
  if (atomicExch(&call.state()->broken, 1) == 0) {
#pragma unroll 1
    for (int rank = 0; rank < call.group_size; rank++) notify(call, rank, kLeft);
  }
  __threadfence_system();  // the host reads the statuses after it has seen the flag
  record_fault(&call.faults->timed_out, 1);
}

COLD void give_up_on(const Call& call, int sender, WaitStatus wait_status) {
  if (wait_status != kAbortedElsewhere) record_fault(call.faults->wait_statuses + call.writers[sender], wait_status);
  break_buffer(call);
}

}  // namespace exchange
