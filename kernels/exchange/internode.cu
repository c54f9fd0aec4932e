// The entry points for the headers that cross between islands, and for normal mode's rows. None of them waits for
// another rank.
#include "exchange/compacted.cuh"
#include "exchange/entry.cuh"
#include "exchange/headers.cuh"

namespace exchange {

ENTRY moego_write_headers(const __grid_constant__ HeaderParams p) { write_headers(p, link_of(p.call)); }

ENTRY moego_read_headers(const __grid_constant__ HeaderParams p) { read_headers(p, link_of(p.call)); }

ENTRY moego_watch_transfer(const __grid_constant__ HeaderParams p) { watch_transfer(p, link_of(p.call)); }

ENTRY moego_end_transfer(u64* transfer_id) { record_fault(transfer_id, 0); }

ENTRY moego_number_for_islands(const __grid_constant__ StagingParams p) { number_for_islands(p.dispatch); }

ENTRY moego_number_for_local_peers(const __grid_constant__ StagingParams p) { number_for_local_peers(p); }

ENTRY moego_renumber_for_combine(const __grid_constant__ StagingParams p) { renumber_for_combine(p); }

ENTRY moego_compact_tokens(const __grid_constant__ StagingParams p) { compact_tokens(p); }

ENTRY moego_sum_compacted(const __grid_constant__ StagingParams p) { sum_compacted(p, link_of(p.combine.call)); }

}  // namespace exchange
