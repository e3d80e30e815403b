#include "plan/plan.h"

#include "plan/memory.h"
#include "plan/validate.h"
#include "plan/windows.h"

namespace sdc {
namespace {

// A patch and its packed source should stay in L1, and a dense conv's inputs for a patch in L2.
constexpr int kDepthwisePixels = 8192 / sizeof(Vec);
constexpr int kSumPixels = 12288 / sizeof(Vec);
constexpr int kDenseVectors = 32768 / sizeof(Vec);
constexpr int kFewestDensePixels = 4096 / sizeof(Vec);
// Winograd's points should stay in L2, but each patch sums its weight gradients over the lanes.
constexpr int kWinogradVectors = (1 << 20) / sizeof(Vec);
constexpr int kFewestQuads = 16;
constexpr int kMostQuads = 64;

// In one thread's share.
constexpr int kFewestPositions = 16;
constexpr int kFewestDirectRows = 4;

// What threads can divide a node's planes into.
enum class Unit { kPosition, kRow, kBlock };

Unit unit_of(const Node& node) {
  if (node.goes_by_pixel())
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

KernelKind choose_kernel(const Plan& plan, const Node& node, const Stage& stage) {
  const Graph& graph = plan.graph;
  if (node.winograd)
    return KernelKind::kWinograd;
  if (node.op == OpKind::kDense) {
    const bool by_image = node.is_pointwise() && node.grid == kOnePixel && graph.blocks() == 1 &&
                          4 * graph.pass_images <= kLanes && stage.slices() == 1;
    return by_image ? KernelKind::kDenseByImage : KernelKind::kDense;
  }
  if (!node.is_depthwise())
    return node.op == OpKind::kStandardise ? KernelKind::kStandardise : KernelKind::kPlanewise;
  const auto is_clamped = [&](const ChannelRun& run) {
    return clamps(plan.nodes[run.value].value.pending_activation);
  };
  // Backward at stride 1 needs more than 16 registers, or it is slower than packing.
  const bool has_registers = kRegisters == 32 || node.down.stride == 2 || !node.needs_grad;
  const bool in_bands = (node.op == OpKind::kDepthwise || node.op == OpKind::kAverage) &&
                        graph.fits_bands(node) && has_registers &&
                        std::ranges::all_of(node.sources, is_clamped);
  return in_bands ? KernelKind::kDepthwise3x3 : KernelKind::kDepthwise;
}

}  // namespace

int depthwise_channels(const Sweep& sweep) {
  return std::clamp(2 * kDepthwisePixels / std::max(sweep.most_cells, sweep.most_pixels), 1, 16);
}

// A gemm goes over its inputs once for every few rows, so they should stay in L2.
int dense_channels(const Sweep& sweep) {
  constexpr int kCachedVectors = (256 << 10) / sizeof(Vec);
  return std::max(kCachedVectors / sweep.most_cells, 24);
}

Plan::Plan(Graph schedule) : graph(std::move(schedule)), nodes(graph.size()) {
  validate(graph);
  neighbours = neighbours_of(graph.tiles);
  image_lanes = image_lanes_of(graph.tiles);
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
    plan_reductions();
    return;
  }
  for (int index = 0; index < graph.size(); ++index)
    plan_planes(index);
  for (int index = graph.inputs; index < graph.size(); ++index) {
    plan_kernel(index);
    plan_threads(index);
    if (nodes[index].kernel == KernelKind::kWinograd) {
      plan_winograd(index);
    } else if (nodes[index].kernel != KernelKind::kDepthwise3x3) {
      plan_sweeps(index);
      plan_scratch(index);
    }
  }
  plan_reductions();
  plan_gradients();
  // Panels copy their runs, so they wait until those know whether they overwrite.
  for (int index = 0; index < graph.size(); ++index) {
    if (graph.nodes[index].op == OpKind::kDense)
      plan_panels(index);
    if (graph.nodes[index].is_windowed())
      plan_windows(*this, index);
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
                          graph.trains(node.scale) || node.extra_planes() > 0);
  if (node.weight >= 0)
    plan.weight.row_size = node.source_channels() / node.groups * node.taps();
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
  plan.pitch = pitch_for(graph.positions(grid));
  // Missing images load as zeros and get no gradient, so they only matter to batch statistics.
  const int last_images = graph.batch - (graph.passes() - 1) * graph.pass_images;
  plan.live = live_lanes(grid, graph.pass_images);
  plan.last_live = graph.takes_statistics() ? live_lanes(grid, last_images) : plan.live;
}

void Plan::plan_kernel(int index) {
  const Node& node = graph.nodes[index];
  NodePlan& plan = nodes[index];
  plan.kernel = choose_kernel(*this, node, stage_of(index));
  const auto is_raw = [&](const ChannelRun& run) { return nodes[run.value].value.is_raw(); };
  if (!plan.value.is_raw() || node.takes_statistics() || graph.needs_grad())
    return;
  const bool can_clamp =
      plan.kernel == KernelKind::kDense ||
      (plan.kernel == KernelKind::kDepthwise3x3 && std::ranges::none_of(node.sources, is_raw));
  plan.value.contents =
      can_clamp && clamps(node.activation) ? Contents::kClamped : Contents::kFinished;
  plan.value.pending_activation = Activation::kNone;
}

void Plan::plan_threads(int index) {
  const Node& node = graph.nodes[index];
  const int positions = graph.positions(node.grid);
  int units = graph.blocks();
  if (unit_of(node) == Unit::kPosition) {
    units = positions;
  } else if (unit_of(node) == Unit::kRow) {
    units *= std::min(graph.source_grid(node).tile_height, node.grid.tile_height);
    units /= node.winograd ? 2 : 1;
  }
  nodes[index].threads = split(graph.team_size, units, positions / kFewestPositions);
}

const Sweep* Plan::sweep(const Stencil& stencil, int blocks, int shares, int pixels) {
  std::unique_ptr<Sweep>& known = sweeps_[{stencil, blocks, shares, pixels}];
  if (!known)
    known = std::make_unique<Sweep>(stencil, graph.tiles, blocks, shares, pixels);
  return known.get();
}

// About how many pixels of a node go in a patch, for a sweep from one grid to another.
int Plan::patch_pixels(int index, const Grid& from, const Grid& to) const {
  const Node& node = graph.nodes[index];
  // Several rows of a depthwise op, or the halo rows would be most of what it packs.
  const int rows = std::min(node.down.span(), from.height);
  if (node.is_depthwise())
    return std::max(kDepthwisePixels, rows * std::min(from.tile_width, to.tile_width));
  if (node.op == OpKind::kStandardise)
    return std::max(kFewestDensePixels / 2, kDenseVectors / node.channels);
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
  const int pixels = patch_pixels(index, source, node.grid);
  const int shares = plan.threads.position_shares;
  if (node.op == OpKind::kResample) {
    plan.forward_resampling = resampling_of(graph, node, /*backward=*/false);
    if (node.needs_grad)
      plan.backward_resampling = resampling_of(graph, node, /*backward=*/true);
  }
  if (unit_of(node) != Unit::kRow) {
    // Positions or blocks stand in for one-pixel planes.
    const int patch_units = unit_of(node) == Unit::kBlock ? 1 : pixels;
    plan.forward_sweep = sweep(Stencil{}, plan.threads.units, shares, patch_units);
    plan.backward_sweep = plan.forward_sweep;
    return;
  }
  const Stencil stencil{.from = source, .to = node.grid, .down = node.down, .across = node.across};
  const int area = node.down.stride * node.across.stride;
  const int forward_pixels = std::max(pixels / area, std::min(pixels, 2 * node.grid.tile_width));
  const int backward_pixels = node.op == OpKind::kDense ? pixels * std::min(area, 4)
                                                        : patch_pixels(index, node.grid, source);
  const Node& before = graph.nodes[index - 1];
  plan.forward_sweep =
      sweep(stencil, graph.blocks(), std::max(shares, before.forward_windows), forward_pixels);
  if (node.needs_grad) {
    plan.backward_sweep = sweep(stencil.reversed(), graph.blocks(),
                                std::max(shares, before.backward_windows), backward_pixels);
  }
}

// Makes room for the most that the node's kernels use.
void Plan::plan_scratch(int index) {
  const Node& node = graph.nodes[index];
  const bool dense = node.op == OpKind::kDense;
  const int64_t depth = dense ? std::max(node.source_channels(), node.channels) / node.groups : 1;
  table_entries = std::max(table_entries, depth * node.taps());
  if (nodes[index].kernel == KernelKind::kDenseByImage)
    scratch_vectors = std::max(scratch_vectors, depth);
  if (unit_of(node) == Unit::kBlock) {
    const int64_t pixels = std::max(graph.source_grid(node).pixels(), node.grid.pixels());
    scratch_vectors = std::max(scratch_vectors, 3 * pixels + 2 * kPlanewiseVectors);
  }
  if (node.op == OpKind::kStandardise) {
    const int64_t pitch = nodes[index].forward_sweep->most_pixels | 1;
    scratch_vectors = std::max(scratch_vectors, (node.channels + 2) * pitch);
  }
  for (const Sweep* used : {nodes[index].forward_sweep, nodes[index].backward_sweep}) {
    if (!used)
      continue;
    const int64_t at_once = dense ? kDenseBackwardChannels : depthwise_channels(*used);
    const int64_t rows = dense ? std::min<int64_t>(depth, dense_channels(*used)) : 2 * at_once;
    const int64_t packed = rows * (used->most_cells | 1);
    scratch_vectors = std::max(scratch_vectors, packed + 2 * at_once * (used->most_pixels | 1));
  }
}

// Its sweep takes the 4x4 cells under each quad of 2x2 pixels, in both directions.
void Plan::plan_winograd(int index) {
  const Node& node = graph.nodes[index];
  const int64_t inputs = node.source_channels() / node.groups;
  const int64_t outputs = node.channels / node.groups;
  Grid quads = node.grid;
  quads.tile_height /= 2;
  quads.tile_width /= 2;
  const Slide cells{.kernel = 4, .stride = 2, .dilation = 1, .before = 1, .after = 1};
  const Stencil stencil{
      .from = node.grid, .to = quads, .down = cells, .across = cells, .keeps_idle_taps = true};
  const int fitting = int(kWinogradVectors / (kWinogradPoints * (inputs + outputs)));
  const Sweep* used = sweep(stencil, graph.blocks(), nodes[index].threads.position_shares,
                            std::clamp(fitting, kFewestQuads, kMostQuads));
  nodes[index].forward_sweep = used;
  const int64_t longer = std::max(inputs, outputs);
  const int64_t weights = inputs * outputs / kLanes + longer;
  const int64_t per_point = (inputs + outputs) * (used->most_pixels | 1) + 2 * weights + 4;
  scratch_vectors = std::max(scratch_vectors, (used->most_cells | 1) + kWinogradPoints * per_point);
  table_entries = std::max(table_entries, longer);
}

}  // namespace sdc
