// Convs whose outputs each read several channels: grouped 1x1 convs, stems and dense kxk convs.
#include "products.h"

namespace sdc {
namespace {

// Calls body(panel, part) for this share of all the panels' rows or columns, as `size` counts them.
template <class Size, class Body>
void for_each_share(const std::vector<Panel>& panels, int share, int shares, Size size, Body body) {
  int total = 0;
  for (const Panel& panel : panels) total += size(panel);
  Range mine = Range{0, total}.part(share, shares);
  for (const Panel& panel : panels) {
    const Range part = mine & Range{0, size(panel)};
    if (part.size() > 0) body(panel, part);
    mine = mine + -size(panel);
  }
}

// Lists each tap of `count` windows as one input of a product, and returns how many there are.
template <class Column>
int list_taps(const Worker& worker, const Phase& phase, Rows windows, int count, Column column) {
  int depth = 0;
  for (int i = 0; i < count; ++i) {
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap, ++depth) {
      worker.pointers[depth] = windows[i] + phase.tap_cells[tap];
      worker.offsets[depth] = column(i) + phase.tap_weights[tap];
    }
  }
  return depth;
}

}  // namespace

void dense_forward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  const NodePlan& plan = worker.plan.nodes[index];
  const auto [strip, share] = worker.plan.strip_and_share(index, worker.member);
  const std::vector<Patch>& patches = plan.sweep->strips[strip];
  const Rows windows{worker.scratch, plan.sweep->most_cells | 1};
  const auto row_count = [](const Panel& panel) { return panel.rows.size(); };
  for_each_share(
      plan.panels[worker.slice_index], share, plan.shares, row_count,
      [&, strip = strip](const Panel& panel, Range part) {
        const Run outputs{index, panel.rows.begin + part.begin, part.size()};
        const float* weights =
            worker.shared.tensor(node.weight) + outputs.channel * plan.weight_row;
        const int channels = int(panel.columns.size());
        for (const Patch& patch : patches) {
          const Rows rows{worker.plane(index, outputs.channel) + patch.positions.begin, plan.pitch};
          Product product{rows,     outputs.count,           worker.pointers,
                          channels, plan.weight_rows.data(), panel.columns.data(),
                          nullptr,  patch.positions.size()};
          if (node.is_pointwise()) {
            for_each_run(panel.runs, {0, channels}, [&](Run run, int at) {
              const Rows values = view_values(worker, run, patch.positions, windows.from(at));
              for (int i = 0; i < run.count; ++i) worker.pointers[at + i] = values[i];
            });
          } else {
            blank_windows(*patch.window, windows, channels);
            for_each_run(panel.runs, {0, channels}, [&](Run run, int at) {
              stage_values(worker, run, patch, windows.from(at));
            });
            product.phase = &patch.window->phases[0];
            product.depth = list_taps(worker, *product.phase, windows, channels,
                                      [&](int i) { return panel.columns[i]; });
            product.weight_columns = worker.offsets;
          }
          multiply(product, weights, !panel.first_for_rows);
          if (panel.last_for_rows)
            add_moments(worker, outputs, patch.positions, strip, &patch == &patches[0]);
        }
      });
}

// Goes over the source's pixels, so that one window of gradients serves both products.
void dense_backward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  const NodePlan& plan = worker.plan.nodes[index];
  const auto [strip, share] = worker.plan.strip_and_share(index, worker.member);
  const Sweep& sweep = *plan.reverse_sweep;
  const Rows values{worker.scratch, sweep.most_pixels | 1}, value_grads = values.from(kDenseChunk);
  const Rows windows{value_grads[kDenseChunk], sweep.most_cells | 1};
  float* const weight_grads = worker.weight_grad(index, strip);
  const bool pointwise = node.is_pointwise();
  const auto column_count = [](const Panel& panel) { return int(panel.columns.size()); };
  for_each_share(plan.panels[worker.slice_index], share, plan.shares, column_count,
                 [&, strip = strip](const Panel& panel, Range part) {
                   const Run outputs{index, panel.rows.begin, panel.rows.size()};
                   const int first_weight = outputs.channel * plan.weight_row;
                   for (const Patch& patch : sweep.strips[strip]) {
                     const Range positions = patch.positions;
                     if (pointwise) {
                       const Rows grads = view_gradients(worker, outputs, positions, windows);
                       for (int i = 0; i < outputs.count; ++i) worker.pointers[i] = grads[i];
                     } else {
                       blank_windows(*patch.window, windows, outputs.count);
                       stage_gradients(worker, outputs, patch, windows);
                     }
                     const Phase* listed = nullptr;
                     int depth = outputs.count;
                     const auto chunk_backward = [&](Run run, int at) {
                       run.overwrite &= panel.first_for_runs;
                       const bool passes_on = worker.node(run.value).needs_grad;
                       const bool direct = passes_on && deposits_directly(worker, run.value);
                       Rows read = values, written = value_grads;
                       if (direct)
                         written = {worker.gradient(run.value, run.channel) + positions.begin,
                                    worker.pitch(run.value)};
                       if (weight_grads && pointwise)
                         read = view_values(worker, run, positions, values);
                       if (weight_grads && !pointwise) read_values(worker, run, positions, values);
                       for (const Phase& phase : patch.window->phases) {
                         if (!pointwise && std::exchange(listed, &phase) != &phase)
                           depth = list_taps(worker, phase, windows, outputs.count,
                                             [&](int i) { return plan.weight_rows[i]; });
                         Product product{read,
                                         run.count,
                                         worker.pointers,
                                         depth,
                                         &panel.columns[at],
                                         pointwise ? plan.weight_rows.data() : worker.offsets,
                                         pointwise ? nullptr : &phase,
                                         int(phase.pixels.size())};
                         if (weight_grads) correlate(product, weight_grads + first_weight);
                         product.rows = written;
                         if (passes_on)
                           multiply(product, worker.shared.tensor(node.weight) + first_weight,
                                    direct && !run.overwrite);
                       }
                       if (!direct) deposit(worker, run, positions, value_grads);
                     };
                     for_each_run(panel.runs, part, [&](Run run, int at) {
                       const int chunks = int(ceil_div(run.count, kDenseChunk));
                       for (int i = 0; i < chunks; ++i) {
                         const Range chunk = Range{0, run.count}.part(i, chunks);
                         chunk_backward(run.part(chunk), at + chunk.begin);
                       }
                     });
                   }
                 });
}

}  // namespace sdc
