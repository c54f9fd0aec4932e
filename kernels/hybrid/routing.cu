// Converts routing between a column for each expert and a slot for each top-k choice. A warp takes one token.
#include "common/basics.cuh"

constexpr i64 kTooManyExperts = TOO_MANY_EXPERTS;
constexpr int kCountBits = COUNT_BITS;

struct Params {
  FIELDS(Params);  // routingParams in pkg/hybrid/gpu.go

  bool is_expert(i64 id) const { return id >= 0 && id < experts; }

  i64 given_id(i64 index) const {
    if (id_bytes == 2) return reinterpret_cast<const short*>(given_ids)[index];
    if (id_bytes == 4) return reinterpret_cast<const int*>(given_ids)[index];
    return reinterpret_cast<const i64*>(given_ids)[index];
  }
};

inline i64 token_index() { return i64(blockIdx.x) * (blockDim.x / kLanes) + warp_index(); }

// This lane's top-k slot. An expert that is named twice keeps its first slot, with the sum of the weights.
struct Choice {
  i64 id = -1;
  float weight = 0;

  Choice(const Params& p, i64 token) {
    const int lane = lane_index();
    const i64 own_id = lane < p.top_k ? p.given_id(token * p.top_k + lane) : -1;
    const float own_weight = lane < p.top_k && p.given_weights ? p.given_weights[token * p.top_k + lane] : 0;
    float sum = own_weight;
    bool is_repeat = false;
    for (int slot = 0; slot < p.top_k; slot++) {
      const bool is_same = __shfl_sync(kAllLanes, own_id, slot) == own_id;
      const float its_weight = __shfl_sync(kAllLanes, own_weight, slot);
      is_repeat |= is_same && slot < lane;
      if (is_same && slot > lane) sum += its_weight;
    }
    if (!is_repeat && own_id != -1) id = own_id, weight = sum;
  }
};

extern "C" __global__ void moego_select_from_map(const __grid_constant__ Params p) {
  const i64 token = token_index(), first_slot = token * p.top_k;
  if (token >= p.tokens) return;
  int count = 0;
  for (int first = 0; first < p.experts; first += kLanes) {
    const int expert = first + lane_index();
    const bool is_chosen = expert < p.experts && p.routing_map[token * p.experts + expert];
    const u32 chosen = __ballot_sync(kAllLanes, is_chosen);
    const int slot = count + __popc(chosen & lanes_below());
    if (is_chosen && slot < p.top_k) {
      p.ids[first_slot + slot] = expert;
      if (p.weights) p.weights[first_slot + slot] = p.probs[token * p.experts + expert];
    }
    count += __popc(chosen);
  }
  if (const int slot = lane_index(); slot >= count && slot < p.top_k) {
    p.ids[first_slot + slot] = -1;
    if (p.weights) p.weights[first_slot + slot] = 0;
  }
  __syncwarp();  // orders the next store after another lane's to the same slot
  if (count > p.top_k && lane_index() == 0) p.ids[first_slot] = kTooManyExperts + (token << kCountBits) + count;
}

extern "C" __global__ void moego_select_from_ids(const __grid_constant__ Params p) {
  const i64 token = token_index(), slot = token * p.top_k + lane_index();
  if (token >= p.tokens) return;
  const Choice choice(p, token);
  if (lane_index() >= p.top_k) return;
  p.ids[slot] = choice.id;
  if (!p.weights) return;
  p.weights[slot] = p.probs && p.is_expert(choice.id) ? p.probs[token * p.experts + choice.id] : choice.weight;
}

extern "C" __global__ void moego_scatter(const __grid_constant__ Params p) {
  const i64 token = token_index(), first = token * p.experts;
  if (token >= p.tokens) return;
  const Choice choice(p, token);
  const bool is_bad = choice.id != -1 && !p.is_expert(choice.id), any_is_bad = __any_sync(kAllLanes, is_bad);
  if (is_bad && p.bad_id_fault) record_fault(p.bad_id_fault, u32(token), u32(lane_index()));
  for (int expert = lane_index(); expert < p.experts; expert += kLanes) {
    if (p.routing_map) p.routing_map[first + expert] = 0;
    if (p.probs) p.probs[first + expert] = __uint_as_float(any_is_bad ? ~0u : 0);  // all ones is NaN
  }
  __syncwarp();  // orders the next stores after other lanes' to the same columns
  if (!p.is_expert(choice.id)) return;
  if (p.routing_map) p.routing_map[first + choice.id] = 1;
  if (p.probs && !any_is_bad) p.probs[first + choice.id] = choice.weight;
}
