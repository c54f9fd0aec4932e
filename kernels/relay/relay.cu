// The entry points that pack and unpack what crosses between islands. None of them waits for another rank.
#include "relay/headers.cuh"
#include "relay/parcels.cuh"
#include "relay/stacks.cuh"

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

ENTRY moego_write_headers(const __grid_constant__ HeaderParams p) { write_headers(p, Link(p.call, shared, &failed)); }

ENTRY moego_read_headers(const __grid_constant__ HeaderParams p) { read_headers(p, Link(p.call, shared, &failed)); }

ENTRY moego_watch_transfer(const __grid_constant__ HeaderParams p) { watch_transfer(p, Link(p.call, shared, &failed)); }

ENTRY moego_end_pulse(u64* pulse) { record_fault(pulse, 0); }

#define DISPATCH_ENTRIES(format, Part)                                                      \
  ENTRY moego_pack_##format(const __grid_constant__ PackParams p) { pack_tokens<Part>(p); } \
  ENTRY moego_relay_##format(const __grid_constant__ DispatchParams p) {                    \
    send<Part, true>(p, Link(p.call, shared, &failed));                                     \
  }

DISPATCH_ENTRIES(bf16, Bf16Part)
DISPATCH_ENTRIES(fp8, Fp8Part)
DISPATCH_ENTRIES(nvfp4, Nvfp4Part)

ENTRY moego_seat_rows(const __grid_constant__ ReturnParams p) {
  send_rows(p.combine, Link(p.combine.call, shared, &failed), p.seats);
}

ENTRY moego_pack_seats(const __grid_constant__ ReturnParams p) { pack_seats(p, Link(p.combine.call, shared, &failed)); }

ENTRY moego_unpack_rows(const __grid_constant__ ReturnParams p) {
  unpack_rows(p, Link(p.combine.call, shared, &failed));
}

ENTRY moego_number_for_islands(const __grid_constant__ NumberingParams p) { number_for_islands(p); }

ENTRY moego_number_for_neighbours(const __grid_constant__ NumberingParams p) { number_for_neighbours(p); }

ENTRY moego_stack_tokens(const __grid_constant__ StackParams p) { stack_tokens(p); }

ENTRY moego_sum_stacks(const __grid_constant__ SumParams p) { sum_stacks(p, Link(p.gather.call, shared, &failed)); }
