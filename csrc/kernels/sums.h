// The per-channel sums that norms need, taken while results and gradients are still in cache. Lanes
// that hold no real pixel are kept out of them.
#pragma once

#include "runtime/worker.h"

namespace sdc {

// Counts freshly computed raw results into the batch statistics, or finishes them, if their node
// wants either. `first` marks this worker's first patch of these channels.
void take_results(const Worker& worker, ChannelRun run, Range positions, bool first);

// Counts results of one channel, whose sums about the current pivot are in lanes 0 and 1 of
// `totals`.
void merge_moments(ChannelMoments& moments, Vec totals, const Vec* plane, Range positions,
                   const LiveLanes& live);

// Takes a reader's gradient for some values through their activation, and adds it to their planes
// and their sums.
void pass_back(const Worker& worker, ChannelRun run, Range positions, Rows from);

// Whether `pass_back` would only copy or add.
inline bool passes_back_unchanged(const Worker& worker, ChannelRun run) {
  const NodePlan& plan = worker.plan.nodes[run.value];
  return (plan.gradient.completer >= 0 && !run.completes) ||
         (plan.value.pending_activation == Activation::kNone && !plan.gradient.needs_sums);
}

}  // namespace sdc
