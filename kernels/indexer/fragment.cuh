// The operands of mma.sync: E4M3 where the GPU has it, FP16 for FP8 where it does not, and BF16 for MX formats.
// A dot product may take its values in any order that both sides share, so a lane takes one quarter of a row as it
// lies. https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-instructions-mma
#pragma once

#include "indexer/work.cuh"

constexpr bool kWidens = kMx || ARCH < 89;
constexpr int kStoredWords = kRowBytes / 16, kSteps = kDim / (kWidens ? 16 : 32);
constexpr float kProductGain = kWidens && !kMx ? 256 * 256 : 1;

// The high bytes of two halves become FP16 at 1/256 of their value. NaN's code needs its exponent filled.
inline u32 e4m3_to_fp16(u32 word) {
  const u32 magnitudes = word & 0x7F007F00, nans = (magnitudes + 0x01000100) & 0x80008000;
  return (word & 0x80008000) | (magnitudes | nans) >> 1;
}

inline u32 multiply_bf16(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

// The low nibbles of two halves become BF16 at 2^-126 of their value, which two exact products put right.
inline u32 e2m1_to_bf16(u32 word, u32 scales) {
  constexpr u32 kTwoToThe126 = 0x7E807E80;
  return multiply_bf16(multiply_bf16((word & 0x00070007) << 6 | (word & 0x00080008) << 12, kTwoToThe126), scales);
}

// The high bytes of two halves likewise, from 2^-120 of their value. NaN's code needs its exponent filled.
inline u32 e4m3_to_bf16(u32 word, u32 scales) {
  constexpr u32 kTwoToThe120 = 0x7B807B80;
  const u32 magnitudes = word & 0x7F007F00, nans = (magnitudes + 0x01000100) & 0x80008000;
  const u32 small = (word & 0x80008000) | magnitudes >> 4 | (nans >> 15) * 0x7800;
  return multiply_bf16(multiply_bf16(small, kTwoToThe120), scales);
}

// The byte in both halves. The top bit of the fraction makes 2^-127 of the byte 0, and NaN of the byte 255.
inline u32 ue8m0_to_bf16(u32 byte) { return byte * 0x00800080 | (byte == 0 || byte == 255 ? 0x00400040 : 0); }

struct Fragment {
  uint2 steps[kSteps];

  // Only MX formats have exponents: a byte for each 32 values.
  void read(const u8* row, u32 exponents) {
    struct alignas(kStoredWords >= 4 ? 16 : 8) Quarter {
      u32 words[kStoredWords];
    };
    const int quarter = lane_index() % 4;
    const Quarter stored = reinterpret_cast<const Quarter*>(row)[quarter];
    const u32 scales = ue8m0_to_bf16(exponents >> quarter * kDim / 128 * 8 & 0xFF);
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      if constexpr (kFp4) {
        const u32 word = stored.words[step / 2] >> step % 2 * 8;
        steps[step] = {e2m1_to_bf16(word, scales), e2m1_to_bf16(word >> 4, scales)};
      } else if constexpr (kMx) {
        steps[step] = {e4m3_to_bf16(stored.words[step] << 8, scales), e4m3_to_bf16(stored.words[step], scales)};
      } else if constexpr (kWidens) {
        steps[step] = {e4m3_to_fp16(stored.words[step] << 8), e4m3_to_fp16(stored.words[step])};
      } else {
        steps[step] = {stored.words[2 * step], stored.words[2 * step + 1]};
      }
    }
  }
};

// A lane's `upper` key is the row of its group of four lanes, and its `lower` one is 8 rows on.
inline void multiply_step(float (&sums)[4], uint2 upper, uint2 lower, uint2 q) {
#define MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "               \
      "{%0,%1,%2,%3};"                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(q.x), "r"(q.y))
  if constexpr (kMx) {
    MMA("m16n8k16", "bf16");
  } else if constexpr (kWidens) {
    MMA("m16n8k16", "f16");
  } else {
    MMA("m16n8k32", "e4m3");
  }
#undef MMA
}
