// The usual depthwise conv, 3x3 with padding 1. A band of rows slides across the map in registers,
// so cache misses overlap with arithmetic and nothing is packed.
//
// A Channel says where vectors come from and go to. It is given each position in two parts, the
// start of a row and a column, which lets a few address registers serve all rows.
#pragma once

#include "plan/lanes.h"

namespace sdc::bands {

constexpr int kTaps = 9;

SDC_INLINE Vec shifted(const LaneShift& shift, Vec x) {
  return keep(shift.lanes, permute(x, shift.from));
}

// The grids of a conv's source and result.
struct ConvGrids {
  const Neighbours& neighbours;
  Grid fine;
  Grid coarse;
};

// Consecutive rows of a plane. The first and the last may lie in a neighbouring tile, or nowhere.
template <int Count, bool ReachesUp>
struct BandRows {
  int64_t starts[Count];
  const LaneShift* top;
  const LaneShift* bottom;

  SDC_INLINE BandRows(const Neighbours& neighbours, const Grid& grid, int block, int first)
      : top(&neighbours.same), bottom(&neighbours.same) {
    const int height = grid.tile_height;
    const auto start = [&](int y) { return (int64_t{block} * height + y) * grid.tile_width; };
    repeat<Count>([&](int i) SDC_INLINE_LAMBDA { starts[i] = start(first + i); });
    if (first < 0) {
      top = &neighbours.up;
      starts[0] = start(top->lanes ? height - 1 : 0);
    }
    if (first + Count - 1 >= height) {
      bottom = &neighbours.down;
      starts[Count - 1] = start(bottom->lanes ? 0 : height - 1);
    }
  }

  // Moves a vector that was read from one of the rows into the lanes that want it.
  SDC_INLINE Vec in_own_lanes(int row, Vec value) const {
    if (row == 0 && ReachesUp)
      return shifted(*top, value);
    return row == Count - 1 ? shifted(*bottom, value) : value;
  }
};

// Calls body(block, first row, row count as a constant) in bands of up to Most rows. `rows` are the
// coarse grid's, counted through all blocks.
template <int Most, class Body>
SDC_INLINE void for_each_band(const ConvGrids& grids, Range rows, Body body) {
  const int height = grids.coarse.tile_height;
  int block = rows.begin < height ? 0 : rows.begin / height;
  int first = rows.begin - block * height;
  int left = rows.size();
  while (left > 0) {
    const int end = std::min(height, first + left);
    int y = first;
    for (; y + Most <= end; y += Most)
      body(block, y, std::integral_constant<int, Most>{});
    if constexpr (Most > 2) {
      if (y + 2 <= end) {
        body(block, y, std::integral_constant<int, 2>{});
        y += 2;
      }
    }
    if constexpr (Most > 1) {
      if (y < end)
        body(block, y, std::integral_constant<int, 1>{});
    }
    left -= height - first;
    first = 0;
    ++block;
  }
}

// R rows of results, summed as the source's columns come by from left to right.
template <int Stride, int R, class Channel>
class ForwardBand {
 public:
  // It starts at row y of a block.
  SDC_INLINE ForwardBand(const ConvGrids& grids, int block, int y, const Vec (&taps)[kTaps],
                         Channel& channel)
      : sides_(grids.neighbours),
        taps_(taps),
        channel_(channel),
        source_(grids.neighbours, grids.fine, block, y * Stride - 1),
        row_(block * grids.coarse.tile_height + y) {}

  SDC_INLINE void run(int64_t width, int64_t out_width) {
    const auto prefetch = channel_.template prefetcher<R, Stride>(row_, source_.starts[1]);
    const auto write_column = [&](int64_t x) SDC_INLINE_LAMBDA {
      channel_.write(row_ * out_width, out_width, x, sums_[2]);
      prefetch(x);
    };
    if (sides_.left.lanes)
      add_column<0>(width - 1, &sides_.left);
    advance();
    if constexpr (Stride == 1) {
      add_column<0, 1>(0);
      advance();
      for (int64_t x = 1; x < width; ++x) {
        add_column<0, 1, 2>(x);
        write_column(x - 1);
        advance();
      }
      if (sides_.right.lanes)
        add_column<2>(0, &sides_.right);
      write_column(width - 1);
    } else {
      for (int64_t x = 0; x < out_width; ++x) {
        add_column<1>(2 * x);
        advance();
        if (2 * x + 1 < width)
          add_column<0, 2>(2 * x + 1);
        write_column(x);
        advance();
      }
    }
  }

 private:
  static constexpr int kSourceRows = (R - 1) * Stride + 3;

  // Adds the source's column x as these columns of the kernel. It may be in the tile on one side.
  template <int... Columns>
  SDC_INLINE void add_column(int64_t x, const LaneShift* side = nullptr) {
    unroll<kSourceRows>([&](auto i) SDC_INLINE_LAMBDA {
      Vec value = source_.in_own_lanes(i, channel_.read(source_.starts[i], x));
      if (side)
        value = shifted(*side, value);
      add_pixel<i, Columns...>(value);
    });
  }

  template <int SourceRow, int... Columns>
  SDC_INLINE void add_pixel(Vec value) {
    repeat<R>([&](int r) SDC_INLINE_LAMBDA {
      const int ky = SourceRow - r * Stride;
      if (ky >= 0 && ky < 3)
        ((sums_[Columns][r] += taps_[ky * 3 + Columns] * value), ...);
    });
  }

  SDC_INLINE void advance() {
    repeat<R>([&](int r) SDC_INLINE_LAMBDA {
      sums_[2][r] = sums_[1][r];
      sums_[1][r] = sums_[0][r];
      sums_[0][r] = Vec{};
    });
  }

  const Neighbours& sides_;
  const Vec (&taps_)[kTaps];
  Channel& channel_;
  BandRows<kSourceRows, true> source_;
  int row_;
  // sums_[k] are the results for which the current column is the kernel's column k.
  Vec sums_[3][R] = {};
};

template <int Stride, class Channel>
SDC_INLINE void forward(const ConvGrids& grids, Range rows, Channel& channel) {
  constexpr int kBandRows = (kRegisters == 32 ? 4 : 2) / Stride;
  Vec taps[kTaps];
  repeat<kTaps>([&](int t) SDC_INLINE_LAMBDA { taps[t] = channel.tap(t); });
  const int64_t width = grids.fine.tile_width;
  const int64_t out_width = grids.coarse.tile_width;
  for_each_band<kBandRows>(grids, rows, [&](int block, int y, auto count) SDC_INLINE_LAMBDA {
    ForwardBand<Stride, count, Channel>(grids, block, y, taps, channel).run(width, out_width);
  });
}

// The source's pixels under R rows of results. Three columns of the results' gradients slide along
// in registers, and serve both the source's gradient and the weights'.
template <int Stride, int R, class Channel>
class BackwardBand {
 public:
  // It starts at row y of a block's results.
  SDC_INLINE BackwardBand(const ConvGrids& grids, int64_t width, int block, int y, Channel& channel,
                          Vec* weight_sums)
      : sides_(grids.neighbours),
        channel_(channel),
        weight_sums_(weight_sums),
        width_(width),
        results_(grids.neighbours, grids.coarse, block, y - kBefore),
        row_(block * grids.coarse.tile_height + y) {
    const int height = (Stride == 1 ? grids.coarse : grids.fine).tile_height;
    source_start_ = (int64_t{block} * height + y * Stride) * width;
    has_odd_row_ = y * Stride + 1 < height;
  }

  SDC_INLINE void run(int64_t out_width) {
    const auto prefetch = channel_.template prefetcher<R, Stride>(row_, source_start_);
    if (kBefore)
      slide_in(out_width - 1, &sides_.left);
    slide_in(0);
    for (int64_t x = 1; x < out_width; ++x) {
      slide_in(x);
      visit_column(x - 1);
      prefetch(x - 1);
    }
    slide_in(0, &sides_.right);
    visit_column(out_width - 1);
    prefetch(out_width - 1);
  }

 private:
  // At stride 2 no tap reaches up or to the left.
  static constexpr int kBefore = Stride == 1;
  static constexpr int kResultRows = kBefore + R + 1;

  // Loads the gradients of column x. It may be in the tile on one side.
  SDC_INLINE void slide_in(int64_t x, const LaneShift* side = nullptr) {
    repeat<kResultRows>([&](int i) SDC_INLINE_LAMBDA {
      grads_[0][i] = grads_[1][i];
      grads_[1][i] = grads_[2][i];
      grads_[2][i] = !side || side->lanes ? read_gradient(i, x) : Vec{};
      if (side && side->lanes)
        grads_[2][i] = shifted(*side, grads_[2][i]);
    });
  }

  SDC_INLINE Vec read_gradient(int row, int64_t x) const {
    return results_.in_own_lanes(row, channel_.read_gradient(results_.starts[row], x));
  }

  // Takes the source's pixels under column x, which is in the middle of the three.
  SDC_INLINE void visit_column(int64_t x) {
    visit_pixels<0, 0>(x);
    if constexpr (Stride == 2) {
      if (2 * x + 1 < width_)
        visit_pixels<0, 1>(x);
      if (has_odd_row_)
        visit_pixels<1, 0>(x);
      if (has_odd_row_ && 2 * x + 1 < width_)
        visit_pixels<1, 1>(x);
    }
  }

  // Takes pixel (Top, Left) of those, and R - 1 below it.
  template <int Top, int Left>
  SDC_INLINE void visit_pixels(int64_t x) {
    Vec values[R];
    Vec value_grads[R];
    repeat<R>([&](int r) SDC_INLINE_LAMBDA {
      values[r] = channel_.read(source_start_ + (Top + r) * width_, x * Stride + Left);
      value_grads[r] = -Vec{};
    });
    // The kernel's last column meets the oldest gradients, so sums can start with it.
    unroll<kTaps>([&](auto i) SDC_INLINE_LAMBDA {
      add_tap<Top, Left, i % 3, 2 - i / 3>(values, value_grads);
    });
    channel_.pass_back(source_start_ + Top * width_, width_, x * Stride + Left, values,
                       value_grads);
  }

  template <int Top, int Left, int Ky, int Kx>
  SDC_INLINE void add_tap(const Vec (&values)[R], Vec (&value_grads)[R]) {
    constexpr int dy = Top + 1 - Ky;
    constexpr int dx = Left + 1 - Kx;
    if constexpr (dy % Stride == 0 && dx % Stride == 0) {
      const Vec tap = channel_.tap(Ky * 3 + Kx);
      repeat<R>([&](int r) SDC_INLINE_LAMBDA {
        const Vec given = grads_[dx / Stride + 1][dy / Stride + kBefore + r];
        value_grads[r] += tap * given;
        weight_sums_[Ky * 3 + Kx] += values[r] * given;
      });
    }
  }

  const Neighbours& sides_;
  Channel& channel_;
  Vec* weight_sums_;
  int64_t width_;  // Of the source.
  BandRows<kResultRows, kBefore> results_;
  int row_;
  int64_t source_start_;
  bool has_odd_row_;
  Vec grads_[3][kResultRows] = {};
};

// One sweep gives the source's gradient, and adds to the nine sums of the weights' gradient.
template <int Stride, class Channel>
SDC_INLINE void backward(const ConvGrids& grids, Range rows, Channel& channel, Vec* weight_sums) {
  constexpr int kBandRows = Stride == 1 && kRegisters == 32 ? 2 : 1;
  const int64_t out_width = grids.coarse.tile_width;
  const int64_t width = Stride == 1 ? out_width : grids.fine.tile_width;
  for_each_band<kBandRows>(grids, rows, [&](int block, int y, auto count) SDC_INLINE_LAMBDA {
    BackwardBand<Stride, count, Channel>(grids, width, block, y, channel, weight_sums)
        .run(out_width);
  });
}

}  // namespace sdc::bands
