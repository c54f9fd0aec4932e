// The formats that dispatch sends rows in. Each holds one part of a row in a warp's registers, and moves it along
// its way: `read` from the caller's rows, `send` to a peer's slot, `receive` from a slot, `place` in the output.
// A slot holds the values, then the scales, and then any top-k weights.
#pragma once

#include "common/fp8.cuh"
#include "exchange/link.cuh"
#include "nvfp4/format.cuh"

namespace exchange {

// A protocol.Format. Go defines FORMAT_* for those that the kernels must tell apart.
using Format = int;

// A row as it travels.
struct RowFormat {
  FIELDS(RowFormat);

  int weights_at() const { return value_bytes + 4 * scale_words; }
};

// The caller's tensors. All but the values are optional.
struct Rows {
  FIELDS(Rows);

  // Only rows that are padded by expert have a matrix for each; all others are in matrix 0.
  u8* values_of(int matrix, i64 row) const { return values + (i64(matrix) * count + row) * pitch; }
  u32& scale(int matrix, i64 row, int word) const {
    return scales[matrix * scale_matrix_stride + row * scale_row_stride + word * scale_word_stride];
  }
};

// One part of a row, 16 bytes to a lane at a time.
template <int kBytes>
struct Vectors {
  static constexpr int kCount = kBytes / (16 * kLanes);
  uint4 vectors[kCount] = {};
  int first_byte, row_bytes;

  Vectors(int part, int row_bytes) : first_byte(part * kBytes + 16 * lane_index()), row_bytes(row_bytes) {}

  int byte_of(int i) const { return first_byte + i * 16 * kLanes; }

  void load(const u8* row) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (byte_of(i) < row_bytes) vectors[i] = load_delivered(row + byte_of(i));
    }
  }

  void store(u8* row) const {
    trace_write(row, min(kBytes, row_bytes - first_byte));
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (byte_of(i) < row_bytes) *reinterpret_cast<uint4*>(row + byte_of(i)) = vectors[i];
    }
  }
};

using Bf16Vectors = Vectors<2 * kPartChannels>;

// 2 KiB of a row of any type, and some of the scales that came with it.
struct PlainPart : Bf16Vectors {
  const int word;  // the scale that this lane looks after
  const bool has_scale;
  u32 scale = 0;

  PlainPart(int part, const RowFormat& row)
      : Vectors(part, row.value_bytes),
        word(part * PART_SCALES + lane_index()),
        has_scale(kPacked && lane_index() < PART_SCALES && word < row.scale_words) {}

  void read(const Rows& from, i64 token) {
    load(from.values_of(0, token));
    if (has_scale) scale = from.scale(0, token, word);
  }

  void send(u8* slot) const {
    store(slot);
    if (has_scale) reinterpret_cast<u32*>(slot + row_bytes)[word] = scale;
  }

  void receive(const u8* slot) {
    load(slot);
    if (has_scale) scale = __ldcg(reinterpret_cast<const u32*>(slot + row_bytes) + word);
  }

  void place(const Rows& to, int matrix, int row) const {
    store(to.values_of(matrix, row));
    if (has_scale) to.scale(matrix, row, word) = scale;
  }
};

// E4M3 values, with one FP32 scale for each 128.
struct Fp8Part : Vectors<kPartChannels> {
  static constexpr int kBlockLanes = kScaleBlock / 16, kBlocks = kPartChannels / kScaleBlock;
  const Format format;
  const int block;  // the scale block that this lane looks after
  u32 scale = 0;

  Fp8Part(int part, const RowFormat& row)
      : Vectors(part, row.value_bytes), format(row.format), block(part * kBlocks + lane_index()) {}

  bool has_scale() const { return lane_index() < kBlocks && block * kScaleBlock < row_bytes; }

  void read(const Rows& from, i64 token) {
    const u8* row = from.values_of(0, token);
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

  // Packed exponents cannot be sent on, so a forwarder is told that the format is FP8PowersOfTwo.
  void receive(const u8* slot) {
    load(slot);
    if (has_scale()) scale = __ldcg(reinterpret_cast<const u32*>(slot + row_bytes) + block);
    if (format == FORMAT_FP8_PACKED_EXPONENTS) {
      scale = scale >> 23 << 8 * (lane_index() % 4);
      scale |= __shfl_xor_sync(kAllLanes, scale, 1);
      scale |= __shfl_xor_sync(kAllLanes, scale, 2);
    }
  }

  void place(const Rows& to, int matrix, int row) const {
    store(to.values_of(matrix, row));
    const bool packed = format == FORMAT_FP8_PACKED_EXPONENTS;
    if (has_scale() && (!packed || block % 4 == 0)) to.scale(matrix, row, packed ? block / 4 : block) = scale;
  }

 private:
  // Casts this lane's 16 values, an eighth of a scale block, and returns the bits of the block's scale.
  u32 quantise(const u32 (&pairs)[8], uint4& codes) const {
    u32 largest = 0;
#pragma unroll
    for (u32 pair : pairs) keep_larger_magnitudes(largest, pair);
    const Fp8Scale<kBlockLanes> found(largest, format != FORMAT_FP8);
    auto cast = [&](int i) { return found.cast(pairs[i], pairs[i + 1]); };
    codes = {cast(0), cast(2), cast(4), cast(6)};
    return found.bits;
  }
};

// E2M1 values, with one scale byte for each 16. A lane has two blocks, and so half a word of scales.
struct Nvfp4Part : Vectors<kPartChannels / 2> {
  static_assert(kCount == 1);
  const RowFormat& format;
  u32 scales = 0;

  Nvfp4Part(int part, const RowFormat& row) : Vectors(part, row.value_bytes), format(row) {}

  bool inside() const { return first_byte < row_bytes; }
  int scale_byte() const { return first_byte / (kNvfp4Block / 2); }

  void read(const Rows& from, i64 token) {
    if (!inside()) return;
    const uint4* source = reinterpret_cast<const uint4*>(from.values_of(0, token) + 4 * first_byte);
    const uint4 wide[4] = {source[0], source[1], source[2], source[3]};
    const Nvfp4Scaling scaling(format.global_scale, format.format == FORMAT_NVFP4_EXPONENTS);
    uint4& codes = vectors[0];
    scales = scaling.quantise(wide[0], wide[1], codes.x, codes.y);
    scales |= scaling.quantise(wide[2], wide[3], codes.z, codes.w) << 8;
  }

  void send(u8* slot) const {
    store(slot);
    if (inside()) *reinterpret_cast<u16*>(slot + row_bytes + scale_byte()) = scales;
  }

  void receive(const u8* slot) {
    load(slot);
    if (!inside()) return;
    // Every lane gets its own two at the bottom, so that the part can be sent on.
    scales = __ldcg(reinterpret_cast<const u32*>(slot + row_bytes) + scale_byte() / 4) >> scale_byte() % 4 * 8;
  }

  void place(const Rows& to, int matrix, int row) const {
    store(to.values_of(matrix, row));
    if (!inside() || scale_byte() % 4 != 0) return;
    to.scales[nvfp4_scale_word(matrix, row, scale_byte() / 4, ceil_div(to.count, 128), format.scale_words)] = scales;
  }
};

// A part in any format, and with the first part of a packed row the token's top-k weights.
template <class Part>
struct Payload : Part {
  const int weight_at;
  const bool has_weight;
  u32 weight = 0;

  Payload(int part, const RowFormat& row)
      : Part(part, row),
        weight_at(row.weights_at() + 4 * lane_index()),
        has_weight(kPacked && part == 0 && lane_index() < row.weights) {}

  void read(const Call& call, const Rows& from, i64 token) {
    if (has_weight) weight = from.weights[token * call.topk + lane_index()];
    Part::read(from, token);
  }

  void send(u8* slot) const {
    Part::send(slot);
    if (has_weight) *reinterpret_cast<u32*>(slot + weight_at) = weight;
  }

  void receive(const u8* slot) {
    if (has_weight) weight = __ldcg(reinterpret_cast<const u32*>(slot + weight_at));
    Part::receive(slot);
  }
};

// All ones is NaN in every floating-point format.
constexpr u32 kNanBits = ~0u;

inline void fill_bytes(u8* row, int bytes, u32 bits) {
#pragma unroll 1
  for (int byte = 16 * lane_index(); byte < bytes; byte += 16 * kLanes) {
    *reinterpret_cast<uint4*>(row + byte) = {bits, bits, bits, bits};
  }
}

}  // namespace exchange
