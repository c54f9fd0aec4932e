// The entry points that pack and unpack what crosses between islands. None of them waits for another rank.
#include "internode/compacted.cuh"
#include "internode/headers.cuh"
#include "internode/messages.cuh"

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

ENTRY moego_write_headers(const __grid_constant__ HeaderParams p) { write_headers(p, Link(p.call, shared, &failed)); }

ENTRY moego_read_headers(const __grid_constant__ HeaderParams p) { read_headers(p, Link(p.call, shared, &failed)); }

ENTRY moego_watch_transfer(const __grid_constant__ HeaderParams p) { watch_transfer(p, Link(p.call, shared, &failed)); }

ENTRY moego_end_transfer(u64* transfer_id) { record_fault(transfer_id, 0); }

#define DISPATCH_ENTRIES(format, Part)                                                      \
  ENTRY moego_pack_##format(const __grid_constant__ PackParams p) { pack_tokens<Part>(p); } \
  ENTRY moego_forward_##format(const __grid_constant__ DispatchParams p) {                  \
    send<Part, true>(p, Link(p.call, shared, &failed));                                     \
  }

DISPATCH_ENTRIES(bf16, Bf16Part)
DISPATCH_ENTRIES(fp8, Fp8Part)
DISPATCH_ENTRIES(nvfp4, Nvfp4Part)

ENTRY moego_stage_rows(const __grid_constant__ ReturnParams p) {
  send_rows(p.combine, Link(p.combine.call, shared, &failed), p.return_regions);
}

ENTRY moego_pack_return_regions(const __grid_constant__ ReturnParams p) {
  pack_return_regions(p, Link(p.combine.call, shared, &failed));
}

ENTRY moego_unpack_rows(const __grid_constant__ ReturnParams p) {
  unpack_rows(p, Link(p.combine.call, shared, &failed));
}

ENTRY moego_number_for_islands(const __grid_constant__ NumberingParams p) { number_for_islands(p); }

ENTRY moego_number_for_local_peers(const __grid_constant__ NumberingParams p) { number_for_local_peers(p); }

ENTRY moego_compact_tokens(const __grid_constant__ CompactParams p) { compact_tokens(p); }

ENTRY moego_sum_compacted(const __grid_constant__ SumParams p) {
  sum_compacted(p, Link(p.normal_combine.call, shared, &failed));
}
