// Depthwise filters that take a packed channel row by row, loading each cell once per kernel row.
#pragma once

#include "plan/sweep.h"

namespace sdc {

// Whether `filter_rows` takes this stencil, with these of its taps.
inline bool filters_by_row(const Stencil& stencil, const Phase& phase) {
  const int kernel = stencil.kernel;
  const std::vector<int>& taps = phase.tap_weights;
  if (kernel != 3 && kernel != 5 && kernel != 7)
    return false;
  if (stencil.stride > (stencil.transposed ? 1 : 2))
    return false;
  if (stencil.to.tile_width <= 2 || taps.empty())
    return false;
  // The taps must be whole rows of the kernel.
  return int(taps.size()) == (taps.back() / kernel - taps[0] / kernel + 1) * kernel;
}

struct RowFilter {
  const Stencil& stencil;
  const Packing& packing;  // It has one phase.
  bool accumulate;
};

void filter_rows(const RowFilter& filter, const Vec* cells, const float* weights, Vec* results);

}  // namespace sdc
