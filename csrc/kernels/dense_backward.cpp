// The gradients of dense convs, as two gemms over one copy of the outputs' gradients.
#include "kernels/kernels.h"
#include "kernels/panels.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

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
