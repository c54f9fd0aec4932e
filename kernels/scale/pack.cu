// Packs FP32 powers of two into UE8M0, four exponents to a word. pkg/scale has the CPU's twin of each kernel.
// Group layouts come from device memory, so no address depends on them unchecked.
#include "common/basics.cuh"

constexpr int kThreads = THREADS;
constexpr int kTileRows = TILE_ROWS, kTileWords = TILE_WORDS;  // a block's share of an MN-major result
constexpr int kStripColumns = STRIP_COLUMNS;                   // a block's share of a K-grouped result's row
constexpr int kScalesPerWord = 4;
constexpr u32 kSignAndMantissa = 0x807FFFFF;
constexpr u32 kNanByte = 0xFF, kNanWord = 0xFFFFFFFF;  // what could not be packed must not pass for a scale

STRUCT(Source);  // source in pkg/scale/gpu.go

STRUCT(Groups);  // groups in pkg/scale/gpu.go

STRUCT(MNMajorParams);  // mnMajorParams in pkg/scale/gpu.go

STRUCT(KGroupedParams);  // kGroupedParams in pkg/scale/gpu.go

// Packs up to four scales, from `first` on. They run down a column if `down`, and else along a row.
inline u32 pack_word(const Source& source, const u32* first, int row, int count, bool down) {
  u32 bits[kScalesPerWord], word = 0;
#pragma unroll
  for (int i = 0; i < kScalesPerWord; i++) {
    bits[i] = i < count ? first[i * (down ? source.row_stride : source.column_stride)] : 0;
  }
#pragma unroll
  for (int i = 0; i < kScalesPerWord; i++) {
    const bool lossy = bits[i] & kSignAndMantissa, is_nan = (bits[i] & 0x7FFFFFFF) > 0x7F800000;
    if (lossy && !is_nan) record_fault(source.lossy_fault, down ? row + i : row, bits[i]);
    word |= (lossy ? kNanByte : bits[i] >> 23) << 8 * i;
  }
  return word;
}

struct Span {
  i64 start, size;  // the size is negative if the group ends before it starts
};

// Reads the entries as end offsets. A group starts at the first aligned place after the previous one's end.
inline Span span_of(const Groups& groups, int group) {
  const u32 previous = group ? max(groups.entries[group - 1], 0) : 0, alignment = groups.alignment;
  const i64 start = (previous + alignment - 1) / alignment * alignment, end = groups.entries[group];
  return {start, end == previous ? 0 : end - start};
}

// A row in no group is padding, unless it may belong to a group that is out of range.
enum class RowKind { kInGroup, kPadding, kUnknown };

// For a row of this block's tile. The block's threads share out the groups.
inline RowKind kind_of_row(const MNMajorParams& p, int first_row, int tile_row) {
  bool saw_bad_group = false;
  __shared__ bool covered[kTileRows];
  if (threadIdx.x < kTileRows) covered[threadIdx.x] = false;
  __syncthreads();
  for (int group = threadIdx.x; group < p.groups.count; group += kThreads) {
    const Span span = span_of(p.groups, group);
    const i64 end = span.start + span.size;
    if (span.size < 0 || (span.size > 0 && end > p.rows)) {
      if (blockIdx.x == 0) record_fault(p.groups.fault, group, p.groups.entries[group]);
      saw_bad_group = true;
      continue;
    }
    const i64 stop = min(end - first_row, i64(kTileRows));
    for (i64 row = max(span.start - first_row, i64(0)); row < stop; row++) covered[row] = true;
  }
  const bool has_bad_group = __syncthreads_or(saw_bad_group);
  return covered[tile_row] ? RowKind::kInGroup : has_bad_group ? RowKind::kUnknown : RowKind::kPadding;
}

// A word to a thread. A warp takes 8 rows by 4 words, so it reads whole sectors whichever way the source runs.
extern "C" __global__ void moego_pack_fp32_into_ue8m0(const __grid_constant__ MNMajorParams p) {
  static_assert(kTileRows * kTileWords == kThreads);
  const u32 down = ceil_div(p.rows, kTileRows), across = ceil_div(p.columns, kTileWords * kScalesPerWord);
  const int matrix = blockIdx.x / across / down, first_row = blockIdx.x / across % down * kTileRows;
  const int tile_row = threadIdx.x / kTileWords, row = first_row + tile_row;
  const int word = blockIdx.x % across * kTileWords + threadIdx.x % kTileWords, column = word * kScalesPerWord;
  const RowKind kind = p.has_groups ? kind_of_row(p, first_row, tile_row) : RowKind::kInGroup;
  if (row >= p.rows || column >= p.columns) return;
  const Source& s = p.source;
  const int source_row = row / int(p.rows_per_scale);
  const u32* first = s.bits + matrix * s.matrix_stride + source_row * s.row_stride + column * s.column_stride;
  const u32 packed = pack_word(s, first, source_row, kind == RowKind::kInGroup ? int(p.columns) - column : 0, false);
  p.packed[matrix * p.matrix_stride + word * p.pitch + row] = kind == RowKind::kUnknown ? kNanWord : packed;
}

// The rows of the source that one row of a K-grouped result packs.
struct Quartet {
  int first, count;
};

// Run by one warp, a group to a lane. It leaves `found` alone if no good group owns the row, and says whether any
// that this lane has read is bad.
inline bool find_quartet(const KGroupedParams& p, int packed_row, Quartet& found) {
  i64 rows_before = 0, words_before = 0;
  bool saw_bad_group = false, padding_adds_rows = false;
  for (int base = 0; base < p.groups.count; base += kLanes) {
    const int group = base + lane_index();
    const bool exists = group < p.groups.count;
    const i64 size = !exists ? 0 : p.has_ends ? span_of(p.groups, group).size : p.groups.entries[group];
    const u32 scale_k = p.k_per_scale, rows = (u32(max(size, i64(0))) + scale_k - 1) / scale_k;
    const u32 words = (rows + kScalesPerWord - 1) / kScalesPerWord;
    const i64 row_end = rows_before + sum_through_this_lane<i64>(rows),
              word_end = words_before + sum_through_this_lane<i64>(words);
    const bool overruns = rows > 0 && (row_end > p.rows || word_end > p.packed_rows);
    if (p.may_be_padded) {
      const u32 padded_size = align_up(max(size, i64(0)), p.groups.alignment);
      padding_adds_rows |= __any_sync(kAllLanes, (padded_size + scale_k - 1) / scale_k != rows);
    }
    const bool falls_short = (!p.has_ends || padding_adds_rows) && group == p.groups.count - 1 && row_end < p.rows;
    if (size < 0 || overruns || falls_short) {
      if (blockIdx.x == 0) record_fault(p.groups.fault, group, p.groups.entries[group]);
      saw_bad_group = true;
    } else if (word_end - words <= packed_row && packed_row < word_end) {
      const i64 first = row_end - rows + (packed_row - (word_end - words)) * kScalesPerWord;
      found = {int(first), int(row_end - first)};
    }
    rows_before = __shfl_sync(kAllLanes, row_end, kLanes - 1);
    words_before = __shfl_sync(kAllLanes, word_end, kLanes - 1);
  }
  return saw_bad_group;
}

// A block takes a strip of one row of the result. Rows that no group owns come out as zeros. A bad group
// leaves the place of every other in doubt, so then all rows are NaN.
extern "C" __global__ void moego_k_grouped_pack_fp32_into_ue8m0(const __grid_constant__ KGroupedParams p) {
  static_assert(kStripColumns % kThreads == 0);
  const u32 strips = ceil_div(p.columns, kStripColumns);
  const int packed_row = blockIdx.x / strips, first_column = blockIdx.x % strips * kStripColumns + threadIdx.x;
  __shared__ Quartet quartet;
  if (threadIdx.x == 0) quartet = {0, 0};
  __syncthreads();
  const bool has_bad_group = __syncthreads_or(warp_index() == 0 && find_quartet(p, packed_row, quartet));
  const Source& s = p.source;
#pragma unroll
  for (int i = 0; i < kStripColumns / kThreads; i++) {
    const int column = first_column + i * kThreads;
    if (column >= p.columns) return;
    const u32* first = s.bits + quartet.first * s.row_stride + column * s.column_stride;
    p.packed[packed_row * p.columns + column] =
        has_bad_group ? kNanWord : pack_word(s, first, quartet.first, quartet.count, true);
  }
}
