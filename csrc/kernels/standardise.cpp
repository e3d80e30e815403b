// LayerNorm over channels, up to its affine. A pixel's channels are in the same lane of different
// planes, so its sums need no shuffles.
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

// Channels whose terms are added in registers, ahead of the totals. That also spreads the rounding.
constexpr int kChannelsAtOnce = 8;

// totals[p] is the mean of term(channel, p) over the channels.
template <class Term>
SDC_INLINE void average_channels(int channels, int pixels, Vec* totals, Term term) {
  const float share = 1 / float(channels);
  std::fill_n(totals, pixels, Vec{});
  in_microtiles<kChannelsAtOnce>(0, channels, [&](int first, auto size) SDC_INLINE_LAMBDA {
    for (int p = 0; p < pixels; ++p) {
      Vec sum{};
      repeat<size>([&](int i) SDC_INLINE_LAMBDA { sum += term(first + i, p); });
      totals[p] += sum;
    }
  });
  for (int p = 0; p < pixels; ++p)
    totals[p] *= share;
}

// Threads that share the positions each take the sums over all channels, and write their own.
struct StandardisedPatch {
  StandardisedPatch(const Worker& worker, int index, Range positions)
      : worker(worker),
        node(worker.node(index)),
        all(ChannelRun::of(index, {0, node.channels})),
        own(worker.own_channels(index, {0, node.channels})),
        positions(positions),
        pixels(positions.size()),
        results(worker.planes(all, positions)),
        copies(worker.scratch_rows(pixels | 1)),
        first(copies[node.channels]),
        second(copies[node.channels + 1]) {}

  void forward(bool is_first) const {
    for_each_run(node.sources, {0, node.channels}, [&](ChannelRun run, int at) {
      read_values(worker, run, positions, copies.from(at));
    });
    const Rows values = copies;
    Vec* const means = first;
    Vec* const inverses = second;
    average_channels(node.channels, pixels, means, [=](int c, int p) { return values[c][p]; });
    average_channels(node.channels, pixels, inverses, [=](int c, int p) {
      const Vec distance = values[c][p] - means[p];
      return distance * distance;
    });
    for (int p = 0; p < pixels; ++p)
      inverses[p] = 1 / square_root(inverses[p] + node.op_eps);
    if (own.begin == 0 && own.end > 0)
      std::copy_n(inverses, pixels, results[node.channels]);
    for (int c = own.begin; c < own.end; ++c) {
      const Vec* value = values[c];
      Vec* result = results[c];
      for (int p = 0, count = pixels; p < count; ++p) {
        __builtin_prefetch(result + p + count);
        result[p] = (value[p] - means[p]) * inverses[p];
      }
    }
    take_results(worker, all.part(own), positions, is_first);
  }

  void backward() const {
    const Rows grads = view_gradients(worker, all, positions, copies);
    const Rows raw = results;
    Vec* const plain = first;
    Vec* const weighted = second;
    average_channels(node.channels, pixels, plain, [=](int c, int p) { return grads[c][p]; });
    average_channels(node.channels, pixels, weighted,
                     [=](int c, int p) { return grads[c][p] * raw[c][p]; });
    const Vec* inverses = raw[node.channels];
    for (int c = own.begin; c < own.end; ++c) {
      const Vec* grad = grads[c];
      const Vec* result = raw[c];
      Vec* to = copies[c];
      for (int p = 0, count = pixels; p < count; ++p)
        to[p] = (grad[p] - plain[p] - result[p] * weighted[p]) * inverses[p];
    }
    for_each_run(node.sources, own, [&](ChannelRun run, int at) {
      pass_back(worker, run, positions, copies.from(at));
    });
  }

  const Worker& worker;
  const Node& node;
  const ChannelRun all;
  const Range own;  // Channels.
  const Range positions;
  const int pixels;
  const Rows results;
  // Scratch: a row for each channel, and two for sums.
  const Rows copies;
  Vec* const first;
  Vec* const second;
};

}  // namespace

void standardise_forward(const Worker& worker, int index) {
  const auto& patches = worker.own_patches(index, *worker.plan.nodes[index].forward_sweep);
  for (const Patch& patch : patches)
    StandardisedPatch(worker, index, patch.positions).forward(&patch == &patches[0]);
}

void standardise_backward(const Worker& worker, int index) {
  for (const Patch& patch : worker.own_patches(index, *worker.plan.nodes[index].backward_sweep))
    StandardisedPatch(worker, index, patch.positions).backward();
}

}  // namespace sdc
