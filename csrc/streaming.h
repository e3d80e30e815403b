// What forward and backward share in taking a 3x3 depthwise conv straight from plane to plane.
#pragma once

#include "bands.h"
#include "staging.h"

namespace sdc::streaming {

template <bool Masked>
SDC_INLINE Vec masked(const uint16_t* live, int64_t position, Vec x) {
  if constexpr (Masked) return keep(live[position], x);
  return x;
}

// Prefetches the nth stretch of Count vectors.
template <int Count>
SDC_INLINE void prefetch(const Vec* first, int64_t n) {
  unroll<ceil_div(Count * sizeof(Vec), 64)>([&](auto line) SDC_INLINE_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const char*>(first + n * Count) + 64 * line);
  });
}

// A thread's part of a node.
struct Strip : bands::Geometry {
  const Node& node;
  Range rows, sources;
  int multiplier;
  int64_t fine_pitch, coarse_pitch;
  bool masked;

  Strip(const Worker& worker, int index)
      : Geometry{worker.plan.neighbours, worker.plan.graph.source_grid(worker.node(index)),
                 worker.node(index).grid},
        node(worker.node(index)) {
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
