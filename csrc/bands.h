// The usual depthwise conv, 3x3 with padding 1. A band of rows slides across the map in registers,
// so cache misses overlap with arithmetic and nothing is staged.
//
// A Channel says where vectors come from and go to. It is given each position in two parts, the
// start of a row and a column, which lets a few address registers serve all rows.
#pragma once

#include "sweep.h"

namespace sdc::bands {

SDC_INLINE Vec shifted(const LaneShift& shift, Vec x) {
  return keep(shift.lanes, permute(x, shift.from));
}

// Consecutive rows of a plane. The first and the last may lie in a neighbouring tile, or nowhere.
template <int Count, bool ReachesUp>
struct Band {
  int64_t starts[Count];
  const LaneShift *top, *bottom;

  SDC_INLINE Band(const Neighbours& neighbours, const Grid& grid, int block, int first) {
    const int height = grid.tile_height, last = first + Count - 1;
    const auto start = [&](int y) { return (int64_t{block} * height + y) * grid.tile_width; };
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA { starts[i] = start(first + i); });
    top = bottom = &neighbours.same;
    if (first < 0) top = &neighbours.up, starts[0] = start(top->lanes ? height - 1 : 0);
    if (last >= height)
      bottom = &neighbours.down, starts[Count - 1] = start(bottom->lanes ? 0 : height - 1);
  }

  template <class Read>
  SDC_INLINE Vec at(int row, int64_t x, Read read) const {
    const Vec value = read(starts[row], x);
    if (row == 0 && ReachesUp) return shifted(*top, value);
    return row == Count - 1 ? shifted(*bottom, value) : value;
  }
};

// The grids of a conv's source and result. Rows are the coarse grid's, counted through all blocks.
struct Geometry {
  const Neighbours& neighbours;
  Grid fine, coarse;

  // Calls body(block, first row, row count as a constant) in bands of up to Most rows.
  template <int Most, class Body>
  SDC_INLINE void for_each_band(Range piece, Body body) const {
    const int height = coarse.tile_height;
    int block = piece.begin < height ? 0 : piece.begin / height, y = piece.begin - block * height;
    for (int left = piece.size(); left > 0; left -= height - y, ++block, y = 0) {
      const int end = std::min(height, y + left);
      int row = y;
      for (; row + Most <= end; row += Most) body(block, row, std::integral_constant<int, Most>{});
      if constexpr (Most > 2)
        if (row + 2 <= end)
          body(block, std::exchange(row, row + 2), std::integral_constant<int, 2>{});
      if constexpr (Most > 1)
        if (row < end) body(block, row, std::integral_constant<int, 1>{});
    }
  }
};

template <int Stride, class Channel>
SDC_INLINE void filter(const Geometry& geometry, Range rows, Channel& channel) {
  constexpr int kBandRows = (kRegisters == 32 ? 4 : 2) / Stride;
  Vec taps[9];
  unroll<9>([&](auto t) SDC_INLINE_LAMBDA { taps[t] = channel.tap(t); });
  const Neighbours& sides = geometry.neighbours;
  const int64_t width = geometry.fine.tile_width, out_width = geometry.coarse.tile_width;
  const auto read = [&](int64_t start, int64_t x)
                        SDC_INLINE_LAMBDA { return channel.read(start, x); };
  geometry.for_each_band<kBandRows>(rows, [&](int block, int y, auto count) SDC_INLINE_LAMBDA {
    constexpr int R = count, N = (R - 1) * Stride + 3;
    const Band<N, true> band(sides, geometry.fine, block, y * Stride - 1);
    const int row = block * geometry.coarse.tile_height + y;
    auto prefetch = channel.template prefetcher<R, Stride>(row, band.starts[1]);
    // partial[k] holds the outputs for which the current column is the kernel's column k.
    Vec partial[3][R] = {};
    const auto add_column = [&](int64_t x, const LaneShift* side,
                                auto... columns) SDC_INLINE_LAMBDA {
      unroll<N>([&](auto i) SDC_INLINE_LAMBDA {
        Vec value = band.at(i, x, read);
        if (side) value = shifted(*side, value);
        unroll<R>([&](auto r) SDC_INLINE_LAMBDA {
          constexpr int ky = i - r * Stride;
          if constexpr (ky >= 0 && ky < 3)
            ((partial[columns][r] += taps[ky * 3 + columns] * value), ...);
        });
      });
    };
    const auto advance = [&]() SDC_INLINE_LAMBDA {
      unroll<R>([&](auto r) SDC_INLINE_LAMBDA {
        partial[2][r] = partial[1][r], partial[1][r] = partial[0][r], partial[0][r] = Vec{};
      });
    };
    const auto emit = [&](int64_t x) SDC_INLINE_LAMBDA {
      channel.write(row * out_width, out_width, x, partial[2]), prefetch(x);
    };
    if (sides.left.lanes) add_column(width - 1, &sides.left, 0);
    advance();
    if constexpr (Stride == 1) {
      add_column(0, nullptr, 0, 1), advance();
      for (int64_t x = 1; x < width; ++x) add_column(x, nullptr, 0, 1, 2), emit(x - 1), advance();
      if (sides.right.lanes) add_column(0, &sides.right, 2);
      emit(width - 1);
    } else {
      for (int64_t x = 0; x < out_width; ++x) {
        add_column(2 * x, nullptr, 1), advance();
        if (2 * x + 1 < width) add_column(2 * x + 1, nullptr, 0, 2);
        emit(x), advance();
      }
    }
  });
}

// One sweep gives the source's gradient, and adds to the nine sums of the weights' gradient.
template <int Stride, class Channel>
SDC_INLINE void unfilter(const Geometry& geometry, Range rows, Channel& channel, Vec* sums) {
  // At stride 2 no tap reaches up or to the left.
  constexpr int kBefore = Stride == 1, kBandRows = Stride == 1 && kRegisters == 32 ? 2 : 1;
  const Neighbours& sides = geometry.neighbours;
  const Grid &coarse = geometry.coarse, &fine = Stride == 1 ? coarse : geometry.fine;
  const int64_t width = fine.tile_width, out_width = coarse.tile_width;
  const auto read = [&](int64_t start, int64_t x)
                        SDC_INLINE_LAMBDA { return channel.read_gradient(start, x); };
  geometry.for_each_band<kBandRows>(rows, [&](int block, int y, auto count) SDC_INLINE_LAMBDA {
    constexpr int R = count, kRows = R + 1 + kBefore;
    const Band<kRows, kBefore> band(sides, coarse, block, y - kBefore);
    const int64_t first = (int64_t{block} * fine.tile_height + y * Stride) * width;
    const bool has_odd_row = y * Stride + 1 < fine.tile_height;
    auto prefetch = channel.template prefetcher<R, Stride>(block * coarse.tile_height + y, first);
    Vec window[3][kRows] = {};
    const auto slide = [&](int64_t x, const LaneShift* side) SDC_INLINE_LAMBDA {
      unroll<kRows>([&](auto i) SDC_INLINE_LAMBDA {
        window[0][i] = window[1][i], window[1][i] = window[2][i];
        window[2][i] = !side || side->lanes ? band.at(i, x, read) : Vec{};
        if (side && side->lanes) window[2][i] = shifted(*side, window[2][i]);
      });
    };
    // Takes the source's pixel (top, left) under the window's middle, and R - 1 below it.
    const auto visit_pixels = [&](int64_t x, auto top, auto left) SDC_INLINE_LAMBDA {
      Vec values[R], grads[R];
      unroll<R>([&](auto r) SDC_INLINE_LAMBDA {
        values[r] = channel.read(first + (top + r) * width, x * Stride + left), grads[r] = -Vec{};
      });
      // The kernel's last column meets the oldest gradients, so sums can start with it.
      unroll<9>([&](auto i) SDC_INLINE_LAMBDA {
        constexpr int ky = i % 3, kx = 2 - i / 3, dy = top + 1 - ky, dx = left + 1 - kx;
        if constexpr (dy % Stride == 0 && dx % Stride == 0) {
          const Vec tap = channel.tap(ky * 3 + kx);
          unroll<R>([&](auto r) SDC_INLINE_LAMBDA {
            const Vec given = window[dx / Stride + 1][dy / Stride + kBefore + r];
            grads[r] += tap * given, sums[ky * 3 + kx] += values[r] * given;
          });
        }
      });
      channel.pass_back(first + top * width, width, x * Stride + left, values, grads);
    };
    const auto visit = [&](int64_t x) SDC_INLINE_LAMBDA {
      unroll<Stride>([&](auto top) SDC_INLINE_LAMBDA {
        unroll<Stride>([&](auto left) SDC_INLINE_LAMBDA {
          if ((!top || has_odd_row) && (!left || 2 * x + 1 < width)) visit_pixels(x, top, left);
        });
      });
      prefetch(x);
    };
    if (kBefore) slide(out_width - 1, &sides.left);
    slide(0, nullptr);
    for (int64_t x = 1; x < out_width; ++x) slide(x, nullptr), visit(x - 1);
    slide(0, &sides.right), visit(out_width - 1);
  });
}

}  // namespace sdc::bands
