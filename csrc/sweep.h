// Index tables that take a kernel across a plane. Kernel size, stride, padding, transposition and
// the halos between tiles are all settled here, so that the kernels only follow offsets.
#pragma once

#include <map>

#include "graph.h"

namespace sdc {

// A kernel sliding from one grid to another.
struct Stencil {
  Grid from, to;
  int kernel = 1, stride = 1, pad_top = 0, pad_left = 0;
  bool transposed = false;
  Stencil reversed() const { return {to, from, kernel, stride, pad_top, pad_left, !transposed}; }
  auto operator<=>(const Stencil&) const = default;
};

// Moves each tile's lane to a neighbouring tile's.
struct LaneShift {
  Ints from;
  uint16_t lanes;
};

// Fetches from the tile that is so many down and to the right. Lanes with no such tile are left
// out.
LaneShift lane_shift(Lanes lanes, int down, int right);

struct Neighbours {
  LaneShift same, up, down, left, right;
};

// The pixels of a patch that use the same taps. Only transposed strides have more than one phase.
struct Phase {
  std::vector<int> cells;        // Where each pixel's taps start in the window.
  std::vector<int> pixels;       // Where each pixel is in the patch.
  std::vector<int> tap_cells;    // Each tap's offset in the window.
  std::vector<int> tap_weights;  // Each tap's index in the kernel.
};

// The padded copy of everything that a patch reads from one plane.
struct Window {
  struct Segment {
    int cell, position, count;
  };
  struct Halo {
    int cell, position;
    const LaneShift* shift;
  };
  int cells = 0;
  int pitch = 0;  // Cells in a row.
  std::vector<Segment> segments;
  std::vector<Halo> halos;
  std::vector<int> blanks;
  std::vector<Phase> phases;
};

// A few rows of the destination, or a few whole blocks.
struct Patch {
  Range positions;
  int origin;  // The source position that the window's positions count from.
  const Window* window;
};

class Sweep {
 public:
  // Cuts the destination into `strips` for threads, and those into patches of about `pixels`.
  Sweep(const Stencil& stencil, Lanes lanes, int blocks, int strips, int pixels);
  Sweep(const Sweep&) = delete;

  const Stencil& stencil() const { return stencil_; }

  std::vector<std::vector<Patch>> strips;
  int most_cells = 0, most_pixels = 0;

 private:
  Window make_window(Range rows);
  void add_cell(Window& window, int block, int y, int x);

  Stencil stencil_;
  Lanes lanes_;
  std::map<std::pair<int, int>, Window> windows_;
  std::map<std::pair<int, int>, LaneShift> shifts_;
};

// Which lanes of a grid hold real pixels, in a pass of so many images.
struct LiveLanes {
  bool all = true;
  std::vector<uint16_t> lanes;  // For each position, a bit for each lane that holds a real pixel.
  std::vector<int> before{0};   // How many real pixels come before each position.

  LiveLanes(const Graph& graph, const Grid& grid, int images);
  const uint16_t* unless_all() const { return all ? nullptr : lanes.data(); }
  int count(Range positions) const { return before[positions.end] - before[positions.begin]; }
};

// For each float of a block on grid `to`, the float on grid `from` with the same pixel, or -1.
std::vector<int> retiling(Lanes lanes, const Grid& from, const Grid& to);

}  // namespace sdc
