// The entry points of calls through slots. A launch sends, receives or does both; a receive hook is the same kernel
// launched again.
#include "exchange/entry.cuh"
#include "exchange/masking.cuh"
#include "exchange/messages.cuh"
#include "exchange/progress.cuh"

namespace exchange {

#if CROSSES
#define FORWARDING_ENTRIES(format, Part)                                                       \
  ENTRY moego_pack_##format(const __grid_constant__ StagingParams p) { pack_tokens<Part>(p); } \
  ENTRY moego_forward_##format(const __grid_constant__ DispatchParams p) { send<Part, true>(p, link_of(p.call)); }

ENTRY moego_pack_partials(const __grid_constant__ StagingParams p) { pack_partials(p, link_of(p.combine.call)); }

#if !PACKED
ENTRY moego_pack_weights(const __grid_constant__ StagingParams p) { pack_weights(p); }
#endif
#else
#define FORWARDING_ENTRIES(format, Part)
#endif

#define FORMAT_ENTRIES(format, Part)                                        \
  ENTRY moego_dispatch_##format(const __grid_constant__ DispatchParams p) { \
    prefetch(p);                                                            \
    dispatch_through_slots<Part>(p, link_of(p.call));                       \
  }                                                                         \
  FORWARDING_ENTRIES(format, Part)

FORMAT_ENTRIES(plain, PlainPart)
FORMAT_ENTRIES(fp8, Fp8Part)

ENTRY moego_combine(const __grid_constant__ CombineParams p) {
  prefetch(p);
  combine_through_slots(p, link_of(p.call));
}

// Also takes the place of a call whose arguments this rank rejected, so that its peers fail too and stay in step. Its
// total is the largest number that a rank has posted as its tokens.
ENTRY moego_barrier(const __grid_constant__ DispatchParams p) {
  const Link link = link_of(p.call);
  if (p.call.sends) {
    __threadfence_system();  // orders this rank's earlier writes ahead of the peers' acquiring waits below
    link.post_signature(p.call.caller());
  }
  link.await_signatures<true>(p.call.caller());
  const bool agreed = link.agree();
  if (!p.host_counts) return;
  const int most = most_posted_tokens(link);
  if (threadIdx.x == 0) p.host_counts->totals[0] = agreed ? most : -1;
  p.host_counts->publish(p.ticket, link.number);
}

#if !PACKED
FORMAT_ENTRIES(nvfp4, Nvfp4Part)

// It has its few SMs to itself, and needs their registers to keep enough bytes in flight.
extern "C" __global__ __launch_bounds__(kThreads,
                                        1) void moego_send_finished(const __grid_constant__ ProgressParams p) {
  send_finished_rows(p, link_of(p.combine.call));
}
#endif

#if MAY_MASK
ENTRY moego_check_liveness(const __grid_constant__ DispatchParams p) { check_liveness(p, link_of(p.call)); }

ENTRY moego_edit_mask(const __grid_constant__ MaskParams p) { edit_mask(p); }
#endif

}  // namespace exchange
