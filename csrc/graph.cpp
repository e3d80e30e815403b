#include "graph.h"

#include <stdexcept>
#include <string>

namespace sdc {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("bad schedule: ") + what);
}

void limit(int64_t size, int64_t least, int64_t most, const char* what) {
  require(size >= least, what);
  if (size > most)
    throw std::overflow_error(std::string(what) + " is over the limit of " + std::to_string(most));
}

constexpr int kMaxChannels = 1 << 20, kMaxThreads = 4096;
constexpr int kMaxSide = 1 << 20, kMaxPositions = 1 << 26;

// Checks runs that read values before `reader`, and returns their channel count.
int validate_runs(const Graph& graph, std::vector<Run> runs, int reader) {
  int64_t channels = 0;
  for (const Run& run : runs) {
    require(run.value >= 0 && run.value < reader, "a source does not come before its reader");
    const int64_t end = int64_t{run.channel} + run.count;
    require(run.channel >= 0 && run.count > 0 && end <= graph.nodes[run.value].channels,
            "source channels are out of range");
    channels += run.count;
  }
  limit(channels, 1, kMaxChannels, "the source channel count");
  // Threads that share out a reader's channels would race on a repeated one's gradient.
  std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) {
    return std::pair(a.value, a.channel) < std::pair(b.value, b.channel);
  });
  for (size_t i = 1; i < runs.size(); ++i) {
    const Run &a = runs[i - 1], &b = runs[i];
    require(a.value != b.value || a.channel + a.count <= b.channel, "a channel is read twice");
  }
  return int(channels);
}

void require_grid(const Graph& graph, const std::vector<Run>& runs, Range range, const Grid& grid) {
  for_each_run(runs, range, [&](Run run, int) {
    require(graph.nodes[run.value].grid == grid, "sources are not on the right grid");
  });
}

void validate_op(const Graph& graph, int index) {
  const Node& node = graph.nodes[index];
  const int sources = validate_runs(graph, node.sources, index), channels = node.channels;
  const bool weighted = node.op == Op::kDense || node.op == Op::kDepthwise;
  require(weighted == (node.weight >= 0), "convs, and only convs, have weights");
  require(node.op == Op::kDense || node.is_depthwise() || node.is_pointwise(), "a stray kernel");
  const int maps = node.op == Op::kGate ? channels : sources;
  const bool same_grid =
      node.op == Op::kSum || node.op == Op::kGate || (node.op == Op::kDense && node.is_pointwise());
  const Grid& source = graph.source_grid(node);
  require_grid(graph, node.sources, {0, maps}, same_grid ? node.grid : source);
  require_grid(graph, node.sources, {maps, sources}, Grid{});
  if (weighted) {
    require(node.groups > 0 && sources % node.groups == 0 && channels % node.groups == 0 &&
                (node.op == Op::kDense || node.groups == sources),
            "groups do not divide the channels");
    const auto in_row = [&](int column) { return column >= 0 && column < sources / node.groups; };
    require(int(node.columns.size()) == (node.op == Op::kDense ? sources : 0) &&
                std::all_of(node.columns.begin(), node.columns.end(), in_row),
            "columns are not those of the weight");
    const int64_t row = int64_t{sources / node.groups} * node.kernel * node.kernel;
    limit(row * channels, 1, 1 << 30, "a conv's weight count");
  } else if (node.op == Op::kSum) {
    require(sources % channels == 0, "a sum's sources are not whole values");
  } else {
    require(sources == (node.op == Op::kGate ? 2 : 1) * channels, "wrong source channel count");
  }
  require(node.op != Op::kMean || node.grid == Grid{}, "a mean is not 1x1");
  require(node.op != Op::kRetile ||
              (source.height == node.grid.height && source.width == node.grid.width),
          "retiling changes the map's size");
  if (node.op == Op::kDense || node.is_depthwise()) {
    // A window may not be far larger than the maps that it is cut from.
    const bool up = node.op == Op::kUpsample;
    const Grid &fine = up ? node.grid : source, &coarse = up ? source : node.grid;
    require((coarse.tile_height - 1) * node.stride < fine.tile_height + 2 * kMaxKernel &&
                (coarse.tile_width - 1) * node.stride < fine.tile_width + 2 * kMaxKernel,
            "a conv's output is too large for its input");
  }
  for (const Run& run : node.sources)
    require(node.needs_grad || !graph.nodes[run.value].needs_grad, "a gradient has no path");
}

void validate_node(const Graph& graph, int index) {
  const Node& node = graph.nodes[index];
  const Grid& grid = node.grid;
  require(node.op >= Op::kInput && node.op <= Op::kRetile, "unknown op");
  require(node.norm >= Norm::kNone && node.norm <= Norm::kBatch, "unknown norm");
  limit(node.channels, 1, kMaxChannels, "the channel count");
  for (int side : {grid.height, grid.width, grid.tile_height, grid.tile_width})
    limit(side, 1, kMaxSide, "a map's side");
  limit(int64_t{grid.tile_height} * grid.tile_width, 1, kMaxPositions, "a map's area");
  limit(int64_t{graph.blocks()} * grid.pixels(), 1, kMaxPositions, "one channel's vector count");
  require(grid.tile_height * graph.lanes.tiles_y >= grid.height &&
              grid.tile_width * graph.lanes.tiles_x >= grid.width,
          "tiles do not cover the map");
  limit(node.kernel, 1, kMaxKernel, "the kernel size");
  limit(node.stride, 1, kMaxKernel, "the stride");
  for (int pad : {node.pad_top, node.pad_left}) limit(pad, 0, kMaxKernel, "the padding");
  for (int tensor : {node.weight, node.bias, node.scale, node.shift, node.mean, node.variance}) {
    require(tensor >= -1 && tensor < int(graph.tensor_needs_grad.size()), "no such tensor");
    require(node.needs_grad || !graph.trains(tensor), "a gradient has no path");
  }
  const bool fixed = node.norm == Norm::kFixed;
  require(fixed == (node.mean >= 0) && fixed == (node.variance >= 0), "a fixed norm's statistics");
  require(node.norm != Norm::kNone || (node.scale < 0 && node.shift < 0), "an affine with no norm");
  require(node.norm != Norm::kBatch || graph.passes() == graph.teams,
          "batch statistics need all passes to run at once");
  require((node.op == Op::kInput) == (index < graph.inputs), "inputs come first");
  if (node.op != Op::kInput) return validate_op(graph, index);
  require(node.sources.empty() && node.is_plain() && node.weight < 0, "an input with an op");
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
    require(node.op != Op::kMax || stage.slices() == 1, "a max pool is sliced");
    if (index == sliced.begin) continue;
    const Run& run = node.sources[0];
    require(node.is_depthwise() && node.sources.size() == 1 && run.value >= sliced.begin &&
                run.count == graph.nodes[run.value].channels,
            "a node inside a stage is not depthwise over one of its values");
  }
  if (!stage.projects) return;
  const Node& last = graph.nodes[sliced.end];
  require(last.op == Op::kDense && last.is_pointwise(), "a projection is not pointwise");
  for (const Run& run : last.sources)
    require(run.value >= sliced.begin, "a projection reads from outside its stage");
}

void validate_direct(const Graph& graph) {
  const int count = int(graph.nodes.size()), channels = graph.nodes[0].channels;
  limit(graph.direct_rows, 1, kMaxSide, "a chunk's row count");
  require(graph.passes() == 1 && graph.lanes.tiles() == 1 && (count == 2 || count == 3),
          "a direct graph is not one or two convs in one pass");
  limit(int64_t{graph.batch} * graph.nodes[0].grid.height, 1, 1 << 30, "the batch's row count");
  const auto is_whole = [&](const std::vector<Run>& runs) {
    return runs.size() == 1 && runs[0].count == channels;
  };
  for (int index = 0; index < count; ++index) {
    const Node& node = graph.nodes[index];
    const Grid& grid = node.grid;
    require(grid.tile_height == grid.height && grid.tile_width == grid.width, "a direct tile");
    if (index == 0) continue;
    require(node.op == Op::kDepthwise && node.channels == channels && graph.fits_bands(node) &&
                is_whole(node.sources) && node.sources[0].value == index - 1 &&
                (index == 1 || node.stride == 1),
            "a direct node is not a 3x3 depthwise conv of the one before");
    const bool bare = node.norm == Norm::kNone && node.activation == kLinear;
    require(bare || (node.norm != Norm::kBatch && clamps(node.activation) && !graph.needs_grad()),
            "a direct node's norm or activation");
  }
  require(std::all_of(graph.outputs.begin(), graph.outputs.end(), is_whole), "a direct output");
}

}  // namespace

void validate(const Graph& graph) {
  limit(graph.batch, 1, 1 << 30, "the batch");
  require(graph.pass_images > 0 && graph.pass_images <= graph.batch, "images in a pass");
  require(graph.teams > 0 && graph.teams <= graph.passes() && graph.members > 0, "teams");
  limit(int64_t{graph.teams} * graph.members, 1, kMaxThreads, "the thread count");
  const Lanes& lanes = graph.lanes;
  require(lanes.tiles_y > 0 && lanes.tiles_x > 0 && lanes.tiles_y <= kLanes / lanes.tiles_x,
          "tiles do not fit in the lanes");
  const int count = int(graph.nodes.size());
  require(graph.inputs > 0 && graph.inputs <= count && !graph.outputs.empty(),
          "inputs and outputs");
  int64_t channels = 0;
  std::vector<int> uses(graph.tensor_needs_grad.size());
  for (int index = 0; index < count; ++index) {
    validate_node(graph, index);
    const Node& node = graph.nodes[index];
    limit(channels += node.channels, 1, 1 << 24, "the chain's total channel count");
    for (int tensor : {node.weight, node.bias, node.scale, node.shift, node.mean, node.variance})
      require(tensor < 0 || !uses[tensor]++, "a tensor has two roles");
    require(!graph.trains(node.mean) && !graph.trains(node.variance), "statistics are trained");
  }
  int next = graph.inputs;
  for (const Stage& stage : graph.stages) {
    require(stage.nodes.begin == next && stage.nodes.end > next && stage.nodes.end <= count,
            "stages are not consecutive");
    validate_stage(graph, stage);
    next = stage.nodes.end;
  }
  require(next == count, "stages do not cover the nodes");
  for (const auto& runs : graph.outputs) {
    const int total = validate_runs(graph, runs, count);
    require_grid(graph, runs, {0, total}, graph.nodes[runs[0].value].grid);
  }
  if (graph.direct_rows) validate_direct(graph);
}

}  // namespace sdc
