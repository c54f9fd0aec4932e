// The low-latency entry points. All sizes are run-time values, so a buffer compiles this once, when it is built.
// A launch sends, receives or does both; a receive hook is the same kernel launched again.
#include "exchange/combine.cuh"
#include "exchange/dispatch.cuh"
#include "exchange/progress.cuh"
#if MAY_MASK
#include "exchange/masking.cuh"
#endif

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

ENTRY moego_dispatch_bf16(const __grid_constant__ DispatchParams p) {
  dispatch<Bf16Part>(p, Link(p.call, shared, &failed));
}

ENTRY moego_dispatch_fp8(const __grid_constant__ DispatchParams p) {
  dispatch<Fp8Part>(p, Link(p.call, shared, &failed));
}

ENTRY moego_dispatch_nvfp4(const __grid_constant__ DispatchParams p) {
  dispatch<Nvfp4Part>(p, Link(p.call, shared, &failed));
}

ENTRY moego_combine(const __grid_constant__ CombineParams p) { combine(p, Link(p.call, shared, &failed)); }

// It has its few SMs to itself, and needs their registers to keep enough bytes in flight.
extern "C" __global__ __launch_bounds__(kThreads,
                                        1) void moego_send_finished(const __grid_constant__ ProgressParams p) {
  send_finished_rows(p, Link(p.combine.call, shared, &failed));
}

// Takes the place of a call whose arguments this rank rejected, so that its peers fail too and stay in step.
ENTRY moego_refuse(const __grid_constant__ Call call) {
  const Link link(call, shared, &failed);
  link.post_signature(0);
  link.await_signatures(0);
  link.agree();
}

#if MAY_MASK
ENTRY moego_check_liveness(const __grid_constant__ LivenessParams p) {
  check_liveness(p, Link(p.call, shared, &failed));
}

ENTRY moego_edit_mask(const __grid_constant__ MaskParams p) { edit_mask(p); }
#endif
