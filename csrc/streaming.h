// The usual depthwise conv, 3x3 with padding 1, straight from plane to plane. A band of rows slides
// across the map in registers, so cache misses overlap with arithmetic and nothing is staged. This
// file has what forward and backward share.
#pragma once

#include "staging.h"

namespace sdc::streaming {

SDC_INLINE Vec shifted(const LaneShift& shift, Vec x) {
  return keep(shift.lanes, permute(x, shift.from));
}

template <bool Masked>
SDC_INLINE Vec masked(const uint16_t* live, int64_t position, Vec x) {
  if constexpr (Masked) return keep(live[position], x);
  return x;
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
    const Vec value = read(starts[row] + x);
    if (row == 0 && ReachesUp) return shifted(*top, value);
    return row == Count - 1 ? shifted(*bottom, value) : value;
  }
};

// Prefetches the next Count vectors.
template <int Count>
SDC_INLINE void prefetch(const Vec*& next) {
  unroll<ceil_div(Count * sizeof(Vec), 64)>([&](auto line) SDC_INLINE_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const char*>(next) + 64 * line);
  });
  next += Count;
}

// A thread's part of a node.
struct Strip {
  const Node& node;
  const Neighbours& neighbours;
  Grid fine, coarse;
  Range rows;  // Of the coarse grid, counted through all blocks.
  Range sources;
  int multiplier;
  int64_t fine_pitch, coarse_pitch;
  bool masked;

  Strip(const Worker& worker, int index)
      : node(worker.node(index)),
        neighbours(worker.plan.neighbours),
        fine(worker.plan.graph.source_grid(node)),
        coarse(node.grid) {
    static constexpr float k = 1.f / 9, kAverage[] = {k, k, k, k, k, k, k, k, k};
    const NodePlan& plan = worker.plan.nodes[index];
    const int source = node.sources[0].value, channels = node.source_channels();
    rows = Range{0, plan.pieces}.part(worker.strip(index), plan.strips);
    sources = worker.sliced(index, channels).part(worker.share(index), plan.shares);
    multiplier = node.channels / channels;
    fine_pitch = worker.pitch(source), coarse_pitch = plan.pitch;
    masked = !worker.live(index).all || !worker.live(source).all;
    weights_ = node.weight < 0 ? kAverage : worker.shared.tensor(node.weight);
    weight_row_ = plan.weight_row;
    least_rows_ = int(ceil_div(kLeastLookahead, coarse.tile_width));
    piece_rows_ = int(ceil_div(kPiecePixels / 4, coarse.tile_width)) * 4;
  }

  const float* weights(int channel) const { return weights_ + channel * weight_row_; }

  template <class Body>
  SDC_INLINE void for_each_piece(Body body) const {
    for (int row = rows.begin; row < rows.end; row += piece_rows_)
      body(Range{row, std::min(row + piece_rows_, rows.end)});
  }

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

  // How far ahead of a band to prefetch on the fine and the coarse grid: further down the strip, or
  // into the next channel's.
  SDC_INLINE std::pair<int64_t, int64_t> lookahead(int row, int band, int stride) const {
    const int64_t ahead = std::min(std::max(band, least_rows_), rows.size());
    const bool wraps = row + ahead >= rows.end;
    const int64_t by = wraps ? ahead - rows.size() : ahead;
    return {by * stride * fine.tile_width + (wraps ? fine_pitch : 0),
            by * coarse.tile_width + (wraps ? coarse_pitch : 0)};
  }

  // Calls body(stride, masked) with constants.
  template <class Body>
  void specialise(Body body) const {
    dispatch<2>(node.stride - 1, [&](auto less) {
      dispatch<2>(masked, [&](auto mask) { body(std::integral_constant<int, less + 1>{}, mask); });
    });
  }

 private:
  // Sums leave their float accumulators after a piece of about this many pixels.
  static constexpr int kPiecePixels = 1024;
  static constexpr int kLeastLookahead = 32;
  const float* weights_;
  int weight_row_, least_rows_, piece_rows_;
};

}  // namespace sdc::streaming
