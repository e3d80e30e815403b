// A chain as Python schedules it (sdc_kernels/cpu/graph.py describes each field).
//
// A value is stored as one plane of vectors per channel, indexed by position: [block][row][column].
// Each lane of a block holds one tile of one image, so kernels are scalar code over vectors. A
// plane holds its op's raw result; whoever reads it applies the bias, norm and activation.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <vector>

#include "activations.h"

namespace sdc {

constexpr int kMaxKernel = 31;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int begin = 0, end = 0;
  int size() const { return end - begin; }
  // One of `parts` even pieces.
  Range part(int index, int parts) const {
    const int64_t n = size();
    return {begin + int(n * index / parts), begin + int(n * (index + 1) / parts)};
  }
  Range operator*(int factor) const { return {begin * factor, end * factor}; }
  Range operator+(int offset) const { return {begin + offset, end + offset}; }
  Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// Calls body(range) over the fewest even parts of [0, count) that are at most `most` long.
template <class Body>
SDC_INLINE void in_even_parts(int count, int most, Body body) {
  for (int first = 0, parts = (count + most - 1) / most; parts > 0; --parts) {
    const int left = count - first, size = left >= parts * most ? most : (left + parts - 1) / parts;
    body(Range{first, first + size});
    first += size;
  }
}

struct Grid {
  int height = 1, width = 1, tile_height = 1, tile_width = 1;
  int pixels() const { return tile_height * tile_width; }
  auto operator<=>(const Grid&) const = default;
};

// Which image and tile each lane holds.
struct Lanes {
  int tiles_y = 1, tiles_x = 1;
  int tiles() const { return tiles_y * tiles_x; }
  int images() const { return kLanes / tiles(); }
  int image(int lane) const { return lane / tiles(); }
  int tile_y(int lane) const { return lane % tiles() / tiles_x; }
  int tile_x(int lane) const { return lane % tiles_x; }
  int lane(int image, int y, int x) const { return image * tiles() + y * tiles_x + x; }
};

// Consecutive channels of one value.
struct Run {
  int value = 0, channel = 0, count = 0;
  bool overwrite = false;  // This reader is the first to give these channels a gradient.
  Run part(Range range) const { return {value, channel + range.begin, range.size(), overwrite}; }
};

inline int count_channels(const std::vector<Run>& runs) {
  int count = 0;
  for (const Run& run : runs) count += run.count;
  return count;
}

enum class Op {
  kInput,
  kDense,
  kDepthwise,
  kAverage,
  kMax,
  kUpsample,
  kSum,
  kMean,
  kGate,
  kRetile
};
enum class Norm { kNone, kFixed, kBatch };

// One op and the value that it makes.
struct Node {
  Op op = Op::kInput;
  int channels = 0;
  Grid grid;
  std::vector<Run> sources;
  std::vector<int> columns;
  int kernel = 1, stride = 1, pad_top = 0, pad_left = 0, groups = 1;
  Norm norm = Norm::kNone;
  float eps = 0;
  Activation activation = kLinear;
  int weight = -1, bias = -1, scale = -1, shift = -1, mean = -1, variance = -1;
  bool needs_grad = false, keep = false, uncached = false;

  int source_channels() const { return count_channels(sources); }
  bool is_depthwise() const { return op >= Op::kDepthwise && op <= Op::kUpsample; }
  bool is_pointwise() const { return kernel == 1 && stride == 1 && !pad_top && !pad_left; }
  // Whether the raw result is already the value.
  bool is_plain() const { return bias < 0 && norm == Norm::kNone && activation == kLinear; }
};

// Nodes that run together, one slice of channels at a time.
struct Stage {
  Range nodes;
  std::vector<int> cuts;
  bool projects = false;  // The last node sums over the slices.
  int width() const { return cuts.back(); }
  int slices() const { return int(cuts.size()) - 1; }
  Range slice(int index) const { return {cuts[index], cuts[index + 1]}; }
  int widest_slice() const {
    int widest = 0;
    for (int i = 0; i < slices(); ++i) widest = std::max(widest, slice(i).size());
    return widest;
  }
  bool is_projection(int node) const { return projects && node == nodes.end - 1; }
  Range sliced_nodes() const { return {nodes.begin, nodes.end - projects}; }
};

struct Graph {
  int batch = 0, pass_images = 0, teams = 1, members = 1, inputs = 0;
  int direct_rows = 0;  // Unless zero, the graph needs no planes, and goes in chunks of rows.
  Lanes lanes;
  std::vector<Node> nodes;
  std::vector<Stage> stages;
  std::vector<std::vector<Run>> outputs;
  std::vector<bool> tensor_needs_grad;

  int threads() const { return teams * members; }
  int passes() const { return int(ceil_div(batch, pass_images)); }
  int blocks() const { return int(ceil_div(pass_images, lanes.images())); }
  int lane_groups() const { return int(ceil_div(nodes[0].channels, kLanes)); }
  int positions(const Grid& grid) const { return blocks() * grid.pixels(); }
  bool needs_grad() const {
    return std::any_of(nodes.begin(), nodes.end(), [](const Node& n) { return n.needs_grad; });
  }
  bool takes_statistics() const {
    return std::any_of(nodes.begin(), nodes.end(),
                       [](const Node& n) { return n.norm == Norm::kBatch; });
  }
  bool trains(int tensor) const { return tensor >= 0 && tensor_needs_grad[tensor]; }
  const Grid& source_grid(const Node& node) const { return nodes[node.sources[0].value].grid; }
  // Whether the node slides as the kernels in bands.h do.
  bool fits_bands(const Node& node) const {
    const Grid& source = source_grid(node);
    return node.kernel == 3 && node.stride <= 2 && node.pad_top == 1 && node.pad_left == 1 &&
           node.grid.tile_height == ceil_div(source.tile_height, node.stride) &&
           node.grid.tile_width == ceil_div(source.tile_width, node.stride);
  }
};

// Calls body(run, index of its first channel) for the parts of `runs` that fall in `range`.
template <class Body>
void for_each_run(const std::vector<Run>& runs, Range range, Body body) {
  int at = 0;
  for (const Run& run : runs) {
    const Range common = range & Range{at, at + run.count};
    if (common.size() > 0) body(run.part(common + -at), common.begin);
    at += run.count;
  }
}

// Throws unless every index that the kernels derive from the graph is in bounds: overflow_error
// past a size limit, and invalid_argument otherwise.
void validate(const Graph& graph);

}  // namespace sdc
