// How the kernels of a dense conv go over its panels, patches and taps.
#pragma once

#include "kernels/gemm.h"
#include "kernels/pack.h"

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
inline int list_taps(const Worker& worker, const Phase& phase, Rows packed, int count,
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

// Gives a gemm each tap of a packed copy of some of a panel's inputs.
inline void point_at_taps(const Worker& worker, const Panel& panel, Range inputs,
                          const Patch& patch, Rows packed, Gemm& gemm) {
  fill_padding(*patch.packing, packed, inputs.size());
  for_each_run(panel.runs, inputs, [&](ChannelRun run, int at) {
    pack_values(worker, run, patch, packed.from(at - inputs.begin));
  });
  gemm.phase = &patch.packing->phases[0];
  gemm.depth = list_taps(worker, *gemm.phase, packed, inputs.size(), &panel.columns[inputs.begin]);
  gemm.weight_columns = worker.offsets;
}

}  // namespace sdc
