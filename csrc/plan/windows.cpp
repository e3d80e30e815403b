#include "plan/windows.h"

namespace sdc {
namespace {

Range hull(Range a, Range b) {
  return a.size() > 0 ? Range{std::min(a.begin, b.begin), std::max(a.end, b.end)} : b;
}

// The source positions that a share of a forward sweep packs.
Range packed_by(const std::vector<Patch>& patches) {
  Range found;
  for (const Patch& patch : patches) {
    for (const Packing::Copy& copy : patch.packing->copies)
      found = hull(found, Range{0, copy.count} + copy.position + patch.origin);
    for (const Packing::Halo& halo : patch.packing->far_halos)
      found = hull(found, Range{0, 1} + halo.position + patch.origin);
  }
  return found;
}

// The source positions under some rows of a 3x3 conv's results, which count through all blocks.
Range under_bands(const Graph& graph, const Node& reader, Range rows, bool with_halo) {
  const Grid& source = graph.source_grid(reader);
  const int height = reader.grid.tile_height;
  const Range all{0, source.tile_height};
  Range found;
  for (int block = rows.begin / height; block * height < rows.end; ++block) {
    Range own = ((rows - block * height) & Range{0, height}) * reader.down.stride;
    if (with_halo)
      own = {own.begin - 1, own.end + 2 - reader.down.stride};
    // A halo from the tile above or below is at the far end of the same block.
    const bool wraps = graph.tiles.down > 1 && with_halo && (own.begin < 0 || own.end > all.end);
    found = hull(found, ((wraps ? all : own & all) + block * all.end) * source.tile_width);
  }
  return found;
}

}  // namespace

void plan_windows(Plan& plan, int index) {
  const Graph& graph = plan.graph;
  const Node& node = graph.nodes[index];
  const Node& reader = graph.nodes[index + 1];
  const NodePlan& reading = plan.nodes[index + 1];
  NodePlan& own = plan.nodes[index];
  const bool in_bands = reading.kernel == KernelKind::kDepthwise3x3;
  const Range rows{0, reading.threads.units};
  for (int i = 0; i < node.forward_windows; ++i) {
    own.forward_windows.push_back(
        in_bands ? under_bands(graph, reader, rows.part(i, node.forward_windows), true)
                 : packed_by(reading.forward_sweep->patches[i]));
  }
  const Range source_rows{0, graph.blocks() * node.grid.tile_height};
  for (int i = 0; i < node.backward_windows; ++i) {
    own.backward_windows.push_back(
        in_bands ? under_bands(graph, reader, rows.part(i, node.backward_windows), false)
                 : source_rows.part(i, node.backward_windows) * node.grid.tile_width);
  }
  int longest = 0;
  for (const std::vector<Range>* windows : {&own.forward_windows, &own.backward_windows}) {
    for (Range window : *windows)
      longest = std::max(longest, window.size());
  }
  own.pitch = pitch_for(longest);
  if (!node.takes_statistics())
    return;
  const int depth = node.source_channels() / node.groups;
  const int64_t size = covariance_size(depth);
  plan.covariance_doubles = std::max(plan.covariance_doubles, node.groups * size);
  const int64_t squares = ceil_div(2 * size * sizeof(double), sizeof(Vec));
  plan.scratch_vectors =
      std::max(plan.scratch_vectors, 2 * depth * (kCovariancePixels | 1) + squares);
  plan.table_entries = std::max<int64_t>(plan.table_entries, depth + 1);
}

}  // namespace sdc
