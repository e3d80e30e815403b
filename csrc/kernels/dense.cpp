// Convs whose outputs each read several channels: grouped 1x1 convs, stems and dense kxk convs.
#include <optional>

#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/panels.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

constexpr size_t kDistantPlaneBytes = 2 << 10;

// Calls body(patch, is_first, is_last) over this worker's share, or over the current window.
template <class Body>
void for_each_patch(const Worker& worker, int index, const Sweep& sweep, Body body) {
  if (!worker.node(index).is_windowed()) {
    const std::vector<Patch>& patches = worker.own_patches(index, sweep);
    for (const Patch& patch : patches)
      body(patch, &patch == &patches[0], &patch == &patches.back());
    return;
  }
  const Range window = worker.window.positions;
  for (int first = window.begin; first < window.end; first += sweep.most_pixels) {
    const Range positions = Range{first, first + sweep.most_pixels} & window;
    // The next window goes on where this one ends.
    body(Patch{.positions = positions}, first == window.begin, /*is_last=*/false);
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
  take_results(worker, outputs, {0, 1}, /*first=*/true);
}

// Gives a gemm some of a panel's inputs: the planes themselves if they need no change, or copies.
void point_at_values(const Worker& worker, const Panel& panel, Range inputs, Range positions,
                     Rows scratch, Gemm& gemm) {
  for_each_run(panel.runs, inputs, [&](ChannelRun run, int at) {
    const Rows copies = scratch.from(at - inputs.begin);
    const Rows values =
        gemm.pending ? worker.planes(run, positions) : view_values(worker, run, positions, copies);
    for (int i = 0; i < run.size; ++i)
      worker.pointers[at - inputs.begin + i] = values[i];
    gemm.distant = values.first != copies.first && values.pitch * sizeof(Vec) > kDistantPlaneBytes;
  });
  gemm.depth = inputs.size();
  gemm.weight_columns = &panel.columns[inputs.begin];
}

// The same with each tap of a packed copy.
void point_at_taps(const Worker& worker, const Panel& panel, Range inputs, const Patch& patch,
                   Rows packed, Gemm& gemm) {
  fill_padding(*patch.packing, packed, inputs.size());
  for_each_run(panel.runs, inputs, [&](ChannelRun run, int at) {
    pack_values(worker, run, patch, packed.from(at - inputs.begin));
  });
  gemm.phase = &patch.packing->phases[0];
  gemm.depth = list_taps(worker, *gemm.phase, packed, inputs.size(), &panel.columns[inputs.begin]);
  gemm.weight_columns = worker.offsets;
}

// Lines up the affines of a panel's inputs in the worker's tables, if its gemm should apply them.
std::optional<PendingClamp> list_pending_clamp(const Worker& worker, const Panel& panel,
                                               ChannelRun outputs) {
  const auto value_of = [&](const ChannelRun& run) { return worker.plan.nodes[run.value].value; };
  const Activation activation = value_of(panel.runs[0]).pending_activation;
  const auto is_alike = [&](const ChannelRun& run) {
    return value_of(run).is_raw() && value_of(run).pending_activation == activation;
  };
  if (!worker.node(outputs.value).is_pointwise() || outputs.size > kMostClampingRows ||
      !clamps(activation) || !std::ranges::all_of(panel.runs, is_alike))
    return std::nullopt;
  float* const scales = worker.floats;
  float* const shifts = worker.floats + worker.plan.table_entries;
  for_each_run(panel.runs, panel.inputs(), [&](ChannelRun run, int at) {
    const ChannelAffine& affine = worker.call.pending_affines[run.value];
    std::copy_n(affine.scale + run.channel, run.size, scales + at);
    std::copy_n(affine.shift + run.channel, run.size, shifts + at);
  });
  return PendingClamp{.scales = scales, .shifts = shifts, .activation = activation};
}

// For the gemm that has the last of its rows' inputs.
void let_finish(const Worker& worker, ChannelRun outputs, Gemm& gemm) {
  const Node& node = worker.node(outputs.value);
  // Statistics read the results straight back.
  gemm.uncached = node.uncached && (!node.takes_statistics() || worker.call.backward);
  if (worker.plan.nodes[outputs.value].value.contents != Contents::kClamped)
    return;
  const ChannelAffine& own = worker.call.own_affines[outputs.value];
  gemm.scales = own.scale + outputs.channel;
  gemm.shifts = own.shift + outputs.channel;
  gemm.activation = node.activation;
}

// Some rows of one panel, over one patch.
void forward_patch(const Worker& worker, const Panel& panel, ChannelRun outputs, const Patch& patch,
                   const PendingClamp* pending) {
  const Node& node = worker.node(outputs.value);
  const NodePlan& plan = worker.plan.nodes[outputs.value];
  const Rows scratch = worker.scratch_rows(plan.forward_sweep->most_cells | 1);
  const float* weights = worker.call.tensor(node.weight) + outputs.channel * plan.weight.row_size;
  Gemm gemm{.rows = worker.planes(outputs, patch.positions),
            .row_count = outputs.size,
            .inputs = worker.pointers,
            .weight_rows = plan.weight.row_starts.data(),
            .pixels = patch.positions.size(),
            .pending = pending};
  const int depth = panel.inputs().size();
  in_even_parts(depth, pending ? depth : dense_channels(*plan.forward_sweep), [&](Range inputs) {
    if (node.is_pointwise()) {
      point_at_values(worker, panel, inputs, patch.positions, scratch, gemm);
    } else {
      point_at_taps(worker, panel, inputs, patch, scratch, gemm);
    }
    if (panel.last_for_rows && inputs.end == depth)
      let_finish(worker, outputs, gemm);
    multiply(gemm, weights, /*accumulate=*/!panel.first_for_rows || inputs.begin > 0);
  });
}

void forward_by_patch(const Worker& worker, const Panel& panel, ChannelRun outputs) {
  const Sweep& sweep = *worker.plan.nodes[outputs.value].forward_sweep;
  const std::optional<PendingClamp> pending = list_pending_clamp(worker, panel, outputs);
  for_each_patch(worker, outputs.value, sweep, [&](const Patch& patch, bool first, bool) {
    forward_patch(worker, panel, outputs, patch, pending ? &*pending : nullptr);
    if (panel.last_for_rows)
      take_results(worker, outputs, patch.positions, first);
  });
}

// Where no source needs a gradient, as in a stem, the weights' gradient goes over the outputs'
// pixels. Its gemm then has as many rows as forward's.
void add_stem_gradient(const Worker& worker, const Panel& panel, ChannelRun outputs,
                       const Patch& patch) {
  const NodePlan& plan = worker.plan.nodes[outputs.value];
  const Sweep& sweep = *plan.forward_sweep;
  const Rows scratch = worker.scratch_rows(sweep.most_pixels | 1);
  const Rows packed{.first = scratch[kDenseBackwardChannels], .pitch = sweep.most_cells | 1};
  float* const weight_grads = worker.weight_grad(outputs.value);
  Gemm gemm{.inputs = worker.pointers,
            .weight_rows = plan.weight.row_starts.data(),
            .pixels = patch.positions.size()};
  in_even_parts(panel.inputs().size(), dense_channels(sweep), [&](Range inputs) {
    point_at_taps(worker, panel, inputs, patch, packed, gemm);
    in_even_parts(outputs.size, kDenseBackwardChannels, [&](Range part) {
      const ChannelRun some = outputs.part(part);
      gemm.rows = view_gradients(worker, some, patch.positions, scratch);
      gemm.row_count = some.size;
      add_weight_gradient(gemm, weight_grads + some.channel * plan.weight.row_size);
    });
  });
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
        index_(index),
        pointwise_(worker.node(index).is_pointwise()),
        values_(worker.scratch_rows(sweep_.most_pixels | 1)),
        value_grads_(values_.from(kDenseBackwardChannels)),
        output_grads_{.first = value_grads_[kDenseBackwardChannels],
                      .pitch = sweep_.most_cells | 1} {}

  // For some of the panel's inputs, over this worker's patches.
  void run(Range inputs) {
    if (pointwise_)
      list_upcoming(inputs);
    const int gemms = worker_.plan.graph.passes_back(worker_.node(index_)) + trains();
    for_each_patch(worker_, index_, sweep_, [&](const Patch& patch, bool, bool is_last) {
      upcoming_.start(patch.positions, is_last,
                      int64_t{gemms} * panel_.rows.size() * inputs.size());
      in_even_parts(panel_.rows.size(), dense_channels(sweep_), [&](Range rows) {
        turn_to(rows);
        load_output_gradients(patch);
        for_each_run(panel_.runs, inputs,
                     [&](ChannelRun run, int at) { run_backward(patch, run, at); });
      });
    });
  }

 private:
  // Where the gemm puts a source's gradient.
  struct Target {
    Rows rows;
    bool wanted;
    bool accumulate;
  };

  bool trains() const { return worker_.weight_grad(index_) != nullptr; }

  void list_upcoming(Range inputs) {
    const Node& node = worker_.node(index_);
    const ChannelRun outputs = ChannelRun::of(index_, panel_.rows);
    if (!node.is_windowed()) {
      upcoming_.add(worker_.gradients(outputs), outputs.size);
      if (node.takes_statistics() && !worker_.plan.nodes[index_].gradient.affine_in_place)
        upcoming_.add(worker_.planes(outputs), outputs.size);
    }
    for_each_run(panel_.runs, inputs, [&](ChannelRun run, int) {
      const Node& source = worker_.node(run.value);
      if (trains() || worker_.plan.nodes[run.value].gradient.reads_raw)
        upcoming_.add(worker_.planes(run), run.size);
      if (source.needs_grad && !(source.uncached && run.overwrite))
        upcoming_.add(worker_.gradients(run), run.size);
    });
  }

  void turn_to(Range rows) {
    outputs_ = ChannelRun::of(index_, rows + panel_.rows.begin);
    const Node& node = worker_.node(index_);
    const int first_weight = outputs_.channel * weight_.row_size;
    weights_ = worker_.call.tensor(node.weight) + first_weight;
    weight_grads_ = worker_.weight_grad(index_);
    if (weight_grads_)
      weight_grads_ += first_weight;
    is_first_ = panel_.first_for_runs && rows.begin == 0;
    // Derived statistics add to the sources' gradients after all slices.
    is_last_ = panel_.last_for_runs && rows.end == panel_.rows.size() && !node.derives_statistics();
    listed_phase_ = nullptr;
  }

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
    run.overwrite &= is_first_;
    run.completes &= is_last_;
    const bool unchanged = passes_back_unchanged(worker_, run);
    in_even_parts(run.size, kDenseBackwardChannels, [&](Range part) {
      ChannelRun source = run.part(part);
      const int* columns = &panel_.columns[at + part.begin];
      const Target target = target_for(source, patch.positions, unchanged);
      if (pointwise_) {
        pointwise_backward(source, columns, patch.positions, target);
      } else {
        sliding_backward(source, columns, patch, target);
      }
      source.overwrite |= target.accumulate;  // The gemm has added what was there.
      if (!unchanged)
        pass_back(worker_, source, patch.positions, target.rows);
    });
  }

  // Stores that miss the cache cost least inside the gemm, so it writes to the planes if it may.
  Target target_for(ChannelRun source, Range positions, bool unchanged) const {
    const Node& node = worker_.node(source.value);
    if (node.needs_grad && (unchanged || (source.overwrite ? !node.uncached : source.completes)))
      return {.rows = worker_.gradients(source, positions),
              .wanted = true,
              .accumulate = !source.overwrite};
    return {.rows = value_grads_, .wanted = node.needs_grad, .accumulate = false};
  }

  void pointwise_backward(ChannelRun source, const int* columns, Range positions,
                          const Target& target) {
    Gemm gemm{.row_count = source.size,
              .inputs = worker_.pointers,
              .depth = outputs_.size,
              .weight_rows = columns,
              .weight_columns = weight_.row_starts.data(),
              .pixels = positions.size(),
              .upcoming = &upcoming_};
    if (weight_grads_) {
      gemm.rows = view_values(worker_, source, positions, values_);
      add_weight_gradient(gemm, weight_grads_);
    }
    gemm.rows = target.rows;
    if (target.wanted)
      multiply(gemm, weights_, target.accumulate);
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
  const int index_;
  const bool pointwise_;

  // The rows whose turn it is.
  ChannelRun outputs_{};
  const float* weights_ = nullptr;
  float* weight_grads_ = nullptr;  // Null unless the weight is trained.
  // Among those that give the inputs a gradient.
  bool is_first_ = false;
  bool is_last_ = false;

  // Scratch.
  const Rows values_;
  const Rows value_grads_;
  const Rows output_grads_;

  // What the worker's tables hold.
  Upcoming upcoming_{worker_.pointers + worker_.plan.table_entries};
  const Phase* listed_phase_ = nullptr;
  int listed_taps_ = 0;
};

}  // namespace

void dense_forward(const Worker& worker, int index) {
  for_each_own_panel(worker, index, PanelSide::kRows, [&](const Panel& panel, Range rows) {
    const ChannelRun outputs = ChannelRun::of(index, rows + panel.rows.begin);
    if (worker.plan.nodes[index].kernel == KernelKind::kDenseByImage) {
      forward_by_image(worker, panel, outputs);
    } else {
      forward_by_patch(worker, panel, outputs);
    }
  });
}

void dense_backward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  if (!node.is_pointwise() && !worker.plan.graph.passes_back(node)) {
    for_each_own_panel(worker, index, PanelSide::kRows, [&](const Panel& panel, Range rows) {
      for (const Patch& patch : worker.own_patches(index, *worker.plan.nodes[index].forward_sweep))
        add_stem_gradient(worker, panel, ChannelRun::of(index, rows + panel.rows.begin), patch);
    });
    return;
  }
  for_each_own_panel(worker, index, PanelSide::kInputs, [&](const Panel& panel, Range inputs) {
    PanelBackward(worker, index, panel).run(inputs);
  });
}

}  // namespace sdc
