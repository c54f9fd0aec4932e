// Binary search.
#pragma once

// The index of the first of `count` rising values that is above `limit`, or else `count`.
template <class Value>
inline int first_above(int limit, int count, Value value) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = (low + high) / 2;
    value(middle) > limit ? high = middle : low = middle + 1;
  }
  return low;
}
