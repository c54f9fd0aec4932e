// One operand's way through shared memory: `Loader` fills a stage by cp.async, and a warp reads fragments from it.
#pragma once

#include "common/e4m3.cuh"
#include "portable_gemm/config.cuh"

// A lane's eight values of a step, as mma takes them: pairs of 16 bits, or FP8 in the first two words. Which eight they
// are does not matter to a sum, as long as both operands agree.
struct Fragment {
  u32 words[4];
};

// Moving a narrow format's bits into an FP16 gives a fixed power of two less than the value.
constexpr bool kShiftsFp8 = ARCH < 89;
constexpr float kFp4Gain = 1 << 14, kFp8Gain = kShiftsFp8 ? 1 << 8 : 1;

// Values 0 and 4, 1 and 5, 2 and 6, and 3 and 7. Left shifts run on the multiplier, which has time to spare.
inline Fragment widen_fp4(u32 codes) {
  auto spread = [](u32 signs, u32 magnitudes) {
    u32 bytes;
    asm("lop3.b32 %0, %1, %2, 0x80808080, 0xE4;" : "=r"(bytes) : "r"(signs), "r"(magnitudes));  // selects by the mask
    return bytes;
  };
  constexpr u32 kUsed = 0x8E008E00;
  const u32 even = spread(codes << 4, codes << 1), odd = spread(codes, codes >> 3);
  return {even << 8 & kUsed, odd << 8 & kUsed, even & kUsed, odd & kUsed};
}

// Bytes 1 and 3. Only NaN's code carries, and so fills the exponent.
inline u32 shift_fp8(u32 codes) {
  const u32 magnitudes = codes >> 1 & 0x3F803F80;
  return codes & 0x80008000 | magnitudes | magnitudes + 0x00800080 & 0x40004000;
}

// Gives bytes 0 and 1 and then 2 and 3, or 0 and 2 and then 1 and 3 if it shifts.
inline void widen_fp8(u32 codes, u32& first, u32& second) {
  if constexpr (kShiftsFp8) {
    first = shift_fp8(codes << 8), second = shift_fp8(codes);
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(first), "=r"(second)
        : "r"(codes));
  }
}

// Orders a lane's FP8 so that widening pairs the same values as it does in the other operand's FP4.
inline uint2 in_fp4_order(uint2 codes) {
  const auto [x, y] = codes;
  if (kAccumK == 16) return kShiftsFp8 ? codes : uint2{__byte_perm(x, 0, 0x3120), __byte_perm(y, 0, 0x3120)};
  return {__byte_perm(x, y, kShiftsFp8 ? 0x5410 : 0x5140), __byte_perm(x, y, kShiftsFp8 ? 0x7632 : 0x7362)};
}

inline void copy_chunk(u32 target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Bytes past `bytes` become zeros. That costs five more instructions, so only the stage at the end of K pays for it.
inline void copy_chunk(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}

inline void copy_word(u32 target, const u32* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// The block of K that is being multiplied.
struct Block {
  u32 in_stage, in_tile;
  int k_left;
};

constexpr int kLineBytes = 128;

// Where a byte of a row's line lies in it. Every width of read then finds its rows in different banks.
inline u32 swizzled(u32 row, u32 byte) { return byte ^ (row << 6 & 64 | row << 4 & 32 | row << 2 & 16); }

// Rows go to a warp's `kInterleave` squares two at a time, so that a lane's accumulators are neighbours in d. With
// `kUniform` all the rows have the same scales.
template <int kRows, int kBits, int kScaleK, ScaleKind kKind, int kInterleave, bool kUniform>
struct Side {
  static constexpr int kStepBytes = kStepK * kBits / 8, kRowBytes = kStageK * kBits / 8;
  static constexpr int kLines = ceil_div(kRowBytes, kLineBytes), kScaleRows = kUniform || !kScaled ? 1 : kRows;
  static constexpr bool kPacked = kKind != ScaleKind::kFloat;
  static constexpr int kBlockWords = kPacked ? ceil_div(kScaleBlock / kScaleK, 4) : kScaleBlock / kScaleK;
  static constexpr float kGain = kBits == 4 ? kFp4Gain : kBits == 8 && !kMultipliesFp8 ? kFp8Gain : 1;

  struct alignas(kLineBytes) Stage {
    u8 values[kLines][kRows][kLineBytes];
    u32 scales[kStageBlocks][kBlockWords][kScaleRows];
  };

  // The row of the tile that a row of a stage holds.
  static constexpr u32 row_at(u32 place) {
    return place & ~(8 * kInterleave - 2) | (place & 6) * kInterleave | place >> 2 & (2 * kInterleave - 2);
  }

  // Its addresses are stepped, since working them out afresh would cost as much as the multiplying.
  class Loader {
   public:
    Loader(const Operand& o, const Tile& tile, int first_row, int first_scale_row, int rows)
        : o(o), k_left(tile.k_size), rows_left(rows - row_at(own_place())) {
      values = o.values + tile.group * o.group_stride + i64(first_row + row_at(own_place())) * o.pitch +
               i64(tile.first_k) * kBits / 8 + own_byte();
      const u32 row = (first_scale_row + threadIdx.x % kScaleRows) / o.scale_rows;
      const i64 offset = o.shuffled_stride
                             ? row / 128 * o.shuffled_stride + (row % 32 * 4 + row % 128 / 32) * o.scale_row_stride
                             : row * o.scale_row_stride;
      const u32 first_word = u32(tile.first_scale) / (kPacked ? 4 : 1);
      scales = o.scales + tile.group * o.scale_group_stride + offset + first_word * o.scale_word_stride;
      has_scales = kScaled && threadIdx.x % kScaleRows < rows;
    }

    // Rows that do not exist are left as they were, and reach only accumulators that are not stored.
    template <bool kWhole>
    void load_next(Stage& stage) {
      const u32 start = __cvta_generic_to_shared(&stage);
      const u32 target = start + (own_byte() / kLineBytes * kRows + own_place()) * kLineBytes;
#pragma unroll(kWhole ? kRows : 1)
      for (u32 place = 0; place < kRows; place += kThreads / kChunks) {
        const u32 to = target + place * kLineBytes + swizzled(own_place() + place % 8, own_byte() % kLineBytes);
        const u8* from = values + u64(row_at(place)) * o.pitch;
        if (int(row_at(place)) >= rows_left) continue;
        if constexpr (kWhole) copy_chunk(to, from);
        if constexpr (!kWhole) copy_chunk(to, from, max(0, min(16, k_left * kBits / 8 - int(own_byte()))));
      }
#pragma unroll
      for (u32 first = 0; first < kStageBlocks * kBlockWords; first += kThreads / kScaleRows) {
        const u32 word = first + (kThreads == kScaleRows ? 0 : threadIdx.x / kScaleRows);
        const u32 column = kPacked && kScaleK == kScaleBlock ? (block + word) / 4 : block * kBlockWords + word;
        const u32 index = first * kScaleRows + threadIdx.x;
        if (!has_scales || word >= kStageBlocks * kBlockWords) continue;
        if (kWhole || int(word * (kScaleBlock / kBlockWords)) < k_left) {
          copy_word(start + sizeof(stage.values) + 4 * index, scales + column * o.scale_word_stride);
        } else {
          stage.scales[0][0][index] = 0;
        }
      }
      values += kRowBytes, block += kStageBlocks, k_left -= kStageK;
    }

   private:
    static constexpr int kChunks = kRowBytes / 16;
    static u32 own_place() { return threadIdx.x / kChunks; }
    static u32 own_byte() { return threadIdx.x % kChunks * 16; }

    const Operand& o;
    u32 block = 0;
    int k_left, rows_left;
    bool has_scales;
    const u8* values;
    const u32* scales;
  };

  template <class Word>
  static Word word_at(const Stage& stage, u32 step, u32 first_place, u32 byte) {
    const u32 row = threadIdx.x % kLanes / 4, line = step * kStepBytes / kLineBytes;
    return *reinterpret_cast<const Word*>(stage.values[line][first_place + row] +
                                          (swizzled(row, byte) ^ step * kStepBytes % kLineBytes));
  }

  // With scales for each 16, the first two words must be of the step's first half.
  static Fragment read(const Stage& stage, const Block& block, u32 step_in_block, int first_place) {
    const u32 quarter = threadIdx.x % 4, step = block.in_stage * kBlockSteps + step_in_block;
    auto word = [&](u32 index) { return word_at<u32>(stage, step, first_place, 4 * index); };
    if constexpr (kBits == 16) {
      const uint4 vector = word_at<uint4>(stage, step, first_place, 16 * quarter);
      return {vector.x, vector.y, vector.z, vector.w};
    } else if constexpr (kBits == 4) {
      return widen_fp4(kAccumK > 16
                           ? word(quarter)
                           : __byte_perm(word(quarter / 2), word(2 + quarter / 2), quarter % 2 ? 0x7362 : 0x5140));
    } else {
      uint2 codes = kAccumK > 16 ? word_at<uint2>(stage, step, first_place, 8 * quarter)
                                 : uint2{word(quarter), word(4 + quarter)};
      if constexpr (A_BITS == 4 || B_BITS == 4) codes = in_fp4_order(codes);
      Fragment fragment = {codes.x, codes.y};
      if constexpr (!kMultipliesFp8) {
        widen_fp8(codes.x, fragment.words[0], fragment.words[1]);
        widen_fp8(codes.y, fragment.words[2], fragment.words[3]);
      }
      return fragment;
    }
  }

  // The scales of some neighbouring rows for the values `k` into a block. Past the end of K, a word's spare bytes may
  // hold anything.
  template <int kCount>
  static void read_scales(const Stage& stage, const Block& block, int k, int row, float (&scales)[kCount]) {
    const int index = k / kScaleK;
    const u32* words = stage.scales[block.in_stage][kPacked ? index / 4 : index] + (kUniform ? 0 : row);
    if constexpr (!kUniform)
      words = static_cast<const u32*>(__builtin_assume_aligned(words, kCount < 4 ? 4 * kCount : 16));
    const u32 byte = (kScaleK == kScaleBlock ? block.in_tile : index) % 4;
    const u32 exponent = index * kScaleK < block.k_left ? 0x7F800000 : 0;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const u32 word = words[kUniform ? 0 : i];
      if constexpr (kKind == ScaleKind::kE4m3) {
        scales[i] = from_e4m3(word >> 8 * byte & 0xFF);
      } else {
        scales[i] = __uint_as_float(!kPacked ? word : (byte < 3 ? word << (23 - 8 * byte) : word >> 1) & exponent);
      }
    }
  }
};

using Left = Side<kTileRows, A_BITS, A_SCALE_K, ScaleKind(A_SCALES), 1, false>;
using Right = Side<kTileColumns, B_BITS, B_SCALE_K, ScaleKind(B_SCALES), kSquares, B_UNIFORM>;

struct Shared {
  Left::Stage a[kStages];
  Right::Stage b[kStages];
  u32 largest[kTileRows][kWarpsAcross];  // see store_gated
};
static_assert(sizeof(Shared) == SHARED_BYTES);
