// The ranks that a token visits through the rings, and its position among the tokens that go to each.
#pragma once

#include "exchange/handle.cuh"

namespace exchange {

// Marks a token that has an expert id out of range, in its first position; and takes the mark off again.
inline int toggle_bad_expert_mark(int position) { return -3 - position; }

// Normal mode's handle has a position for each rank, so lane l looks after ranks l, l + 32 and so on. That of packed
// rows has one for each top-k slot, so there a rank is with the lane of the last top-k slot that goes to it.
class Destinations {
 public:
  Destinations(const Call& call, const Handle& handle, int token)
      : positions(handle.positions + i64(token) * (kPacked ? call.topk : call.ranks)),
        lanes(kPacked ? call.topk : call.ranks),
        cached(read(lane_index())) {
    if constexpr (kPacked) {
      const i64 expert_id = read_expert_id(call, handle.expert_ids, token);
      is_bad = call.is_bad_expert(expert_id);
      slot_rank = call.rank_of(expert_id);
      cached = __shfl_sync(kAllLanes, cached, first_lane_with(slot_rank));
      if (last_lane_with(slot_rank) != lane_index() || slot_rank < 0) cached = -1;
    } else {
      is_bad = cached < -1;
      if (is_bad) cached = toggle_bad_expert_mark(cached);
    }
  }

  bool has_bad_expert() const { return __any_sync(kAllLanes, is_bad); }

  // Whether the weight that a rank returns for this lane's top-k slot counts.
  bool takes_weight_from(int rank) const { return !kPacked || rank == slot_rank; }

  // Calls work(rank, position) in the lane of each rank visited, and says whether all the calls returned true.
  template <class Work>
  bool in_lanes(Work work) const {
    bool succeeded = true;
    for (int first = 0; first < (kPacked ? 1 : lanes); first += kLanes) {
      const int position = from(first);
      if (position >= 0) succeeded &= work(kPacked ? slot_rank : first + lane_index(), position);
    }
    __syncwarp();  // passes each lane's acquire on to the others
    return __all_sync(kAllLanes, succeeded);
  }

  // Calls work(rank, position) in the whole warp, in the order of the lanes, which is that of a sum.
  template <class Work>
  void in_turn(Work work) const {
    for (int first = 0; first < (kPacked ? 1 : lanes); first += kLanes) {
      const int position = from(first);
      for (u32 left = __ballot_sync(kAllLanes, position >= 0); left; left &= left - 1) {
        const int lane = lowest_lane(left);
        work(kPacked ? __shfl_sync(kAllLanes, slot_rank, lane) : first + lane, __shfl_sync(kAllLanes, position, lane));
      }
    }
  }

 private:
  int read(int lane) const { return lane < lanes ? positions[lane] : -1; }
  int from(int first) const { return first > 0 ? read(first + lane_index()) : cached; }

  const int* const positions;
  const int lanes;
  int cached;  // in a register, because every acquire on this SM empties its L1
  int slot_rank = -1;
  bool is_bad;
};

}  // namespace exchange
