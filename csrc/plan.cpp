#include "plan.h"

namespace sdc {

namespace {

// A patch and its window should stay in L1, and a dense conv's inputs for a patch in L2.
constexpr int kDepthwisePixels = 8192 / sizeof(Vec), kSumPixels = 4096 / sizeof(Vec);
constexpr int kDenseVectors = 32768 / sizeof(Vec), kFewestDensePixels = 64;
constexpr int kFewestStripPositions = 16, kFewestDirectRows = 4;

// What threads can divide a node's planes into.
enum Unit { kPosition, kRow, kBlock };

Unit unit_of(const Node& node) {
  if (node.op == Op::kSum || (node.op == Op::kDense && node.is_pointwise())) return kPosition;
  return node.op == Op::kDense || node.is_depthwise() ? kRow : kBlock;
}

// Threads prefer strips, which keep each on the same data from node to node, if they come out even.
int most_even_strips(int threads, int pieces, int most) {
  for (int strips = std::min(threads, most); strips > 1; --strips) {
    const bool even = ceil_div(pieces, strips) * strips * 8 <= int64_t{pieces} * 9;
    if (even && threads % strips == 0) return strips;
  }
  return 1;
}

bool can_stream(const Graph& graph, const Node& node) {
  const auto clamped = [&](const Run& run) { return clamps(graph.nodes[run.value].activation); };
  return (node.op == Op::kDepthwise || node.op == Op::kAverage) && graph.fits_bands(node) &&
         std::all_of(node.sources.begin(), node.sources.end(), clamped);
}

}  // namespace

int depthwise_chunk(const Sweep& sweep) {
  return std::clamp(kDepthwisePixels / std::max(sweep.most_cells, sweep.most_pixels), 1, 16);
}

Plan::Plan(Graph description) : graph(std::move(description)), nodes(graph.nodes.size()) {
  validate(graph);
  const auto shift = [&](int down, int right) { return lane_shift(graph.lanes, down, right); };
  neighbours = {shift(0, 0), shift(-1, 0), shift(1, 0), shift(0, -1), shift(0, 1)};
  for (int stage = 0; stage < int(graph.stages.size()); ++stage) {
    const Range members = graph.stages[stage].nodes;
    for (int index = members.begin; index < members.end; ++index) nodes[index].stage = stage;
  }
  for (int input = 0; input < graph.inputs; ++input)
    input_runs.push_back({{input, 0, graph.nodes[input].channels}});
  for (int index = 0; index < int(nodes.size()); ++index) plan_value(index);
  if (graph.direct_rows) {
    plan_direct();
    return;
  }
  for (int index = 0; index < int(nodes.size()); ++index) plan_planes(index);
  for (int index = graph.inputs; index < int(nodes.size()); ++index) {
    plan_kernel(index), plan_threads(index);
    if (!nodes[index].streams) plan_sweeps(index);
  }
  plan_gradients();
  for (int index = 0; index < int(nodes.size()); ++index)
    if (graph.nodes[index].op == Op::kDense) plan_panels(index);
  plan_memory();
}

void Plan::plan_value(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  plan.first_channel = channels, plan.first_statistic = statistics;
  channels += node.channels, statistics += node.norm == Norm::kBatch ? node.channels : 0;
  widest = std::max(widest, node.channels);
  plan.plain = node.is_plain(), plan.activation = node.activation;
  plan.summed = node.norm == Norm::kBatch || graph.trains(node.bias) || graph.trains(node.scale) ||
                graph.trains(node.shift);
  if (node.weight < 0) return;
  plan.weight_row = node.source_channels() / node.groups * node.kernel * node.kernel;
  plan.weight_offset = trained_weights;
  if (graph.trains(node.weight)) trained_weights += int64_t{plan.weight_row} * node.channels;
}

void Plan::plan_planes(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  // An odd pitch keeps the planes of a slice out of each other's cache sets.
  const int positions = graph.positions(node.grid);
  plan.pitch = (positions + (positions >= 256 ? 34 : 0)) | 1;
  const auto live = [&](int images) {
    return &live_.try_emplace({node.grid, images}, graph, node.grid, images).first->second;
  };
  // Missing images load as zeros and get no gradient, so they only matter to batch statistics.
  const int last_images = graph.batch - (graph.passes() - 1) * graph.pass_images;
  plan.live = live(graph.pass_images);
  plan.last_live = graph.takes_statistics() ? live(last_images) : plan.live;
}

void Plan::plan_direct() {
  const Grid& grid = graph.nodes[1].grid;
  const int64_t rows = graph.direct_rows + 2 * kDirectHalo;
  scratch_vectors = 2 * kDirectFilterVectors * graph.lane_groups() + 3 * rows * grid.width;
  const int pieces = graph.batch * grid.height;
  const int strips = most_even_strips(graph.members, pieces, pieces / kFewestDirectRows);
  for (NodePlan& plan : nodes)
    plan.pieces = pieces, plan.strips = strips, plan.shares = graph.members / strips;
}

void Plan::plan_kernel(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  const bool dense = node.op == Op::kDense;
  plan.streams = can_stream(graph, node);
  plan.by_image = dense && node.is_pointwise() && node.grid == Grid{} && graph.blocks() == 1 &&
                  4 * graph.pass_images <= kLanes && graph.stages[plan.stage].slices() == 1;
  const auto is_plain = [&](const Run& run) { return nodes[run.value].plain; };
  const bool can_finish =
      dense ? !plan.by_image
            : plan.streams && std::all_of(node.sources.begin(), node.sources.end(), is_plain);
  plan.finished = can_finish && !graph.needs_grad() && node.norm != Norm::kBatch &&
                  clamps(node.activation) && !plan.plain;
  if (plan.finished) plan.plain = true, plan.activation = kLinear;
}

void Plan::plan_threads(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  const int positions = graph.positions(node.grid);
  const int rows = std::min(graph.source_grid(node).tile_height, node.grid.tile_height);
  const Unit unit = unit_of(node);
  plan.pieces = unit == kPosition ? positions : graph.blocks() * (unit == kRow ? rows : 1);
  plan.strips = most_even_strips(graph.members, plan.pieces, positions / kFewestStripPositions);
  plan.shares = graph.members / plan.strips;
}

const Sweep* Plan::sweep(const Stencil& stencil, int blocks, int strips, int pixels) {
  auto& known = sweeps_[{stencil, blocks, strips, pixels}];
  if (!known) known = std::make_unique<Sweep>(stencil, graph.lanes, blocks, strips, pixels);
  return known.get();
}

// About how many pixels of a node go in a patch.
int Plan::patch_pixels(int index) const {
  const Node& node = graph.nodes[index];
  // Several rows of a depthwise op, or the halo rows would be most of its window.
  if (node.is_depthwise()) return std::max(kDepthwisePixels, node.kernel * node.grid.tile_width);
  if (node.op != Op::kDense) return kSumPixels;
  const Stage& stage = graph.stages[nodes[index].stage];
  int inputs = node.source_channels() / node.groups, outputs = node.channels / node.groups;
  int& sliced = stage.is_projection(index) ? inputs : outputs;
  sliced = std::min(sliced, stage.widest_slice());
  return std::max(kFewestDensePixels, kDenseVectors / (inputs + outputs) / 16 * 16);
}

void Plan::plan_sweeps(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  const Grid& source = graph.source_grid(node);
  const bool dense = node.op == Op::kDense;
  const int pixels = patch_pixels(index);
  if (unit_of(node) == kRow) {
    const Stencil stencil{source,
                          node.grid,
                          node.kernel,
                          node.stride,
                          node.pad_top,
                          node.pad_left,
                          node.op == Op::kUpsample};
    const int area = stencil.transposed ? 1 : node.stride * node.stride;
    const int forward_pixels = std::max(pixels / area, std::min(pixels, 2 * node.grid.tile_width));
    plan.sweep = sweep(stencil, graph.blocks(), plan.strips, forward_pixels);
    if (node.needs_grad)
      plan.reverse_sweep =
          sweep(stencil.reversed(), graph.blocks(), plan.strips, pixels * (dense ? area : 1));
  } else {
    // Positions or blocks stand in for one-pixel planes.
    plan.sweep = plan.reverse_sweep =
        sweep(Stencil{}, plan.pieces, plan.strips, unit_of(node) == kBlock ? 1 : pixels);
  }
  if (node.op == Op::kRetile) {
    plan.retiling = retiling(graph.lanes, source, node.grid);
    if (node.needs_grad) plan.reverse_retiling = retiling(graph.lanes, node.grid, source);
  }

  // The most scratch that the node's kernels use.
  const int64_t depth = dense ? std::max(node.source_channels(), node.channels) / node.groups : 1;
  scratch_entries = std::max(scratch_entries, depth * node.kernel * node.kernel);
  if (unit_of(node) == kBlock)
    scratch_vectors =
        std::max<int64_t>(scratch_vectors, 2 * std::max(source.pixels(), node.grid.pixels()));
  for (const Sweep* used : {plan.sweep, plan.reverse_sweep}) {
    if (!used) continue;
    const int64_t chunk = dense ? kDenseChunk : depthwise_chunk(*used);
    const int64_t windows =
        (dense ? depth : 2 * chunk) * std::max(used->most_cells | 1, kPendingPixels);
    scratch_vectors = std::max(scratch_vectors, windows + 2 * chunk * (used->most_pixels | 1));
  }
}

void Plan::plan_panels(int index) {
  const Node& node = graph.nodes[index];
  const Stage& stage = graph.stages[nodes[index].stage];
  const bool projection = stage.is_projection(index);
  const int inputs = node.source_channels() / node.groups, outputs = node.channels / node.groups;
  auto& panels = nodes[index].panels;
  panels.resize(stage.slices());
  for (int row = 0; row < outputs; ++row)
    nodes[index].weight_rows.push_back(row * nodes[index].weight_row);
  for (int group = 0; group < node.groups; ++group) {
    Panel* previous = nullptr;
    for (int slice = 0; slice < stage.slices(); ++slice) {
      const auto covered = [&](int value) {
        return stage.slice(slice) * (graph.nodes[value].channels / stage.width());
      };
      Panel panel{Range{group, group + 1} * outputs, {},   {},
                  !projection || !previous,          true, projection || !previous};
      if (!projection) panel.rows = panel.rows & covered(index);
      if (panel.rows.size() <= 0) continue;
      for_each_run(node.sources, Range{group, group + 1} * inputs, [&](Run run, int at) {
        Range part{0, run.count};
        if (projection) part = part & (covered(run.value) + -run.channel);
        if (part.size() > 0) panel.runs.push_back(run.part(part));
        for (int i = part.begin; i < part.end; ++i)
          panel.columns.push_back(node.columns[at + i] * node.kernel * node.kernel);
      });
      if (panel.runs.empty()) continue;
      if (previous && projection) previous->last_for_rows = false;
      previous = &panels[slice].emplace_back(std::move(panel));
    }
  }
}

// Visits readers in backward's order, to find which one may overwrite each gradient.
void Plan::plan_gradients() {
  std::vector<bool> written(nodes.size());
  const auto visit = [&](std::vector<Run>& runs) {
    std::map<int, int> covered;
    for (const Run& run : runs) covered[run.value] += run.count;
    for (Run& run : runs)
      run.overwrite = !written[run.value] && covered[run.value] == graph.nodes[run.value].channels;
    for (const Run& run : runs) {
      nodes[run.value].cleared |= !written[run.value] && !run.overwrite;
      written[run.value] = true;
    }
  };
  for (auto& runs : graph.outputs) visit(runs);
  for (int index = int(nodes.size()) - 1; index >= 0; --index) {
    Node& node = graph.nodes[index];
    NodePlan& plan = nodes[index];
    plan.cleared |= !written[index];
    if (node.op == Op::kDense && node.is_pointwise()) {
      const Stage& stage = graph.stages[plan.stage];
      plan.settled = stage.is_projection(index) && stage.slices() > 1 &&
                     (node.norm != Norm::kNone || !plan.last_live->all);
    }
    visit(node.sources);
    for (const Run& run : node.sources) {
      const bool all = run.count == graph.nodes[run.value].channels;
      nodes[run.value].completer =
          plan.streams && all && node.channels == node.source_channels() ? index : -1;
    }
  }
}

}  // namespace sdc
