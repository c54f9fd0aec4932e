// The formats that dispatch sends rows in. Each holds one part of a row in a warp's registers, and moves it along
// its way: `read` from the caller's BF16 rows, `send` to a peer's slot, `receive` from a slot, `place` in the output.
#pragma once

#include "common/fp8.cuh"
#include "exchange/link.cuh"
#include "nvfp4/format.cuh"

enum class Format { kBf16, kFp8, kFp8PowersOfTwo, kFp8PackedExponents, kNvfp4, kNvfp4Exponents };

struct Casting {
  FIELDS(Casting);
};

// The experts' rows, [local experts * ranks * capacity][hidden], and their scales: in FP8, [local
// experts][words][pitch].
struct Received {
  FIELDS(Received);
};

// A part's bytes, 16 to a lane at a time.
template <int kChannelBits>
struct Vectors {
  static constexpr int kCount = kPartChannels * kChannelBits / 8 / (16 * kLanes);
  uint4 vectors[kCount] = {};
  int first_byte, row_bytes;

  Vectors(int part, int hidden)
      : first_byte(part * kPartChannels * kChannelBits / 8 + 16 * lane_index()), row_bytes(hidden * kChannelBits / 8) {}

  int byte_of(int i) const { return first_byte + i * 16 * kLanes; }

  void load(const u8* row) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (byte_of(i) < row_bytes) vectors[i] = load_delivered(row + byte_of(i));
    }
  }

  void store(u8* row) const {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (byte_of(i) < row_bytes) *reinterpret_cast<uint4*>(row + byte_of(i)) = vectors[i];
    }
  }
};

struct Bf16Part : Vectors<16> {
  Bf16Part(int part, int hidden, Casting) : Vectors(part, hidden) {}

  void read(const u8* x, i64 token, int hidden) { load(x + 2 * token * hidden); }
  void send(u8* slot) const { store(slot); }
  void receive(const u8* slot) { load(slot); }
  void place(const Received& to, int expert, int row, int expert_rows) const {
    store(to.rows + (i64(expert) * expert_rows + row) * row_bytes);
  }
};

// A slot holds the E4M3 values, then one FP32 scale for each 128.
struct Fp8Part : Vectors<8> {
  static constexpr int kBlockLanes = kScaleBlock / 16, kBlocks = kPartChannels / kScaleBlock;
  const Format format;
  const int block;  // the scale block that this lane looks after
  u32 scale = 0;

  Fp8Part(int part, int hidden, Casting casting)
      : Vectors(part, hidden), format(casting.format), block(part * kBlocks + lane_index()) {}

  bool has_scale() const { return lane_index() < kBlocks && block * kScaleBlock < row_bytes; }

  void read(const u8* x, i64 token, int hidden) {
    const u8* row = x + 2 * token * hidden;
    uint4 halves[kCount][2] = {};
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (byte_of(i) >= row_bytes) continue;
      const uint4* source = reinterpret_cast<const uint4*>(row + 2 * byte_of(i));
      halves[i][0] = source[0], halves[i][1] = source[1];
    }
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const uint4 low = halves[i][0], high = halves[i][1];
      const u32 pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      const u32 bits = __shfl_sync(kAllLanes, quantise(pairs, vectors[i]), lane_index() * kBlockLanes);
      if (lane_index() / (kLanes / kBlockLanes) == i) scale = bits;
    }
  }

  void send(u8* slot) const {
    store(slot);
    if (has_scale()) reinterpret_cast<u32*>(slot + row_bytes)[block] = scale;
  }

  void receive(const u8* slot) {
    load(slot);
    if (has_scale()) scale = __ldcg(reinterpret_cast<const u32*>(slot + row_bytes) + block);
    if (format == Format::kFp8PackedExponents) {
      scale = scale >> 23 << 8 * (lane_index() % 4);
      scale |= __shfl_xor_sync(kAllLanes, scale, 1);
      scale |= __shfl_xor_sync(kAllLanes, scale, 2);
    }
  }

  void place(const Received& to, int expert, int row, int expert_rows) const {
    store(to.rows + (i64(expert) * expert_rows + row) * row_bytes);
    const bool packed = format == Format::kFp8PackedExponents;
    if (has_scale() && (!packed || block % 4 == 0)) {
      to.scales[(expert * to.scale_words + (packed ? block / 4 : block)) * to.scale_pitch + row] = scale;
    }
  }

 private:
  // Casts this lane's 16 values, an eighth of a scale block, and returns the bits of the block's scale.
  u32 quantise(const u32 (&pairs)[8], uint4& codes) const {
    u32 largest = 0;
#pragma unroll
    for (u32 pair : pairs) keep_larger_magnitudes(largest, pair);
    const Fp8Scale<kBlockLanes> found(largest, format != Format::kFp8);
    auto cast = [&](int i) { return found.cast(pairs[i], pairs[i + 1]); };
    codes = {cast(0), cast(2), cast(4), cast(6)};
    return found.bits;
  }
};

// A slot holds the E2M1 values, then one scale byte for each 16. A lane has two blocks, and so half a word of scales.
struct Nvfp4Part : Vectors<4> {
  static_assert(kCount == 1);
  const Casting casting;
  u32 scales = 0;

  Nvfp4Part(int part, int hidden, Casting casting) : Vectors(part, hidden), casting(casting) {}

  bool inside() const { return first_byte < row_bytes; }
  int scale_byte() const { return first_byte / (kNvfp4Block / 2); }

  void read(const u8* x, i64 token, int hidden) {
    if (!inside()) return;
    const uint4* source = reinterpret_cast<const uint4*>(x + 2 * token * hidden + 4 * first_byte);
    const uint4 wide[4] = {source[0], source[1], source[2], source[3]};
    const Nvfp4Scaling scaling(casting.global_scale, casting.format == Format::kNvfp4Exponents);
    uint4& codes = vectors[0];
    scales = scaling.quantise(wide[0], wide[1], codes.x, codes.y) | scaling.quantise(wide[2], wide[3], codes.z, codes.w)
                                                                        << 8;
  }

  void send(u8* slot) const {
    store(slot);
    if (inside()) *reinterpret_cast<u16*>(slot + row_bytes + scale_byte()) = scales;
  }

  bool has_word() const { return inside() && scale_byte() % 4 == 0; }

  void receive(const u8* slot) {
    load(slot);
    // Every lane gets its own two at the bottom, so that the part can be sent on.
    if (inside())
      scales = __ldcg(reinterpret_cast<const u32*>(slot + row_bytes) + scale_byte() / 4) >> scale_byte() % 4 * 8;
  }

  void place(const Received& to, int expert, int row, int expert_rows) const {
    store(to.rows + (i64(expert) * expert_rows + row) * row_bytes);
    if (has_word())
      to.scales[nvfp4_scale_word(expert, row, scale_byte() / 4, ceil_div(expert_rows, 128), to.scale_words)] = scales;
  }
};
