// The arithmetic of depthwise ops on a packed channel. A few adjacent pixels go at a time, so that
// each cell is loaded once for a whole run of taps.
#pragma once

#include "plan/sweep.h"

namespace sdc {

// One phase of a patch, over one packed channel.
struct PackedPhase {
  const Phase& phase;
  const Vec* cells;
  // From one pixel of a row to the next.
  int cell_step;
  int pixel_step;
};

// Two planes that later work will touch. A kernel fetches them in step with its own pixels, so that
// cache misses overlap with arithmetic.
struct Prefetches {
  const Vec* first;
  const Vec* second;
};

// results (+)= the cells under the taps.
void filter_rows(const PackedPhase& packed, const float* taps, Vec* results, bool accumulate,
                 Prefetches& ahead);

// Adds values x cells, summed over pixels and lanes, to each tap's place in a kernel's gradient.
// The cell step must be 1.
void add_tap_gradients(const PackedPhase& packed, const Vec* values, float* weight_grads,
                       Prefetches ahead);

}  // namespace sdc
