// Tables for a linear map that treats rows and columns apart: interpolation, an average whose
// divisor varies, or the change from one tile size to another.
#pragma once

#include "plan/lanes.h"

namespace sdc {

// Along one axis of a tile. Each index of the result is a sum of terms.
struct AxisTerms {
  struct Term {
    Vec weights;
    LaneShift shift;
    int source;
  };
  std::vector<std::vector<Term>> by_result;
  bool crosses_tiles = false;
  bool is_identity = false;
};

struct Resampling {
  Grid from{};
  AxisTerms rows;
  AxisTerms columns;
};

// Backward takes the transpose, from the node's grid to its source's.
Resampling resampling_of(const Graph& graph, const Node& node, bool backward);

}  // namespace sdc
