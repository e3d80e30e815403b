#include "plan/resampling.h"

#include <map>

namespace sdc {
namespace {

// Blends of different tiles share a term wherever they join the same two indices of their tiles.
AxisTerms axis_terms(Tiles tiles, bool is_down, Blends blends, bool backward, const Grid& from,
                     const Grid& to) {
  const int source_size = is_down ? from.tile_height : from.tile_width;
  const int result_size = is_down ? to.tile_height : to.tile_width;
  AxisTerms axis;
  axis.by_result.resize(result_size);
  axis.crosses_tiles = (is_down ? tiles.down : tiles.across) > 1;
  axis.is_identity = blends.empty() && source_size == result_size;
  if (blends.empty()) {
    for (int index = 0; index < (is_down ? to.height : to.width); ++index)
      blends.push_back({.result = index, .source = index, .weight = 1});
  }
  std::map<std::pair<int, int>, std::vector<size_t>> places;  // Of terms, by result and source.
  for (Blend blend : blends) {
    if (backward)
      std::swap(blend.source, blend.result);
    const int tile = blend.result / result_size;
    const int source = blend.source % source_size;
    const int step = blend.source / source_size - tile;
    const LaneShift shift = lane_shift(tiles, is_down ? step : 0, is_down ? 0 : step);
    uint16_t lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      lanes |= ((is_down ? tiles.y(lane) : tiles.x(lane)) == tile) << lane;
    lanes &= shift.lanes;
    std::vector<AxisTerms::Term>& terms = axis.by_result[blend.result % result_size];
    std::vector<size_t>& alike = places[{blend.result % result_size, source}];
    const auto is_free = [&](size_t place) { return !(terms[place].shift.lanes & lanes); };
    if (std::ranges::none_of(alike, is_free)) {
      alike.push_back(terms.size());
      terms.push_back(AxisTerms::Term{.weights = Vec{}, .shift = {}, .source = source});
    }
    AxisTerms::Term* const term = &terms[*std::ranges::find_if(alike, is_free)];
    term->weights = keep(lanes, splat(blend.weight), term->weights);
    term->shift.from = Ints(keep(lanes, Vec(shift.from), Vec(term->shift.from)));
    term->shift.lanes |= lanes;
  }
  return axis;
}

}  // namespace

Resampling resampling_of(const Graph& graph, const Node& node, bool backward) {
  const Grid& from = backward ? node.grid : graph.source_grid(node);
  const Grid& to = backward ? graph.source_grid(node) : node.grid;
  return {.from = from,
          .rows = axis_terms(graph.tiles, /*is_down=*/true, node.row_blends, backward, from, to),
          .columns =
              axis_terms(graph.tiles, /*is_down=*/false, node.column_blends, backward, from, to)};
}

}  // namespace sdc
