// Types and small helpers for every kernel. NVRTC comes without the toolkit's headers, so instructions are inline PTX:
// https://docs.nvidia.com/cuda/parallel-thread-execution/
// ARCH is the architecture to write for, such as 90 for Hopper.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The fields of a struct that Go declares and documents: see pkg/jit/structs.go.
#define FIELDS(name) FIELDS_OF_##name

// Such a struct, where it has no methods.
#define STRUCT(name) \
  struct name {      \
    FIELDS(name);    \
  }

constexpr int kLanes = 32;
constexpr u32 kAllLanes = 0xFFFFFFFF;
constexpr int kScaleBlock = 128;  // the number of values along a row that share a scale

constexpr int ceil_div(int x, int y) { return (x + y - 1) / y; }

constexpr u32 align_up(u32 x, u32 unit) { return (x + unit - 1) / unit * unit; }

inline int lane_index() { return threadIdx.x % kLanes; }

// Tells the compiler that a value is the same in all lanes, so that it can live in a uniform register.
inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

inline int warp_index() { return uniform(threadIdx.x / kLanes); }

// True in one lane of the warp, always the same. Unlike a test of the lane's index, it tells the compiler so.
inline bool one_lane() {
  if constexpr (ARCH < 90) return lane_index() == 0;
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

inline u32 lanes_below() { return (1u << lane_index()) - 1; }

inline int lowest_lane(u32 lanes) { return __ffs(lanes) - 1; }

template <class Integer>
inline Integer sum_through_this_lane(Integer value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Integer earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

inline u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
inline float high_bf16(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Dependent launch: a kernel may start while the previous one runs. Until this returns it may prefetch a tensor into
// L2, but not read or write one.
inline void wait_for_previous_kernel() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

inline void allow_next_kernel() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

// Fault records live in mapped host memory. Each is one word, so the host never reads half of one.
inline void record_fault(u64* record, u64 value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(record), "l"(value) : "memory");
}

// The form that pkg/fault reads.
inline void record_fault(u64* record, u32 index, u32 value) { record_fault(record, u64(index + 1) << 32 | value); }
