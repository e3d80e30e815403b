// Convs whose outputs each read several channels: grouped 1x1 convs, stems and dense kxk convs.
#include <span>

#include "products.h"

namespace sdc {
namespace {

constexpr size_t kDistantPlaneBytes = 32 << 10;

// Calls body(panel, part) over this worker's share of the panels' rows or columns, as `size`
// counts them.
template <class Size, class Body>
void for_each_part(const Worker& worker, int index, Size size, Body body) {
  const NodePlan& plan = worker.plan.nodes[index];
  const std::vector<Panel>& panels = plan.panels[worker.slice_index];
  int total = 0;
  for (const Panel& panel : panels) total += size(panel);
  Range mine = Range{0, total}.part(worker.share(index), plan.shares);
  for (const Panel& panel : panels) {
    const Range part = mine & Range{0, size(panel)};
    mine = mine + -size(panel);
    if (part.size() > 0) body(panel, part);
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

// The activation that a product can apply to all of these runs itself, or kActivations if none.
Activation pending_activation(const Worker& worker, std::span<const Run> runs) {
  const Activation activation = worker.plan.nodes[runs[0].value].activation;
  bool plain = true;
  for (const Run& run : runs) {
    if (worker.plan.nodes[run.value].activation != activation) return kActivations;
    plain &= worker.plan.nodes[run.value].plain;
  }
  return !plain && clamps(activation) ? activation : kActivations;
}

void multiply_by_image(const Worker& worker, const Panel& panel, Run outputs) {
  const int depth = panel.inputs().size();
  const Rows values{worker.scratch, 1}, results = worker.planes(outputs);
  for_each_run(panel.runs, {0, depth},
               [&](Run run, int at) { read_values(worker, run, {0, 1}, values.from(at)); });
  for (int row = 0; row < outputs.count; ++row) *results[row] = Vec{};
  const float* weights =
      worker.shared.tensor(worker.node(outputs.value).weight) + outputs.channel * depth;
  for (int image = 0; image < worker.images.size(); ++image) {
    const int lane = worker.plan.graph.lanes.lane(image, 0, 0);
    for (int k = 0; k < depth; ++k) worker.coefficients[panel.columns[k]] = (*values[k])[lane];
    multiply_vector(weights, outputs.count, worker.coefficients, depth,
                    reinterpret_cast<float*>(results.first) + lane, results.pitch * kLanes);
  }
}

// Three ways to give a product its inputs. First, raw planes, which it activates as it loads them.
void point_at_raw(const Worker& worker, const Panel& panel, Range positions) {
  for_each_run(panel.runs, panel.inputs(), [&](Run run, int at) {
    const Rows planes = worker.planes(run, positions);
    for (int i = 0; i < run.count; ++i) worker.pointers[at + i] = planes[i];
  });
}

// Second, values: the planes themselves if they need no change, or else copies.
void point_at_values(const Worker& worker, const Panel& panel, Range positions, Rows scratch,
                     Product& product) {
  for_each_run(panel.runs, panel.inputs(), [&](Run run, int at) {
    const Rows values = view_values(worker, run, positions, scratch.from(at));
    for (int i = 0; i < run.count; ++i) worker.pointers[at + i] = values[i];
    product.distant = values.pitch * sizeof(Vec) > kDistantPlaneBytes;
  });
}

// Third, each tap of a padded window.
void point_at_windows(const Worker& worker, const Panel& panel, const Patch& patch, Rows windows,
                      Product& product) {
  const int count = panel.inputs().size();
  blank_windows(*patch.window, windows, count);
  for_each_run(panel.runs, panel.inputs(),
               [&](Run run, int at) { stage_values(worker, run, patch, windows.from(at)); });
  product.phase = &patch.window->phases[0];
  product.depth =
      list_taps(worker, *product.phase, windows, count, [&](int i) { return panel.columns[i]; });
  product.weight_columns = worker.offsets;
}

// Lines up the affines of a panel's inputs, in the worker's tables.
Pending list_affines(const Worker& worker, const Panel& panel, Activation activation) {
  const int64_t entries = worker.plan.scratch_entries;
  float *const scales = worker.coefficients, *const shifts = scales + entries;
  const Rows values{worker.scratch, kPendingPixels};
  for_each_run(panel.runs, panel.inputs(), [&](Run run, int at) {
    const Affine& affine = worker.shared.affines[run.value];
    std::copy_n(affine.scale + run.channel, run.count, scales + at);
    std::copy_n(affine.shift + run.channel, run.count, shifts + at);
    for (int k = at; k < at + run.count; ++k) worker.pointers[entries + k] = values[k];
  });
  return {scales, shifts, activation, values, worker.pointers + entries};
}

// Some rows of one panel, over this worker's strip.
void multiply_panel(const Worker& worker, int index, const Panel& panel, Range part) {
  const Node& node = worker.node(index);
  const NodePlan& plan = worker.plan.nodes[index];
  const int strip = worker.strip(index);
  const std::vector<Patch>& patches = plan.sweep->strips[strip];
  const Run outputs{index, panel.rows.begin + part.begin, part.size()};
  if (plan.by_image) {
    multiply_by_image(worker, panel, outputs);
    return add_moments(worker, outputs, {0, 1}, strip, true);
  }
  const Rows windows{worker.scratch, plan.sweep->most_cells | 1};
  const float* weights = worker.shared.tensor(node.weight) + outputs.channel * plan.weight_row;
  const Activation activation = pending_activation(worker, panel.runs);
  const bool activates = node.is_pointwise() && activation != kActivations;
  const Pending pending = activates ? list_affines(worker, panel, activation) : Pending{};
  Product product{{},
                  outputs.count,
                  worker.pointers,
                  panel.inputs().size(),
                  plan.weight_rows.data(),
                  panel.columns.data(),
                  nullptr,
                  0};
  if (plan.finished && panel.last_for_rows) {
    const Affine& own = worker.shared.own_affines[index];
    product.scales = own.scale + outputs.channel, product.shifts = own.shift + outputs.channel;
    product.activation = node.activation;
  }
  // Statistics read the results straight back.
  product.uncached = node.uncached && (node.norm != Norm::kBatch || worker.shared.backward);
  for (const Patch& patch : patches) {
    const Range positions = patch.positions;
    if (activates) {
      point_at_raw(worker, panel, positions);
    } else if (node.is_pointwise()) {
      point_at_values(worker, panel, positions, windows, product);
    } else {
      point_at_windows(worker, panel, patch, windows, product);
    }
    product.rows = worker.planes(outputs, positions), product.pixels = positions.size();
    multiply(product, weights, !panel.first_for_rows, activates ? &pending : nullptr);
    if (panel.last_for_rows) add_moments(worker, outputs, positions, strip, &patch == &patches[0]);
  }
}

}  // namespace

void dense_forward(const Worker& worker, int index) {
  const auto rows = [](const Panel& panel) { return panel.rows.size(); };
  for_each_part(worker, index, rows, [&](const Panel& panel, Range part) {
    multiply_panel(worker, index, panel, part);
  });
}

// Goes over the source's pixels, so that one window of gradients serves both products.
void dense_backward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  const NodePlan& plan = worker.plan.nodes[index];
  const Sweep& sweep = *plan.reverse_sweep;
  const Rows values{worker.scratch, sweep.most_pixels | 1}, value_grads = values.from(kDenseChunk);
  const Rows windows{value_grads[kDenseChunk], sweep.most_cells | 1};
  float* const weight_grads = worker.weight_grad(index);
  const bool pointwise = node.is_pointwise();
  const auto run_task = [&](const Panel& panel, Range part, const Patch& patch) {
    const Range positions = patch.positions;
    const Run outputs{index, panel.rows.begin, panel.rows.size()};
    const int first_weight = outputs.channel * plan.weight_row;
    if (pointwise) {
      const Rows grads = view_gradients(worker, outputs, positions, windows);
      for (int i = 0; i < outputs.count; ++i) worker.pointers[i] = grads[i];
    } else {
      blank_windows(*patch.window, windows, outputs.count);
      stage_gradients(worker, outputs, patch, windows);
    }
    const Phase* listed = nullptr;
    int depth = outputs.count;
    const auto run_chunk = [&](Run run, int at) {
      run.overwrite &= panel.first_for_runs;
      const bool passes_on = worker.node(run.value).needs_grad,
                 direct = deposits_directly(worker, run.value);
      // Stores that miss the cache cost least inside the product, so it writes in place if it may.
      const bool in_place =
          passes_on && (direct || (run.overwrite && !worker.node(run.value).uncached));
      const Rows written = in_place ? worker.gradients(run, positions) : value_grads;
      Rows read = values;
      const Affine& affine = worker.shared.affines[run.value];
      const Pending pending{affine.scale + run.channel, affine.shift + run.channel,
                            pending_activation(worker, {&run, 1}), values, nullptr};
      const bool activates = pointwise && pending.activation != kActivations;
      if (weight_grads && pointwise)
        read =
            activates ? worker.planes(run, positions) : view_values(worker, run, positions, values);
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
        if (weight_grads)
          correlate(product, weight_grads + first_weight, activates ? &pending : nullptr);
        product.rows = written;
        if (passes_on)
          multiply(product, worker.shared.tensor(node.weight) + first_weight,
                   in_place && !run.overwrite);
      }
      if (!direct) deposit(worker, run, positions, written);
    };
    for_each_run(panel.runs, part, [&](Run run, int at) {
      in_even_parts(run.count, kDenseChunk,
                    [&](Range chunk) { run_chunk(run.part(chunk), at + chunk.begin); });
    });
  };
  const auto columns = [](const Panel& panel) { return panel.inputs().size(); };
  for_each_part(worker, index, columns, [&](const Panel& panel, Range part) {
    for (const Patch& patch : sweep.strips[worker.strip(index)]) run_task(panel, part, patch);
  });
}

}  // namespace sdc
