// A chain as Python schedules it. sdc_kernels/cpu/graph.py describes each field.
//
// A value is stored as one plane of vectors per channel, indexed by position: [block][row][column].
// Each lane of a block holds one tile of one image, so kernels are scalar code over vectors. A
// plane holds its op's raw result; whoever reads it applies the bias, norm and activation.
#pragma once

#include <array>
#include <compare>
#include <vector>

#include "plan/range.h"
#include "plan/schema.h"

namespace sdc {

constexpr int kMaxTaps = 4096;

SDC_ENUM(OpKind, kInput, kDense, kDepthwise, kAverage, kMax, kSum, kProduct, kMean, kGate,
         kResample, kStandardise)
SDC_ENUM(NormKind, kNone, kFixed, kBatch)
SDC_ENUM(Activation, kNone, kRelu, kRelu6, kSilu, kHardswish, kSigmoid, kHardsigmoid, kLeakyRelu,
         kElu, kGelu, kGeluTanh)

// These activations are cheap enough to apply inside a conv's loop.
constexpr bool clamps(Activation activation) { return activation <= Activation::kRelu6; }

// The size of a map, and of the tile of it that one lane holds.
struct Grid {
#define SDC_GRID(FIELD)   \
  FIELD(int, height)      \
  FIELD(int, width)       \
  FIELD(int, tile_height) \
  FIELD(int, tile_width)
  SDC_FIELDS(SDC_GRID)

  int pixels() const { return tile_height * tile_width; }
  auto operator<=>(const Grid&) const = default;
};

constexpr Grid kOnePixel{.height = 1, .width = 1, .tile_height = 1, .tile_width = 1};

// How many lanes share an image, and so which image and tile each lane holds.
struct Tiles {
#define SDC_TILES(FIELD) \
  FIELD(int, down)       \
  FIELD(int, across)
  SDC_FIELDS(SDC_TILES)

  int per_image() const { return down * across; }
  int images_per_block() const { return kLanes / per_image(); }
  int image(int lane) const { return lane / per_image(); }
  int y(int lane) const { return lane % per_image() / across; }
  int x(int lane) const { return lane % across; }
  int lane(int image, int y, int x) const { return image * per_image() + y * across + x; }
};

// How a window goes along one axis.
struct Slide {
#define SDC_SLIDE(FIELD) \
  FIELD(int, kernel)     \
  FIELD(int, stride)     \
  FIELD(int, dilation)   \
  FIELD(int, before)     \
  FIELD(int, after)
  SDC_FIELDS(SDC_SLIDE)

  int span() const { return (kernel - 1) * dilation + 1; }
  auto operator<=>(const Slide&) const = default;
};

constexpr Slide kOwnPixel{.kernel = 1, .stride = 1, .dilation = 1};

// A resampled row or column takes so much of one of its source's.
struct Blend {
#define SDC_BLEND(FIELD) \
  FIELD(int, result)     \
  FIELD(int, source)     \
  FIELD(float, weight)
  SDC_FIELDS(SDC_BLEND)
};

using Blends = std::vector<Blend>;

// Consecutive channels of one value.
struct ChannelRun {
#define SDC_CHANNEL_RUN(FIELD) \
  FIELD(int, value)            \
  FIELD(int, channel)          \
  FIELD(int, size)
  SDC_FIELDS(SDC_CHANNEL_RUN)
  // The plan sets this for the reader that is first to give these channels a gradient.
  bool overwrite = false;
  // And this for the last one, if it takes their whole gradient through the activation.
  bool completes = false;

  static ChannelRun of(int value, Range channels) {
    return {.value = value, .channel = channels.begin, .size = channels.size()};
  }
  ChannelRun part(Range range) const {
    return {.value = value,
            .channel = channel + range.begin,
            .size = range.size(),
            .overwrite = overwrite,
            .completes = completes};
  }
};

using ChannelRuns = std::vector<ChannelRun>;

inline int count_channels(const ChannelRuns& runs) {
  int count = 0;
  for (const ChannelRun& run : runs)
    count += run.size;
  return count;
}

// Calls body(run, index of its first channel) for the parts of `runs` that fall in `range`.
template <class Body>
void for_each_run(const ChannelRuns& runs, Range range, Body body) {
  int at = 0;
  for (const ChannelRun& run : runs) {
    const Range common = range & Range{at, at + run.size};
    if (common.size() > 0)
      body(run.part(common - at), common.begin);
    at += run.size;
  }
}

// One op and the value that it makes.
struct Node {
#define SDC_NODE(FIELD)            \
  FIELD(OpKind, op)                \
  FIELD(int, channels)             \
  FIELD(Grid, grid)                \
  FIELD(ChannelRuns, sources)      \
  FIELD(std::vector<int>, columns) \
  FIELD(Slide, down)               \
  FIELD(Slide, across)             \
  FIELD(Blends, row_blends)        \
  FIELD(Blends, column_blends)     \
  FIELD(float, op_eps)             \
  FIELD(int, groups)               \
  FIELD(NormKind, norm)            \
  FIELD(float, eps)                \
  FIELD(float, factor)             \
  FIELD(float, offset)             \
  FIELD(Activation, activation)    \
  FIELD(float, alpha)              \
  FIELD(int, weight)               \
  FIELD(int, bias)                 \
  FIELD(int, scale)                \
  FIELD(int, shift)                \
  FIELD(int, mean)                 \
  FIELD(int, variance)             \
  FIELD(bool, needs_grad)          \
  FIELD(bool, winograd)            \
  FIELD(int, forward_windows)      \
  FIELD(int, backward_windows)     \
  FIELD(bool, keep)                \
  FIELD(bool, uncached)
  SDC_FIELDS(SDC_NODE)

  // Indices into the call's tensors. A negative one is absent.
  std::array<int, 6> tensors() const { return {weight, bias, scale, shift, mean, variance}; }
  int source_channels() const { return count_channels(sources); }
  int taps() const { return down.kernel * across.kernel; }
  bool is_depthwise() const { return op >= OpKind::kDepthwise && op <= OpKind::kMax; }
  bool is_pointwise() const { return down == kOwnPixel && across == kOwnPixel; }
  // Whether each of its pixels comes from the same pixel of its sources.
  bool goes_by_pixel() const {
    return op == OpKind::kSum || op == OpKind::kProduct || op == OpKind::kStandardise ||
           is_1x1_conv();
  }
  // Backward needs a max pool's winning taps, and a standardised pixel's inverse deviation. Their
  // planes follow those of the channels, so that such a node cannot be sliced.
  int extra_planes() const { return op == OpKind::kMax ? channels : op == OpKind::kStandardise; }
  bool is_1x1_conv() const { return op == OpKind::kDense && is_pointwise(); }
  bool takes_statistics() const { return norm == NormKind::kBatch; }
  bool is_windowed() const { return forward_windows > 0; }
  // Whether its batch statistics come from its sources'.
  bool derives_statistics() const { return is_windowed() && takes_statistics(); }
  // Whether the raw result is already the value.
  bool is_plain() const {
    return bias < 0 && norm == NormKind::kNone && activation == Activation::kNone;
  }
};

// Nodes that run together, one slice of channels at a time.
struct Stage {
#define SDC_STAGE(FIELD)        \
  FIELD(int, begin)             \
  FIELD(int, end)               \
  FIELD(std::vector<int>, cuts) \
  FIELD(bool, projects)
  SDC_FIELDS(SDC_STAGE)

  int width() const { return cuts.back(); }
  int slices() const { return int(cuts.size()) - 1; }
  Range slice(int index) const { return {cuts[index], cuts[index + 1]}; }
  int widest_slice() const {
    int widest = 0;
    for (int i = 0; i < slices(); ++i)
      widest = std::max(widest, slice(i).size());
    return widest;
  }
  // A projection is a last node that sums over the slices.
  bool is_projection(int node) const { return projects && node == end - 1; }
  Range sliced_nodes() const { return {begin, end - projects}; }
};

struct Graph {
#define SDC_GRAPH(FIELD)                      \
  FIELD(int, batch)                           \
  FIELD(int, inputs)                          \
  FIELD(std::vector<Node>, nodes)             \
  FIELD(std::vector<ChannelRuns>, outputs)    \
  FIELD(std::vector<bool>, tensor_needs_grad) \
  FIELD(std::vector<Stage>, stages)           \
  FIELD(Tiles, tiles)                         \
  FIELD(int, pass_images)                     \
  FIELD(int, teams)                           \
  FIELD(int, team_size)                       \
  FIELD(int, direct_rows)
  SDC_FIELDS(SDC_GRAPH)

  int size() const { return int(nodes.size()); }
  int threads() const { return teams * team_size; }
  int passes() const { return int(ceil_div(batch, pass_images)); }
  int blocks() const { return int(ceil_div(pass_images, tiles.images_per_block())); }
  int positions(const Grid& grid) const { return blocks() * grid.pixels(); }
  // How many vectors a pixel of a direct graph fills.
  int channel_vectors() const { return int(ceil_div(nodes[0].channels, kLanes)); }
  bool needs_grad() const { return std::ranges::any_of(nodes, &Node::needs_grad); }
  bool takes_statistics() const { return std::ranges::any_of(nodes, &Node::takes_statistics); }
  bool trains(int tensor) const { return tensor >= 0 && tensor_needs_grad[tensor]; }
  // Whether any of the node's sources needs a gradient.
  bool passes_back(const Node& node) const {
    return std::ranges::any_of(node.sources,
                               [&](const ChannelRun& run) { return nodes[run.value].needs_grad; });
  }
  const Grid& source_grid(const Node& node) const { return nodes[node.sources[0].value].grid; }
  // Whether the node slides as the kernels in bands.h do.
  bool fits_bands(const Node& node) const {
    const Grid& source = source_grid(node);
    const int stride = node.down.stride;
    const auto fits = [&](const Slide& slide) {
      return slide.kernel == 3 && slide.stride == stride && slide.dilation == 1 &&
             slide.before == 1;
    };
    const auto shrunk = [&](int size) { return int(ceil_div(size, stride)); };
    return stride <= 2 && fits(node.down) && fits(node.across) &&
           node.grid == Grid{shrunk(source.height), shrunk(source.width),
                             shrunk(source.tile_height), shrunk(source.tile_width)};
  }
};

}  // namespace sdc
