// Everything about running a graph that does not depend on the data: how threads split each node,
// what backward needs, and where each plane lives.
#pragma once

#include <memory>
#include <tuple>

#include "sweep.h"

namespace sdc {

// The part of one group of a dense conv that one slice covers.
struct Panel {
  Range rows;                // Output channels.
  std::vector<Run> runs;     // Input channels.
  std::vector<int> columns;  // For each of those, where its taps start in a row of the weight.
  bool first_for_rows, last_for_rows, first_for_runs;
  Range inputs() const { return {0, int(columns.size())}; }
};

// Where a value's planes are. Those that only their own stage reads exist one slice at a time.
struct Place {
  int64_t offset = -1;  // In vectors. Negative if the planes are not there at all.
  bool saved = false;
  int slice_factor = 0;  // Channels per unit of the stage's width; 0 if all channels are there.
};

struct NodePlan {
  int stage = -1;
  int first_channel = 0;    // Among the channels of all nodes.
  int first_statistic = 0;  // Among the channels that take batch statistics.
  int64_t pitch = 0;        // Vectors from one channel's plane to the next.
  const LiveLanes *live = nullptr, *last_live = nullptr;  // In a full pass, and in the last.
  Place forward, backward, gradient;

  // Threads form a grid: strips of positions by shares of channels.
  int strips = 1, shares = 1;
  int pieces = 0;  // The positions, rows or blocks that strips are made of.
  const Sweep *sweep = nullptr, *reverse_sweep = nullptr;
  std::vector<std::vector<Panel>> panels;  // By slice.
  std::vector<int> weight_rows;            // Where each row of a group starts in its weights.
  std::vector<int> retiling, reverse_retiling;

  int weight_row = 0;         // Floats per output channel.
  int64_t weight_offset = 0;  // In each thread's copy of the weight gradients.
  bool finished =
      false;           // The op applies its own affine and activation, since no backward follows.
  bool plain = false;  // The planes hold the value itself.
  Activation activation = kLinear;  // What is left for readers to apply.
  // A few images with 1x1 maps, as in a classifier, would leave most lanes empty, so a 1x1 conv
  // takes them one by one.
  bool by_image = false;
  bool streams = false;     // Takes the kernels for 3x3 depthwise convs, which need no sweep.
  bool needs_raw = false;   // The value's own gradient depends on its planes.
  bool recomputed = false;  // Backward computes the planes again.
  bool summed = false;      // Backward needs the two sums over the gradient.
  // The reader whose backward comes last, if it can take the whole gradient through the activation.
  // The others then only add to it.
  int completer = -1;
  bool cleared = false;  // No reader overwrites the whole gradient, so it starts at zero.
  bool settled = false;  // The norm's backward is applied in place, once for all slices.
};

// Depthwise ops and the backward of dense ones go this many channels at a time, at most.
constexpr int kDenseChunk = 6, kPlanewiseChunk = 16;
int depthwise_chunk(const Sweep& sweep);

// Pixels that a product activates at a time.
constexpr int kPendingPixels = 8;

// A direct graph's scratch: for each conv and vector of channels, and in rows on each side of a
// chunk.
constexpr int kDirectFilterVectors = 19, kDirectHalo = 2;

// The most that moves between a tensor and planes at a time.
constexpr int kTransferVectors = 128 * kLanes;

class Plan {
 public:
  explicit Plan(Graph graph);
  Plan(const Plan&) = delete;

  Graph graph;
  std::vector<NodePlan> nodes;
  std::vector<std::vector<Run>> input_runs;
  Neighbours neighbours;
  int channels = 0, statistics = 0, widest = 0;
  int64_t trained_weights = 0;
  int64_t saved_vectors = 0, forward_vectors = 0, backward_vectors = 0;  // For one pass.
  int64_t scratch_vectors = kTransferVectors, scratch_entries = kLanes;  // Per thread.

 private:
  void plan_value(int index);
  void plan_planes(int index);
  void plan_direct();
  void plan_kernel(int index);
  void plan_threads(int index);
  void plan_sweeps(int index);
  void plan_panels(int index);
  void plan_gradients();
  void plan_memory();
  int patch_pixels(int index) const;
  const Sweep* sweep(const Stencil& stencil, int blocks, int strips, int pixels);

  std::map<std::pair<Grid, int>, LiveLanes> live_;
  std::map<std::tuple<Stencil, int, int, int>, std::unique_ptr<Sweep>> sweeps_;
};

}  // namespace sdc
