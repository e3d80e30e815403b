// Moving data between planes and a thread's scratch. This is where affines, activations and their
// gradients are applied, and where lanes that hold no real pixel are kept out of every sum.
#pragma once

#include "worker.h"

namespace sdc {

// Fills the cells of `count` windows that no plane has data for.
void blank_windows(const Window& window, Rows to, int count, float fill = 0);

// Each fills the other cells: with values, with raw results' gradients, or with a max pool's taps.
void stage_values(const Worker& worker, Run run, const Patch& patch, Rows to, float fill = 0);
void stage_gradients(const Worker& worker, Run run, const Patch& patch, Rows to);
void stage_winners(const Worker& worker, Run run, const Patch& patch, Rows to);

// The same for a range of positions.
void read_values(const Worker& worker, Run run, Range positions, Rows to);
void read_gradients(const Worker& worker, Run run, Range positions, Rows to);

// As above, but the planes themselves where they need no change. Spare lanes of values are then
// finite but not zero.
Rows view_values(const Worker& worker, Run run, Range positions, Rows scratch);
Rows view_gradients(const Worker& worker, Run run, Range positions, Rows scratch);

// Takes a reader's gradient for some values through their activation, and adds it to the planes.
void deposit(const Worker& worker, Run run, Range positions, Rows from);

// Whether `deposit` would only copy or add.
inline bool deposits_directly(const Worker& worker, int value) {
  const NodePlan& plan = worker.plan.nodes[value];
  return plan.completer >= 0 || (plan.activation == kLinear && !plan.summed);
}

// Counts freshly computed raw results into the batch statistics, if their node takes them.
void add_moments(const Worker& worker, Run run, Range positions, int strip, bool first);

// The same for one channel, whose sums about the current pivot are in lanes 0 and 1 of `totals`.
void merge_moments(Moments& moments, Vec totals, const Vec* plane, Range positions,
                   const LiveLanes& live);

}  // namespace sdc
