// Convs whose outputs each read several channels: grouped 1x1 convs, stems and dense kxk convs.
#include <optional>
#include <span>

#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

constexpr size_t kDistantPlaneBytes = 32 << 10;

// Calls body(panel, part) over this worker's share of the panels' rows or inputs, as size(panel)
// counts them.
template <class Size, class Body>
void for_each_own_panel(const Worker& worker, int index, Size size, Body body) {
  const std::vector<Panel>& panels = worker.plan.nodes[index].weight.panels[worker.slice_index];
  int total = 0;
  for (const Panel& panel : panels)
    total += size(panel);
  Range mine = worker.own_channels(index, {0, total});
  for (const Panel& panel : panels) {
    const Range part = mine & Range{0, size(panel)};
    mine = mine - size(panel);
    if (part.size() > 0)
      body(panel, part);
  }
}

// Lists each tap of `count` packed channels as one input of a gemm, in the worker's tables, and
// returns how many there are. Channel i's taps start at columns[i] in the weights.
int list_taps(const Worker& worker, const Phase& phase, Rows packed, int count,
              const int* columns) {
  int depth = 0;
  for (int i = 0; i < count; ++i) {
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap) {
      worker.pointers[depth] = packed[i] + phase.tap_cells[tap];
      worker.offsets[depth] = columns[i] + phase.tap_weights[tap];
      ++depth;
    }
  }
  return depth;
}

// The activation that a gemm can apply to all of these runs itself, if they need one.
std::optional<Activation> common_clamp(const Worker& worker, std::span<const ChannelRun> runs) {
  const Activation activation = worker.plan.nodes[runs[0].value].value.pending_activation;
  bool raw = false;
  for (const ChannelRun& run : runs) {
    const ValuePlan& value = worker.plan.nodes[run.value].value;
    if (value.pending_activation != activation)
      return std::nullopt;
    raw |= value.is_raw();
  }
  if (!raw || !clamps(activation))
    return std::nullopt;
  return activation;
}

void forward_by_image(const Worker& worker, const Panel& panel, ChannelRun outputs) {
  const int depth = panel.inputs().size();
  const Rows values = worker.scratch_rows(1);
  const Rows results = worker.planes(outputs);
  for_each_run(panel.runs, panel.inputs(),
               [&](ChannelRun run, int at) { read_values(worker, run, {0, 1}, values.from(at)); });
  for (int row = 0; row < outputs.size; ++row)
    *results[row] = Vec{};
  const float* weights =
      worker.call.tensor(worker.node(outputs.value).weight) + outputs.channel * depth;
  for (int image = 0; image < worker.images.size(); ++image) {
    const int lane = worker.plan.graph.tiles.lane(image, 0, 0);
    for (int k = 0; k < depth; ++k)
      worker.floats[panel.columns[k]] = (*values[k])[lane];
    float* in_lane = reinterpret_cast<float*>(results.first) + lane;
    gemv(weights, outputs.size, worker.floats, depth, in_lane, results.pitch * kLanes);
  }
  add_moments(worker, outputs, {0, 1}, /*first=*/true);
}

// Three ways to give a gemm its inputs. First, raw planes, which it activates as it loads them.
void point_at_raw(const Worker& worker, const Panel& panel, Range positions) {
  for_each_run(panel.runs, panel.inputs(), [&](ChannelRun run, int at) {
    const Rows planes = worker.planes(run, positions);
    for (int i = 0; i < run.size; ++i)
      worker.pointers[at + i] = planes[i];
  });
}

// Second, values: the planes themselves if they need no change, or else copies.
void point_at_values(const Worker& worker, const Panel& panel, Range positions, Rows scratch,
                     Gemm& gemm) {
  for_each_run(panel.runs, panel.inputs(), [&](ChannelRun run, int at) {
    const Rows values = view_values(worker, run, positions, scratch.from(at));
    for (int i = 0; i < run.size; ++i)
      worker.pointers[at + i] = values[i];
    gemm.distant = values.pitch * sizeof(Vec) > kDistantPlaneBytes;
  });
}

// Third, each tap of a packed copy.
void point_at_taps(const Worker& worker, const Panel& panel, const Patch& patch, Rows packed,
                   Gemm& gemm) {
  const int count = panel.inputs().size();
  fill_padding(*patch.packing, packed, count);
  for_each_run(panel.runs, panel.inputs(),
               [&](ChannelRun run, int at) { pack_values(worker, run, patch, packed.from(at)); });
  gemm.phase = &patch.packing->phases[0];
  gemm.depth = list_taps(worker, *gemm.phase, packed, count, panel.columns.data());
  gemm.weight_columns = worker.offsets;
}

// Lines up the affines of a panel's inputs, in the worker's tables.
PendingClamp list_affines(const Worker& worker, const Panel& panel, Activation activation) {
  float* const scales = worker.floats;
  float* const shifts = worker.floats + worker.plan.table_entries;
  const Vec** const value_pointers = worker.pointers + worker.plan.table_entries;
  const Rows values = worker.scratch_rows(kPendingPixels);
  for_each_run(panel.runs, panel.inputs(), [&](ChannelRun run, int at) {
    const ChannelAffine& affine = worker.call.pending_affines[run.value];
    std::copy_n(affine.scale + run.channel, run.size, scales + at);
    std::copy_n(affine.shift + run.channel, run.size, shifts + at);
    for (int k = at; k < at + run.size; ++k)
      value_pointers[k] = values[k];
  });
  return {.scales = scales,
          .shifts = shifts,
          .activation = activation,
          .values = values,
          .value_pointers = value_pointers};
}

// What all patches have in common.
Gemm forward_gemm(const Worker& worker, const Panel& panel, ChannelRun outputs) {
  const Node& node = worker.node(outputs.value);
  const NodePlan& plan = worker.plan.nodes[outputs.value];
  Gemm gemm{.row_count = outputs.size,
            .inputs = worker.pointers,
            .depth = panel.inputs().size(),
            .weight_rows = plan.weight.row_starts.data(),
            .weight_columns = panel.columns.data(),
            // Statistics read the results straight back.
            .uncached = node.uncached && (!node.takes_statistics() || worker.call.backward)};
  if (plan.value.is_finished() && panel.last_for_rows) {
    const ChannelAffine& own = worker.call.own_affines[outputs.value];
    gemm.scales = own.scale + outputs.channel;
    gemm.shifts = own.shift + outputs.channel;
    gemm.activation = node.activation;
  }
  return gemm;
}

// Some rows of one panel, over this worker's patches.
void forward_by_patch(const Worker& worker, const Panel& panel, ChannelRun outputs) {
  const Node& node = worker.node(outputs.value);
  const NodePlan& plan = worker.plan.nodes[outputs.value];
  const std::vector<Patch>& patches = worker.own_patches(outputs.value, *plan.forward_sweep);
  const Rows scratch = worker.scratch_rows(plan.forward_sweep->most_cells | 1);
  const float* weights = worker.call.tensor(node.weight) + outputs.channel * plan.weight.row_size;
  const auto clamp = node.is_pointwise() ? common_clamp(worker, panel.runs) : std::nullopt;
  const PendingClamp pending = clamp ? list_affines(worker, panel, *clamp) : PendingClamp{};
  Gemm gemm = forward_gemm(worker, panel, outputs);
  for (const Patch& patch : patches) {
    if (clamp) {
      point_at_raw(worker, panel, patch.positions);
    } else if (node.is_pointwise()) {
      point_at_values(worker, panel, patch.positions, scratch, gemm);
    } else {
      point_at_taps(worker, panel, patch, scratch, gemm);
    }
    gemm.rows = worker.planes(outputs, patch.positions);
    gemm.pixels = patch.positions.size();
    multiply(gemm, weights, /*accumulate=*/!panel.first_for_rows, clamp ? &pending : nullptr);
    if (panel.last_for_rows)
      add_moments(worker, outputs, patch.positions, &patch == &patches[0]);
  }
}

// Backward of one panel. It goes over the source's pixels, so that one copy of the outputs'
// gradients is the input of both gemms: for the weights' gradient, and for the source's.
class PanelBackward {
 public:
  PanelBackward(const Worker& worker, int index, const Panel& panel)
      : worker_(worker),
        panel_(panel),
        weight_(worker.plan.nodes[index].weight),
        sweep_(*worker.plan.nodes[index].backward_sweep),
        outputs_(ChannelRun::of(index, panel.rows)),
        pointwise_(worker.node(index).is_pointwise()),
        weights_(worker.call.tensor(worker.node(index).weight) + first_weight()),
        weight_grads_(worker.weight_grad(index)),
        values_(worker.scratch_rows(sweep_.most_pixels | 1)),
        value_grads_(values_.from(kDenseBackwardChannels)),
        output_grads_{.first = value_grads_[kDenseBackwardChannels],
                      .pitch = sweep_.most_cells | 1} {
    if (weight_grads_)
      weight_grads_ += first_weight();
  }

  // For some of the panel's inputs, over this worker's patches.
  void run(Range inputs) {
    for (const Patch& patch : worker_.own_patches(outputs_.value, sweep_)) {
      load_output_gradients(patch);
      for_each_run(panel_.runs, inputs,
                   [&](ChannelRun run, int at) { run_backward(patch, run, at); });
    }
  }

 private:
  // Where the gemm puts a source's gradient.
  struct Target {
    Rows rows;
    bool wanted;
    bool accumulate;
  };

  int first_weight() const { return outputs_.channel * weight_.row_size; }

  void load_output_gradients(const Patch& patch) {
    if (pointwise_) {
      const Rows grads = view_gradients(worker_, outputs_, patch.positions, output_grads_);
      for (int i = 0; i < outputs_.size; ++i)
        worker_.pointers[i] = grads[i];
    } else {
      fill_padding(*patch.packing, output_grads_, outputs_.size);
      pack_gradients(worker_, outputs_, patch, output_grads_);
    }
  }

  // A run that starts at input `at` of the panel, a few channels at a time.
  void run_backward(const Patch& patch, ChannelRun run, int at) {
    run.overwrite &= panel_.first_for_runs;
    const bool unchanged = passes_back_unchanged(worker_, run.value);
    in_even_parts(run.size, kDenseBackwardChannels, [&](Range part) {
      const ChannelRun source = run.part(part);
      const int* columns = &panel_.columns[at + part.begin];
      const Target target = target_for(source, patch.positions, unchanged);
      if (pointwise_) {
        pointwise_backward(source, columns, patch.positions, target);
      } else {
        sliding_backward(source, columns, patch, target);
      }
      if (!unchanged)
        pass_back(worker_, source, patch.positions, target.rows);
    });
  }

  // Stores that miss the cache cost least inside the gemm, so it writes to the planes if it may.
  Target target_for(ChannelRun source, Range positions, bool unchanged) const {
    const Node& node = worker_.node(source.value);
    if (node.needs_grad && (unchanged || (source.overwrite && !node.uncached)))
      return {.rows = worker_.gradients(source, positions),
              .wanted = true,
              .accumulate = !source.overwrite};
    return {.rows = value_grads_, .wanted = node.needs_grad, .accumulate = false};
  }

  void pointwise_backward(ChannelRun source, const int* columns, Range positions,
                          const Target& target) const {
    Gemm gemm{.row_count = source.size,
              .inputs = worker_.pointers,
              .depth = outputs_.size,
              .weight_rows = columns,
              .weight_columns = weight_.row_starts.data(),
              .pixels = positions.size()};
    if (weight_grads_)
      add_pointwise_weight_gradient(gemm, source, positions);
    gemm.rows = target.rows;
    if (target.wanted)
      multiply(gemm, weights_, target.accumulate);
  }

  void add_pointwise_weight_gradient(Gemm& gemm, ChannelRun source, Range positions) const {
    const std::optional<Activation> clamp = common_clamp(worker_, {&source, 1});
    if (!clamp) {
      gemm.rows = view_values(worker_, source, positions, values_);
      add_weight_gradient(gemm, weight_grads_);
      return;
    }
    const ChannelAffine& affine = worker_.call.pending_affines[source.value];
    const PendingClamp pending{.scales = affine.scale + source.channel,
                               .shifts = affine.shift + source.channel,
                               .activation = *clamp,
                               .values = values_};
    gemm.rows = worker_.planes(source, positions);
    add_weight_gradient(gemm, weight_grads_, &pending);
  }

  void sliding_backward(ChannelRun source, const int* columns, const Patch& patch,
                        const Target& target) {
    if (weight_grads_)
      read_values(worker_, source, patch.positions, values_);
    for (const Phase& phase : patch.packing->phases) {
      if (listed_phase_ != &phase) {
        listed_phase_ = &phase;
        listed_taps_ =
            list_taps(worker_, phase, output_grads_, outputs_.size, weight_.row_starts.data());
      }
      Gemm gemm{.rows = values_,
                .row_count = source.size,
                .inputs = worker_.pointers,
                .depth = listed_taps_,
                .weight_rows = columns,
                .weight_columns = worker_.offsets,
                .phase = &phase,
                .pixels = int(phase.pixels.size())};
      if (weight_grads_)
        add_weight_gradient(gemm, weight_grads_);
      gemm.rows = target.rows;
      if (target.wanted)
        multiply(gemm, weights_, target.accumulate);
    }
  }

  const Worker& worker_;
  const Panel& panel_;
  const WeightPlan& weight_;
  const Sweep& sweep_;
  const ChannelRun outputs_;
  const bool pointwise_;
  const float* const weights_;
  float* weight_grads_;  // Null unless the weight is trained.

  // Scratch.
  const Rows values_;
  const Rows value_grads_;
  const Rows output_grads_;

  // What the worker's tables hold.
  const Phase* listed_phase_ = nullptr;
  int listed_taps_ = 0;
};

}  // namespace

void dense_forward(const Worker& worker, int index) {
  const auto row_count = [](const Panel& panel) { return panel.rows.size(); };
  for_each_own_panel(worker, index, row_count, [&](const Panel& panel, Range rows) {
    const ChannelRun outputs = ChannelRun::of(index, rows + panel.rows.begin);
    if (worker.plan.nodes[index].kernel == KernelKind::kDenseByImage) {
      forward_by_image(worker, panel, outputs);
    } else {
      forward_by_patch(worker, panel, outputs);
    }
  });
}

void dense_backward(const Worker& worker, int index) {
  const auto input_count = [](const Panel& panel) { return panel.inputs().size(); };
  for_each_own_panel(worker, index, input_count, [&](const Panel& panel, Range inputs) {
    PanelBackward(worker, index, panel).run(inputs);
  });
}

}  // namespace sdc
