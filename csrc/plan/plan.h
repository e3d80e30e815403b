// Everything about running a graph that does not depend on the data: which kernel takes each node,
// how threads split it, what backward needs, and where each plane lives.
#pragma once

#include <memory>
#include <tuple>

#include "plan/resampling.h"
#include "plan/sweep.h"

namespace sdc {

enum class KernelKind {
  kPlanewise,
  kDepthwise,
  kDepthwise3x3,  // Goes from plane to plane, and so needs no sweep.
  kDense,
  // A few images with 1x1 maps, as in a classifier, would leave most lanes empty, so a 1x1 conv
  // takes them one by one.
  kDenseByImage,
  kWinograd,
  kStandardise,
};

// A team's threads form a grid. Each takes one share of the positions and one of the channels.
struct ThreadGrid {
  int units = 0;  // How many positions, rows or blocks there are to share.
  int position_shares = 1;
  int channel_shares = 1;
};

enum class Home {
  kWorkspace,
  kSaved,
  // The saved vectors of later stages, which forward has yet to write and backward has done with.
  kSpare,
};

// Where some planes are. Those that only their own stage reads exist one slice at a time.
struct Storage {
  int64_t offset = -1;  // In vectors. Negative if the planes are not there at all.
  Home home = Home::kWorkspace;
  int slice_factor = 0;   // Channels per unit of the stage's width; 0 if all channels are there.
  bool windowed = false;  // They start at the current window.
};

// What a node's planes hold.
enum class Contents {
  kRaw,       // The op's result, to which readers apply the affine and the activation.
  kPlain,     // The value, since the node has neither.
  kFinished,  // The value, since no backward follows and each patch has gone through them.
  kClamped,   // The same, but the kernel applies them in registers.
};

// How backward comes by a node's planes.
enum class Recall { kNever, kSaved, kRecomputed, kFromInput };

struct ValuePlan {
  Contents contents = Contents::kRaw;
  Activation pending_activation = Activation::kNone;  // What is left for readers to apply.
  Recall recall = Recall::kNever;
  int recalled_by = 0;  // Backward reads an input again ahead of the stage that ends at this node.
  Storage forward;
  Storage backward;

  bool is_raw() const { return contents == Contents::kRaw; }
  bool is_finished() const { return contents >= Contents::kFinished; }
};

// The gradient of a node's value, which its planes hold as it is ahead of the activation.
struct GradientPlan {
  Storage storage;
  // The reader whose backward comes last, if it can take the whole gradient through the activation.
  // The others then only add to it.
  int completer = -1;
  int shared_with = -1;          // A sum that reads the node, and whose planes these are too.
  bool reads_raw = false;        // It depends on the node's raw results.
  bool needs_sums = false;       // The bias or the norm needs its ChannelSums.
  bool starts_at_zero = false;   // No reader overwrites all of it.
  bool affine_in_place = false;  // It goes through the affine once, rather than for each slice.
};

// The part of one group of a dense conv that one slice covers.
struct Panel {
  Range rows{};                // Output channels.
  ChannelRuns runs{};          // Input channels.
  std::vector<int> columns{};  // For each of those, where its taps start in a row of the weight.
  // Several panels may add to the same rows, or in backward to the same runs.
  bool first_for_rows = true;
  bool last_for_rows = true;
  bool first_for_runs = true;
  bool last_for_runs = true;

  Range inputs() const { return {0, int(columns.size())}; }
};

struct WeightPlan {
  int row_size = 0;             // Floats per output channel.
  int64_t gradient_offset = 0;  // Among the copies of weight gradients.
  // Of a dense conv.
  std::vector<int> row_starts;             // Where each row of a group starts in its weights.
  std::vector<std::vector<Panel>> panels;  // By slice.
};

struct NodePlan {
  int stage = -1;                        // An input has none.
  int first_channel = 0;                 // Among the channels of all nodes.
  int first_statistic = 0;               // Among the channels that take batch statistics.
  int64_t pitch = 0;                     // Vectors from one channel's plane to the next.
  const LiveLanes* live = nullptr;       // In a full pass.
  const LiveLanes* last_live = nullptr;  // In the last pass.

  KernelKind kernel = KernelKind::kPlanewise;
  ThreadGrid threads;
  ValuePlan value;
  GradientPlan gradient;
  WeightPlan weight;

  const Sweep* forward_sweep = nullptr;
  const Sweep* backward_sweep = nullptr;
  Resampling forward_resampling;
  Resampling backward_resampling;
  // The positions of a windowed node that its reader takes at a time. Only forward's overlap.
  std::vector<Range> forward_windows;
  std::vector<Range> backward_windows;
  int64_t saved_covariance = 0;  // Where it is in the first pass's saved vectors.
};

// An odd pitch keeps the planes of a slice out of each other's cache sets.
constexpr int64_t pitch_for(int positions) { return (positions + (positions >= 256 ? 34 : 0)) | 1; }

// A thread's scratch is sized by the following, which the kernels must keep to.

// The most channels that each takes at a time.
constexpr int kDenseBackwardChannels = 6;
constexpr int kPlanewiseChannels = 16;
int depthwise_channels(const Sweep& sweep);
int dense_channels(const Sweep& sweep);

// Short planewise patches go several channels at a time, and long ones in pieces, of this size.
constexpr int kPlanewiseVectors = 12288 / sizeof(Vec);

constexpr int kWinogradPoints = 16;

// Pixels whose products are summed in floats, and the doubles that one group's sums take.
constexpr int kCovariancePixels = 96;
constexpr int64_t covariance_size(int64_t depth) { return (depth + 1) * (depth + 1); }

// A direct graph keeps so many vectors for each conv and vector of channels, and so many rows on
// each side of a patch.
constexpr int kDirectFilterVectors = 19;
constexpr int kDirectHalo = 2;

// The most that is transposed between a tensor and planes at a time.
constexpr int kTransposeVectors = 128 * kLanes;

class Plan {
 public:
  explicit Plan(Graph graph);
  Plan(const Plan&) = delete;

  const Stage& stage_of(int node) const { return graph.stages[nodes[node].stage]; }

  Graph graph;
  std::vector<NodePlan> nodes;
  std::vector<ChannelRuns> input_runs;
  Neighbours neighbours;
  ImageLanes image_lanes;

  int channels = 0;             // Of all nodes.
  int statistics = 0;           // Channels that take batch statistics.
  int widest = 0;               // Channels in one node.
  int64_t trained_weights = 0;  // Floats in all copies of weight gradients but the first.
  // Each of these runs of nodes has the copies to itself, and ends by adding them up.
  std::vector<Range> reductions;

  // For one pass.
  int64_t saved_vectors = 0;
  int64_t forward_vectors = 0;
  int64_t backward_vectors = 0;
  int64_t backward_spare_vectors = 0;

  // For one thread.
  int64_t scratch_vectors = std::max(kTransposeVectors, 2 * kPlanewiseVectors);
  int64_t table_entries = kLanes;
  int64_t covariance_doubles = 0;

 private:
  void plan_value(int index);
  void plan_reductions();
  void plan_direct();
  void plan_planes(int index);
  void plan_kernel(int index);
  void plan_threads(int index);
  void plan_sweeps(int index);
  void plan_scratch(int index);
  void plan_winograd(int index);
  void plan_gradients();
  void plan_panels(int index);
  int patch_pixels(int index, const Grid& from, const Grid& to) const;
  Panel make_panel(int index, int group, int slice) const;
  const LiveLanes* live_lanes(const Grid& grid, int images);
  const Sweep* sweep(const Stencil& stencil, int blocks, int shares, int pixels);

  // Nodes of one size share their tables.
  std::map<std::pair<Grid, int>, LiveLanes> live_lanes_;
  std::map<std::tuple<Stencil, int, int, int>, std::unique_ptr<Sweep>> sweeps_;
};

}  // namespace sdc
