// Depthwise filters that sweep a staged window row by row, loading each cell once per kernel row.
#pragma once

#include "sweep.h"

namespace sdc {

// Whether `filter_rows` takes this kernel size and stride.
constexpr bool filters_by_row(int kernel, int stride) {
  return (kernel == 3 || kernel == 5 || kernel == 7) && stride <= 2;
}

struct RowFilter {
  const Window& window;  // Of one phase, whose rows are `width` pixels long.
  int width, kernel, stride;
  bool accumulate;
};

void filter_rows(const RowFilter& filter, const Vec* cells, const float* weights, Vec* results);

}  // namespace sdc
