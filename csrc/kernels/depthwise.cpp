// Ops that slide over each channel on its own, through a packed copy of it: depthwise convs, pools
// and upsampling.
#include <cmath>

#include "kernels/depthwise_rows.h"
#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

constexpr int kFirstRow[] = {0};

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
    // An average and upsampling are convs with one constant weight.
    const float weight = node_.op == OpKind::kAverage ? 1.f / node_.taps() : 1.f;
    if (node_.weight < 0)
      std::fill_n(constant_weights_, node_.taps(), weight);
  }

  void forward() const {
    const float padding = is_max_ ? -INFINITY : 0;
    for_each_patch(padding, at_once_, [&](ChannelRun sources, int at, const Patch& patch) {
      pack_values(worker_, sources, patch, packed_, padding);
      patch_forward(outputs_of(at, sources.size), patch);
    });
  }

  void backward() const {
    const int packed_rows = is_max_ ? 2 * at_once_ : at_once_;
    for_each_patch(0, packed_rows, [&](ChannelRun sources, int at, const Patch& patch) {
      if (weight_grads_)
        read_values(worker_, sources, patch.positions, values_);
      patch_backward(outputs_of(at, sources.size), patch, worker_.node(sources.value).needs_grad);
      pass_back(worker_, sources, patch.positions, value_grads_);
    });
  }

 private:
  // Calls body(source channels, index of the first, patch), with the padding in place.
  template <class Body>
  void for_each_patch(float padding, int packed_rows, Body body) const {
    const Range channels =
        worker_.own_channels(index_, worker_.sliced(index_, node_.source_channels()));
    const Packing* padded = nullptr;
    for_each_run(node_.sources, channels, [&](ChannelRun run, int at) {
      for (int first = 0; first < run.size; first += at_once_) {
        const ChannelRun sources = run.part({first, std::min(first + at_once_, run.size)});
        for (const Patch& patch : patches_) {
          if (padded != patch.packing)
            fill_padding(*patch.packing, packed_, packed_rows, padding);
          padded = patch.packing;
          body(sources, at + first, patch);
        }
      }
    });
  }

  ChannelRun outputs_of(int first_source, int sources) const {
    return ChannelRun::of(index_, Range{first_source, first_source + sources} * multiplier_);
  }

  void patch_forward(ChannelRun outputs, const Patch& patch) const {
    const Rows results = worker_.planes(outputs, patch.positions);
    for (int i = 0; i < outputs.size; ++i) {
      const Vec* cells = packed_[i / multiplier_];
      for (const Phase& phase : patch.packing->phases) {
        if (is_max_) {
          const uint16_t* live = &worker_.live(index_).lanes[patch.positions.begin];
          max_forward(phase, cells, live, results[i], results[node_.channels + i]);
        } else {
          filter(patch, phase, cells, outputs.channel + i, results[i], /*accumulate=*/false);
        }
      }
    }
    add_moments(worker_, outputs, patch.positions, &patch == &patches_[0]);
  }

  // A multiplier makes more outputs than can be packed at once.
  void patch_backward(ChannelRun outputs, const Patch& patch, bool source_needs_grad) const {
    for (int first = 0; first < outputs.size; first += at_once_) {
      const ChannelRun some = outputs.part({first, std::min(first + at_once_, outputs.size)});
      pack_gradients(worker_, some, patch, packed_);
      if (is_max_)
        pack_winners(worker_, some, patch, packed_winners_);
      for (int i = 0; i < some.size; ++i)
        channel_backward(patch, some.channel + i, i, (first + i) / multiplier_, source_needs_grad);
    }
  }

  // The channel's gradient is in row `packed` of the scratch, and its source is row `source`.
  void channel_backward(const Patch& patch, int channel, int packed, int source,
                        bool source_needs_grad) const {
    const Vec* grads = packed_[packed];
    for (const Phase& phase : patch.packing->phases) {
      if (is_max_) {
        max_backward(phase, grads, packed_winners_[packed], value_grads_[source]);
        continue;
      }
      if (weight_grads_)
        add_weight_gradient(as_gemm(phase, grads, values_[source]),
                            weight_grads_ + channel * row_size_);
      if (source_needs_grad) {
        const bool accumulate = channel % multiplier_ > 0;
        filter(patch, phase, grads, channel, value_grads_[source], accumulate);
      }
    }
  }

  // row (+)= the cells under one channel's weights, for the pixels of one phase.
  void filter(const Patch& patch, const Phase& phase, const Vec* cells, int channel, Vec* row,
              bool accumulate) const {
    const float* weights = node_.weight < 0
                               ? constant_weights_
                               : worker_.call.tensor(node_.weight) + channel * row_size_;
    if (filters_by_row(sweep_.stencil, phase)) {
      const RowFilter rows{
          .stencil = sweep_.stencil, .packing = *patch.packing, .accumulate = accumulate};
      filter_rows(rows, cells, weights, row);
    } else {
      multiply(as_gemm(phase, cells, row), weights, accumulate);
    }
  }

  // One row, with an input for each tap.
  Gemm as_gemm(const Phase& phase, const Vec* cells, Vec* row) const {
    const int taps = int(phase.tap_cells.size());
    for (int tap = 0; tap < taps; ++tap)
      worker_.pointers[tap] = cells + phase.tap_cells[tap];
    return {.rows = {.first = row},
            .row_count = 1,
            .inputs = worker_.pointers,
            .depth = taps,
            .weight_rows = kFirstRow,
            .weight_columns = phase.tap_weights.data(),
            .phase = &phase,
            .pixels = int(phase.pixels.size())};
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

  float constant_weights_[kMaxKernel * kMaxKernel];
};

}  // namespace

void depthwise_forward(const Worker& worker, int index) {
  DepthwiseShare(worker, index, *worker.plan.nodes[index].forward_sweep).forward();
}

void depthwise_backward(const Worker& worker, int index) {
  DepthwiseShare(worker, index, *worker.plan.nodes[index].backward_sweep).backward();
}

}  // namespace sdc
