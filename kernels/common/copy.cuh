// Asynchronous copies between global and shared memory.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-asynchronous-copy
#pragma once

#include "common/basics.cuh"

// Describes a stack of matrices to TMA. Go encodes it.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Bytes that are read once should be the first to leave L2. These are what `createpolicy` gives for evict_first, and
// what a copy without a policy carries. The instruction's evict_normal differs, and made shared operands a fifth
// slower.
constexpr u64 kReadOnce = 0x12F0000000000000, kDefaultPolicy = 0x1000000000000000;

inline void load_box(u32 target, const TensorMap& map, int column, int row, int matrix, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "l"(policy)
      : "memory");
}

// Delivers the box, and counts its bytes, at the same addresses in both blocks of a cluster.
inline void load_box_for_pair(u32 target, const TensorMap& map, int column, int row, int matrix, u32 barrier,
                              u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "h"(u16(0b11)), "l"(policy)
      : "memory");
}

// Orders the ordinary writes to shared memory that this thread has seen before a store_box that reads them.
inline void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void store_box(const TensorMap& map, int column, int row, int matrix, u32 source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(column), "r"(row), "r"(matrix), "r"(source)
               : "memory");
}

inline void prefetch_box(const TensorMap& map, int column, int row, int matrix) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(column), "r"(row),
               "r"(matrix));
}

// Brings the bytes around an address into L2. It has no branch, so the warp keeps its uniform registers.
inline void prefetch_address(bool wanted, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(u32(wanted)), "l"(source));
}

// Brings bytes into L2. Both the address and the size are multiples of 16.
inline void prefetch_bytes(const void* source, int bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source), "r"(bytes), "l"(policy));
}

// Adds the box to what is there, in the map's element type.
inline void add_box(const TensorMap& map, int column, int row, int matrix, u32 source) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(column), "r"(row), "r"(matrix), "r"(source)
               : "memory");
}

inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
inline void wait_until_stores_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Returns once they have been written too, as far as this thread's later accesses can tell.
inline void wait_until_stores_have_landed() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
}

// Both addresses and the size are multiples of 16 bytes.
inline void load_bytes(u32 target, const void* source, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

inline void load_word(bool wanted, u32 target, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4; }" ::"r"(u32(wanted)),
               "r"(target), "l"(source)
               : "memory");
}

// Keeps the barrier from passing until every load_word of this thread has landed. It does not count as an arrival.
inline void hold_for_words(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
