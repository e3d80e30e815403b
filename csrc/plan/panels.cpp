// Cuts each group of a dense conv into the parts that the slices cover.
#include "plan/plan.h"

namespace sdc {

// It has no runs if the slice misses the group. A projection slices its inputs, others their rows.
Panel Plan::make_panel(int index, int group, int slice) const {
  const Node& node = graph.nodes[index];
  const Stage& stage = stage_of(index);
  const bool projection = stage.is_projection(index);
  const auto sliced = [&](int value) {
    return stage.slice(slice) * (graph.nodes[value].channels / stage.width());
  };
  Panel panel{.rows = Range{group, group + 1} * (node.channels / node.groups)};
  if (!projection)
    panel.rows = panel.rows & sliced(index);
  if (panel.rows.size() <= 0)
    return panel;
  const Range inputs = Range{group, group + 1} * (node.source_channels() / node.groups);
  for_each_run(node.sources, inputs, [&](ChannelRun run, int at) {
    Range part{0, run.size};
    if (projection)
      part = part & (sliced(run.value) - run.channel);
    if (part.size() > 0)
      panel.runs.push_back(run.part(part));
    for (int i = part.begin; i < part.end; ++i)
      panel.columns.push_back(node.columns[at + i] * node.taps());
  });
  return panel;
}

void Plan::plan_panels(int index) {
  const Node& node = graph.nodes[index];
  const Stage& stage = stage_of(index);
  WeightPlan& weight = nodes[index].weight;
  for (int row = 0; row < node.channels / node.groups; ++row)
    weight.row_starts.push_back(row * weight.row_size);
  weight.panels.resize(stage.slices());
  for (int group = 0; group < node.groups; ++group) {
    Panel* previous = nullptr;
    for (int slice = 0; slice < stage.slices(); ++slice) {
      Panel panel = make_panel(index, group, slice);
      if (panel.runs.empty())
        continue;
      if (previous && stage.is_projection(index)) {
        previous->last_for_rows = false;
        panel.first_for_rows = false;
      } else if (previous) {
        previous->last_for_runs = false;
        panel.first_for_runs = false;
      }
      previous = &weight.panels[slice].emplace_back(std::move(panel));
    }
  }
}

}  // namespace sdc
