#include "sweep.h"

#include <bit>
#include <cstdlib>

namespace sdc {
namespace {

int floor_div(int a, int b) { return a / b - (a % b < 0); }

// A stencil along one axis: destination index d reads source anchor(d) + offset, for each tap of
// phase(d).
struct Axis {
  struct Tap {
    int weight, offset;
  };
  int kernel, stride, pad;
  bool transposed;

  int phases() const { return transposed ? stride : 1; }
  int phase(int d) const { return (d + pad) % phases(); }
  int anchor(int d) const {
    return transposed ? (d + pad) / stride - reach() + 1 : d * stride - pad;
  }
  int reach() const { return int(ceil_div(kernel, phases())); }
  Range sources(Range d) const { return {anchor(d.begin), anchor(d.end - 1) + reach()}; }
  std::vector<Tap> taps(int phase) const {
    std::vector<Tap> found;
    for (int t = phase; t < kernel; t += phases())
      found.push_back({t, transposed ? reach() - 1 - t / stride : t});
    return found;
  }
};

// On thin maps, most taps of a large kernel only ever meet padding.
void drop_idle_taps(Window& window) {
  std::vector<bool> blank(window.cells);
  for (int cell : window.blanks) blank[cell] = true;
  for (Phase& phase : window.phases) {
    size_t kept = 0;
    for (size_t tap = 0; tap < phase.tap_cells.size(); ++tap) {
      const auto is_blank = [&](int cell) { return blank[cell + phase.tap_cells[tap]]; };
      if (std::all_of(phase.cells.begin(), phase.cells.end(), is_blank)) continue;
      phase.tap_cells[kept] = phase.tap_cells[tap],
      phase.tap_weights[kept++] = phase.tap_weights[tap];
    }
    phase.tap_cells.resize(kept), phase.tap_weights.resize(kept);
  }
}

}  // namespace

Sweep::Sweep(const Stencil& stencil, Lanes lanes, int blocks, int strip_count, int pixels)
    : stencil_(stencil), lanes_(lanes) {
  const int height = stencil.to.tile_height, width = stencil.to.tile_width;
  const int rows = std::max(1, pixels / width);
  const auto add_patches = [&](Range units, int unit, int most) {
    const int count = int(ceil_div(units.size(), most));
    for (int i = 0; i < count; ++i) {
      // One-pixel planes go in full patches, which the register tiles divide.
      const Range even = units.part(i, count),
                  full = units & (Range{0, most} + units.begin + i * most);
      const Range patch = (height * width == 1 ? full : even) * unit;
      const int block = patch.begin / height;
      const Range local = patch + -block * height;
      const auto [found, fresh] = windows_.try_emplace({local.begin, local.end});
      if (fresh) found->second = make_window(local);
      strips.back().push_back({patch * width, block * stencil.from.pixels(), &found->second});
      most_cells = std::max(most_cells, found->second.cells);
      most_pixels = std::max(most_pixels, patch.size() * width);
    }
  };
  for (int strip = 0; strip < strip_count; ++strip) {
    strips.emplace_back();
    const Range mine = Range{0, blocks * height}.part(strip, strip_count);
    const Range whole{int(ceil_div(mine.begin, height)), mine.end / height};
    for (int block = mine.begin / height; block * height < mine.end; ++block) {
      if (rows >= height && block == whole.begin && whole.size() > 0) {
        add_patches(whole, height, rows / height);
        block = whole.end - 1;
      } else {
        add_patches(mine & Range{block, block + 1} * height, 1, rows);
      }
    }
  }
}

Window Sweep::make_window(Range rows) {
  const Stencil& s = stencil_;
  const Axis down{s.kernel, s.stride, s.pad_top, s.transposed};
  const Axis across{s.kernel, s.stride, s.pad_left, s.transposed};
  const int height = s.to.tile_height, width = s.to.tile_width, period = down.phases();
  const Range xs = across.sources({0, width});
  Window window;
  window.pitch = xs.size();
  window.phases.resize(period * period);
  for (int i = 0; i < period * period; ++i) {
    for (const auto& y : down.taps(i / period)) {
      for (const auto& x : across.taps(i % period)) {
        window.phases[i].tap_cells.push_back(y.offset * window.pitch + x.offset);
        window.phases[i].tap_weights.push_back(y.weight * s.kernel + x.weight);
      }
    }
  }
  int pixel = 0;
  for (int block = 0; block * height < rows.end; ++block) {
    const Range own = (rows + -block * height) & Range{0, height}, ys = down.sources(own);
    for (int y = own.begin; y < own.end; ++y) {
      const int row = window.cells + (down.anchor(y) - ys.begin) * window.pitch;
      for (int x = 0; x < width; ++x) {
        Phase& phase = window.phases[down.phase(y) * period + across.phase(x)];
        phase.cells.push_back(row + across.anchor(x) - xs.begin);
        phase.pixels.push_back(pixel++);
      }
    }
    for (int y = ys.begin; y < ys.end; ++y)
      for (int x = xs.begin; x < xs.end; ++x) add_cell(window, block, y, x);
  }
  std::erase_if(window.phases, [](const Phase& phase) { return phase.pixels.empty(); });
  drop_idle_taps(window);
  return window;
}

void Sweep::add_cell(Window& window, int block, int y, int x) {
  const int height = stencil_.from.tile_height, width = stencil_.from.tile_width;
  const int down = floor_div(y, height), right = floor_div(x, width), cell = window.cells++;
  const int position = ((block - down) * height + y) * width + x - right * width;
  if (std::abs(down) >= lanes_.tiles_y || std::abs(right) >= lanes_.tiles_x) {
    window.blanks.push_back(cell);
  } else if (down || right) {
    const auto [shift, fresh] = shifts_.try_emplace({down, right});
    if (fresh) shift->second = lane_shift(lanes_, down, right);
    window.halos.push_back({cell, position, &shift->second});
  } else if (auto* last = window.segments.empty() ? nullptr : &window.segments.back();
             last && last->cell + last->count == cell && last->position + last->count == position) {
    ++last->count;
  } else {
    window.segments.push_back({cell, position, 1});
  }
}

LaneShift lane_shift(Lanes lanes, int down, int right) {
  LaneShift shift{};
  for (int lane = 0; lane < lanes.images() * lanes.tiles(); ++lane) {
    const int y = lanes.tile_y(lane) + down, x = lanes.tile_x(lane) + right;
    if (y < 0 || y >= lanes.tiles_y || x < 0 || x >= lanes.tiles_x) continue;
    shift.from[lane] = lanes.lane(lanes.image(lane), y, x);
    shift.lanes |= 1 << lane;
  }
  return shift;
}

LiveLanes::LiveLanes(const Graph& graph, const Grid& grid, int images) {
  const Lanes& layout = graph.lanes;
  std::vector<uint16_t> rows(grid.tile_height), columns(grid.tile_width);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int y = 0; y < grid.tile_height; ++y)
      rows[y] |= (layout.tile_y(lane) * grid.tile_height + y < grid.height) << lane;
    for (int x = 0; x < grid.tile_width; ++x)
      columns[x] |= (layout.tile_x(lane) * grid.tile_width + x < grid.width) << lane;
  }
  for (int block = 0; block < graph.blocks(); ++block) {
    const int used =
        std::clamp(images - block * layout.images(), 0, layout.images()) * layout.tiles();
    for (uint16_t row : rows)
      for (uint16_t column : columns) lanes.push_back(row & column & ((1 << used) - 1));
  }
  for (uint16_t bits : lanes) before.push_back(before.back() + std::popcount(bits));
  all = before.back() == int64_t(lanes.size()) * kLanes;
}

std::vector<int> retiling(Lanes lanes, const Grid& from, const Grid& to) {
  std::vector<int> table(size_t(to.pixels()) * kLanes, -1);
  const auto index = [&](const Grid& grid, int image, int y, int x) {
    const int pixel = y % grid.tile_height * grid.tile_width + x % grid.tile_width;
    return pixel * kLanes + lanes.lane(image, y / grid.tile_height, x / grid.tile_width);
  };
  for (int image = 0; image < lanes.images(); ++image)
    for (int y = 0; y < to.height; ++y)
      for (int x = 0; x < to.width; ++x) table[index(to, image, y, x)] = index(from, image, y, x);
  return table;
}

}  // namespace sdc
