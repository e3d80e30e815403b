#include "streaming.h"

namespace sdc {
namespace streaming {
namespace {

using bands::shifted;

constexpr int kSmallTile = 4;  // Pixels.

// What happens to results on their way out. A node that finishes them has finished sources too.
enum Epilogue { kStore, kMeasure, kFinish };

// One channel's input and output.
template <bool Masked, int Kind>
struct Channel {
  const Strip& strip;
  Clamp source, finish;
  const uint16_t *source_live, *live;
  bool uncached;
  const Vec* raw = nullptr;
  Vec* results = nullptr;
  const float* weights = nullptr;
  float pivot = 0;
  Vec sums[2] = {};  // Of the results' distances from the pivot, and of their squares.

  SDC_INLINE Vec tap(int t) const { return splat(weights[t]); }

  SDC_INLINE Vec read(int64_t start, int64_t x) const {
    const int64_t p = start + x;
    return masked<Masked>(source_live, p, Kind == kFinish ? raw[p] : source(raw[p]));
  }

  template <int R, int Stride>
  SDC_INLINE auto prefetcher(int row, int64_t source_start) const {
    const auto ahead = strip.lookahead(row, R, Stride);
    const Vec* in = raw + source_start + strip.fine.tile_width + ahead.first;
    const Vec* out =
        uncached ? in : results + int64_t{row} * strip.coarse.tile_width + ahead.second;
    return [=](int64_t x)
               SDC_INLINE_LAMBDA { prefetch<R * Stride * Stride>(in, x), prefetch<R>(out, x); };
  }

  template <int Count>
  SDC_INLINE void write(int64_t start, int64_t step, int64_t x, const Vec (&values)[Count]) {
    Vec sum{}, squares{};
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA {
      const int64_t p = start + i * step + x;
      store(results + p, Kind == kFinish ? finish(values[i]) : values[i],
            Kind != kFinish && uncached);
      if constexpr (Kind == kMeasure) {
        const Vec distance = masked<Masked>(live, p, values[i] - pivot);
        sum = i ? sum + distance : distance;
        squares = i ? squares + distance * distance : distance * distance;
      }
    });
    if constexpr (Kind == kMeasure) sums[0] += sum, sums[1] += squares;
  }
};

template <int Stride>
struct InBands {
  template <class Channel>
  SDC_INLINE static void filter(const Strip& strip, Range piece, Channel& channel) {
    bands::filter<Stride>(strip, piece, channel);
  }
};

// A tile this small is mostly edges, so it goes through registers whole.
template <int Stride, int Height, int Width>
struct WholeTile {
  template <class Channel>
  SDC_INLINE static void filter(const Strip& strip, Range piece, Channel& channel) {
    constexpr int H = Height * Stride, W = Width * Stride;
    const Neighbours& sides = strip.neighbours;
    for (int64_t block = piece.begin / Height; block < piece.end / Height; ++block) {
      Vec padded[H + 2][W + 2], results[Height * Width];
      unroll<H * W>([&](auto p) SDC_INLINE_LAMBDA {
        padded[p / W + 1][p % W + 1] = channel.read(block * H * W, p);
      });
      unroll<W>([&](auto x) SDC_INLINE_LAMBDA {
        padded[0][x + 1] = shifted(sides.up, padded[H][x + 1]);
        padded[H + 1][x + 1] = shifted(sides.down, padded[1][x + 1]);
      });
      unroll<H + 2>([&](auto y) SDC_INLINE_LAMBDA {
        padded[y][0] = shifted(sides.left, padded[y][W]);
        padded[y][W + 1] = shifted(sides.right, padded[y][1]);
      });
      // A sum for each row of taps, since one chain of nine would leave the pipelines idle.
      unroll<3 * Height * Width>([&](auto i) SDC_INLINE_LAMBDA {
        constexpr int p = i / 3, ky = i % 3;
        const Vec* row = padded[p / Width * Stride + ky] + p % Width * Stride;
        const float* taps = channel.weights + 3 * ky;
        const Vec sum = row[0] * taps[0] + row[1] * taps[1] + row[2] * taps[2];
        results[p] = ky ? results[p] + sum : sum;
      });
      channel.write(block * Height * Width, 1, 0, results);
    }
  }
};

template <class Kernel, bool Masked, int Kind>
__attribute__((noinline)) void forward(const Worker& worker, int index, const Strip& strip) {
  const int first = strip.sources.begin * strip.multiplier, multiplier = strip.multiplier;
  const Rows planes = worker.planes({index, first});
  const LiveLanes& live = worker.live(index);
  const Affine own = worker.shared.own_affines[index];
  Moments* const moments = worker.moments(index, worker.strip(index));
  for_each_run(strip.node.sources, strip.sources, [&](Run run, int at) SDC_INLINE_LAMBDA {
    const Affine affine = worker.shared.affines[run.value];
    const Rows sources = worker.planes(run);
    Channel<Masked, Kind> channel{strip,
                                  Clamp(worker.plan.nodes[run.value].activation),
                                  Clamp(strip.node.activation),
                                  worker.live(run.value).lanes.data(),
                                  live.lanes.data(),
                                  strip.node.uncached};
    for (int i = 0, c = at * multiplier; i < run.count; ++i) {
      channel.raw = sources[i], channel.source.take(affine.scale, affine.shift, run.channel + i);
      for (const int end = c + multiplier; c < end; ++c) {
        channel.results = planes[c - first], channel.weights = strip.weights(c);
        if constexpr (Kind == kFinish) channel.finish.take(own.scale, own.shift, c);
        if constexpr (Kind == kMeasure) {
          moments[c] = {};
          strip.for_each_piece([&](Range piece) SDC_INLINE_LAMBDA {
            channel.pivot = float(moments[c].pivot), channel.sums[0] = channel.sums[1] = Vec{};
            Kernel::filter(strip, piece, channel);
            merge_moments(moments[c], sum_lanes<2>(channel.sums), channel.results,
                          piece * strip.coarse.tile_width, live);
          });
        } else {
          Kernel::filter(strip, strip.rows, channel);
        }
      }
    }
  });
}

template <int Stride, bool Masked, int Kind>
void choose_kernel(const Worker& worker, int index, const Strip& strip) {
  auto* chosen = forward<InBands<Stride>, Masked, Kind>;
  const int height = strip.coarse.tile_height, width = strip.coarse.tile_width;
  const bool whole = strip.fine.pixels() == strip.coarse.pixels() * Stride * Stride &&
                     strip.rows.begin % height == 0 && strip.rows.end % height == 0;
  unroll<kSmallTile * kSmallTile>([&](auto i) {
    constexpr int H = i / kSmallTile + 1, W = i % kSmallTile + 1;
    if constexpr (H * W <= kSmallTile)
      if (whole && height == H && width == W)
        chosen = forward<WholeTile<Stride, H, W>, Masked, Kind>;
  });
  chosen(worker, index, strip);
}

}  // namespace
}  // namespace streaming

void streaming_forward(const Worker& worker, int index) {
  using namespace streaming;
  const Strip strip(worker, index);
  const bool measures = strip.node.norm == Norm::kBatch && !worker.shared.backward;
  strip.specialise([&](auto stride, auto masked) {
    dispatch<3>(measures                            ? kMeasure
                : worker.plan.nodes[index].finished ? kFinish
                                                    : kStore,
                [&](auto kind) {
                  choose_kernel<decltype(stride)::value, decltype(masked)::value, kind>(
                      worker, index, strip);
                });
  });
}

}  // namespace sdc
