// Ops that slide over each channel on its own, through a packed copy of it: depthwise convs and
// pools.
#include <cmath>

#include "kernels/depthwise_rows.h"
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

// As in PyTorch, the first of equal values wins, and so does any NaN.
void max_forward(const Phase& phase, const Vec* cells, const uint16_t* live, Vec* maxima,
                 Vec* winners) {
  for (size_t j = 0; j < phase.pixels.size(); ++j) {
    Vec best = splat(-INFINITY);
    Vec winner{};
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap) {
      const Vec x = cells[phase.cells[j] + phase.tap_cells[tap]];
      const Ints wins = (x > best) | (x != x);
      best = wins ? x : best;
      winner = wins ? splat(float(phase.tap_weights[tap])) : winner;
    }
    const int pixel = phase.pixels[j];
    maxima[pixel] = keep(live[pixel], best);  // Spare lanes must stay finite.
    winners[pixel] = winner;
  }
}

void max_backward(const Phase& phase, const Vec* grads, const Vec* winners, Vec* row) {
  for (size_t j = 0; j < phase.pixels.size(); ++j) {
    Vec sum{};
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap) {
      const int cell = phase.cells[j] + phase.tap_cells[tap];
      sum += winners[cell] == float(phase.tap_weights[tap]) ? grads[cell] : Vec{};
    }
    row[phase.pixels[j]] = sum;
  }
}

// A worker's share of a node, in one direction. It goes a few channels and one patch at a time.
class DepthwiseShare {
 public:
  DepthwiseShare(const Worker& worker, int index, const Sweep& sweep)
      : worker_(worker),
        index_(index),
        node_(worker.node(index)),
        sweep_(sweep),
        patches_(worker.own_patches(index, sweep)),
        is_max_(node_.op == OpKind::kMax),
        multiplier_(node_.channels / node_.source_channels()),
        at_once_(depthwise_channels(sweep)),
        row_size_(worker.plan.nodes[index].weight.row_size),
        weight_grads_(worker.call.backward ? worker.weight_grad(index) : nullptr),
        packed_(worker.scratch_rows(sweep.most_cells | 1)),
        packed_winners_(packed_.from(at_once_)),
        values_{.first = packed_winners_[at_once_], .pitch = sweep.most_pixels | 1},
        value_grads_(values_.from(at_once_)) {
    // An average is a conv with one constant weight.
    if (node_.weight < 0)
      std::fill_n(taps_, node_.taps(), 1.f / node_.taps());
  }

  void forward() {
    const float padding = is_max_ ? -INFINITY : 0;
    for_each_patch([&](ChannelRun sources, int at, const Patch& patch) {
      // Rows that the patch before has activated are not activated again.
      for (int i = 0; patch.overlap && i < sources.size; ++i)
        std::copy_n(packed_[i] + padded_->cells - patch.overlap, patch.overlap, packed_[i]);
      pad(patch, sources.size, padding);
      pack_values(worker_, sources, patch, packed_, padding, patch.overlap);
      patch_forward(sources, outputs_of(at, sources.size), patch);
    });
  }

  void backward() {
    for_each_patch([&](ChannelRun sources, int at, const Patch& patch) {
      pad(patch, is_max_ ? 2 * at_once_ : at_once_, 0);
      if (weight_grads_)
        read_values(worker_, sources, patch.positions, values_);
      patch_backward(sources, outputs_of(at, sources.size), patch);
      pass_back(worker_, sources, patch.positions, value_grads_);
    });
  }

 private:
  // Calls body(source channels, index of the first, patch).
  template <class Body>
  void for_each_patch(Body body) const {
    const Range channels =
        worker_.own_channels(index_, worker_.sliced(index_, node_.source_channels()));
    for_each_run(node_.sources, channels, [&](ChannelRun run, int at) {
      for (int first = 0; first < run.size; first += at_once_) {
        const ChannelRun sources = run.part({first, std::min(first + at_once_, run.size)});
        for (const Patch& patch : patches_)
          body(sources, at + first, patch);
      }
    });
  }

  void pad(const Patch& patch, int rows, float padding) {
    if (padded_ != patch.packing || padded_rows_ < rows)
      fill_padding(*patch.packing, packed_, rows, padding);
    padded_ = patch.packing;
    padded_rows_ = rows;
  }

  // Where the work after this patch starts, counted from the start of its planes: on the sweep's
  // destination, and on the grid that it packs.
  struct Next {
    int channels;
    int64_t position;
    int64_t packed_position;
  };

  Next next_after(const Patch& patch) const {
    const bool is_last = &patch == &patches_.back();
    const Patch& next = is_last ? patches_[0] : (&patch)[1];
    const std::vector<Packing::Copy>& copies = next.packing->copies;
    const auto fresh = std::ranges::lower_bound(copies, next.overlap, {}, &Packing::Copy::cell);
    return {.channels = is_last ? at_once_ : 0,
            .position = next.positions.begin,
            .packed_position = next.origin + (fresh == copies.end() ? 0 : fresh->position)};
  }

  ChannelRun outputs_of(int first_source, int sources) const {
    return ChannelRun::of(index_, Range{first_source, first_source + sources} * multiplier_);
  }

  void patch_forward(ChannelRun sources, ChannelRun outputs, const Patch& patch) {
    const Rows results = worker_.planes(outputs, patch.positions);
    const Rows source_planes = worker_.planes(sources);
    const Next next = next_after(patch);
    for (int i = 0; i < outputs.size; ++i) {
      const int source = multiplier_ == 1 ? i : i / multiplier_;
      Prefetches ahead{.first = source_planes[source + next.channels] + next.packed_position,
                       .second = results[i + next.channels * multiplier_] + next.position -
                                 patch.positions.begin};
      for (const Phase& phase : patch.packing->phases) {
        if (is_max_) {
          const uint16_t* live = &worker_.live(index_).lanes[patch.positions.begin];
          max_forward(phase, packed_[source], live, results[i], results[node_.channels + i]);
        } else {
          filter_rows(packed_phase(phase, packed_[source]), taps_of(phase, outputs.channel + i),
                      results[i], /*accumulate=*/false, ahead);
        }
      }
    }
    take_results(worker_, outputs, patch.positions, &patch == &patches_[0]);
  }

  // A multiplier makes more outputs than can be packed at once.
  void patch_backward(ChannelRun sources, ChannelRun outputs, const Patch& patch) {
    const Next next = next_after(patch);
    const bool source_needs_grad = worker_.node(sources.value).needs_grad;
    for (int first = 0; first < outputs.size; first += at_once_) {
      const ChannelRun some = outputs.part({first, std::min(first + at_once_, outputs.size)});
      pack_gradients(worker_, some, patch, packed_);
      if (is_max_)
        pack_winners(worker_, some, patch, packed_winners_);
      for (int i = 0; i < some.size; ++i) {
        const int source = multiplier_ == 1 ? first + i : (first + i) / multiplier_;
        const int channel = some.channel + i;
        if (weight_grads_) {
          add_weight_gradient(
              patch, packed_[i], values_[source], channel,
              both_planes(index_, channel + next.channels * multiplier_, next.packed_position));
        }
        if (source_needs_grad) {
          source_gradient(
              patch, i, value_grads_[source], channel,
              both_planes(sources.value, sources.channel + source + next.channels, next.position));
        }
      }
    }
  }

  Prefetches both_planes(int value, int channel, int64_t position) const {
    return {.first = worker_.plane(value, channel) + position,
            .second = worker_.gradient(value, channel) + position};
  }

  void add_weight_gradient(const Patch& patch, const Vec* grads, const Vec* values, int channel,
                           Prefetches ahead) const {
    for (const Phase& phase : patch.packing->phases) {
      add_tap_gradients(packed_phase(phase, grads), values, weight_grads_ + channel * row_size_,
                        ahead);
      // The first phase has fetched as many gradients as there are.
      ahead = {.first = values, .second = values};
    }
  }

  // The channel's gradient is in row `packed` of the scratch.
  void source_gradient(const Patch& patch, int packed, Vec* row, int channel, Prefetches ahead) {
    const bool accumulate = multiplier_ > 1 && channel % multiplier_ > 0;
    for (const Phase& phase : patch.packing->phases) {
      if (is_max_) {
        max_backward(phase, packed_[packed], packed_winners_[packed], row);
      } else {
        filter_rows(packed_phase(phase, packed_[packed]), taps_of(phase, channel), row, accumulate,
                    ahead);
      }
    }
  }

  PackedPhase packed_phase(const Phase& phase, const Vec* cells) const {
    const Stencil& stencil = sweep_.stencil;
    return {.phase = phase,
            .cells = cells,
            .cell_step = stencil.transposed ? 1 : stencil.across.stride,
            .pixel_step = stencil.transposed ? stencil.across.stride : 1};
  }

  // A channel's weights, in the order of a phase's taps.
  const float* taps_of(const Phase& phase, int channel) {
    if (node_.weight < 0)
      return taps_;
    const float* weights = worker_.call.tensor(node_.weight) + channel * row_size_;
    if (phase.in_order)
      return weights;
    for (size_t tap = 0; tap < phase.tap_weights.size(); ++tap)
      taps_[tap] = weights[phase.tap_weights[tap]];
    return taps_;
  }

  const Worker& worker_;
  const int index_;
  const Node& node_;
  const Sweep& sweep_;
  const std::vector<Patch>& patches_;
  const bool is_max_;
  const int multiplier_;
  const int at_once_;  // Channels.
  const int row_size_;
  float* const weight_grads_;  // Null unless the weight is trained.

  // Scratch. Forward uses only the first.
  const Rows packed_;
  const Rows packed_winners_;
  const Rows values_;
  const Rows value_grads_;

  const Packing* padded_ = nullptr;  // Whose padding the scratch holds.
  int padded_rows_ = 0;
  float taps_[kMaxTaps];
};

}  // namespace

void depthwise_forward(const Worker& worker, int index) {
  DepthwiseShare(worker, index, *worker.plan.nodes[index].forward_sweep).forward();
}

void depthwise_backward(const Worker& worker, int index) {
  DepthwiseShare(worker, index, *worker.plan.nodes[index].backward_sweep).backward();
}

}  // namespace sdc
