// Depthwise filters that sweep a staged window row by row, loading each cell once per kernel row.
#pragma once

#include "sweep.h"

namespace sdc {

// Whether `filter_rows` takes this kernel and stride, with these of its taps.
inline bool filters_by_row(int kernel, int stride, const Phase& phase) {
  const std::vector<int>& taps = phase.tap_weights;
  if ((kernel != 3 && kernel != 5 && kernel != 7) || stride > 2 || taps.empty()) return false;
  return int(taps.size()) == (taps.back() / kernel - taps[0] / kernel + 1) * kernel;
}

struct RowFilter {
  const Window& window;  // Of one phase, whose rows are `width` pixels long.
  int width, kernel, stride;
  bool transposed, accumulate;
};

void filter_rows(const RowFilter& filter, const Vec* cells, const float* weights, Vec* results);

}  // namespace sdc
