// The per-channel sums that norms need, taken while results and gradients are still in cache. Lanes
// that hold no real pixel are kept out of them.
#pragma once

#include "runtime/worker.h"

namespace sdc {

// Counts freshly computed raw results into the batch statistics, if their node takes them. `first`
// marks this worker's first patch of these channels.
void add_moments(const Worker& worker, ChannelRun run, Range positions, bool first);

// The same for one channel, whose sums about the current pivot are in lanes 0 and 1 of `totals`.
void merge_moments(ChannelMoments& moments, Vec totals, const Vec* plane, Range positions,
                   const LiveLanes& live);

// Takes a reader's gradient for some values through their activation, and adds it to their planes
// and their sums.
void pass_back(const Worker& worker, ChannelRun run, Range positions, Rows from);

// Whether `pass_back` would only copy or add.
inline bool passes_back_unchanged(const Worker& worker, int value) {
  const NodePlan& plan = worker.plan.nodes[value];
  return plan.gradient.completer >= 0 ||
         (plan.value.pending_activation == Activation::kNone && !plan.gradient.needs_sums);
}

}  // namespace sdc
