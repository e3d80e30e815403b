// What a graph must satisfy before the kernels may run it.
#pragma once

#include "plan/graph.h"

namespace sdc {

// Throws unless every index that the kernels derive from the graph is in bounds: overflow_error
// past a size limit, and invalid_argument otherwise.
void validate(const Graph& graph);

// An input and two convs.
constexpr int kMostDirectNodes = 3;

// Whether the direct kernels can compute these nodes and outputs, which need not be valid.
bool fits_direct(const Graph& graph);

}  // namespace sdc
