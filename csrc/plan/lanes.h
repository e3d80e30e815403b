// Tables of what the lanes hold: which are neighbours, and which are real.
#pragma once

#include "plan/graph.h"

namespace sdc {

// Moves each tile's lane to a neighbouring tile's.
struct LaneShift {
  Ints from;
  uint16_t lanes;  // A bit for each lane that has such a neighbour.
};

// Fetches from the tile that is so many down and to the right.
LaneShift lane_shift(Tiles tiles, int down, int right);

struct Neighbours {
  LaneShift same;
  LaneShift up;
  LaneShift down;
  LaneShift left;
  LaneShift right;
};

Neighbours neighbours_of(Tiles tiles);

// Relates the lanes of each image to its first.
struct ImageLanes {
  Ints first;                    // For each lane, the first of its image.
  uint16_t firsts;               // A bit for each of those.
  std::vector<LaneShift> folds;  // Adding what each fetches, in turn, sums an image into its first.
};

ImageLanes image_lanes_of(Tiles tiles);

// Which lanes of a grid hold real pixels, in a pass of so many images.
struct LiveLanes {
  bool all = true;
  std::vector<uint16_t> lanes;  // For each position, a bit for each lane that holds a real pixel.
  std::vector<int> before{0};   // How many real pixels come before each position.

  LiveLanes(const Graph& graph, const Grid& grid, int images);
  int count(Range positions) const { return before[positions.end] - before[positions.begin]; }
};

// Replaces the spare lanes of the vector at a position, unless there are none to replace.
template <bool Masked>
SDC_INLINE Vec masked(const uint16_t* live, int64_t position, Vec x, Vec fill = Vec{}) {
  if constexpr (Masked)
    return keep(live[position], x, fill);
  return x;
}

}  // namespace sdc
