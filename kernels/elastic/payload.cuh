// What an elastic dispatch moves for each token. A slot holds the row's bytes, its scales, and then its top-k weights.
#pragma once

#include "exchange/formats.cuh"

constexpr int kPartScales = PART_SCALES;

struct Payload {
  FIELDS(Payload);
};

// Where the rows arrive. All but the values are optional.
struct Outputs {
  FIELDS(Outputs);
};

// One part of a slot, as formats.cuh describes parts: 2 KiB of the row, some scales, and in the first the weights.
struct PayloadPart : Vectors<16> {
  const Payload& payload;
  const int part;
  u32 scale = 0, weight = 0;

  PayloadPart(int part, int, const Payload& payload)
      : Vectors(part, payload.value_bytes / 2), payload(payload), part(part) {}

  void read(const u8* x, i64 token, int hidden) {
    if (has_weight() && payload.weights) weight = payload.weights[token * payload.topk + lane_index()];
    if (payload.casts) return cast(x, token, hidden);
    load(x + token * row_bytes);
    if (has_scale()) scale = payload.scales[token * payload.scale_row_stride + word() * payload.scale_word_stride];
  }

  void send(u8* slot) const {
    store(slot);
    u32* words = reinterpret_cast<u32*>(slot + row_bytes);
    if (has_scale()) words[word()] = scale;
    if (has_weight()) words[payload.scale_words + lane_index()] = weight;
  }

  void receive(const u8* slot) {
    load(slot);
    const u32* words = reinterpret_cast<const u32*>(slot + row_bytes);
    if (has_scale()) scale = __ldcg(words + word());
    if (has_weight()) weight = __ldcg(words + payload.scale_words + lane_index());
  }

  void fill(u32 bits) {
#pragma unroll
    for (uint4& vector : vectors) vector = {bits, bits, bits, bits};
    scale = bits;
  }

  void place(const Outputs& to, i64 row) const {
    store(to.values + row * row_bytes);
    if (has_scale()) to.scales[row * to.scale_row_stride + word() * to.scale_word_stride] = scale;
  }

 private:
  int word() const { return part * kPartScales + lane_index(); }
  bool has_scale() const { return lane_index() < kPartScales && word() < payload.scale_words; }
  bool has_weight() const { return part == 0 && lane_index() < payload.topk; }

  void cast(const u8* x, i64 token, int hidden) {
    static_assert(kCount == 2 * Fp8Part::kCount && kPartScales == 2 * Fp8Part::kBlocks);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      Fp8Part half(2 * part + i, hidden, {nullptr, Format::kFp8});
      half.read(x, token, hidden);
#pragma unroll
      for (int j = 0; j < Fp8Part::kCount; j++) vectors[i * Fp8Part::kCount + j] = half.vectors[j];
      const u32 bits = __shfl_sync(kAllLanes, half.scale, lane_index() % Fp8Part::kBlocks);
      if (lane_index() / Fp8Part::kBlocks == i) scale = bits;
    }
  }
};
