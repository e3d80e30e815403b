// What forward and backward share in taking a 3x3 depthwise conv straight from plane to plane.
#pragma once

#include "kernels/activations.h"
#include "kernels/bands.h"
#include "kernels/kernels.h"

namespace sdc::depthwise3x3 {

using bands::kTaps;

// Prefetches the nth set of Count vectors.
template <int Count>
SDC_INLINE void prefetch(const Vec* first, int64_t n) {
  prefetch_bytes<Count * sizeof(Vec)>(first + n * Count);
}

// A worker's share of a node.
class BandShare : public bands::ConvGrids {
 public:
  // In vectors, on each grid.
  struct Lookahead {
    int64_t fine;
    int64_t coarse;
  };

  const Node& node;
  Range rows;
  Range sources;
  int multiplier;
  bool has_spare_lanes;

  BandShare(const Worker& worker, int index)
      : ConvGrids{.neighbours = worker.plan.neighbours,
                  .fine = worker.plan.graph.source_grid(worker.node(index)),
                  .coarse = worker.node(index).grid},
        node(worker.node(index)) {
    const int source = node.sources[0].value;
    const int channels = node.source_channels();
    rows = worker.own_units(index);
    sources = worker.own_channels(index, worker.sliced(index, channels));
    multiplier = node.channels / channels;
    has_spare_lanes = !worker.live(index).all || !worker.live(source).all;
    fine_pitch_ = worker.pitch(source);
    coarse_pitch_ = worker.pitch(index);
    weights_ = node.weight < 0 ? kAverage : worker.call.tensor(node.weight);
    row_size_ = worker.plan.nodes[index].weight.row_size;
    lookahead_rows_ = int(ceil_div(kLeastLookahead, coarse.tile_width));
    patch_rows_ = int(ceil_div(kPatchPixels / 4, coarse.tile_width)) * 4;
  }

  const float* weights(int channel) const { return weights_ + channel * row_size_; }

  // Calls body(rows) over the share.
  template <class Body>
  SDC_INLINE void for_each_patch(Body body) const {
    for (int row = rows.begin; row < rows.end; row += patch_rows_)
      body(Range{row, std::min(row + patch_rows_, rows.end)});
  }

  // How far ahead of a band to prefetch: further down the share, or into the next channel's.
  SDC_INLINE Lookahead lookahead(int row, int band_rows, int stride) const {
    const int64_t ahead = std::min(std::max(band_rows, lookahead_rows_), rows.size());
    const bool wraps = row + ahead >= rows.end;
    const int64_t by = wraps ? ahead - rows.size() : ahead;
    return {.fine = by * stride * fine.tile_width + (wraps ? fine_pitch_ : 0),
            .coarse = by * coarse.tile_width + (wraps ? coarse_pitch_ : 0)};
  }

  // Calls body(stride, has_spare_lanes) with constants.
  template <class Body>
  void specialise(Body body) const {
    dispatch<2, 2>(node.down.stride - 1, has_spare_lanes,
                   [&](auto stride_less_one, auto is_masked) {
                     body(std::integral_constant<int, stride_less_one + 1>{}, is_masked);
                   });
  }

 private:
  // Sums leave their float accumulators after a patch of about this many pixels.
  static constexpr int kPatchPixels = 1024;
  static constexpr int kLeastLookahead = 32;  // Pixels.
  static constexpr float kNinth = 1.f / 9;
  static constexpr float kAverage[kTaps] = {kNinth, kNinth, kNinth, kNinth, kNinth,
                                            kNinth, kNinth, kNinth, kNinth};

  int64_t fine_pitch_;
  int64_t coarse_pitch_;
  const float* weights_;
  int row_size_;
  int lookahead_rows_;
  int patch_rows_;
};

}  // namespace sdc::depthwise3x3
