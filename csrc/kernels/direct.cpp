// One or two 3x3 depthwise convs with nothing around them do too little to repay transposing, so
// they work on channels-last tensors directly. A patch of rows, which fits in L2, goes through one
// vector of channels at a time.
#include "kernels/direct.h"

#include <numeric>

#include "kernels/kernels.h"

namespace sdc {
namespace direct {
namespace {

// Sums leave their float accumulators after this many patches, so that rounding does not build up.
constexpr int kPatchesPerSum = 64;

// What a thread keeps for one vector of one conv's channels.
struct VectorFilter {
  Vec taps[kTaps];
  Vec weight_grads[kTaps];
  Vec bias_grad;
};
static_assert(sizeof(VectorFilter) == kDirectFilterVectors * sizeof(Vec));

// Of both convs, for one vector of channels.
VectorFilter* filters(const Worker& worker, int vector) {
  return reinterpret_cast<VectorFilter*>(worker.scratch) + 2 * vector;
}

// One vector of channels in one patch. Conv 0 is node 1. Rows are those of the results, counted
// through all images.
template <class Element, bool Whole>
class DirectPatch {
 public:
  DirectPatch(const Worker& worker, Range rows, int share_end, int vector)
      : call_(worker.call),
        graph_(worker.plan.graph),
        rows_(rows),
        share_end_(share_end),
        vector_(vector),
        has_second_(graph_.size() == 3),
        first_{.neighbours = worker.plan.neighbours,
               .fine = graph_.nodes[0].grid,
               .coarse = graph_.nodes[1].grid},
        second_{.neighbours = first_.neighbours, .fine = first_.coarse, .coarse = first_.coarse},
        width_(first_.coarse.width),
        filters_(filters(worker, vector)),
        scratch_(reinterpret_cast<Vec*>(filters(worker, graph_.channel_vectors()))),
        input_(pixels(call_.arguments.inputs[0], 0)) {}

  void forward() const {
    if (!has_second_) {
      first_forward(rows_, {}, output(0));
      return;
    }
    const ScratchPixels between = scratch(0);
    for_each_halo([&](Range halo) { first_forward(halo, between, {}); });
    first_forward(rows_, between, output(0));
    const Clamp clamp = finish(1);
    const DirectForward<ScratchPixels, Tensor> channel{.source = between,
                                                       .scratch = {},
                                                       .output = output(1),
                                                       .taps = filters_[1].taps,
                                                       .finish = clamp,
                                                       .width = width_};
    rows_forward<1>(second_, rows_, channel);
  }

  void backward() const {
    const ScratchPixels grad = copy_output_gradient(0);
    if (has_second_)
      second_backward(grad);
    first_backward(grad);
  }

 private:
  using Tensor = TensorPixels<Element, Whole>;

  void first_forward(Range rows, ScratchPixels scratch, Tensor output) const {
    const Clamp clamp = finish(0);
    const DirectForward<Tensor, Tensor> channel{.source = input_,
                                                .scratch = scratch,
                                                .output = output,
                                                .taps = filters_[0].taps,
                                                .finish = clamp,
                                                .width = width_};
    if (conv(0).down.stride == 1) {
      rows_forward<1>(first_, rows, channel);
    } else {
      rows_forward<2>(first_, rows, channel);
    }
  }

  // Adds to the gradient of the first conv's results.
  void second_backward(ScratchPixels first_grad) const {
    const ScratchPixels between = scratch(2);
    if (graph_.trains(conv(1).weight)) {
      first_forward(rows_, between, {});
    } else {
      clear(between, rows_);
    }
    const DirectBackward<ScratchPixels, Tensor> channel{.source = between,
                                                        .source_grad = first_grad,
                                                        .grad = copy_output_gradient(1),
                                                        .output_grad = output(1),
                                                        .taps = filters_[1].taps,
                                                        .width = width_};
    rows_backward<1>(second_, rows_, channel, filters_[1].weight_grads);
    for_each_halo([&](Range halo) {
      clear(between, halo);
      rows_backward<1>(second_, halo, channel, nullptr);
    });
    add_bias_gradient(1, channel.grad);
  }

  void first_backward(ScratchPixels grad) const {
    add_bias_gradient(0, grad);
    if (!graph_.nodes[0].needs_grad && !graph_.trains(conv(0).weight))
      return;
    const DirectBackward<Tensor, Tensor> channel{
        .source = input_,
        .source_grad = for_writing(pixels(call_.arguments.input_grads[0], 0)),
        .grad = grad,
        .output_grad = output(0),
        .taps = filters_[0].taps,
        .width = width_};
    if (conv(0).down.stride == 1) {
      rows_backward<1>(first_, rows_, channel, filters_[0].weight_grads);
    } else {
      rows_backward<2>(first_, rows_, channel, filters_[0].weight_grads);
    }
  }

  const Node& conv(int index) const { return graph_.nodes[index + 1]; }
  int channels() const { return std::min(kLanes, conv(0).channels - vector_ * kLanes); }

  // One of three, each with room for the patch's rows and for those beside them.
  ScratchPixels scratch(int index) const {
    const int rows = graph_.direct_rows + 2 * kDirectHalo;
    return {.data = scratch_ + (index * rows + kDirectHalo - rows_.begin) * width_};
  }

  // The patch's rows and some more, as far as its first and last images reach.
  Range widened(int by) const {
    const int height = first_.coarse.height;
    const Range images{rows_.begin / height, int(ceil_div(rows_.end, height))};
    return Range{rows_.begin - by, rows_.end + by} & images * height;
  }

  // The first conv's row on each side, which the neighbouring patch also works out.
  template <class Body>
  void for_each_halo(Body body) const {
    const Range all = widened(1);
    for (Range halo : {Range{all.begin, rows_.begin}, Range{rows_.end, all.end}}) {
      if (halo.size() > 0)
        body(halo);
    }
  }

  // The pixel of a value at which a row of the results starts.
  int64_t position(int value, int row) const {
    const Grid& grid = graph_.nodes[value].grid;
    const int height = first_.coarse.height;
    const int stride = value ? 1 : conv(0).down.stride;
    return (int64_t{row / height} * grid.height + row % height * stride) * grid.width;
  }

  Tensor pixels(const ImageTensor& tensor, int value) const {
    if (!tensor.data)
      return {};
    Element* const data = static_cast<Element*>(tensor.data);
    const int64_t begin = position(value, rows_.begin);
    const int64_t end = position(value, rows_.end);
    const int64_t stride = conv(0).channels;
    const int64_t ahead_stride = ceil_div(stride, graph_.channel_vectors());
    // What lies past this thread's rows belongs to another, or to no page at all.
    const int64_t next = std::min(end, position(value, share_end_) - (end - begin));
    return {.data = data + vector_ * kLanes,
            .stride = stride,
            .channels = channels(),
            .ahead = data + next * stride + (vector_ * (end - begin) - begin) * ahead_stride,
            .ahead_stride = ahead_stride};
  }

  Tensor for_writing(Tensor tensor) const {
    const bool aligned =
        tensor.stride % kLanes == 0 && reinterpret_cast<uintptr_t>(tensor.data) % sizeof(Vec) == 0;
    tensor.uncached = aligned && outgrows_caches(call_.arguments.inputs[0], graph_.batch);
    return tensor;
  }

  // A conv's output, or in backward its gradient, if there is one.
  Tensor output(int index) const {
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      if (graph_.outputs[i][0].value != index + 1)
        continue;
      const Tensor found = pixels(call_.arguments.outputs[i], index + 1);
      return call_.backward ? found : for_writing(found);
    }
    return {};
  }

  Clamp finish(int index) const {
    const ChannelAffine& affine = call_.own_affines[index + 1];
    Clamp clamp(conv(index).activation);
    clamp.scale = load(affine.scale + vector_ * kLanes, channels());
    clamp.shift = load(affine.shift + vector_ * kLanes, channels());
    return clamp;
  }

  void clear(ScratchPixels pixels, Range rows) const {
    std::fill_n(pixels.data + rows.begin * width_, rows.size() * width_, Vec{});
  }

  ScratchPixels copy_output_gradient(int index) const {
    const ScratchPixels to = scratch(index);
    const Tensor from = output(index);
    const Range rows = widened(index + 1);
    if (from.data) {
      const int64_t end = rows.end * width_;
      for (int64_t p = rows.begin * width_; p < end; ++p)
        to.data[p] = from.read(0, p);
    } else {
      clear(to, rows);
    }
    return to;
  }

  void add_bias_gradient(int index, ScratchPixels grad) const {
    if (!graph_.trains(conv(index).bias))
      return;
    for (int64_t row = rows_.begin; row < rows_.end; ++row)
      filters_[index].bias_grad +=
          std::reduce(grad.data + row * width_, grad.data + (row + 1) * width_);
  }

  const CallState& call_;
  const Graph& graph_;
  const Range rows_;
  const int share_end_;  // The end of this worker's rows.
  const int vector_;
  const bool has_second_;
  const bands::ConvGrids first_;
  const bands::ConvGrids second_;
  const int64_t width_;
  VectorFilter* const filters_;
  Vec* const scratch_;
  const Tensor input_;
};

template <class Element>
void run_patch(const Worker& worker, Range rows, int share_end, int vector) {
  const bool whole = !kMasksAreFree && (vector + 1) * kLanes <= worker.node(0).channels;
  dispatch<kMasksAreFree ? 1 : 2>(whole, [&](auto is_whole) {
    const DirectPatch<Element, is_whole> patch(worker, rows, share_end, vector);
    if (worker.call.backward) {
      patch.backward();
    } else {
      patch.forward();
    }
  });
}

// Patches end with an image where they can, which spares them their halos.
Range patch_from(const Graph& graph, int begin, int share_end) {
  const int height = graph.nodes[1].grid.height;
  const int furthest = begin + graph.direct_rows;
  const int last_edge = furthest / height * height;
  return {begin, std::min(last_edge > begin ? last_edge : furthest, share_end)};
}

// Calls body(node, filter, channels) for each of this worker's filters.
template <class Body>
void for_each_filter(const Worker& worker, Range vectors, Body body) {
  for (int index = 1; index < worker.plan.graph.size(); ++index) {
    for (int vector = vectors.begin; vector < vectors.end; ++vector) {
      const Range channels =
          Range{vector, vector + 1} * kLanes & Range{0, worker.node(index).channels};
      body(index, filters(worker, vector)[index - 1], channels);
    }
  }
}

void load_filters(const Worker& worker, Range vectors) {
  for_each_filter(worker, vectors, [&](int index, VectorFilter& filter, Range channels) {
    const float* weights = worker.call.tensor(worker.node(index).weight) + channels.begin * kTaps;
    filter = VectorFilter();
    for (int lane = 0; lane < channels.size(); ++lane) {
      for (int t = 0; t < kTaps; ++t)
        filter.taps[t][lane] = weights[lane * kTaps + t];
    }
  });
}

void hand_over_sums(const Worker& worker, Range vectors) {
  for_each_filter(worker, vectors, [&](int index, VectorFilter& filter, Range channels) {
    float* const weight_grads = worker.weight_grad(index);
    for (int lane = 0; lane < channels.size(); ++lane) {
      const int c = channels.begin + lane;
      if (weight_grads) {
        for (int t = 0; t < kTaps; ++t)
          weight_grads[c * kTaps + t] += filter.weight_grads[t][lane];
      }
      worker.sums[worker.plan.nodes[index].first_channel + c].plain += filter.bias_grad[lane];
    }
    std::fill_n(filter.weight_grads, kTaps, Vec{});
    filter.bias_grad = Vec{};
  });
}

}  // namespace
}  // namespace direct

void run_direct(const Worker& worker) {
  using namespace direct;
  const Graph& graph = worker.plan.graph;
  const Range share = worker.own_units(1);
  const Range vectors = worker.own_channels(1, {0, graph.channel_vectors()});
  const auto run =
      worker.call.arguments.inputs[0].bfloat16 ? run_patch<uint16_t> : run_patch<float>;
  load_filters(worker, vectors);
  int row = share.begin;
  for (int patches = 1; row < share.end; ++patches) {
    const Range rows = patch_from(graph, row, share.end);
    for (int vector = vectors.begin; vector < vectors.end; ++vector)
      run(worker, rows, share.end, vector);
    row = rows.end;
    if (worker.call.backward && (patches % kPatchesPerSum == 0 || row == share.end))
      hand_over_sums(worker, vectors);
  }
}

}  // namespace sdc
