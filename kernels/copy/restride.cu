// Copies a stack of matrices from one set of strides to another. The target's rows are the contiguous ones.
#include "common/basics.cuh"

constexpr int kPatch = PATCH;

struct Strided {
  FIELDS(Strided);  // strided in pkg/restride/restride.go

  template <class Element>
  Element* at(i64 matrix, i64 row, i64 column) const {
    return reinterpret_cast<Element*>(data) + matrix * matrix_stride + row * row_stride + column * column_stride;
  }
};

STRUCT(Params);  // params in pkg/restride/restride.go

inline i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Any strides. Neighbouring threads take neighbouring columns, so writes coalesce. Each takes several rows, which
// are neighbours in a transposed source.
template <class Element>
inline void copy_elements(const Params& p) {
  const i64 strips = (p.rows + kPatch - 1) / kPatch, strip = thread_index() / p.columns;
  const i64 matrix = strip / strips, first = strip % strips * kPatch, column = thread_index() % p.columns;
  if (matrix >= p.matrices) return;
  Element values[kPatch] = {};
#pragma unroll
  for (int i = 0; i < kPatch; i++) {
    if (first + i < p.rows) values[i] = *p.source.at<Element>(matrix, first + i, column);
  }
#pragma unroll
  for (int i = 0; i < kPatch; i++) {
    if (first + i < p.rows) *p.target.at<Element>(matrix, first + i, column) = values[i];
  }
}

extern "C" __global__ void moego_copy_1(const __grid_constant__ Params p) { copy_elements<u8>(p); }
extern "C" __global__ void moego_copy_2(const __grid_constant__ Params p) { copy_elements<u16>(p); }
extern "C" __global__ void moego_copy_4(const __grid_constant__ Params p) { copy_elements<u32>(p); }

// Transposes aligned bytes, an 8x8 patch to a thread, in registers. A warp takes 8 patches down and 4 across, so it
// reads and writes whole sectors.
extern "C" __global__ void moego_transpose_bytes(const __grid_constant__ Params p) {
  static_assert(kPatch == sizeof(u64));
  const i64 down = (p.rows + 63) / 64, across = (p.columns + 31) / 32, warp = thread_index() / kLanes;
  const i64 matrix = warp / across / down;
  const i64 row = warp / across % down * 64 + lane_index() / 4 * kPatch;
  const i64 column = warp % across * 32 + lane_index() % 4 * kPatch;
  if (matrix >= p.matrices || row >= p.rows || column >= p.columns) return;
  uint2 lines[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; i++) lines[i] = *reinterpret_cast<uint2*>(p.source.at<u8>(matrix, row, column + i));
#pragma unroll
  for (int i = 0; i < kPatch; i++) {
    auto pair = [&](int line) {
      const uint2 one = lines[line], other = lines[line + 1];
      return __byte_perm(i < 4 ? one.x : one.y, i < 4 ? other.x : other.y, 0x40 + 0x11 * (i % 4));
    };
    *reinterpret_cast<uint2*>(p.target.at<u8>(matrix, row + i, column)) = {__byte_perm(pair(0), pair(2), 0x5410),
                                                                           __byte_perm(pair(4), pair(6), 0x5410)};
  }
}
