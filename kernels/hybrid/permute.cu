// Moves between a row for each token that has arrived and a fixed number of rows grouped by expert. The dispatch's
// routes say which row each top-k slot has, and rows past the fixed number are dropped. A warp takes one token or row.
#include "common/basics.cuh"
#include "common/search.cuh"

constexpr int kRouteColumns = ROUTE_COLUMNS;

STRUCT(Matrix);  // matrix in pkg/hybrid/gpu.go

struct Params {
  FIELDS(Params);  // permuteParams in pkg/hybrid/gpu.go

  bool has_arrived(i64 token) const { return routes[token * (kRouteColumns + top_k)] >= 0; }
  i64 row_of(i64 token, int slot) const { return routes[token * (kRouteColumns + top_k) + kRouteColumns + slot]; }
  int first_row(int expert) const { return expert > 0 ? ends[expert - 1] : 0; }

  // For a whole warp: a bit for each of the token's top-k slots that has a row.
  u32 kept_slots(i64 token) const {
    const i64 row = lane_index() < top_k ? row_of(token, lane_index()) : -1;
    return __ballot_sync(kAllLanes, row >= 0 && row < rows);
  }

  bool is_padding(int row) const {
    const int expert = first_above(row, local_experts, [&](int i) { return ends[i]; });
    return expert == local_experts || row >= first_row(expert) + counts[expert];
  }
};

inline i64 unit_index() { return i64(blockIdx.x) * (blockDim.x / kLanes) + warp_index(); }

template <class Element>
inline void copy_to_rows(const Params& p, i64 token, u32 slots, const Element* from, Element* to, int width) {
  for (int i = lane_index(); i < width; i += kLanes) {
    const Element element = from[token * width + i];
    for (u32 left = slots; left; left &= left - 1) to[p.row_of(token, lowest_lane(left)) * width + i] = element;
  }
}

inline void place_token(const Params& p, i64 token) {
  const u32 slots = p.kept_slots(token);
  if (slots == 0) return;
  copy_to_rows(p, token, slots, p.by_token.values, p.by_expert.values, p.vectors);
  copy_to_rows(p, token, slots, p.by_token.scales, p.by_expert.scales, p.scale_words);
  if (p.by_expert.weights && (slots >> lane_index() & 1)) {
    p.by_expert.weights[p.row_of(token, lane_index())] = p.by_token.weights[token * p.top_k + lane_index()];
  }
}

inline void zero_row(const Params& p, i64 row) {
  for (int i = lane_index(); i < p.vectors; i += kLanes) p.by_expert.values[row * p.vectors + i] = uint4{0, 0, 0, 0};
  for (int i = lane_index(); i < p.scale_words; i += kLanes) p.by_expert.scales[row * p.scale_words + i] = 0;
  if (p.by_expert.weights && lane_index() == 0) p.by_expert.weights[row] = 0;
}

// The first warp counts, the next take the tokens, and the rest take the rows.
extern "C" __global__ void moego_permute(const __grid_constant__ Params p) {
  const i64 token = unit_index() - 1, row = token - p.tokens;
  if (token < 0) {
    for (int expert = lane_index(); expert < p.local_experts; expert += kLanes) {
      p.kept_counts[expert] = min(p.ends[expert], p.rows) - min(p.first_row(expert), p.rows);
    }
    if (lane_index() == 0) *p.overflow = p.ends[p.local_experts - 1] > p.rows;
  } else if (row < 0) {
    place_token(p, token);
  } else if (row < p.rows && p.is_padding(row)) {
    zero_row(p, row);
  }
}

// Sums in FP32 and in slot order, as the exchange does with rows that are grouped by expert.
extern "C" __global__ void moego_unpermute(const __grid_constant__ Params p) {
  const i64 token = unit_index();
  if (token >= p.tokens || !p.has_arrived(token)) return;
  const u32 slots = p.kept_slots(token);
  if (const int slot = lane_index(); p.by_token.weights && slot < p.top_k) {
    p.by_token.weights[token * p.top_k + slot] = (slots >> slot & 1) ? p.by_expert.weights[p.row_of(token, slot)] : 0;
  }
  for (int i = lane_index(); i < p.vectors; i += kLanes) {
    float sums[8] = {};
    for (u32 left = slots; left; left &= left - 1) {
      const uint4 vector = p.by_expert.values[p.row_of(token, lowest_lane(left)) * p.vectors + i];
      const u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; j++) sums[2 * j] += low_bf16(pairs[j]), sums[2 * j + 1] += high_bf16(pairs[j]);
    }
    p.by_token.values[token * p.vectors + i] = uint4{pack_bf16(sums[0], sums[1]), pack_bf16(sums[2], sums[3]),
                                                     pack_bf16(sums[4], sums[5]), pack_bf16(sums[6], sums[7])};
  }
}
