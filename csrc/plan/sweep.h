// Index tables that take a kernel across a plane. Kernel size, stride, padding, transposition and
// the halos between tiles are all settled here, so that the kernels only follow offsets.
#pragma once

#include <map>

#include "plan/lanes.h"

namespace sdc {

// A kernel sliding from one grid to another.
struct Stencil {
  Grid from = kOnePixel;
  Grid to = kOnePixel;
  Slide down = kOwnPixel;
  Slide across = kOwnPixel;
  bool transposed = false;
  bool keeps_idle_taps = false;  // Those that only ever meet padding.

  Stencil reversed() const {
    Stencil other = *this;
    std::swap(other.from, other.to);
    other.transposed = !transposed;
    return other;
  }
  auto operator<=>(const Stencil&) const = default;
};

// The lengths of the runs of adjacent taps that there are kernels for.
constexpr int kSegments[] = {1, 2, 3, 5, 7};

// Some of a phase's taps, which come in runs of one length.
struct TapGroup {
  int segment = 0;  // An index of kSegments.
  Range taps;
};

// The pixels of a patch that use the same taps. Only transposed strides have more than one phase.
struct Phase {
  std::vector<int> cells;        // The cell at which each pixel's taps start.
  std::vector<int> pixels;       // Where each pixel is in the patch.
  std::vector<int> tap_cells;    // Each tap's offset from that cell, group after group.
  std::vector<int> tap_weights;  // Each tap's index in the kernel.
  int width = 0;                 // Pixels in each row.
  std::vector<TapGroup> groups;  // At least one, if only to write zeros.
  bool in_order = false;         // Tap t has weight t.
};

// How to make a padded copy of all that a patch reads from one plane. Its vectors are called cells.
struct Packing {
  // Consecutive cells, from consecutive positions.
  struct Copy {
    int cell;
    int position;
    int count;
  };
  // A cell from a neighbouring tile.
  struct Halo {
    int cell;
    int position;
    const LaneShift* shift;
  };
  int cells = 0;
  int pitch = 0;  // Cells in a row.
  Range rows;     // Of the source, in each block, unless there are gaps between them.
  std::vector<Copy> copies;
  std::vector<Halo> far_halos;
  std::vector<Halo> near_halos;  // A copy holds their vectors, so their positions are cells.
  std::vector<int> padding;      // The cells that no plane has data for.
  std::vector<Phase> phases;
};

// The positions that a kernel takes at a time: a few rows of the destination, or a few blocks.
struct Patch {
  Range positions;
  int origin = 0;  // The source position that the packing's positions count from.
  const Packing* packing = nullptr;
  int overlap = 0;  // How many of its first cells are the last ones of the patch before.
};

class Sweep {
 public:
  // Cuts the destination into shares for threads, and those into patches of about `pixels`.
  Sweep(const Stencil& stencil, Tiles tiles, int blocks, int shares, int pixels);
  Sweep(const Sweep&) = delete;

  const Stencil stencil;
  std::vector<std::vector<Patch>> patches;  // By share.
  int most_cells = 0;
  int most_pixels = 0;

 private:
  void add_share(Range rows, int most_rows);
  void add_patches(Range units, int rows_per_unit, int most_units);
  void add_patch(Range rows);
  Packing make_packing(Range rows);
  void add_cell(Packing& packing, int block, int y, int x);

  Tiles tiles_;
  std::map<std::pair<int, int>, Packing> packings_;  // By first and last row.
  std::map<std::pair<int, int>, LaneShift> shifts_;  // By tiles down and to the right.
};

}  // namespace sdc
