// A ring's mark must follow a system fence, which costs a trip over the link. So a block fences its rows in batches. A
// warp leaves its marks in shared memory. If no other is in a fence, it then fences and posts all that have gathered;
// otherwise it goes on with its next row. It sees its own marks out before it waits or ends, so none holds up a peer.
#pragma once

#include "exchange/handle.cuh"

namespace exchange {

enum MarkKind { kFilled, kFreed };

// A peer, a kind and a row in one word.
struct Mark {
  static constexpr u32 kRowBits = 23, kNone = ~0u;
  static_assert(MAX_RING_ROWS < 1 << kRowBits && kMaxRanks <= 1 << (31 - kRowBits));
  u32 bits;

  explicit Mark(u32 bits) : bits(bits) {}
  Mark(MarkKind kind, int peer, u32 row) : bits((2 * peer + kind) << kRowBits | row) {}

  int peer() const { return bits >> (kRowBits + 1); }
  MarkKind kind() const { return MarkKind(bits >> kRowBits & 1); }
  u32 row() const { return bits % (1 << kRowBits); }
};

// `post` writes a mark to its peer.
class Marks {
 public:
  // For a whole block, before a sync.
  static void clear() {
    own() = Mark::kNone;
    if (threadIdx.x == 0) shared().is_posting = false;
  }

  // Orders the warp's writes, or its reads, before the marks that it leaves next. The system fence of the warp that
  // posts them extends that order to the peers.
  static void release() {
    __syncwarp();
    asm volatile("fence.acq_rel.cta;" ::: "memory");
  }

  // For one lane, which has room for one mark.
  template <class Post>
  static void leave(Mark mark, Post post) {
    if (own() == Mark::kNone) {
      own() = mark.bits;
      return;
    }
    asm volatile("fence.acq_rel.sys;" ::: "memory");
    post(mark);
  }

  // For a whole warp. It is false if another is posting.
  template <class Post>
  static bool try_to_post(Post post) {
    if (!__any_sync(kAllLanes, lane_index() == 0 && !atomicExch(&shared().is_posting, true))) return false;
    release();  // pairs with the last holder's, so that no mark is posted twice
    volatile u32* const waiting = shared().waiting + lane_index();
    u32 warps = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++) warps |= u32(waiting[warp * kLanes] != Mark::kNone) << warp;
    Link::release_rows();
#pragma unroll 1
    for (; warps; warps &= warps - 1) {
      volatile u32& place = waiting[lowest_lane(warps) * kLanes];
      const Mark mark(place);
      place = Mark::kNone;
      post(mark);
    }
    release();
    if (lane_index() == 0) atomicExch(&shared().is_posting, false);
    return true;
  }

  // For a whole warp: returns once its own marks have been posted.
  template <class Post>
  static void finish(Post post) {
    while (__any_sync(kAllLanes, own() != Mark::kNone)) {
      if (!try_to_post(post)) __nanosleep(200);
    }
  }

 private:
  struct Shared {
    u32 waiting[kThreads];  // a row of lanes for each warp
    int is_posting;
  };

  static Shared& shared() {
    __shared__ Shared marks;
    return marks;
  }

  // Each warp's row is in another order, since most marks come from the first lanes and a lane posts its own one by
  // one.
  static volatile u32& own() {
    u32 thread;  // read afresh, or the compiler keeps the address in a register, and has none to spare
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return shared().waiting[thread ^ thread / kLanes];
  }
};

}  // namespace exchange
