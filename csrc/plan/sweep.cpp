#include "plan/sweep.h"

#include <cstdlib>

namespace sdc {
namespace {

int floor_div(int a, int b) { return a / b - (a % b < 0); }

// A stencil along one axis: destination index d reads source anchor(d) + offset, for each tap of
// phase(d).
class StencilAxis {
 public:
  struct Tap {
    int weight;
    int offset;
  };

  StencilAxis(const Stencil& stencil, int pad)
      : kernel_(stencil.kernel),
        stride_(stencil.stride),
        pad_(pad),
        transposed_(stencil.transposed) {}

  int phases() const { return transposed_ ? stride_ : 1; }
  int phase(int d) const { return (d + pad_) % phases(); }
  int anchor(int d) const {
    return transposed_ ? (d + pad_) / stride_ - reach() + 1 : d * stride_ - pad_;
  }
  Range sources(Range d) const { return {anchor(d.begin), anchor(d.end - 1) + reach()}; }
  std::vector<Tap> taps(int phase) const {
    std::vector<Tap> found;
    for (int t = phase; t < kernel_; t += phases())
      found.push_back({.weight = t, .offset = transposed_ ? reach() - 1 - t / stride_ : t});
    std::ranges::sort(found, {}, &Tap::offset);
    return found;
  }

 private:
  int reach() const { return int(ceil_div(kernel_, phases())); }

  int kernel_;
  int stride_;
  int pad_;
  bool transposed_;
};

// Each phase with its taps, but as yet no pixels.
std::vector<Phase> list_phases(const StencilAxis& down, const StencilAxis& across, int kernel,
                               int pitch) {
  const int period = down.phases();
  std::vector<Phase> phases(period * period);
  for (int i = 0; i < period * period; ++i) {
    for (const StencilAxis::Tap& y : down.taps(i / period)) {
      for (const StencilAxis::Tap& x : across.taps(i % period)) {
        phases[i].tap_cells.push_back(y.offset * pitch + x.offset);
        phases[i].tap_weights.push_back(y.weight * kernel + x.weight);
      }
    }
  }
  return phases;
}

// On thin maps, most taps of a large kernel only ever meet padding.
void drop_idle_taps(Packing& packing) {
  std::vector<bool> is_padding(packing.cells);
  for (int cell : packing.padding)
    is_padding[cell] = true;
  for (Phase& phase : packing.phases) {
    size_t kept = 0;
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap) {
      const auto meets_padding = [&](int cell) { return is_padding[cell + phase.tap_cells[tap]]; };
      if (std::all_of(phase.cells.begin(), phase.cells.end(), meets_padding))
        continue;
      phase.tap_cells[kept] = phase.tap_cells[tap];
      phase.tap_weights[kept] = phase.tap_weights[tap];
      ++kept;
    }
    phase.tap_cells.resize(kept);
    phase.tap_weights.resize(kept);
  }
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

bool comes_in_runs(const std::vector<int>& cells, int length) {
  for (size_t tap = 0; tap < cells.size(); ++tap) {
    if (tap % length && cells[tap] != cells[tap - 1] + 1)
      return false;
  }
  return cells.size() % length == 0;
}

void describe_phase(Phase& phase, int row_length) {
  const int first_row = phase.pixels[0] / row_length;
  const auto in_first_row = [&](int pixel) { return pixel / row_length == first_row; };
  phase.width = int(std::ranges::count_if(phase.pixels, in_first_row));
  for (int segment = 0; segment < std::ssize(kSegments); ++segment) {
    if (comes_in_runs(phase.tap_cells, kSegments[segment]))
      phase.segment = segment;
  }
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
    const StencilAxis down(stencil, stencil.pad_top);
    shared_rows = down.sources({0, local.begin}).end - down.sources(local).begin;
  }
  patches.back().push_back({.positions = positions,
                            .origin = block * stencil.from.pixels(),
                            .packing = &packing,
                            .overlap = std::max(shared_rows, 0) * packing.pitch});
  most_cells = std::max(most_cells, packing.cells);
  most_pixels = std::max(most_pixels, positions.size());
}

Packing Sweep::make_packing(Range rows) {
  const StencilAxis down(stencil, stencil.pad_top);
  const StencilAxis across(stencil, stencil.pad_left);
  const int height = stencil.to.tile_height;
  const int width = stencil.to.tile_width;
  const Range xs = across.sources({0, width});
  Packing packing;
  packing.pitch = xs.size();
  packing.phases = list_phases(down, across, stencil.kernel, packing.pitch);
  int pixel = 0;
  for (int block = 0; block * height < rows.end; ++block) {
    const Range own = (rows - block * height) & Range{0, height};
    const Range ys = down.sources(own);
    for (int y = own.begin; y < own.end; ++y) {
      const int row = packing.cells + (down.anchor(y) - ys.begin) * packing.pitch;
      for (int x = 0; x < width; ++x) {
        Phase& phase = packing.phases[down.phase(y) * down.phases() + across.phase(x)];
        phase.cells.push_back(row + across.anchor(x) - xs.begin);
        phase.pixels.push_back(pixel++);
      }
    }
    for (int y = ys.begin; y < ys.end; ++y) {
      for (int x = xs.begin; x < xs.end; ++x)
        add_cell(packing, block, y, x);
    }
  }
  std::erase_if(packing.phases, [](const Phase& phase) { return phase.pixels.empty(); });
  drop_idle_taps(packing);
  find_near_halos(packing);
  for (Phase& phase : packing.phases)
    describe_phase(phase, width);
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
