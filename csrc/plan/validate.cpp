#include "plan/validate.h"

#include <stdexcept>
#include <string>

namespace sdc {
namespace {

constexpr int kMaxChannels = 1 << 20;
constexpr int kMaxThreads = 4096;
constexpr int kMaxSide = 1 << 20;
constexpr int kMaxStride = 64;
constexpr int kMaxSpan = 4096;
constexpr int kMaxWindowedDepth = 1 << 10;
constexpr int kMaxPositions = 1 << 26;

void require(bool holds, const char* what) {
  if (!holds)
    throw std::invalid_argument(std::string("bad schedule: ") + what);
}

void limit(int64_t size, int64_t least, int64_t most, const char* what) {
  require(size >= least, what);
  if (size > most)
    throw std::overflow_error(std::string(what) + " is over the limit of " + std::to_string(most));
}

// Checks runs that read values before `reader`, and returns their channel count.
int validate_runs(const Graph& graph, ChannelRuns runs, int reader) {
  int64_t channels = 0;
  for (const ChannelRun& run : runs) {
    require(run.value >= 0 && run.value < reader, "a source does not come before its reader");
    const int64_t end = int64_t{run.channel} + run.size;
    require(run.channel >= 0 && run.size > 0 && end <= graph.nodes[run.value].channels,
            "source channels are out of range");
    channels += run.size;
  }
  limit(channels, 1, kMaxChannels, "the source channel count");
  // Threads that share out a reader's channels would race on a repeated one's gradient.
  std::sort(runs.begin(), runs.end(), [](const ChannelRun& a, const ChannelRun& b) {
    return std::pair(a.value, a.channel) < std::pair(b.value, b.channel);
  });
  for (size_t i = 1; i < runs.size(); ++i) {
    const ChannelRun& before = runs[i - 1];
    require(before.value != runs[i].value || before.channel + before.size <= runs[i].channel,
            "a channel is read twice");
  }
  return int(channels);
}

void require_grid(const Graph& graph, const ChannelRuns& runs, Range range, const Grid& grid) {
  for_each_run(runs, range, [&](ChannelRun run, int) {
    require(graph.nodes[run.value].grid == grid, "sources are not on the right grid");
  });
}

void validate_conv(const Node& node, int sources) {
  const bool dense = node.op == OpKind::kDense;
  require(node.groups > 0 && sources % node.groups == 0 && node.channels % node.groups == 0 &&
              (dense || node.groups == sources),
          "groups do not divide the channels");
  const int depth = sources / node.groups;
  const auto in_row = [&](int column) { return column >= 0 && column < depth; };
  require(int(node.columns.size()) == (dense ? sources : 0) &&
              std::ranges::all_of(node.columns, in_row),
          "columns are not those of the weight");
  limit(int64_t{depth} * node.taps() * node.channels, 1, 1 << 30, "a conv's weight count");
}

void validate_blends(const Blends& blends, int sources, int results) {
  require(!blends.empty() || sources == results, "a size changes with no blends");
  for (const Blend& blend : blends) {
    require(
        blend.source >= 0 && blend.source < sources && blend.result >= 0 && blend.result < results,
        "a blend is outside its maps");
  }
}

// The most cells that a packed copy has along an axis.
int64_t packed_length(const Slide& slide, int source_size, int size) {
  const int64_t length = int64_t{source_size} + slide.before + slide.after + slide.span();
  require(int64_t{size - 1} * slide.stride < length, "a conv's output is too large for its input");
  return length;
}

void validate_grids(const Graph& graph, const Node& node, int sources) {
  const Grid& source = graph.source_grid(node);
  // A gate's second operand has 1x1 maps.
  const int maps = node.op == OpKind::kGate ? node.channels : sources;
  const bool same_grid = node.op == OpKind::kGate || node.goes_by_pixel();
  require_grid(graph, node.sources, {0, maps}, same_grid ? node.grid : source);
  require_grid(graph, node.sources, {maps, sources}, kOnePixel);
  require(node.op != OpKind::kMean || node.grid == kOnePixel, "a mean is not 1x1");
  if (node.op == OpKind::kResample) {
    validate_blends(node.row_blends, source.height, node.grid.height);
    validate_blends(node.column_blends, source.width, node.grid.width);
  }
  if (node.op != OpKind::kDense && !node.is_depthwise())
    return;
  const int64_t rows = packed_length(node.down, source.tile_height, node.grid.tile_height);
  const int64_t columns = packed_length(node.across, source.tile_width, node.grid.tile_width);
  limit(rows * columns, 1, 2 * kMaxPositions, "a padded map's area");
}

bool fits_winograd(const Graph& graph, const Node& node) {
  return node.op == OpKind::kDense && node.down.stride == 1 && graph.fits_bands(node) &&
         node.grid == graph.source_grid(node) && node.grid.tile_height % 2 == 0 &&
         node.grid.tile_width % 2 == 0;
}

void validate_op(const Graph& graph, int index) {
  const Node& node = graph.nodes[index];
  const int sources = validate_runs(graph, node.sources, index);
  const bool conv = node.op == OpKind::kDense || node.op == OpKind::kDepthwise;
  require(conv == (node.weight >= 0), "convs, and only convs, have weights");
  require(node.op == OpKind::kDense || node.is_depthwise() || node.is_pointwise(),
          "a stray kernel");
  if (conv) {
    validate_conv(node, sources);
  } else if (node.op == OpKind::kSum) {
    require(sources % node.channels == 0, "a sum's sources are not whole values");
  } else {
    const int operands = node.op == OpKind::kGate || node.op == OpKind::kProduct ? 2 : 1;
    require(sources == operands * node.channels, "wrong source channel count");
  }
  require(node.op != OpKind::kStandardise || node.op_eps > 0, "spare lanes would divide by zero");
  validate_grids(graph, node, sources);
  require(!node.winograd || fits_winograd(graph, node), "Winograd's kernels cannot run a node");
  for (const ChannelRun& run : node.sources)
    require(node.needs_grad || !graph.nodes[run.value].needs_grad, "a gradient has no path");
}

void validate_sizes(const Graph& graph, const Node& node) {
  const Grid& grid = node.grid;
  limit(node.channels, 1, kMaxChannels, "the channel count");
  for (int side : {grid.height, grid.width, grid.tile_height, grid.tile_width})
    limit(side, 1, kMaxSide, "a map's side");
  limit(int64_t{grid.tile_height} * grid.tile_width, 1, kMaxPositions, "a map's area");
  limit(int64_t{graph.blocks()} * grid.pixels(), 1, kMaxPositions, "one channel's vector count");
  require(grid.tile_height * graph.tiles.down >= grid.height &&
              grid.tile_width * graph.tiles.across >= grid.width,
          "tiles do not cover the map");
  for (const Slide& slide : {node.down, node.across}) {
    limit(slide.kernel, 1, kMaxSpan, "the kernel size");
    limit(slide.dilation, 1, kMaxSpan, "the dilation");
    limit(slide.span(), 1, kMaxSpan, "the dilated kernel's size");
    limit(slide.stride, 1, kMaxStride, "the stride");
    for (int padding : {slide.before, slide.after})
      limit(padding, 0, kMaxSpan, "the padding");
  }
  limit(node.taps(), 1, kMaxTaps, "the kernel's area");
}

void validate_tensors(const Graph& graph, const Node& node) {
  for (int tensor : node.tensors()) {
    require(tensor >= -1 && tensor < int(graph.tensor_needs_grad.size()), "no such tensor");
    require(node.needs_grad || !graph.trains(tensor), "a gradient has no path");
  }
  require(
      (node.mean < 0) == (node.variance < 0) && (node.mean < 0 || node.norm == NormKind::kFixed),
      "a fixed norm's statistics");
  require(!graph.trains(node.mean) && !graph.trains(node.variance), "statistics are trained");
  require(node.norm != NormKind::kNone || (node.scale < 0 && node.shift < 0),
          "an affine with no norm");
}

void validate_node(const Graph& graph, int index) {
  const Node& node = graph.nodes[index];
  validate_sizes(graph, node);
  validate_tensors(graph, node);
  require(!node.takes_statistics() || graph.passes() == graph.teams,
          "batch statistics need all passes to run at once");
  require((node.op == OpKind::kInput) == (index < graph.inputs), "inputs come first");
  if (node.op == OpKind::kInput) {
    require(!node.forward_windows && !node.backward_windows, "an input in windows");
    require(node.sources.empty() && !node.winograd && node.is_plain() && node.weight < 0,
            "an input with an op");
  } else {
    validate_op(graph, index);
  }
}

void validate_nodes(const Graph& graph) {
  int64_t channels = 0;
  std::vector<bool> used(graph.tensor_needs_grad.size());
  for (int index = 0; index < graph.size(); ++index) {
    validate_node(graph, index);
    channels += graph.nodes[index].channels;
    limit(channels, 1, 1 << 24, "the chain's total channel count");
    for (int tensor : graph.nodes[index].tensors()) {
      if (tensor < 0)
        continue;
      require(!used[tensor], "a tensor has two roles");
      used[tensor] = true;
    }
  }
}

void validate_stage(const Graph& graph, const Stage& stage) {
  require(stage.cuts.size() >= 2 && stage.cuts[0] == 0, "cuts do not start at 0");
  for (int i = 0; i < stage.slices(); ++i)
    require(stage.cuts[i] < stage.cuts[i + 1], "cuts do not rise");
  const Range sliced = stage.sliced_nodes();
  require(sliced.size() > 0, "a stage has nothing to slice");
  for (int index = sliced.begin; index < sliced.end; ++index) {
    const Node& node = graph.nodes[index];
    const int across = node.is_depthwise() ? node.source_channels() : node.channels;
    require(across % stage.width() == 0, "slices do not divide the channels");
    require(!node.extra_planes() || stage.slices() == 1, "a node with extra planes is sliced");
    require(!node.winograd || (stage.end == stage.begin + 1 && stage.slices() == 1),
            "a Winograd conv is sliced");
    if (index == sliced.begin)
      continue;
    const ChannelRun& run = node.sources[0];
    const bool by_channel = node.is_depthwise() || node.op == OpKind::kMean;
    require(by_channel && node.sources.size() == 1 && run.value >= sliced.begin &&
                run.size == graph.nodes[run.value].channels,
            "a node inside a stage is not depthwise over one of its values");
  }
  if (!stage.projects)
    return;
  const Node& last = graph.nodes[sliced.end];
  require(last.is_1x1_conv(), "a projection is not pointwise");
  for (const ChannelRun& run : last.sources)
    require(run.value >= sliced.begin, "a projection reads from outside its stage");
}

bool reads(const ChannelRuns& runs, int value) {
  return std::ranges::any_of(runs, [&](const ChannelRun& run) { return run.value == value; });
}

void validate_windows(const Graph& graph, const Stage& stage, int index) {
  const Node& node = graph.nodes[index];
  if (node.forward_windows == 0 && node.backward_windows == 0)
    return;
  require(index == stage.begin && stage.sliced_nodes().size() > 1 && node.is_1x1_conv() &&
              graph.nodes[index + 1].op == OpKind::kDepthwise && !node.keep && graph.team_size == 1,
          "a node cannot go in windows");
  const int rows =
      graph.blocks() * std::min(node.grid.tile_height, graph.nodes[index + 1].grid.tile_height);
  for (int count : {node.forward_windows, node.backward_windows})
    require(count > 0 && count <= rows, "a window has no rows");
  limit(node.source_channels() / node.groups, 1, kMaxWindowedDepth, "a windowed conv's depth");
  for (int later = index + 2; later < graph.size(); ++later)
    require(!reads(graph.nodes[later].sources, index), "a windowed node has two readers");
  for (const ChannelRuns& runs : graph.outputs)
    require(!reads(runs, index), "a windowed node is an output");
}

void validate_stages(const Graph& graph) {
  int next = graph.inputs;
  for (const Stage& stage : graph.stages) {
    require(stage.begin == next && stage.end > next && stage.end <= graph.size(),
            "stages are not consecutive");
    validate_stage(graph, stage);
    for (int index = stage.begin; index < stage.end; ++index)
      validate_windows(graph, stage, index);
    next = stage.end;
  }
  require(next == graph.size(), "stages do not cover the nodes");
}

void validate_direct(const Graph& graph) {
  require(fits_direct(graph), "the direct kernels cannot run this graph");
  require(graph.passes() == 1 && graph.tiles.per_image() == 1, "a direct graph is divided");
  limit(graph.direct_rows, 1, kMaxSide, "a patch's row count");
  limit(int64_t{graph.batch} * graph.nodes[0].grid.height, 1, 1 << 30, "the batch's row count");
  for (const Node& node : graph.nodes) {
    const Grid& grid = node.grid;
    require(grid.tile_height == grid.height && grid.tile_width == grid.width, "a direct tile");
  }
}

bool is_whole_value(const Graph& graph, const ChannelRuns& runs, int value) {
  return runs.size() == 1 && runs[0].value == value && runs[0].size == graph.nodes[value].channels;
}

// A 3x3 depthwise conv of the node before it. Only the first may have a stride.
bool is_direct_conv(const Graph& graph, int index) {
  const Node& node = graph.nodes[index];
  const bool bare = node.norm == NormKind::kNone && node.activation == Activation::kNone;
  const bool can_finish =
      !node.takes_statistics() && clamps(node.activation) && !graph.needs_grad();
  return node.op == OpKind::kDepthwise && node.channels == graph.nodes[0].channels &&
         is_whole_value(graph, node.sources, index - 1) && graph.fits_bands(node) &&
         (index == 1 || node.down.stride == 1) && (bare || can_finish);
}

bool is_output(const Graph& graph, int value) {
  return std::ranges::any_of(
      graph.outputs, [&](const ChannelRuns& runs) { return is_whole_value(graph, runs, value); });
}

}  // namespace

bool fits_direct(const Graph& graph) {
  if (graph.size() < 2 || graph.size() > kMostDirectNodes)
    return false;
  size_t outputs = 0;
  for (int index = 1; index < graph.size(); ++index) {
    if (!is_direct_conv(graph, index))
      return false;
    outputs += is_output(graph, index);
  }
  return outputs == graph.outputs.size() && is_output(graph, graph.size() - 1);
}

void validate(const Graph& graph) {
  limit(graph.batch, 1, 1 << 30, "the batch");
  require(graph.pass_images > 0 && graph.pass_images <= graph.batch, "images in a pass");
  require(graph.teams > 0 && graph.teams <= graph.passes() && graph.team_size > 0, "teams");
  limit(int64_t{graph.teams} * graph.team_size, 1, kMaxThreads, "the thread count");
  const Tiles& tiles = graph.tiles;
  require(tiles.down > 0 && tiles.across > 0 && tiles.down <= kLanes / tiles.across,
          "tiles do not fit in the lanes");
  require(graph.inputs > 0 && graph.inputs <= graph.size() && !graph.outputs.empty(),
          "inputs and outputs");
  validate_nodes(graph);
  validate_stages(graph);
  for (const ChannelRuns& runs : graph.outputs) {
    const int channels = validate_runs(graph, runs, graph.size());
    require_grid(graph, runs, {0, channels}, graph.nodes[runs[0].value].grid);
  }
  if (graph.direct_rows)
    validate_direct(graph);
}

}  // namespace sdc
