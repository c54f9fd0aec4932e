// Spreads a tile's stores over the time of the next tile. TMA takes its work in order, so a whole tile at once would
// keep the loads waiting for longer than the ring lasts. Nothing here affects a result.
#pragma once

#include "gemm/config.cuh"

inline u32 sm_cycles() {
  u32 cycles;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
  return cycles;
}

// A sleep can last twice as long as is asked, and a nanosecond is up to two cycles. Hence the quarter.
inline void sleep_until(u32 start, u32 cycles) {
  constexpr u32 kShortestSleep = 128;
  for (u32 passed; (passed = sm_cycles() - start) < cycles && cycles - passed > kShortestSleep;) {
    __nanosleep((cycles - passed) / 4);
  }
}

// Expects a tile to take as long as the previous one did, or less if it has less work. The output warp spends at most
// 7/8 of that on pauses, so the consumers do not wait for it.
class Pace {
 public:
  // Called when a tile has been staged. `next_work` is 0 if no tile follows.
  void measure(int work, int next_work) {
    const u32 now = sm_cycles();
    expected = 0;
    if (next_work > 0) expected = min(kMostCycles, (now - last_staged) / work * min(next_work, work));
    last_staged = now;
  }

  u32 cycles_for_stores() const { return max(expected * 5 / 8, kStoreLatency) - kStoreLatency; }

  // A block's first tile has only the tensor core's time to go by.
  u32 cycles_for_prefetch(int k_stages) const { return min(kMostCycles, max(expected, k_stages * kStageCycles)) / 4; }

 private:
  static constexpr u32 kStageCycles = kStageBlocks * kTileRows * kTileColumns / 32;
  static constexpr u32 kStoreLatency = 1000;
  static constexpr u32 kMostCycles = 24000;  // which also bounds the harm of a time that includes a preemption

  u32 last_staged = sm_cycles(), expected = 0;
};
