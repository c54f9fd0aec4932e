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
    if (threadIdx.x == 0) shared().ready_warps = shared().is_posting = 0;
  }

  // For a whole warp, after it has written or read some rows. for_each(leave) calls leave(mark) in some of its lanes.
  // `finish` must follow before it waits or ends.
  template <class ForEach, class Post>
  static void leave(ForEach for_each, Post post) {
    // It posts them itself if its last ones are still there, since the fence for those may already have begun.
    const bool has_room = !has_own();
    release();
    for_each([&](Mark mark) {
      if (has_room && own() == Mark::kNone) {  // a lane has several if there are more ranks than lanes
        own() = mark.bits;
      } else {
        asm volatile("fence.acq_rel.sys;" ::: "memory");
        post(mark);
      }
    });
    if (!has_room || !has_own()) return;
    release();
    if (lane_index() == 0) atomicOr(&shared().ready_warps, 1u << threadIdx.x / kLanes);
    try_to_post(post);
  }

  // For a whole warp: returns once its own marks have been posted, or have been taken by a warp that is posting.
  template <class Post>
  static void finish(Post post) {
    while (has_own() && !try_to_post(post)) __nanosleep(100);
  }

 private:
  struct Shared {
    u32 waiting[kWarps][kLanes];
    u32 ready_warps, is_posting;
  };

  static Shared& shared() {
    __shared__ Shared marks;
    return marks;
  }

  static volatile u32& own() {
    u32 thread;  // read afresh, or the compiler keeps the address in a register, and has none to spare
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return shared().waiting[thread / kLanes][thread % kLanes];
  }

  static bool has_own() { return __any_sync(kAllLanes, own() != Mark::kNone); }

  // Orders what the warp has done before what it does next, for this block. The system fence of the warp that posts its
  // marks extends that order to the peers.
  static void release() {
    __syncwarp();
    asm volatile("fence.acq_rel.cta;" ::: "memory");
  }

  // It is false if another warp is posting.
  template <class Post>
  static bool try_to_post(Post post) {
    if (!uniform(lane_index() == 0 && !atomicExch(&shared().is_posting, 1))) return false;
    u32 warps = uniform(lane_index() == 0 ? atomicExch(&shared().ready_warps, 0) : 0);
    Link::release_rows();
    if (lane_index() == 0) atomicExch(&shared().is_posting, 0);
#pragma unroll 1
    for (; warps; warps &= warps - 1) {
      volatile u32& place = shared().waiting[lowest_lane(warps)][lane_index()];
      const Mark mark(place);
      __syncwarp();  // the owner may leave new marks once it sees that these have gone
      if (mark.bits == Mark::kNone) continue;
      place = Mark::kNone;
      post(mark);
    }
    return true;
  }
};

}  // namespace exchange
