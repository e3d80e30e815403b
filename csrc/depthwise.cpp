// Ops that slide over each channel on its own: depthwise convs, pools and upsampling.
#include <cmath>

#include "filters.h"
#include "products.h"

namespace sdc {
namespace {

constexpr int kFirstRow[] = {0};

// What forward and backward share: a thread's part of the node, in chunks of channels and patches.
class Slide {
 public:
  Slide(const Worker& worker, int index, const Sweep& sweep)
      : worker(worker),
        node(worker.node(index)),
        plan(worker.plan.nodes[index]),
        sweep(sweep),
        sources(node.source_channels()),
        multiplier(node.channels / sources),
        chunk(depthwise_chunk(sweep)),
        windows{worker.scratch, sweep.most_cells | 1} {
    strip = worker.strip(index);
    channels_ = worker.sliced(index, sources).part(worker.share(index), plan.shares);
    // An average and upsampling are convs with one constant weight.
    const int taps = node.kernel * node.kernel;
    if (node.weight < 0) std::fill_n(constant_, taps, node.op == Op::kAverage ? 1.f / taps : 1.f);
  }

  // Calls body(source channels, index of the first, patch).
  template <class Body>
  void for_each_patch(float padding, int window_count, Body body) const {
    const Window* blanked = nullptr;
    for_each_run(node.sources, channels_, [&](Run run, int at) {
      for (int first = 0; first < run.count; first += chunk) {
        for (const Patch& patch : sweep.strips[strip]) {
          if (std::exchange(blanked, patch.window) != patch.window)
            blank_windows(*patch.window, windows, window_count, padding);
          body(run.part({first, std::min(first + chunk, run.count)}), at + first, patch);
        }
      }
    });
  }

  const float* weights(int channel) const {
    return node.weight < 0 ? constant_
                           : worker.shared.tensor(node.weight) + channel * plan.weight_row;
  }

  Product product(const Phase& phase, const Vec* window, Vec* row) const {
    const int taps = int(phase.tap_cells.size());
    for (int tap = 0; tap < taps; ++tap) worker.pointers[tap] = window + phase.tap_cells[tap];
    return {{row, 0},        1,
            worker.pointers, taps,
            kFirstRow,       phase.tap_weights.data(),
            &phase,          int(phase.pixels.size())};
  }

  // row (+)= the window under one channel's weights, for the pixels of one phase.
  void filter(const Patch& patch, const Phase& phase, const Vec* window, int channel, Vec* row,
              bool accumulate) const {
    const Stencil& stencil = sweep.stencil();
    const bool whole_rows = !stencil.transposed || stencil.stride == 1;
    if (whole_rows && stencil.to.tile_width > 2 &&
        filters_by_row(node.kernel, node.stride, phase)) {
      filter_rows({*patch.window, stencil.to.tile_width, node.kernel, node.stride,
                   stencil.transposed, accumulate},
                  window, weights(channel), row);
    } else {
      multiply(product(phase, window, row), weights(channel), accumulate);
    }
  }

  const Worker& worker;
  const Node& node;
  const NodePlan& plan;
  const Sweep& sweep;
  const int sources, multiplier, chunk;
  const Rows windows;
  int strip;

 private:
  Range channels_;
  float constant_[kMaxKernel * kMaxKernel];
};

// As in PyTorch, the first of equal values wins, and so does any NaN.
void take_max(const Phase& phase, const Vec* window, const uint16_t* live, Vec* maxima,
              Vec* winners) {
  for (size_t j = 0; j < phase.pixels.size(); ++j) {
    Vec best = splat(-INFINITY), winner{};
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap) {
      const Vec x = window[phase.cells[j] + phase.tap_cells[tap]];
      const Ints wins = (x > best) | (x != x);
      best = wins ? x : best, winner = wins ? splat(float(phase.tap_weights[tap])) : winner;
    }
    // Spare lanes must stay finite.
    const int pixel = phase.pixels[j];
    maxima[pixel] = keep(live[pixel], best), winners[pixel] = winner;
  }
}

void route_to_winners(const Phase& phase, const Vec* grads, const Vec* winners, Vec* row) {
  for (size_t j = 0; j < phase.pixels.size(); ++j) {
    Vec sum{};
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap) {
      const int cell = phase.cells[j] + phase.tap_cells[tap];
      sum += winners[cell] == float(phase.tap_weights[tap]) ? grads[cell] : Vec{};
    }
    row[phase.pixels[j]] = sum;
  }
}

}  // namespace

void depthwise_forward(const Worker& worker, int index) {
  const Slide slide(worker, index, *worker.plan.nodes[index].sweep);
  const bool max = slide.node.op == Op::kMax;
  const float padding = max ? -INFINITY : 0;
  slide.for_each_patch(padding, slide.chunk, [&](Run run, int at, const Patch& patch) {
    stage_values(worker, run, patch, slide.windows, padding);
    const Run outputs{index, at * slide.multiplier, run.count * slide.multiplier};
    const Rows rows = worker.planes(outputs, patch.positions);
    for (int i = 0; i < outputs.count; ++i) {
      const Vec* window = slide.windows[i / slide.multiplier];
      for (const Phase& phase : patch.window->phases) {
        if (max) {
          const uint16_t* live = &worker.live(index).lanes[patch.positions.begin];
          take_max(phase, window, live, rows[i], rows[slide.node.channels + i]);
        } else {
          slide.filter(patch, phase, window, outputs.channel + i, rows[i], false);
        }
      }
    }
    add_moments(worker, outputs, patch.positions, slide.strip,
                &patch == &slide.sweep.strips[slide.strip][0]);
  });
}

void depthwise_backward(const Worker& worker, int index) {
  const Slide slide(worker, index, *worker.plan.nodes[index].reverse_sweep);
  const bool max = slide.node.op == Op::kMax;
  const Rows winners = slide.windows.from(slide.chunk);
  const Rows values{winners[slide.chunk], slide.sweep.most_pixels | 1};
  const Rows value_grads = values.from(slide.chunk);
  float* const weight_grads = worker.weight_grad(index);
  slide.for_each_patch(0, slide.chunk * (max ? 2 : 1), [&](Run run, int at, const Patch& patch) {
    const bool passes_on = worker.node(run.value).needs_grad;
    if (weight_grads) read_values(worker, run, patch.positions, values);
    const int total = run.count * slide.multiplier;
    for (int first = 0; first < total; first += slide.chunk) {
      const Run outputs{index, at * slide.multiplier + first, std::min(slide.chunk, total - first)};
      stage_gradients(worker, outputs, patch, slide.windows);
      if (max) stage_winners(worker, outputs, patch, winners);
      for (int i = 0; i < outputs.count; ++i) {
        const int source = (first + i) / slide.multiplier, channel = outputs.channel + i;
        for (const Phase& phase : patch.window->phases) {
          if (max) {
            route_to_winners(phase, slide.windows[i], winners[i], value_grads[source]);
            continue;
          }
          const Vec* window = slide.windows[i];
          if (weight_grads)
            correlate(slide.product(phase, window, values[source]),
                      weight_grads + channel * slide.plan.weight_row);
          if (passes_on)
            slide.filter(patch, phase, window, channel, value_grads[source],
                         channel % slide.multiplier > 0);
        }
      }
    }
    deposit(worker, run, patch.positions, value_grads);
  });
}

}  // namespace sdc
