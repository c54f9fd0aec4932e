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

// Values 0 and 2, 1 and 3, 4 and 6, and 5 and 7.
inline Fragment widen_fp4(u32 codes) {
  const u32 even = codes << 4 & 0x80808080 | codes << 1 & 0x0E0E0E0E,
            odd = codes & 0x80808080 | codes >> 3 & 0x0E0E0E0E;
  return {__byte_perm(even, 0, 0x1404), __byte_perm(odd, 0, 0x1404), __byte_perm(even, 0, 0x3424),
          __byte_perm(odd, 0, 0x3424)};
}

// Bytes 1 and 3. Only NaN's code carries, and so fills the exponent.
inline u32 shift_fp8(u32 codes) {
  const u32 magnitudes = codes >> 1 & 0x3F803F80;
  return codes & 0x80008000 | magnitudes | magnitudes + 0x00800080 & 0x40004000;
}

inline void widen_fp8(u32 codes, u32& first, u32& second) {
  if constexpr (kShiftsFp8) {
    first = shift_fp8(codes << 8), second = shift_fp8(codes);
  } else {
    if constexpr (A_BITS == 4 || B_BITS == 4) codes = __byte_perm(codes, 0, 0x3120);
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(first), "=r"(second)
        : "r"(codes));
  }
}

// Bytes past `bytes` become zeros.
template <int kSize>
inline void copy_async(void* target, const void* source, int bytes) {
  const u32 address = __cvta_generic_to_shared(target);
  if constexpr (kSize == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
  }
}

// With `kSpreads`, rows are dealt to a warp's four squares two at a time, so that a lane's sums are neighbours in d.
template <int kRows, int kBits, int kDepth, ScaleKind kKind, bool kSpreads>
struct Side {
  static constexpr int kStepBytes = kStepDepth * kBits / 8, kRowBytes = kStageDepth * kBits / 8;
  static constexpr bool kPacked = kKind != ScaleKind::kFloat;
  static constexpr int kBlockWords = kPacked ? ceil_div(kScaleBlock / kDepth, 4) : kScaleBlock / kDepth;
  static constexpr float kGain = kBits == 4 ? kFp4Gain : kBits == 8 && !kMultipliesFp8 ? kFp8Gain : 1;

  // A step's rows lie side by side, so a warp reads 8 of them as one run. The spare row spreads a row's steps over the
  // banks.
  struct alignas(16) Stage {
    u8 values[kStageBlocks * kBlockSteps][kRows + 1][kStepBytes];
    u32 scales[kStageBlocks][kBlockWords][kScaled ? kRows : 4];
  };

  // The row of the tile that a row of a stage holds.
  static constexpr int row_at(int place) { return kSpreads ? place & ~30 | place << 2 & 24 | place >> 2 & 6 : place; }

  class Loader {
   public:
    Loader(const Operand& o, const Tile& tile, int first_row, int first_scale_row, int rows)
        : o(o),
          depth(tile.depth),
          first_block(tile.first_scale_block),
          rows_left(rows - row_at(threadIdx.x / kChunks)) {
      values = o.values + tile.group * o.group_stride + (first_row + row_at(threadIdx.x / kChunks)) * o.pitch +
               i64(tile.first_k) * kBits / 8 + chunk_byte();
      const int row = (first_scale_row + threadIdx.x % kRows) / o.scale_rows;
      const i64 offset = o.shuffled_stride
                             ? row / 128 * o.shuffled_stride + (row % 32 * 4 + row % 128 / 32) * o.scale_row_stride
                             : row * o.scale_row_stride;
      scales = threadIdx.x % kRows < rows ? o.scales + tile.group * o.scale_group_stride + offset : nullptr;
    }

    // Rows that do not exist are left as they were, and reach only sums that are not stored.
    void load(Stage& stage, int index) const {
      const int bytes =
          max(0, min(16, int(u32(depth) / 2 * kBits / 4 + depth % 2 * kBits / 8 - index * kRowBytes) - chunk_byte()));
      u8* const target = stage.values[chunk_byte() / kStepBytes][threadIdx.x / kChunks] + chunk_byte() % kStepBytes;
      const u8* const source = values + i64(index) * kRowBytes;
#pragma unroll
      for (int place = 0; place < kRows; place += kThreads / kChunks) {
        if (row_at(place) < rows_left)
          copy_async<16>(target + place * kStepBytes, source + row_at(place) * o.pitch, bytes);
      }
#pragma unroll
      for (int first = 0; kScaled && first < kStageBlocks * kBlockWords; first += kThreads / kRows) {
        const int word = first + threadIdx.x / kRows, in_block = word % kBlockWords;
        if (!scales || word >= kStageBlocks * kBlockWords) continue;
        const int block = index * kStageBlocks + word / kBlockWords;
        const int column = kPacked && kDepth == kScaleBlock ? (first_block + block) / 4
                                                            : (first_block + block) * kBlockWords + in_block;
        const bool exists = block * kScaleBlock + in_block * (kScaleBlock / kBlockWords) < depth;
        copy_async<4>(&stage.scales[0][0][0] + word * kRows + threadIdx.x % kRows,
                      scales + column * o.scale_word_stride, 4 * exists);
      }
    }

   private:
    static constexpr int kChunks = kRowBytes / 16;
    static int chunk_byte() { return threadIdx.x % kChunks * 16; }

    const Operand& o;
    const int depth, first_block, rows_left;
    const u8* values;
    const u32* scales;
  };

  // With scales for each 16, the first two words must be of the step's first half.
  static Fragment read(const Stage& stage, int step, int first_place) {
    const u8* row = stage.values[step][first_place + lane_index() / 4];
    const u32* words = reinterpret_cast<const u32*>(row);
    const int quarter = lane_index() % 4;
    if constexpr (kBits == 16) {
      const uint4 vector = reinterpret_cast<const uint4*>(row)[quarter];
      return {vector.x, vector.y, vector.z, vector.w};
    } else if constexpr (kBits == 4) {
      return widen_fp4(kSumDepth > 16
                           ? words[quarter]
                           : __byte_perm(words[quarter / 2], words[2 + quarter / 2], quarter % 2 ? 0x7632 : 0x5410));
    } else {
      const uint2 codes =
          kSumDepth > 16 ? reinterpret_cast<const uint2*>(row)[quarter] : uint2{words[quarter], words[4 + quarter]};
      Fragment fragment = {codes.x, codes.y};
      if constexpr (!kMultipliesFp8) {
        widen_fp8(codes.x, fragment.words[0], fragment.words[1]);
        widen_fp8(codes.y, fragment.words[2], fragment.words[3]);
      }
      return fragment;
    }
  }

  // The scales of some neighbouring rows for the values `k` into a stage. `block` is the stage's first among the
  // scales, and `depth` is what is left of K there: a word's spare bytes may hold anything.
  template <int kCount>
  static void read_scales(const Stage& stage, int k, int row, int block, int depth, float (&scales)[kCount]) {
    const int index = k % kScaleBlock / kDepth;
    const u32* words = stage.scales[k / kScaleBlock][kPacked ? index / 4 : index] + row;
    words = static_cast<const u32*>(__builtin_assume_aligned(words, kCount < 4 ? 4 * kCount : 16));
    const int byte = (kDepth == kScaleBlock ? block + k / kScaleBlock : index) % 4;
    const u32 exponent = k / kDepth * kDepth < depth ? 0x7F800000 : 0;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if constexpr (kKind == ScaleKind::kE4m3) {
        scales[i] = from_e4m3(words[i] >> 8 * byte & 0xFF);
      } else {
        scales[i] =
            __uint_as_float(!kPacked ? words[i] : (byte < 3 ? words[i] << (23 - 8 * byte) : words[i] >> 1) & exponent);
      }
    }
  }
};

using Left = Side<kTileRows, A_BITS, A_DEPTH, ScaleKind(A_SCALES), false>;
using Right = Side<kTileColumns, B_BITS, B_DEPTH, ScaleKind(B_SCALES), kSquares == 4>;

struct Shared {
  Left::Stage a[kStages];
  Right::Stage b[kStages];
  u32 largest[kTileRows][kWarpsAcross];  // see store_gated
};
static_assert(sizeof(Shared) == SHARED_BYTES);
