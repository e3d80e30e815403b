// How a team's threads divide the panels of a dense conv.
#pragma once

#include "runtime/worker.h"

namespace sdc {

enum class PanelSide { kRows, kInputs };

// Calls body(panel, part) over this worker's share of the panels' rows or inputs.
template <class Body>
void for_each_own_panel(const Worker& worker, int index, PanelSide side, Body body) {
  const std::vector<Panel>& panels = worker.plan.nodes[index].weight.panels[worker.slice_index];
  const auto size = [&](const Panel& panel) {
    return (side == PanelSide::kRows ? panel.rows : panel.inputs()).size();
  };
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

}  // namespace sdc
