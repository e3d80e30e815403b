// Half-open ranges of channels, positions, rows or nodes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/simd.h"

namespace sdc {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  // One of `count` even parts.
  Range part(int index, int count) const {
    const int64_t total = size();
    return {begin + int(total * index / count), begin + int(total * (index + 1) / count)};
  }
  Range operator*(int factor) const { return {begin * factor, end * factor}; }
  Range operator+(int offset) const { return {begin + offset, end + offset}; }
  Range operator-(int offset) const { return {begin - offset, end - offset}; }
  Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// Calls body(range) over the fewest even parts of [0, count) that are at most `most` long.
template <class Body>
SDC_INLINE void in_even_parts(int count, int most, Body body) {
  int first = 0;
  for (int parts = (count + most - 1) / most; parts > 0; --parts) {
    const int left = count - first;
    const int size = left >= parts * most ? most : (left + parts - 1) / parts;
    body(Range{first, first + size});
    first += size;
  }
}

// Calls body(first, size as a constant) from `first` to `end`, in steps of Size and then of less.
template <int Size, class Body>
SDC_INLINE void in_microtiles(int first, int end, Body body) {
  for (; first + Size <= end; first += Size)
    body(first, std::integral_constant<int, Size>{});
  if constexpr (Size > 1)
    in_microtiles<(Size > 4 ? 4 : Size - 1)>(first, end, body);
}

}  // namespace sdc
