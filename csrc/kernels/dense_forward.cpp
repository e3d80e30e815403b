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

}  // namespace sdc
