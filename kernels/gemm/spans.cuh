// Reads where each group lies.
#pragma once

#include "gemm/forms.cuh"

struct Span {
  int first_row, rows;
  int first_k, k_size;
};

// Sums a count over the groups, a window of 32 at a time. It sticks at 2^26, which is more scales than any K has.
class RunningSum {
 public:
  u32 before_this_lane(u32 count) {
    constexpr u32 kCeiling = 1 << 26;
    const u32 through = total + sum_through_this_lane(count);
    total = min(__shfl_sync(kAllLanes, through, kLanes - 1), kCeiling);
    return min(through - count, kCeiling);
  }

 private:
  u32 total = 0;
};

// For the forms that describe their groups one by one. A lane reads a group. The first group whose entry is out of
// range is reported. It counts as empty, and so does every later one, whose place depends on it. Only masked groups
// have places of their own, so the good ones among them remain.
template <class Params, bool kScaled, bool kPacked, int kScaleK = kScaleBlock>
class SpanReader {
 public:
  explicit SpanReader(const Params& p) : p(p) {}

  // `first_scale` is where the group's scales start along K. They have no gaps, except to fill a packed word.
  Span read(int group, int& first_scale) {
    Span span = {0, group < p.groups ? p.m : 0, 0, p.k};
    first_scale = 0;
    if (p.form == Form::kDense) return span;
    const bool exists = group < p.groups;
    const int* entries = static_cast<const int*>(p.layout);
    int entry = 0;
    bool valid = true;
    if (p.form == Form::kOffsets) {
      const i64* offsets = static_cast<const i64*>(p.layout);
      const i64 first = exists ? offsets[group] : 0, end = exists ? offsets[group + 1] : 0;
      valid = 0 <= first && first <= end && end <= p.m && (group > 0 || first == 0);
      span.first_row = first, span.rows = end - first, entry = end;
    } else if (p.form == Form::kMasked) {
      span.rows = entry = exists ? entries[group] : 0;
      valid = u32(entry) <= u32(p.m);
    } else if (p.form == Form::kPsum) {
      valid = read_end(exists, group, p.m, entry, span.first_row, span.rows);
    } else {
      if (p.form == Form::kKGroupedPsum) {
        valid = read_end(exists, group, p.k, entry, span.first_k, span.k_size);
      } else {
        span.k_size = entry = exists ? entries[group] : 0;
        valid = u32(entry) <= u32(p.k) && entry % kScaleBlock == 0;
        const u32 first_block = earlier_blocks.before_this_lane(valid ? entry / kScaleBlock : 0);
        valid = valid && (entry == 0 || first_block + entry / kScaleBlock <= p.k / kScaleBlock);
        span.first_k = first_block * kScaleBlock;
      }
      const int blocks = valid ? scale_count(span.k_size) : 0;
      first_scale = earlier_scale_blocks.before_this_lane(blocks);
      valid = valid && (!kScaled || blocks == 0 || first_scale + blocks <= p.scale_blocks);
      if (kScaled && p.scales_may_be_padded) valid = valid && blocks == scale_count(align_up(span.k_size, p.alignment));
    }
    first_bad = min(first_bad, __reduce_min_sync(kAllLanes, valid ? kNoGroup : group));
    if (group == first_bad && blockIdx.x == 0) record_fault(p.bad_layout, group, entry);
    if (!valid || span.k_size == 0 || (group > first_bad && p.form != Form::kMasked)) span.rows = 0;
    return span;
  }

  bool found_bad_group() const { return first_bad != kNoGroup; }
  int first_bad_group() const { return first_bad; }

 private:
  static constexpr int kNoGroup = 0x7FFFFFFF;

  static u32 scale_count(u32 k_size) { return align_up((k_size + kScaleK - 1) / kScaleK, kPacked ? 4 : 1); }

  // An empty group may end where the previous one did, or at the multiple after that.
  bool read_end(bool exists, int group, int limit, int& end, int& first, int& size) const {
    const int* ends = static_cast<const int*>(p.layout);
    const int previous = exists && group > 0 ? ends[group - 1] : 0;
    end = exists ? ends[group] : 0;
    const u32 start = align_up(previous, p.alignment);
    first = start, size = u32(end) > start ? end - start : 0;
    return previous >= 0 && end >= 0 && (end == previous || u32(end) >= start) && (size == 0 || end <= limit);
  }

  const Params& p;
  RunningSum earlier_blocks, earlier_scale_blocks;
  int first_bad = kNoGroup;
};

// For at most 32 groups along K that have tensor maps of their own. The host has checked their sizes.
template <class Params>
class HostKSizeReader {
 public:
  explicit HostKSizeReader(const Params& p) : p(p) {}

  Span read(int group, int& first_scale) const {
    const int k_size = group < p.groups ? p.k_sizes[group] : 0;
    const int blocks = k_size / kScaleBlock;  // since the sizes themselves can add up to more than an int holds
    first_scale = sum_through_this_lane(blocks) - blocks;
    return {0, k_size > 0 ? p.m : 0, 0, k_size};
  }

  bool found_bad_group() const { return false; }
  int first_bad_group() const { return p.groups; }

 private:
  const Params& p;
};

// Finds the groups of the contiguous layout by reading only the rows where one may start, 32 of them at a time. It is a
// guess that decides the speed and not the result.
template <class Params>
class StretchReader {
 public:
  explicit StretchReader(const Params& p) : p(p) {}

  bool has_ended() const { return __all_sync(kAllLanes, first_row >= p.m); }

  // Gives each lane the stretch that ends at its multiple of the alignment, which has no rows if none ends there.
  Span read() {
    const int* labels = static_cast<const int*>(p.layout);
    const i64 row = i64(window + lane_index()) * p.alignment, last = p.m - 1;
    const bool differs = labels[min(row, last)] != labels[min(row - p.alignment, last)];
    const bool ends_here = differs | row >= p.m;
    const u32 ends = __ballot_sync(kAllLanes, ends_here);
    const int first = after(ends & lanes_below());
    const int rows = ends_here ? min(row, i64(p.m)) - first : 0;
    first_row = after(ends), window += kLanes;
    return {first, rows};
  }

 private:
  // Where the next stretch starts, if these lanes have an end.
  int after(u32 ends) const {
    return ends ? min(i64(window + kLanes - 1 - __clz(ends)) * p.alignment, i64(p.m)) : first_row;
  }

  const Params& p;
  int window = 1;     // the first lane's multiple of the alignment
  int first_row = 0;  // of the stretch that has not ended yet
};

// Where the rows that have this one's label end, at most `kMostRows` on. For a whole warp.
template <int kMostRows>
inline int end_of_run(const int* labels, int row, int limit) {
  const int label = labels[row];
  int end = limit;
#pragma unroll 8
  for (int ahead = 0; ahead < kMostRows; ahead += kLanes) {
    const int other = min(row + ahead + lane_index(), limit - 1);
    if (labels[other] != label) end = min(end, other);
  }
  return max(row + 1, __reduce_min_sync(kAllLanes, end));
}
