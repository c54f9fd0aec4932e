// The expert that each top-k slot has chosen.
#pragma once

#include "common/basics.cuh"

// What a slot has instead of an expert, or of a row.
constexpr int kNoExpert = -1, kBadExpert = -2;

struct Choices {
  FIELDS(Choices);  // choicesParams in pkg/moe/launch.go

  // In a graph there is room for more tokens than have arrived, and only the device knows how many have.
  int tokens_in_use() const { return arrived ? min(tokens, *arrived) : tokens; }

  // Loading has no branch and is apart from decoding, so that several loads can be in flight.
  int2 load(int slot) const {
    const int* words = ids + i64(slot) * id_words;
    return {words[0], words[id_words / 2]};
  }

  // The id, held within 32 bits.
  int decode(int2 words, int slot) const {
    if (id_words == 0) return slot % topk;
    return id_words == 1 || words.y == words.x >> 31 ? words.x : words.y >> 31 ^ 0x7FFFFFFF;
  }

  int read(int slot) const { return decode(load(slot), slot); }

  bool is_expert(int id) const { return u32(id) < u32(experts); }

  void report_bad(int slot, int id) const { record_fault(bad_expert, slot / topk, id); }
};
