// A call's arguments, and a block's walk through its share of the schedule.
#pragma once

#include "common/copy.cuh"
#include "indexer/rows.cuh"

// With `kMx`, heads and keys have a UE8M0 scale for each 32 values. Otherwise keys alone have one, in FP32.
constexpr bool kPaged = PAGED, kFp4 = FP4, kMx = MX;
constexpr int kDim = DIM, kRowBytes = kFp4 ? kDim / 2 : kDim;
constexpr int kStoredHeads = HEADS, kHeads = align_up(kStoredHeads, 8);  // the extra heads are zeros
static_assert(kMx || !kFp4);

// Without pages there is one, which has all the keys. Strides are in bytes, except the table's.
STRUCT(Params);  // params in pkg/indexer/gpu.go

// Some tokens of a request, and a run of its keys that starts on a span.
struct Piece {
  int request, first_token, tokens, first_key, end_key;
};

inline int page_of(const Params& p, int request, int key) {
  return p.table[request * p.table_request_stride + (key >> p.page_shift) * p.table_page_stride];
}

// All bits set is NaN in FP32, in BF16 and in UE8M0.
constexpr u32 kNanBits = 0xFFFFFFFF;

struct alignas(16) NanScales {
  u32 words[MAX_PAGE_KEYS] = {};

  constexpr NanScales() {
    for (u32& word : words) word = kNanBits;
  }
};
__device__ constexpr NanScales kNanScales;

// A page that does not exist is read as the keys of page 0 with scales of NaN, so its logits are NaN at no cost to the
// others. There is a page 0, since otherwise no row would see a key.
constexpr int kMissingPage = -1;

inline int checked_page(const Params& p, int request, int page) {
  if (u32(page) < p.pages) return page;
  record_fault(p.bad_page, request, page);
  return kMissingPage;
}

inline int page_with_keys(int page) { return max(page, 0); }

inline const u8* scales_of(const Params& p, int page) {
  return page == kMissingPage ? reinterpret_cast<const u8*>(&kNanScales) : p.key_scales + page * p.page_stride;
}

inline void report_bad_bounds(const Params& p, int request, int token, Bounds given) {
  const int index = kPaged ? request : request * p.rows.request_tokens + token;
  if (given.start < 0) {
    record_fault(p.bad_start, index, given.start);
  } else if (given.end < p.rows.least_end || given.end > p.rows.keys) {
    record_fault(p.bad_end, index, given.end);
  } else if (!kPaged && given.end - given.start > p.rows.columns) {
    record_fault(p.too_wide, index, given.end - given.start);
  }
}

// A whole warp calls this. Lane `i` has row `first_row + i`, and is set in `bad_lanes` if that row is to be filled.
inline void fill_rows_with_nan(const Params& p, int first_row, u32 bad_lanes) {
#pragma unroll 1
  for (; bad_lanes != 0; bad_lanes &= bad_lanes - 1) {
    u8* row = p.logits + (first_row + lowest_lane(bad_lanes)) * p.logit_pitch;
#pragma unroll 1
    for (int column = lane_index(); column < p.rows.columns; column += kLanes) {
      if constexpr (BF16_LOGITS) {
        reinterpret_cast<u16*>(row)[column] = u16(kNanBits);
      } else {
        reinterpret_cast<u32*>(row)[column] = kNanBits;
      }
    }
    __syncwarp();
  }
}

// The two ends are fixed and the rest is kept in bounds, so that any schedule, however stale, covers all the work.
// A schedule with no work may be stale too, so its requests are still looked at, by all blocks alike.
inline Position position_of(const Params& p, int share) {
  Position given = p.schedule[share];
  if (given.request == kNoWork) given.request = share * p.requests_per_share;
  const int request = share == 0 ? 0 : share == p.shares ? p.rows.requests : clamp(given.request, 0, p.rows.requests);
  return {uniform(request), uniform(share == 0 ? 0 : clamp(given.span, 0, kMaxKeys / kSpanKeys))};
}

// Whole warps call this, and all in a block see the same pieces. One of them `reports`: it deals with bad bounds.
template <int kPieceTokens, class Visit>
inline void for_each_piece(const Params& p, bool reports, Visit visit) {
  const int share = blockIdx.x >> p.part_shift;
  const Position from = position_of(p, share), to = position_of(p, share + 1);
#pragma unroll 1
  for (int request = from.request; request <= min(to.request, p.rows.requests - 1); request++) {
    const int tokens = p.rows.tokens_of(request);
    Hull hull;
#pragma unroll 1
    for (int first = 0; first < tokens; first += kLanes) {
      const int token = min(first + lane_index(), tokens - 1);
      const Bounds given = p.rows.bounds(request, token);
      if (reports && __any_sync(kAllLanes, !p.rows.allows(given))) {
        report_bad_bounds(p, request, token, given);
        const bool is_bad = first + lane_index() < tokens && !p.rows.allows(given);
        fill_rows_with_nan(p, request * p.rows.request_tokens + first, __ballot_sync(kAllLanes, is_bad));
      }
      hull.add(p.rows.visible(given, token));
    }
    hull = {__reduce_min_sync(kAllLanes, hull.start), __reduce_max_sync(kAllLanes, hull.end)};

    int first_span = request == from.request ? from.span : 0;
    int end_span = request == to.request ? min(to.span, hull.spans()) : hull.spans();
    if (first_span >= end_span) continue;
    if (kPaged && p.part_shift > 0) {
      // The parts rotate, or the same block would get every short request.
      const u32 spans = end_span - first_span, part = (blockIdx.x + request) & ((1 << p.part_shift) - 1);
      end_span = first_span + (spans * (part + 1) >> p.part_shift);
      first_span += spans * part >> p.part_shift;
      if (first_span == end_span) continue;
    }
    const int first_key = uniform(hull.first_key() + first_span * kSpanKeys);
    const int end_key = uniform(min(hull.first_key() + end_span * kSpanKeys, hull.end));
#pragma unroll 1
    for (int first = 0; first < (kPaged ? tokens : 1); first += kPieceTokens) {
      visit(Piece{request, first, min(tokens - first, kPieceTokens), first_key, end_key});
    }
  }
}

inline void load_vector(u32 target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}
