// A combine returns a token's rows as partial sums, or partials: one for each top-k slot, or one from each rank, which
// first sums its own rows. A partial's return slot holds a BF16 row, and then any weights of the top-k slots that it
// covers.
#pragma once

#include "common/sums.cuh"
#include "exchange/handle.cuh"

namespace exchange {

static_assert(kStripChannels == STRIP_CHANNELS && kPartChannels % kStripChannels == 0);
constexpr int kPartStrips = kPartChannels / kStripChannels;

inline int strips_of(const Call& call) { return ceil_div(call.hidden, kStripChannels); }

// Padded rows need no more return slots for a token than there are experts, however wide its top-k is.
inline int return_slot_of_padded(const Call& call, int topk_slot, int expert) {
  return call.topk <= call.experts ? topk_slot : expert;
}

// The partial that covers this lane's top-k slot.
struct Partial {
  int key;       // the same in the lanes that it covers, and -1 in a lane that has no row
  int slot;      // among the token's return slots
  bool is_last;  // of the lanes that it covers

  // `rank` has the expert, and is -1 for a top-k slot to leave out.
  Partial(const CombineParams& p, int expert, int rank, bool by_island = false) {
    if (!kPacked || p.by_slot) {
      key = rank < 0 ? -1 : lane_index();
      slot = kPacked ? lane_index() : return_slot_of_padded(p.call, first_lane_with(expert), expert);
      is_last = rank >= 0;
      return;
    }
    key = rank >= 0 && by_island ? p.call.islands->island_of[rank] : rank;
    const int last = last_lane_with(key);
    slot = by_island ? 0 : p.return_slots == p.call.topk ? last : rank;
    is_last = rank >= 0 && last == lane_index();
  }

  // Across islands, the padded rows that one message has are a single partial.
  void merge_by_message(const Call& call, int rank) {
    const bool is_in_message = rank >= 0 && !call.is_local_peer(rank);
    is_last &= last_lane_with(is_in_message ? kLanes + call.islands->message_of[rank] : key) == lane_index();
  }

  // Partials are summed in the order of the last top-k slot that each covers, or else of their keys. Returns the lane
  // whose partial takes this lane's turn, or -1.
  int lane_to_sum(const CombineParams& p) const {
    if (!kPacked || !p.sums_in_rank_order) return is_last ? lane_index() : -1;
    u32 unseen = is_last ? key : ~0u;
    for (int turn = 0, found = -1;; turn++) {
      const u32 least = __reduce_min_sync(kAllLanes, unseen);
      if (least == ~0u) return found;
      const int next = lowest_lane(__ballot_sync(kAllLanes, unseen == least));
      if (turn == lane_index()) found = next;
      if (unseen == least) unseen = ~0u;
    }
  }
};

// The result of this lane's top-k slot of a token that has arrived, or -1.
inline int result_row(const CombineParams& p, int arrival) {
  int row = lane_index() < p.call.topk ? p.handle.route_of(p.call, arrival)[kRouteColumns + lane_index()] : -1;
  if (!p.expanded && row >= 0) row = arrival;
  return row < p.results.count ? row : -1;
}

inline u32 result_weight(const CombineParams& p, int row) {
  return p.results.weights[p.expanded ? row : i64(row) * p.call.topk + lane_index()];
}

template <class Byte>
inline u32* weight_in(const Call& call, Byte* slot, int topk_slot = lane_index()) {
  return (u32*)(slot + 2 * call.hidden) + topk_slot;
}

// Writes one strip of the sum of some lanes' rows, each times its lane's factor.
template <int kInFlight = 8, uint4 kLoad(const void*) = load_delivered>
inline void write_strip(const Call& call, const u8* rows, u32 pitch, u32 lanes, int row, float factor, int strip,
                        u8* to) {
  const int channel = strip * kStripChannels + 8 * lane_index();
  const u8* strips = rows + 2 * min(channel, call.hidden - 8);
  StripSums sums(false);
  sums.add_rows<kInFlight>(lanes, row, factor, [&](u32 from) { return kLoad(strips + u64(from) * pitch); });
  trace_write(to, 2 * min(kStripChannels, call.hidden - channel));
  if (channel < call.hidden) *reinterpret_cast<uint4*>(to + 2 * channel) = sums.rounded();
}

// The same for one part. A single row that has no factor is copied, which has more bytes in flight.
inline void write_part(const Call& call, const u8* rows, u32 pitch, u32 lanes, int row, bool weighs, float factor,
                       int part, u8* to) {
  if (!weighs && (lanes & (lanes - 1)) == 0) {
    Bf16Vectors piece(part, 2 * call.hidden);
    piece.load(rows + u64(__shfl_sync(kAllLanes, row, lowest_lane(lanes))) * pitch);
    return piece.store(to);
  }
#pragma unroll 1
  for (int strip = part * kPartStrips; strip < min((part + 1) * kPartStrips, strips_of(call)); strip++) {
    write_strip(call, rows, pitch, lanes, row, factor, strip, to);
  }
}

}  // namespace exchange
