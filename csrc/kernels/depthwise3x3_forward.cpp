// One sweep activates the source, filters it, and takes the sums for the node's own norm.
#include "kernels/depthwise3x3.h"
#include "kernels/sums.h"

namespace sdc {
namespace depthwise3x3 {
namespace {

using bands::shifted;

constexpr int kSmallTile = 4;  // Pixels.

// What happens to results on their way out. A node that finishes them has finished sources too.
enum Epilogue { kStore, kMeasure, kFinish };

// One channel's input and output.
template <bool Masked, Epilogue Kind>
struct ForwardChannel {
  const BandShare& share;
  Clamp source;
  Clamp finish;
  const uint16_t* source_live;
  const uint16_t* live;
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
    const BandShare::Lookahead ahead = share.lookahead(row, R, Stride);
    const Vec* in = raw + source_start + share.fine.tile_width + ahead.fine;
    const Vec* out =
        uncached ? in : results + int64_t{row} * share.coarse.tile_width + ahead.coarse;
    return [=](int64_t x) SDC_INLINE_LAMBDA {
      prefetch<R * Stride * Stride>(in, x);
      prefetch<R>(out, x);
    };
  }

  template <int Count>
  SDC_INLINE void write(int64_t start, int64_t step, int64_t x, const Vec (&values)[Count]) {
    Vec sum{};
    Vec squares{};
    repeat<Count>([&](int i) SDC_INLINE_LAMBDA {
      const int64_t p = start + i * step + x;
      store(results + p, Kind == kFinish ? finish(values[i]) : values[i],
            Kind != kFinish && uncached);
      if constexpr (Kind == kMeasure) {
        const Vec distance = masked<Masked>(live, p, values[i] - pivot);
        sum = i ? sum + distance : distance;
        squares = i ? squares + distance * distance : distance * distance;
      }
    });
    if constexpr (Kind == kMeasure) {
      sums[0] += sum;
      sums[1] += squares;
    }
  }
};

// Two ways to filter some rows of a channel.
template <int Stride>
struct InBands {
  template <class Channel>
  SDC_INLINE static void filter(const BandShare& share, Range rows, Channel& channel) {
    bands::forward<Stride>(share, rows, channel);
  }
};

// A tile this small is mostly edges, so it goes through registers whole.
template <int Stride, int Height, int Width>
struct WholeTile {
  // The source's size.
  static constexpr int H = Height * Stride;
  static constexpr int W = Width * Stride;

  template <class Channel>
  SDC_INLINE static void filter(const BandShare& share, Range rows, Channel& channel) {
    const Neighbours& sides = share.neighbours;
    for (int64_t block = rows.begin / Height; block < rows.end / Height; ++block) {
      Vec padded[H + 2][W + 2];
      repeat<H * W>([&](int p) SDC_INLINE_LAMBDA {
        padded[p / W + 1][p % W + 1] = channel.read(block * H * W, p);
      });
      add_halo(sides, padded);
      // A sum for each row of taps, since one chain of nine would leave the pipelines idle.
      Vec results[Height * Width];
      repeat<3 * Height * Width>([&](int i) SDC_INLINE_LAMBDA {
        const int p = i / 3;
        const int ky = i % 3;
        const Vec* row = padded[p / Width * Stride + ky] + p % Width * Stride;
        const float* taps = channel.weights + 3 * ky;
        const Vec sum = row[0] * taps[0] + row[1] * taps[1] + row[2] * taps[2];
        results[p] = ky ? results[p] + sum : sum;
      });
      channel.write(block * Height * Width, 1, 0, results);
    }
  }

  SDC_INLINE static void add_halo(const Neighbours& sides, Vec (&padded)[H + 2][W + 2]) {
    repeat<W>([&](int x) SDC_INLINE_LAMBDA {
      padded[0][x + 1] = shifted(sides.up, padded[H][x + 1]);
      padded[H + 1][x + 1] = shifted(sides.down, padded[1][x + 1]);
    });
    repeat<H + 2>([&](int y) SDC_INLINE_LAMBDA {
      padded[y][0] = shifted(sides.left, padded[y][W]);
      padded[y][W + 1] = shifted(sides.right, padded[y][1]);
    });
  }
};

template <class Method, class Channel>
SDC_INLINE void filter_and_measure(const BandShare& share, Channel& channel, const LiveLanes& live,
                                   ChannelMoments& moments) {
  share.for_each_patch([&](Range rows) SDC_INLINE_LAMBDA {
    channel.pivot = float(moments.pivot);
    channel.sums[0] = Vec{};
    channel.sums[1] = Vec{};
    Method::filter(share, rows, channel);
    merge_moments(moments, sum_lanes<2>(channel.sums), channel.results,
                  rows * share.coarse.tile_width, live);
  });
}

template <class Method, bool Masked, Epilogue Kind>
__attribute__((noinline)) void forward(const Worker& worker, int index, const BandShare& share) {
  const int multiplier = share.multiplier;
  const int first = share.sources.begin * multiplier;
  const Rows planes = worker.planes({.value = index, .channel = first});
  const LiveLanes& live = worker.live(index);
  const ChannelAffine own = worker.call.own_affines[index];
  ChannelMoments* const moments = worker.moments(index);
  for_each_run(share.node.sources, share.sources, [&](ChannelRun run, int at) SDC_INLINE_LAMBDA {
    const ChannelAffine affine = worker.call.pending_affines[run.value];
    const Rows sources = worker.planes(run);
    ForwardChannel<Masked, Kind> channel{
        .share = share,
        .source = Clamp(worker.plan.nodes[run.value].value.pending_activation),
        .finish = Clamp(share.node.activation),
        .source_live = worker.live(run.value).lanes.data(),
        .live = live.lanes.data(),
        .uncached = share.node.uncached};
    int c = at * multiplier;
    for (int i = 0; i < run.size; ++i) {
      channel.raw = sources[i];
      channel.source.set_affine(affine.scale, affine.shift, run.channel + i);
      for (const int end = c + multiplier; c < end; ++c) {
        channel.results = planes[c - first];
        channel.weights = share.weights(c);
        if constexpr (Kind == kFinish)
          channel.finish.set_affine(own.scale, own.shift, c);
        if constexpr (Kind == kMeasure) {
          if (worker.window.index == 0)
            moments[c] = {};
          filter_and_measure<Method>(share, channel, live, moments[c]);
        } else {
          Method::filter(share, share.rows, channel);
        }
      }
    }
  });
}

template <int Stride, bool Masked, Epilogue Kind>
void forward_by_best_method(const Worker& worker, int index, const BandShare& share) {
  auto* chosen = forward<InBands<Stride>, Masked, Kind>;
  const int height = share.coarse.tile_height;
  const int width = share.coarse.tile_width;
  const bool whole_tiles = share.fine.pixels() == share.coarse.pixels() * Stride * Stride &&
                           share.rows.begin % height == 0 && share.rows.end % height == 0;
  unroll<kSmallTile * kSmallTile>([&](auto i) {
    constexpr int H = i / kSmallTile + 1;
    constexpr int W = i % kSmallTile + 1;
    if constexpr (H * W <= kSmallTile) {
      if (whole_tiles && height == H && width == W)
        chosen = forward<WholeTile<Stride, H, W>, Masked, Kind>;
    }
  });
  chosen(worker, index, share);
}

template <int Stride, bool Masked>
void forward_with_epilogue(const Worker& worker, int index, const BandShare& share) {
  if (share.node.takes_statistics() && !worker.call.backward) {
    forward_by_best_method<Stride, Masked, kMeasure>(worker, index, share);
  } else if (worker.plan.nodes[index].value.contents == Contents::kClamped) {
    forward_by_best_method<Stride, Masked, kFinish>(worker, index, share);
  } else {
    forward_by_best_method<Stride, Masked, kStore>(worker, index, share);
    take_results(worker, ChannelRun::of(index, share.sources * share.multiplier),
                 share.rows * share.coarse.tile_width, /*first=*/true);
  }
}

}  // namespace
}  // namespace depthwise3x3

void depthwise3x3_forward(const Worker& worker, int index) {
  const depthwise3x3::BandShare share(worker, index);
  share.specialise([&](auto stride, auto is_masked) {
    depthwise3x3::forward_with_epilogue<stride, is_masked>(worker, index, share);
  });
}

}  // namespace sdc
