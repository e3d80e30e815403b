// One or two 3x3 depthwise convs with nothing around them do too little to repay transposing, so
// they work on channels-last tensors directly. A chunk of rows, which fits in L2, goes through one
// vector of channels at a time.
#include <numeric>

#include "direct_kernels.h"
#include "worker.h"

namespace sdc {
namespace direct {
namespace {

// Sums leave their float accumulators after this many chunks, so that rounding does not build up.
constexpr int kChunksPerSum = 64;

// What a thread keeps for one vector of one conv's channels.
struct Filter {
  Vec taps[9], sums[9], bias_sum;
};
static_assert(sizeof(Filter) == kDirectFilterVectors * sizeof(Vec));

Filter* filters(const Worker& worker, int group) {
  return reinterpret_cast<Filter*>(worker.scratch) + 2 * group;
}

// One vector of channels in one chunk. Conv 0 is node 1.
template <class Element, bool Whole>
class Task {
 public:
  Task(const Worker& worker, Range rows, int last_row, int group)
      : shared_(worker.shared),
        graph_(worker.plan.graph),
        rows_(rows),
        last_row_(last_row),
        group_(group),
        convs_(int(graph_.nodes.size()) - 1),
        first_{worker.plan.neighbours, graph_.nodes[0].grid, graph_.nodes[1].grid},
        second_{first_.neighbours, first_.coarse, first_.coarse},
        width_(first_.coarse.width),
        filters_(filters(worker, group)),
        planes_(reinterpret_cast<Vec*>(filters(worker, graph_.lane_groups()))),
        input_(pixels(shared_.arguments.inputs[0], 0)) {}

  void forward() const {
    if (convs_ == 1) return filter_input(rows_, {}, output(0));
    const Plane once = plane(0);
    for_each_halo([&](Range halo) { filter_input(halo, once, {}); });
    filter_input(rows_, once, output(0));
    filter<1>(second_, rows_,
              Forward<Plane, Tensor>{once, {}, output(1), filters_[1].taps, finish(1), width_});
  }

  void backward() const {
    const Plane grad = import_gradient(0);
    if (convs_ == 2) {
      const Plane once = plane(2);
      if (graph_.trains(conv(1).weight)) {
        filter_input(rows_, once, {});
      } else {
        clear(once, rows_);
      }
      const Backward<Plane, Tensor> channel{
          once, grad, import_gradient(1), output(1), filters_[1].taps, width_};
      unfilter<1>(second_, rows_, channel, filters_[1].sums);
      for_each_halo([&](Range halo) {
        clear(once, halo);
        unfilter<1>(second_, halo, channel, nullptr);
      });
      add_bias_gradient(1, channel.grad);
    }
    add_bias_gradient(0, grad);
    if (!graph_.nodes[0].needs_grad && !graph_.trains(conv(0).weight)) return;
    const Tensor input_grad = written(pixels(shared_.arguments.input_grads[0], 0));
    const Backward<Tensor, Tensor> channel{input_,    input_grad,       grad,
                                           output(0), filters_[0].taps, width_};
    dispatch<2>(conv(0).stride - 1,
                [&](auto less) { unfilter<less + 1>(first_, rows_, channel, filters_[0].sums); });
  }

 private:
  using Tensor = Pixels<Element, Whole>;

  const Node& conv(int index) const { return graph_.nodes[index + 1]; }
  int channels() const { return std::min(kLanes, conv(0).channels - group_ * kLanes); }

  // With room for the chunk's rows and for those beside them.
  Plane plane(int index) const {
    const int rows = graph_.direct_rows + 2 * kDirectHalo;
    return {planes_ + (index * rows + kDirectHalo - rows_.begin) * width_};
  }

  // The chunk's rows and some more, as far as its first and last images reach.
  Range widened(int by) const {
    const int height = first_.coarse.height;
    return Range{rows_.begin - by, rows_.end + by} &
           Range{rows_.begin / height, int(ceil_div(rows_.end, height))} * height;
  }

  // The first conv's row on each side, which the neighbouring chunk also works out.
  template <class Body>
  void for_each_halo(Body body) const {
    const Range all = widened(1);
    for (Range halo : {Range{all.begin, rows_.begin}, Range{rows_.end, all.end}})
      if (halo.size() > 0) body(halo);
  }

  Tensor pixels(const Images& tensor, int value) const {
    if (!tensor.data) return {};
    const Grid& grid = graph_.nodes[value].grid;
    const int height = first_.coarse.height, stride = value ? 1 : conv(0).stride;
    const auto position = [&](int row) {
      return (int64_t{row / height} * grid.height + row % height * stride) * grid.width;
    };
    const int64_t begin = position(rows_.begin), end = position(rows_.end);
    const int64_t total = conv(0).channels, share = ceil_div(total, graph_.lane_groups());
    Element* const data = static_cast<Element*>(tensor.data);
    // What lies past this thread's rows belongs to another, or to no page at all.
    const int64_t next = std::min(end, position(last_row_) - (end - begin));
    const Element* ahead = data + next * total + (group_ * (end - begin) - begin) * share;
    return {data + group_ * kLanes, total, channels(), false, ahead, share};
  }

  Tensor written(Tensor tensor) const {
    const bool aligned =
        tensor.stride % kLanes == 0 && reinterpret_cast<uintptr_t>(tensor.data) % sizeof(Vec) == 0;
    tensor.uncached = aligned && outgrows_caches(shared_.arguments.inputs[0], graph_.batch);
    return tensor;
  }

  // Or its gradient, in backward.
  Tensor output(int index) const {
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      if (graph_.outputs[i][0].value != index + 1) continue;
      const Tensor found = pixels(shared_.arguments.outputs[i], index + 1);
      return shared_.backward ? found : written(found);
    }
    return {};
  }

  Clamp finish(int index) const {
    const Affine& affine = shared_.affines[index + 1];
    Clamp clamp(conv(index).activation);
    clamp.scale = load(affine.scale + group_ * kLanes, channels());
    clamp.shift = load(affine.shift + group_ * kLanes, channels());
    return clamp;
  }

  void filter_input(Range rows, Plane plane, Tensor tensor) const {
    const Forward<Tensor, Tensor> channel{input_,           plane,     tensor,
                                          filters_[0].taps, finish(0), width_};
    dispatch<2>(conv(0).stride - 1, [&](auto less) { filter<less + 1>(first_, rows, channel); });
  }

  void clear(Plane plane, Range rows) const {
    std::fill_n(plane.data + rows.begin * width_, rows.size() * width_, Vec{});
  }

  Plane import_gradient(int index) const {
    const Plane to = plane(index);
    const Tensor from = output(index);
    const Range rows = widened(index + 1);
    if (!from.data) return clear(to, rows), to;
    for (int64_t p = rows.begin * width_, end = rows.end * width_; p < end; ++p)
      to.data[p] = from.read(0, p);
    return to;
  }

  void add_bias_gradient(int index, Plane grad) const {
    if (!graph_.trains(conv(index).bias)) return;
    for (int64_t row = rows_.begin; row < rows_.end; ++row)
      filters_[index].bias_sum +=
          std::reduce(grad.data + row * width_, grad.data + (row + 1) * width_);
  }

  const Shared& shared_;
  const Graph& graph_;
  const Range rows_;
  const int last_row_, group_, convs_;
  const bands::Geometry first_, second_;
  const int64_t width_;
  Filter* const filters_;
  Vec* const planes_;
  const Tensor input_;
};

// Calls body(node, filter, first channel, channel count) for each of this worker's filters.
template <class Body>
void for_each_filter(const Worker& worker, Range groups, Body body) {
  for (int index = 1; index < int(worker.plan.nodes.size()); ++index)
    for (int group = groups.begin; group < groups.end; ++group)
      body(index, filters(worker, group)[index - 1], group * kLanes,
           std::min(kLanes, worker.node(index).channels - group * kLanes));
}

void load_filters(const Worker& worker, Range groups) {
  for_each_filter(worker, groups, [&](int index, Filter& filter, int first, int count) {
    const float* weights = worker.shared.tensor(worker.node(index).weight) + first * 9;
    filter = Filter();
    for (int lane = 0; lane < count; ++lane)
      for (int t = 0; t < 9; ++t) filter.taps[t][lane] = weights[lane * 9 + t];
  });
}

void hand_over_sums(const Worker& worker, Range groups) {
  for_each_filter(worker, groups, [&](int index, Filter& filter, int first, int count) {
    float* const weight_grads = worker.weight_grad(index);
    for (int lane = 0, c = first; lane < count; ++lane, ++c) {
      for (int t = 0; weight_grads && t < 9; ++t) weight_grads[c * 9 + t] += filter.sums[t][lane];
      worker.sums[worker.plan.nodes[index].first_channel + c].plain += filter.bias_sum[lane];
    }
    std::fill_n(filter.sums, 9, filter.bias_sum = Vec{});
  });
}

}  // namespace
}  // namespace direct

void run_direct(const Worker& worker) {
  using namespace direct;
  const Graph& graph = worker.plan.graph;
  const NodePlan& plan = worker.plan.nodes[1];
  const Range mine = Range{0, plan.pieces}.part(worker.strip(1), plan.strips);
  const Range groups = Range{0, graph.lane_groups()}.part(worker.share(1), plan.shares);
  const bool backward = worker.shared.backward;
  const int height = graph.nodes[1].grid.height, most = graph.direct_rows;
  load_filters(worker, groups);
  int chunks = 0;
  for (Range rows{mine.begin, mine.begin}; rows.end < mine.end;) {
    // Chunks end with an image where they can, which spares them their halos.
    const int last_edge = (rows.end + most) / height * height;
    rows = {rows.end, std::min(last_edge > rows.end ? last_edge : rows.end + most, mine.end)};
    for (int group = groups.begin; group < groups.end; ++group) {
      const bool whole = !kMasksAreFree && (group + 1) * kLanes <= graph.nodes[0].channels;
      with_elements(worker.shared.arguments.inputs[0], [&]<class Element>(Element*) {
        dispatch<kMasksAreFree ? 1 : 2>(whole, [&](auto is_whole) {
          const Task<Element, is_whole> task(worker, rows, mine.end, group);
          backward ? task.backward() : task.forward();
        });
      });
    }
    if (backward && (++chunks % kChunksPerSum == 0 || rows.end == mine.end))
      hand_over_sums(worker, groups);
  }
}

}  // namespace sdc
