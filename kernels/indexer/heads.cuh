// The sum over heads, which follows the tensor cores.
//
// Keys are the rows of the product, and the heads of 1, 2 or 4 tokens are its columns. Of every 8 columns a lane gets
// the pair numbered by its place among four neighbours. The heads are dealt to the columns so that all of a lane's
// belong to one token. With four tokens, a lane then has every head of its own and needs no shuffle.
//
// Each quarter of the heads is summed in order, and the quarters in pairs, so the bits do not depend on the tokens.
#pragma once

#include "indexer/work.cuh"

constexpr int kTokens = TOKENS, kColumns = kTokens * kHeads;
constexpr int kSharers = 4 / kTokens;  // the lanes that have a token between them
constexpr int kLaneHeads = kHeads / kSharers, kQuarterHeads = kHeads / 4;
static_assert(kTokens * kSharers == 4 && kHeads % 8 == 0);

// A token that does not exist borrows the last one's inputs, and stores nothing.
inline i64 row_of(const Params& p, const Piece& piece, int token) {
  return piece.request * p.rows.request_tokens + piece.first_token + min(token, piece.tokens - 1);
}

struct Column {
  int token, head;

  explicit Column(u32 column)
      : token(column / 2 % 4 / kSharers), head(column / 2 % kSharers * kLaneHeads + column / 8 * 2 + column % 2) {}
};

template <int kCount>
inline void read_weights(const Params& p, i64 row, int first_head, float (&weights)[kCount]) {
  const u8* given = p.weights + row * p.weight_pitch;
  if (p.bf16_weights) {
#pragma unroll
    for (int i = 0; i < kCount; i++) weights[i] = low_bf16(reinterpret_cast<const u16*>(given)[first_head + i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i++) weights[i] = reinterpret_cast<const float*>(given)[first_head + i];
  }
}

// Twice the ReLU is an addition, which runs at twice the rate of a maximum, and keeps a NaN.
inline float add_head(float sum, float product, float weight) { return fmaf(product + fabsf(product), weight, sum); }

inline float add_quarters(const float (&quarters)[kTokens]) {
  float sum = quarters[0];
  if constexpr (kTokens >= 2) sum += quarters[1];
  if constexpr (kTokens == 4) sum += quarters[2] + quarters[3];
#pragma unroll
  for (int distance = 1; distance < kSharers; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return 0.5f * sum;  // which makes up for add_head
}

// A lane's place in its token's row of logits.
class Cursor {
 public:
  Cursor(const Params& p, const Piece& piece, int first_token, int key) {
    const int token = first_token + lane_index() % 4 / kSharers;
    const KeyRange range = p.rows.range(piece.request, piece.first_token + min(token, piece.tokens - 1));
    past_start = key - range.start;
    count = token < piece.tokens && lane_index() % kSharers == 0 ? range.count : 0;
    logit =
        p.logits + row_of(p, piece, token) * p.logit_pitch + i64(p.rows.compressed ? key - range.start : key) * kBytes;
  }

  // A predicate, because a branch would split the code that runs beside a wgmma.
  void store(int keys_ahead, float value) const {
    const u32 index = past_start + keys_ahead;
    const u8* target = logit + keys_ahead * kBytes;
    if constexpr (BF16_LOGITS) {
      asm volatile("{ .reg .pred p; setp.lt.u32 p, %0, %1; @p st.global.b16 [%2], %3; }" ::"r"(index), "r"(count),
                   "l"(target), "h"(u16(pack_bf16(value, 0))));
    } else {
      asm volatile("{ .reg .pred p; setp.lt.u32 p, %0, %1; @p st.global.f32 [%2], %3; }" ::"r"(index), "r"(count),
                   "l"(target), "f"(value));
    }
  }

  void advance(int keys) { past_start += keys, logit += keys * kBytes; }

 private:
  static constexpr int kBytes = BF16_LOGITS ? 2 : 4;
  u8* logit;
  u32 past_start, count;
};
