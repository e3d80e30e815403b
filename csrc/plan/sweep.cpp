#include "plan/sweep.h"

#include <cstdlib>
#include <set>

namespace sdc {
namespace {

int floor_div(int a, int b) { return a / b - (a % b < 0); }

// A stencil along one axis, for some destination indices. Index d reads source anchor(d) + offset,
// for each tap of phase(d).
class StencilAxis {
 public:
  struct Tap {
    int weight;
    int offset;
  };

  // Sources outside `data` are padding. On thin maps, most taps of a large kernel meet only that.
  StencilAxis(const Stencil& stencil, const Slide& slide, Range destinations, Range data)
      : slide_(slide), transposed_(stencil.transposed), taps_(phases()) {
    std::set<int> offsets;
    for (int weight = 0; weight < slide.kernel; ++weight) {
      const int reach = weight * slide.dilation;
      const int offset = transposed_ ? -(reach / slide.stride) : reach;
      bool is_used = stencil.keeps_idle_taps;
      for (int d = destinations.begin; d < destinations.end && !is_used; ++d) {
        const int source = anchor(d) + offset;
        is_used = phase(d) == reach % phases() && source >= data.begin && source < data.end;
      }
      if (!is_used)
        continue;
      taps_[reach % phases()].push_back({.weight = weight, .offset = offset});
      offsets.insert(offset);
    }
    for (std::vector<Tap>& taps : taps_)
      std::ranges::sort(taps, {}, &Tap::offset);
    if (offsets.empty())
      offsets.insert(0);
    // What lies between the taps of a wide dilation is left out.
    const Range anchors{anchor(destinations.begin), anchor(destinations.end - 1) + 1};
    for (int offset : offsets) {
      const Range read = anchors + offset;
      for (int source = sources_.empty() ? read.begin : std::max(read.begin, sources_.back() + 1);
           source < read.end; ++source)
        sources_.push_back(source);
      steps_[offset] = int(sources_.size()) - read.size();
    }
    first_anchor_ = anchors.begin;
  }

  int phases() const { return transposed_ ? slide_.stride : 1; }
  int phase(int d) const { return (d + slide_.before) % phases(); }
  const std::vector<int>& sources() const { return sources_; }
  const std::vector<Tap>& taps(int phase) const { return taps_[phase]; }
  // A tap of index d reads this many after the first of the sources: start(d) + step(tap).
  int start(int d) const { return anchor(d) - first_anchor_; }
  int step(const Tap& tap) const { return steps_.at(tap.offset); }

 private:
  int anchor(int d) const {
    return transposed_ ? (d + slide_.before) / slide_.stride : d * slide_.stride - slide_.before;
  }

  Slide slide_;
  bool transposed_;
  std::vector<std::vector<Tap>> taps_;  // By phase.
  std::vector<int> sources_;
  std::map<int, int> steps_;  // By offset.
  int first_anchor_;
};

// The indices along a tile's axis at which some lane finds a pixel, its own or a neighbour's.
Range within_reach(int tile_size, int tiles) { return Range{1 - tiles, tiles} * tile_size; }

// Each phase with its taps, but as yet no pixels.
std::vector<Phase> list_phases(const StencilAxis& down, const StencilAxis& across, int kernel_width,
                               int pitch) {
  std::vector<Phase> phases(down.phases() * across.phases());
  for (int i = 0; i < std::ssize(phases); ++i) {
    for (const StencilAxis::Tap& y : down.taps(i / across.phases())) {
      for (const StencilAxis::Tap& x : across.taps(i % across.phases())) {
        phases[i].tap_cells.push_back(down.step(y) * pitch + across.step(x));
        phases[i].tap_weights.push_back(y.weight * kernel_width + x.weight);
      }
    }
  }
  return phases;
}

void find_near_halos(Packing& packing) {
  std::erase_if(packing.far_halos, [&](Packing::Halo halo) {
    const auto after =
        std::ranges::upper_bound(packing.copies, halo.position, {}, &Packing::Copy::position);
    if (after == packing.copies.begin() || halo.position >= after[-1].position + after[-1].count)
      return false;
    halo.position += after[-1].cell - after[-1].position;
    packing.near_halos.push_back(halo);
    return true;
  });
}

// The segment to take first from so many adjacent taps. Short ones load more for each product.
int first_segment(int adjacent) {
  constexpr int kLengths[] = {0, 1, 2, 3, 2, 5, 3, 7, 5, 3, 5, 5, 7, 5};
  const int length = adjacent < std::ssize(kLengths) ? kLengths[adjacent] : 7;
  return int(std::ranges::find(kSegments, length) - kSegments);
}

// Puts the taps in order of their segments' lengths. A row's taps are adjacent unless it is
// dilated.
void group_taps(Phase& phase, int pitch) {
  const std::vector<int> cells = std::exchange(phase.tap_cells, {});
  const std::vector<int> weights = std::exchange(phase.tap_weights, {});
  std::vector<int> segments;
  while (segments.size() < cells.size()) {
    size_t end = segments.size() + 1;
    while (end < cells.size() && cells[end] == cells[end - 1] + 1 && cells[end] % pitch)
      ++end;
    while (segments.size() < end) {
      const int segment = first_segment(int(end - segments.size()));
      segments.insert(segments.end(), kSegments[segment], segment);
    }
  }
  for (int segment = std::size(kSegments) - 1; segment >= 0; --segment) {
    const int first = int(phase.tap_cells.size());
    for (size_t tap = 0; tap < cells.size(); ++tap) {
      if (segments[tap] != segment)
        continue;
      phase.tap_cells.push_back(cells[tap]);
      phase.tap_weights.push_back(weights[tap]);
    }
    const Range taps{first, int(phase.tap_cells.size())};
    if (taps.size() > 0 || (segment == 0 && cells.empty()))
      phase.groups.push_back({.segment = segment, .taps = taps});
  }
}

void describe_phase(Phase& phase, int row_length) {
  const int first_row = phase.pixels[0] / row_length;
  const auto in_first_row = [&](int pixel) { return pixel / row_length == first_row; };
  phase.width = int(std::ranges::count_if(phase.pixels, in_first_row));
  phase.in_order = true;
  for (size_t tap = 0; tap < phase.tap_weights.size(); ++tap)
    phase.in_order &= phase.tap_weights[tap] == int(tap);
}

// Lengthens the last copy if it can.
void add_copy(std::vector<Packing::Copy>& copies, int cell, int position) {
  if (!copies.empty()) {
    Packing::Copy& last = copies.back();
    if (last.cell + last.count == cell && last.position + last.count == position) {
      ++last.count;
      return;
    }
  }
  copies.push_back({.cell = cell, .position = position, .count = 1});
}

}  // namespace

// Rows are the destination's, counted through all blocks.
Sweep::Sweep(const Stencil& stencil, Tiles tiles, int blocks, int shares, int pixels)
    : stencil(stencil), tiles_(tiles) {
  const Range rows{0, blocks * stencil.to.tile_height};
  for (int share = 0; share < shares; ++share)
    add_share(rows.part(share, shares), std::max(1, pixels / stencil.to.tile_width));
}

void Sweep::add_share(Range rows, int most_rows) {
  patches.emplace_back();
  const int height = stencil.to.tile_height;
  const Range whole_blocks{int(ceil_div(rows.begin, height)), rows.end / height};
  for (int block = rows.begin / height; block * height < rows.end; ++block) {
    if (most_rows >= height && block == whole_blocks.begin && whole_blocks.size() > 0) {
      add_patches(whole_blocks, height, most_rows / height);
      block = whole_blocks.end - 1;
    } else {
      add_patches(rows & Range{block, block + 1} * height, 1, most_rows);
    }
  }
}

// The units are rows or blocks.
void Sweep::add_patches(Range units, int rows_per_unit, int most_units) {
  const int count = int(ceil_div(units.size(), most_units));
  for (int i = 0; i < count; ++i) {
    const Range even = units.part(i, count);
    const Range full = units & (Range{0, most_units} + units.begin + i * most_units);
    // One-pixel planes go in full patches, which a gemm's microtiles divide.
    add_patch((stencil.to.pixels() == 1 ? full : even) * rows_per_unit);
  }
}

void Sweep::add_patch(Range rows) {
  const int block = rows.begin / stencil.to.tile_height;
  const Range local = rows - block * stencil.to.tile_height;
  const auto [entry, fresh] = packings_.try_emplace({local.begin, local.end});
  Packing& packing = entry->second;
  if (fresh)
    packing = make_packing(local);
  const Range positions = rows * stencil.to.tile_width;
  int shared_rows = 0;
  if (local.begin > 0 && !patches.back().empty()) {
    const Range before = patches.back().back().packing->rows;
    if (before.begin <= packing.rows.begin && before.end <= packing.rows.end)
      shared_rows = before.end - packing.rows.begin;
  }
  patches.back().push_back({.positions = positions,
                            .origin = block * stencil.from.pixels(),
                            .packing = &packing,
                            .overlap = std::max(shared_rows, 0) * packing.pitch});
  most_cells = std::max(most_cells, packing.cells);
  most_pixels = std::max(most_pixels, positions.size());
}

Packing Sweep::make_packing(Range rows) {
  const int height = stencil.to.tile_height;
  const int width = stencil.to.tile_width;
  // Rows that go on into another block are whole blocks.
  const Range own = rows & Range{0, height};
  const StencilAxis down(stencil, stencil.down, own,
                         within_reach(stencil.from.tile_height, tiles_.down));
  const StencilAxis across(stencil, stencil.across, {0, width},
                           within_reach(stencil.from.tile_width, tiles_.across));
  const std::vector<int>& ys = down.sources();
  const std::vector<int>& xs = across.sources();
  Packing packing;
  packing.pitch = int(xs.size());
  if (const Range all{ys.front(), ys.back() + 1}; all.size() == std::ssize(ys))
    packing.rows = all;
  packing.phases = list_phases(down, across, stencil.across.kernel, packing.pitch);
  int pixel = 0;
  for (int block = 0; block * height < rows.end; ++block) {
    for (int y = own.begin; y < own.end; ++y) {
      const int row = packing.cells + down.start(y) * packing.pitch;
      for (int x = 0; x < width; ++x) {
        Phase& phase = packing.phases[down.phase(y) * across.phases() + across.phase(x)];
        phase.cells.push_back(row + across.start(x));
        phase.pixels.push_back(pixel++);
      }
    }
    for (int y : ys) {
      for (int x : xs)
        add_cell(packing, block, y, x);
    }
  }
  std::erase_if(packing.phases, [](const Phase& phase) { return phase.pixels.empty(); });
  find_near_halos(packing);
  for (Phase& phase : packing.phases) {
    group_taps(phase, packing.pitch);
    describe_phase(phase, width);
  }
  return packing;
}

void Sweep::add_cell(Packing& packing, int block, int y, int x) {
  const int height = stencil.from.tile_height;
  const int width = stencil.from.tile_width;
  const int down = floor_div(y, height);
  const int right = floor_div(x, width);
  const int cell = packing.cells++;
  const int position = ((block - down) * height + y) * width + x - right * width;
  if (std::abs(down) >= tiles_.down || std::abs(right) >= tiles_.across) {
    packing.padding.push_back(cell);
  } else if (down || right) {
    const auto [entry, fresh] = shifts_.try_emplace({down, right});
    if (fresh)
      entry->second = lane_shift(tiles_, down, right);
    packing.far_halos.push_back({.cell = cell, .position = position, .shift = &entry->second});
  } else {
    add_copy(packing.copies, cell, position);
  }
}

}  // namespace sdc
