// One thread's view of a running plan.
#pragma once

#include "plan/plan.h"
#include "runtime/arguments.h"

namespace sdc {

// Per channel: value = activation(raw * scale + shift). With g the gradient ahead of the
// activation, the raw result's gradient is (g + raw * slope + offset) * scale.
struct ChannelAffine {
  const float* scale;
  const float* shift;
  const float* center;
  const float* slope;
  const float* offset;
};

// Of one channel in one share of the positions. They are taken about a pivot near the mean, so that
// the variance does not cancel.
struct ChannelMoments {
  double pivot;
  double count;
  double sum;
  double squares;
};

// Of one channel on one thread.
struct ChannelSums {
  double plain;     // Of g.
  double weighted;  // Of g * (raw - center).
};

// Equally spaced rows of vectors, one for each channel of a run.
struct Rows {
  Vec* first = nullptr;
  int64_t pitch = 0;

  Vec* operator[](int64_t row) const { return first + row * pitch; }
  Rows from(int row) const { return {.first = (*this)[row], .pitch = pitch}; }
};

// The part of a windowed node that exists now.
struct Window {
  int index = 0;
  int count = 1;
  Range positions{};
  bool measures = false;  // Its results go into batch statistics.
};

// What the threads of a call have in common.
struct CallState {
  const Plan& plan;
  const Arguments& arguments;
  bool backward;
  std::vector<ChannelAffine> own_affines;      // By node.
  std::vector<ChannelAffine> pending_affines;  // By node: what is left for its readers to apply.
  float* coefficients;                         // What the affines point to: [5][channel].
  float* zeros;                                // For channels without a coefficient.
  float* ones;
  ChannelMoments* all_moments;  // See `moments`.
  ChannelSums* sums;            // [thread][channel]
  float* weight_grads;          // [node][copy - 1][weight]; copy 0 is the gradient itself.
  double* all_covariance_sums;  // See `covariance_sums`.

  double samples(const Node& node) const {
    return double(plan.graph.batch) * node.grid.height * node.grid.width;
  }
  double* covariance_sums(int team) const {
    return all_covariance_sums + team * plan.covariance_doubles;
  }

  float* tensor(int index) const { return index < 0 ? nullptr : arguments.tensors[index]; }

  // Each share of a node's positions, in each team, sums into a copy of its own.
  int copies(int node) const { return plan.graph.teams * plan.nodes[node].threads.position_shares; }

  // By channel. Nodes take turns with these, except that a projection has its own: its first groups
  // are done while later slices still have statistics to take.
  ChannelMoments* moments(int node, int copy) const {
    const bool projection = plan.stage_of(node).is_projection(node);
    return all_moments + (2 * int64_t{copy} + projection) * plan.widest;
  }

  float* weight_grad(int node, int copy) const {
    if (copy == 0)
      return arguments.tensor_grads[plan.graph.nodes[node].weight];
    const WeightPlan& weight = plan.nodes[node].weight;
    const int64_t floats = int64_t{weight.row_size} * plan.graph.nodes[node].channels;
    return weight_grads + weight.gradient_offset + (copy - 1) * floats;
  }
};

struct alignas(kAlignment) Worker {
  const CallState& call;
  const Plan& plan;
  int team;
  int rank;    // In its team.
  Vec* arena;  // The team's planes.

  // Its own memory. Each table is plan.table_entries long.
  Vec* scratch;
  const Vec** pointers;  // Five tables.
  int* offsets;          // Two tables.
  float* floats;         // Two tables.
  ChannelSums* sums;     // By channel of all nodes.

  // Where the team is.
  Vec* saved = nullptr;
  Vec* spare = nullptr;  // The saved vectors, or room to stand in for them.
  Range images{};
  Range slice{};
  int slice_index = 0;
  Window window{};

  const Node& node(int index) const { return plan.graph.nodes[index]; }
  int64_t pitch(int value) const { return plan.nodes[value].pitch; }
  const LiveLanes& live(int value) const {
    return images.end == plan.graph.batch ? *plan.nodes[value].last_live : *plan.nodes[value].live;
  }
  Rows scratch_rows(int64_t pitch) const { return {.first = scratch, .pitch = pitch}; }

  Vec* plane(int value, int channel) const {
    const ValuePlan& where = plan.nodes[value].value;
    return locate(call.backward ? where.backward : where.forward, pitch(value), channel);
  }
  Vec* gradient(int value, int channel) const {
    return locate(plan.nodes[value].gradient.storage, pitch(value), channel);
  }
  Rows planes(ChannelRun run, Range positions = {}) const {
    return {.first = plane(run.value, run.channel) + positions.begin, .pitch = pitch(run.value)};
  }
  Rows gradients(ChannelRun run, Range positions = {}) const {
    return {.first = gradient(run.value, run.channel) + positions.begin, .pitch = pitch(run.value)};
  }

  // The part of so many channels that the current slice of a node's stage covers.
  Range sliced(int index, int channels) const {
    return slice * (channels / plan.stage_of(index).width());
  }

  // This worker's share of a node: of some channels, and of its units or patches.
  Range own_channels(int index, Range channels) const {
    const ThreadGrid& threads = plan.nodes[index].threads;
    return channels.part(rank ? rank / threads.position_shares : 0, threads.channel_shares);
  }
  Range own_units(int index) const {
    const ThreadGrid& threads = plan.nodes[index].threads;
    return Range{0, threads.units}.part(position_share(index) + window.index,
                                        threads.position_shares * window.count);
  }
  const std::vector<Patch>& own_patches(int index, const Sweep& sweep) const {
    return sweep.patches[position_share(index) + window.index];
  }

  // This worker's copies of a node's sums.
  ChannelMoments* moments(int index) const { return call.moments(index, copy(index)); }
  float* weight_grad(int index) const {
    return plan.graph.trains(node(index).weight) ? call.weight_grad(index, copy(index)) : nullptr;
  }

 private:
  // Most teams are one thread, which is spared the division.
  int position_share(int index) const {
    return rank ? rank % plan.nodes[index].threads.position_shares : 0;
  }
  int copy(int index) const {
    return team * plan.nodes[index].threads.position_shares + position_share(index);
  }
  Vec* locate(const Storage& storage, int64_t pitch, int channel) const {
    const int stored = channel - slice.begin * storage.slice_factor;
    const int64_t offset = storage.offset - (storage.windowed ? window.positions.begin : 0);
    Vec* const base = storage.home == Home::kSaved   ? saved
                      : storage.home == Home::kSpare ? spare
                                                     : arena;
    return base + (offset + stored * pitch);
  }
};

}  // namespace sdc
