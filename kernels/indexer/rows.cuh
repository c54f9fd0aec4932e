// Which keys each row of logits sees. pkg/indexer/rows.go is its twin.
#pragma once

#include "common/basics.cuh"

constexpr int kSpanKeys = SPAN_KEYS;  // the unit in which a request's keys are shared out among blocks
constexpr int kMaxKeys = MAX_KEYS;

inline int clamp(int x, int low, int high) { return min(max(x, low), high); }

// A request's keys from `span` on, and all the later requests.
struct Position {
  int request, span;
};

// If no row sees a key, every position has this request, past the last: vLLM expects such a schedule to be empty.
constexpr int kNoWork = NO_WORK;

// What a row's tensors say, which may be out of bounds.
struct Bounds {
  int start, end;
};

struct KeyRange {
  int start, count;
};

// The keys that any of some rows see.
struct Hull {
  int start = kMaxKeys, end = 0;

  void add(KeyRange range) {
    if (range.count > 0) start = min(start, range.start), end = max(end, range.start + range.count);
  }

  // Whole sectors of logits are cheaper to write.
  int first_key() const { return start & ~15; }
  int spans() const { return ceil_div(max(end - first_key(), 0), kSpanKeys); }
};

// Without pages, a request is just as many neighbouring rows as a block works on at once.
struct Rows {
  FIELDS(Rows);  // rows in pkg/indexer/rows.go

  int tokens_of(int request) const { return min(request_tokens, count - request * request_tokens); }

  Bounds bounds(int request, int token) const {
    return {starts ? starts[(request * request_tokens + token) * start_stride] : 0,
            ends[request * end_request_stride + token * end_token_stride]};
  }

  bool allows(Bounds given) const {
    return given.start >= 0 && given.end >= least_end && given.end <= keys && given.end - given.start <= columns;
  }

  // A row with bad bounds sees no key, so that no logit overwrites the NaN that it is filled with.
  KeyRange visible(Bounds given, int token) const {
    const int start = clamp(given.start, 0, keys);
    const int end = (allows(given) ? given.end : 0) - (staggered ? request_tokens - 1 - token : 0);
    return {start, max(end - start, 0)};
  }

  KeyRange range(int request, int token) const { return visible(bounds(request, token), token); }
};
