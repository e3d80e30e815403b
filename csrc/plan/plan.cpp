#include "plan/plan.h"

#include "plan/memory.h"
#include "plan/validate.h"

namespace sdc {
namespace {

// A patch and its packed source should stay in L1, and a dense conv's inputs for a patch in L2.
constexpr int kDepthwisePixels = 8192 / sizeof(Vec);
constexpr int kSumPixels = 4096 / sizeof(Vec);
constexpr int kDenseVectors = 32768 / sizeof(Vec);
constexpr int kFewestDensePixels = 64;

// In one thread's share.
constexpr int kFewestPositions = 16;
constexpr int kFewestDirectRows = 4;

// What threads can divide a node's planes into.
enum class Unit { kPosition, kRow, kBlock };

Unit unit_of(const Node& node) {
  if (node.op == OpKind::kSum || node.is_1x1_conv())
    return Unit::kPosition;
  return node.op == OpKind::kDense || node.is_depthwise() ? Unit::kRow : Unit::kBlock;
}

// Sharing positions keeps each thread on the same data from node to node, so it is preferred
// wherever it comes out even.
ThreadGrid split(int threads, int units, int most_position_shares) {
  for (int shares = std::min(threads, most_position_shares); shares > 1; --shares) {
    const bool even = ceil_div(units, shares) * shares * 8 <= int64_t{units} * 9;
    if (even && threads % shares == 0)
      return {.units = units, .position_shares = shares, .channel_shares = threads / shares};
  }
  return {.units = units, .position_shares = 1, .channel_shares = threads};
}

KernelKind choose_kernel(const Graph& graph, const Node& node, const Stage& stage) {
  if (node.op == OpKind::kDense) {
    const bool by_image = node.is_pointwise() && node.grid == kOnePixel && graph.blocks() == 1 &&
                          4 * graph.pass_images <= kLanes && stage.slices() == 1;
    return by_image ? KernelKind::kDenseByImage : KernelKind::kDense;
  }
  if (!node.is_depthwise())
    return KernelKind::kPlanewise;
  const auto is_clamped = [&](const ChannelRun& run) {
    return clamps(graph.nodes[run.value].activation);
  };
  const bool in_bands = (node.op == OpKind::kDepthwise || node.op == OpKind::kAverage) &&
                        graph.fits_bands(node) && std::ranges::all_of(node.sources, is_clamped);
  return in_bands ? KernelKind::kDepthwise3x3 : KernelKind::kDepthwise;
}

// Lets a reader overwrite the gradient of each value that it is first to reach, if it reads it all.
void find_overwrites(Plan& plan, ChannelRuns& runs, std::vector<bool>& reached) {
  std::map<int, int> channels_read;
  for (const ChannelRun& run : runs)
    channels_read[run.value] += run.size;
  for (ChannelRun& run : runs) {
    if (reached[run.value])
      continue;
    run.overwrite = channels_read[run.value] == plan.graph.nodes[run.value].channels;
    plan.nodes[run.value].gradient.starts_at_zero = !run.overwrite;
  }
  for (const ChannelRun& run : runs)
    reached[run.value] = true;
}

}  // namespace

int depthwise_channels(const Sweep& sweep) {
  return std::clamp(kDepthwisePixels / std::max(sweep.most_cells, sweep.most_pixels), 1, 16);
}

Plan::Plan(Graph schedule) : graph(std::move(schedule)), nodes(graph.size()) {
  validate(graph);
  neighbours = neighbours_of(graph.tiles);
  for (Node& node : graph.nodes)
    node.uncached &= kFillsCacheLines;
  for (int stage = 0; stage < int(graph.stages.size()); ++stage) {
    for (int index = graph.stages[stage].begin; index < graph.stages[stage].end; ++index)
      nodes[index].stage = stage;
  }
  for (int input = 0; input < graph.inputs; ++input)
    input_runs.push_back({ChannelRun::of(input, {0, graph.nodes[input].channels})});
  for (int index = 0; index < graph.size(); ++index)
    plan_value(index);
  if (graph.direct_rows) {
    plan_direct();
    return;
  }
  for (int index = 0; index < graph.size(); ++index)
    plan_planes(index);
  for (int index = graph.inputs; index < graph.size(); ++index) {
    plan_kernel(index);
    plan_threads(index);
    if (nodes[index].kernel == KernelKind::kDepthwise3x3)
      continue;
    plan_sweeps(index);
    plan_scratch(index);
  }
  plan_gradients();
  // Panels copy their runs, so they wait until those know whether they overwrite.
  for (int index = 0; index < graph.size(); ++index) {
    if (graph.nodes[index].op == OpKind::kDense)
      plan_panels(index);
  }
  plan_memory(*this);
}

void Plan::plan_value(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  plan.first_channel = channels;
  plan.first_statistic = statistics;
  channels += node.channels;
  statistics += node.takes_statistics() ? node.channels : 0;
  widest = std::max(widest, node.channels);

  plan.value.contents = node.is_plain() ? Contents::kPlain : Contents::kRaw;
  plan.value.pending_activation = node.activation;
  plan.gradient.needs_sums = node.takes_statistics() || graph.trains(node.bias) ||
                             graph.trains(node.scale) || graph.trains(node.shift);
  plan.gradient.reads_raw =
      node.needs_grad && (node.activation != Activation::kNone || node.takes_statistics() ||
                          graph.trains(node.scale) || node.op == OpKind::kMax);
  if (node.weight < 0)
    return;
  plan.weight.row_size = node.source_channels() / node.groups * node.taps();
  plan.weight.gradient_offset = trained_weights;
  if (graph.trains(node.weight))
    trained_weights += int64_t{plan.weight.row_size} * node.channels;
}

void Plan::plan_direct() {
  const Grid& grid = graph.nodes[1].grid;
  const int64_t patch_rows = graph.direct_rows + 2 * kDirectHalo;
  scratch_vectors =
      2 * kDirectFilterVectors * graph.channel_vectors() + 3 * patch_rows * grid.width;
  const int rows = graph.batch * grid.height;
  for (NodePlan& plan : nodes)
    plan.threads = split(graph.team_size, rows, rows / kFewestDirectRows);
}

const LiveLanes* Plan::live_lanes(const Grid& grid, int images) {
  return &live_lanes_.try_emplace({grid, images}, graph, grid, images).first->second;
}

void Plan::plan_planes(int index) {
  const Grid& grid = graph.nodes[index].grid;
  NodePlan& plan = nodes[index];
  // An odd pitch keeps the planes of a slice out of each other's cache sets.
  const int positions = graph.positions(grid);
  plan.pitch = (positions + (positions >= 256 ? 34 : 0)) | 1;
  // Missing images load as zeros and get no gradient, so they only matter to batch statistics.
  const int last_images = graph.batch - (graph.passes() - 1) * graph.pass_images;
  plan.live = live_lanes(grid, graph.pass_images);
  plan.last_live = graph.takes_statistics() ? live_lanes(grid, last_images) : plan.live;
}

void Plan::plan_kernel(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  plan.kernel = choose_kernel(graph, node, stage_of(index));
  const auto is_raw = [&](const ChannelRun& run) { return nodes[run.value].value.is_raw(); };
  const bool can_finish =
      plan.kernel == KernelKind::kDense ||
      (plan.kernel == KernelKind::kDepthwise3x3 && std::ranges::none_of(node.sources, is_raw));
  if (can_finish && plan.value.is_raw() && clamps(node.activation) && !node.takes_statistics() &&
      !graph.needs_grad()) {
    plan.value.contents = Contents::kFinished;
    plan.value.pending_activation = Activation::kNone;
  }
}

void Plan::plan_threads(int index) {
  const Node& node = graph.nodes[index];
  const int positions = graph.positions(node.grid);
  int units = graph.blocks();
  if (unit_of(node) == Unit::kPosition) {
    units = positions;
  } else if (unit_of(node) == Unit::kRow) {
    units *= std::min(graph.source_grid(node).tile_height, node.grid.tile_height);
  }
  nodes[index].threads = split(graph.team_size, units, positions / kFewestPositions);
}

const Sweep* Plan::sweep(const Stencil& stencil, int blocks, int shares, int pixels) {
  std::unique_ptr<Sweep>& known = sweeps_[{stencil, blocks, shares, pixels}];
  if (!known)
    known = std::make_unique<Sweep>(stencil, graph.tiles, blocks, shares, pixels);
  return known.get();
}

// About how many pixels of a node go in a patch.
int Plan::patch_pixels(int index) const {
  const Node& node = graph.nodes[index];
  // Several rows of a depthwise op, or the halo rows would be most of what it packs.
  if (node.is_depthwise())
    return std::max(kDepthwisePixels, node.kernel * node.grid.tile_width);
  if (node.op != OpKind::kDense)
    return kSumPixels;
  const Stage& stage = stage_of(index);
  int inputs = node.source_channels() / node.groups;
  int outputs = node.channels / node.groups;
  int& sliced = stage.is_projection(index) ? inputs : outputs;
  sliced = std::min(sliced, stage.widest_slice());
  return std::max(kFewestDensePixels, kDenseVectors / (inputs + outputs) / 16 * 16);
}

void Plan::plan_sweeps(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  const Grid& source = graph.source_grid(node);
  const int pixels = patch_pixels(index);
  const int shares = plan.threads.position_shares;
  if (node.op == OpKind::kRetile) {
    plan.forward_retiling = retiling(graph.tiles, source, node.grid);
    if (node.needs_grad)
      plan.backward_retiling = retiling(graph.tiles, node.grid, source);
  }
  if (unit_of(node) != Unit::kRow) {
    // Positions or blocks stand in for one-pixel planes.
    const int patch_units = unit_of(node) == Unit::kBlock ? 1 : pixels;
    plan.forward_sweep = sweep(Stencil{}, plan.threads.units, shares, patch_units);
    plan.backward_sweep = plan.forward_sweep;
    return;
  }
  const Stencil stencil{.from = source,
                        .to = node.grid,
                        .kernel = node.kernel,
                        .stride = node.stride,
                        .pad_top = node.pad_top,
                        .pad_left = node.pad_left,
                        .transposed = node.op == OpKind::kUpsample};
  const int area = stencil.transposed ? 1 : node.stride * node.stride;
  const int forward_pixels = std::max(pixels / area, std::min(pixels, 2 * node.grid.tile_width));
  const int backward_pixels = node.op == OpKind::kDense ? pixels * area : pixels;
  plan.forward_sweep = sweep(stencil, graph.blocks(), shares, forward_pixels);
  if (node.needs_grad)
    plan.backward_sweep = sweep(stencil.reversed(), graph.blocks(), shares, backward_pixels);
}

// Makes room for the most that the node's kernels use.
void Plan::plan_scratch(int index) {
  const Node& node = graph.nodes[index];
  const bool dense = node.op == OpKind::kDense;
  const int64_t depth = dense ? std::max(node.source_channels(), node.channels) / node.groups : 1;
  table_entries = std::max(table_entries, depth * node.taps());
  if (unit_of(node) == Unit::kBlock) {
    const int64_t pixels = std::max(graph.source_grid(node).pixels(), node.grid.pixels());
    scratch_vectors = std::max(scratch_vectors, 2 * pixels);
  }
  for (const Sweep* used : {nodes[index].forward_sweep, nodes[index].backward_sweep}) {
    if (!used)
      continue;
    const int64_t at_once = dense ? kDenseBackwardChannels : depthwise_channels(*used);
    const int64_t packed =
        (dense ? depth : 2 * at_once) * std::max(used->most_cells | 1, kPendingPixels);
    scratch_vectors = std::max(scratch_vectors, packed + 2 * at_once * (used->most_pixels | 1));
  }
}

// Visits readers in backward's order.
void Plan::plan_gradients() {
  std::vector<bool> reached(graph.size());
  for (ChannelRuns& runs : graph.outputs)
    find_overwrites(*this, runs, reached);
  for (int index = graph.size() - 1; index >= 0; --index) {
    Node& node = graph.nodes[index];
    NodePlan& plan = nodes[index];
    plan.gradient.starts_at_zero |= !reached[index];
    if (node.is_1x1_conv()) {
      const Stage& stage = stage_of(index);
      plan.gradient.affine_in_place = stage.is_projection(index) && stage.slices() > 1 &&
                                      (node.norm != NormKind::kNone || !plan.last_live->all);
    }
    find_overwrites(*this, node.sources, reached);
    const bool can_complete =
        plan.kernel == KernelKind::kDepthwise3x3 && node.channels == node.source_channels();
    for (const ChannelRun& run : node.sources) {
      const bool reads_all = run.size == graph.nodes[run.value].channels;
      nodes[run.value].gradient.completer = can_complete && reads_all ? index : -1;
    }
  }
}

// It has no runs if the slice misses the group. A projection slices its inputs, others their rows.
Panel Plan::make_panel(int index, int group, int slice) const {
  const Node& node = graph.nodes[index];
  const Stage& stage = stage_of(index);
  const bool projection = stage.is_projection(index);
  const auto sliced = [&](int value) {
    return stage.slice(slice) * (graph.nodes[value].channels / stage.width());
  };
  Panel panel{.rows = Range{group, group + 1} * (node.channels / node.groups)};
  if (!projection)
    panel.rows = panel.rows & sliced(index);
  if (panel.rows.size() <= 0)
    return panel;
  const Range inputs = Range{group, group + 1} * (node.source_channels() / node.groups);
  for_each_run(node.sources, inputs, [&](ChannelRun run, int at) {
    Range part{0, run.size};
    if (projection)
      part = part & (sliced(run.value) - run.channel);
    if (part.size() > 0)
      panel.runs.push_back(run.part(part));
    for (int i = part.begin; i < part.end; ++i)
      panel.columns.push_back(node.columns[at + i] * node.taps());
  });
  return panel;
}

void Plan::plan_panels(int index) {
  const Node& node = graph.nodes[index];
  const Stage& stage = stage_of(index);
  WeightPlan& weight = nodes[index].weight;
  for (int row = 0; row < node.channels / node.groups; ++row)
    weight.row_starts.push_back(row * weight.row_size);
  weight.panels.resize(stage.slices());
  for (int group = 0; group < node.groups; ++group) {
    Panel* previous = nullptr;
    for (int slice = 0; slice < stage.slices(); ++slice) {
      Panel panel = make_panel(index, group, slice);
      if (panel.runs.empty())
        continue;
      if (previous && stage.is_projection(index)) {
        previous->last_for_rows = false;
        panel.first_for_rows = false;
      } else if (previous) {
        panel.first_for_runs = false;
      }
      previous = &weight.panels[slice].emplace_back(std::move(panel));
    }
  }
}

}  // namespace sdc
