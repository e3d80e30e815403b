// The usual depthwise conv, 3x3 with padding 1, straight from plane to plane. A band of rows slides
// across the map in registers, so cache misses overlap with arithmetic and nothing is staged.
#include <cmath>

#include "staging.h"

#define PFH 3
namespace sdc {
namespace {

constexpr int kForwardRows = kRegisters == 32 ? 4 : 2, kBackwardRows = kRegisters == 32 ? 2 : 1;
// Sums leave their float accumulators after about this many pixels.
constexpr int kPiecePixels = 1024;
constexpr int kLeastLookahead = 32;

SDC_INLINE Vec shifted(const LaneShift& shift, Vec x) {
  return keep(shift.lanes, permute(x, shift.from));
}

// Reads a channel's values. A NaN bound is no bound, so one clamp serves three activations.
struct Source {
  const Vec* raw;
  const uint16_t* live;
  Vec scale, shift, center, low, high;

  SDC_INLINE Vec clamp(Vec x) const { return at_most(at_least(x, low), high); }
};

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
    return row == 0 && ReachesUp ? shifted(*top, value)
           : row == Count - 1    ? shifted(*bottom, value)
                                 : value;
  }
};

// A thread's rows of a node, and the geometry that all its channels share.
struct Strip {
  const Neighbours& neighbours;
  Grid fine, coarse;
  Range rows;  // Of the coarse grid, counted through all blocks.
  int64_t fine_pitch, coarse_pitch;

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

  // How far ahead of a band to prefetch: further down the strip, or into the next channel's.
  SDC_INLINE std::pair<int64_t, int64_t> lookahead(int row, int band, int stride) const {
    const int64_t ahead = std::min(std::max(band, least_rows), rows.size());
    const bool wraps = row + ahead >= rows.end;
    const int64_t by = wraps ? ahead - rows.size() : ahead;
    return {by * stride * fine.tile_width + (wraps ? fine_pitch : 0),
            by * coarse.tile_width + (wraps ? coarse_pitch : 0)};
  }
  int least_rows = int(ceil_div(kLeastLookahead, coarse.tile_width));
};

// Prefetches the next Count vectors.
template <int Count>
SDC_INLINE void prefetch(const Vec*& next) {
  unroll<ceil_div(Count * sizeof(Vec), 64)>([&](auto line) SDC_INLINE_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const char*>(next) + 64 * line, 0, PFH);
  });
  next += Count;
}

// Returns the sums of the results' distances from the pivot, and of their squares, in lanes 0
// and 1.
template <int Stride, bool Masked, bool Measures>
SDC_INLINE Vec filter(const Strip& strip, Range piece, const Source& given, const float* weights,
                      Vec* results, const uint16_t* live, float pivot) {
  const Source source = given;
  Vec taps[9], sums[2] = {};
  unroll<9>([&](auto t) SDC_INLINE_LAMBDA { taps[t] = splat(weights[t]); });
  const int64_t width = strip.fine.tile_width, out_width = strip.coarse.tile_width;
  const auto read = [&](int64_t p) SDC_INLINE_LAMBDA {
    return masked<Masked>(source.live, p,
                          source.clamp(source.raw[p] * source.scale + source.shift));
  };
  strip.for_each_band<kForwardRows / Stride>(
      piece, [&](int block, int y, auto count) SDC_INLINE_LAMBDA {
        constexpr int R = count, N = (R - 1) * Stride + 3;
        const Band<N, true> band(strip.neighbours, strip.fine, block, y * Stride - 1);
        const int row = block * strip.coarse.tile_height + y;
        const auto [in_ahead, out_ahead] = strip.lookahead(row, R, Stride);
        const Vec *next_in = source.raw + band.starts[1] + width + in_ahead,
                  *next_out = results + row * out_width + out_ahead;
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
          Vec sum{}, squares{};
          unroll<R>([&](auto r) SDC_INLINE_LAMBDA {
            const int64_t p = (row + r) * out_width + x;
            results[p] = partial[2][r];
            const Vec distance = masked < Masked && Measures > (live, p, partial[2][r] - pivot);
            sum = r ? sum + distance : distance,
            squares = r ? squares + distance * distance : distance * distance;
          });
          if (Measures) sums[0] += sum, sums[1] += squares;
          prefetch<R * Stride * Stride>(next_in), prefetch<R>(next_out);
        };
        const Neighbours& sides = strip.neighbours;
        if (sides.left.lanes) add_column(width - 1, &sides.left, 0);
        advance();
        if constexpr (Stride == 1) {
          add_column(0, nullptr, 0, 1), advance();
          for (int64_t x = 1; x < width; ++x)
            add_column(x, nullptr, 0, 1, 2), emit(x - 1), advance();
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
  return Measures ? sum_lanes<2>(sums) : Vec{};
}

// One channel's constants for backward. There are too few registers for them, so they stay in
// memory.
struct Backward {
  Source source;
  Vec taps[9], scale, slope, offset;
  const Vec *grad, *raw;
  const uint16_t* live;
  Vec* source_grad;  // Null if the source needs none.
  bool overwrite;
};

// Returns the nine weight gradients, then the source's two gradient sums.
template <int Stride, bool Masked>
__attribute__((noinline)) void unfilter(const Strip& strip, Range piece, const Backward& at,
                                        float* totals) {
  const Source& source = at.source;
  const Vec *const grad = at.grad, *const raw = at.raw, *const source_raw = source.raw;
  Vec* const source_grad = at.source_grad;
  const bool overwrite = at.overwrite;
  const int64_t width = strip.fine.tile_width, out_width = strip.coarse.tile_width;
  Vec sums[11] = {};
  const auto read = [&](int64_t p) SDC_INLINE_LAMBDA {
    return masked<Masked>(at.live, p, grad[p] * at.scale + (raw[p] * at.slope + at.offset));
  };
  strip.for_each_band<Stride == 1 ? kBackwardRows : 1>(piece, [&](int block, int y,
                                                                  auto count) SDC_INLINE_LAMBDA {
    // At stride 2 no tap reaches up or to the left.
    constexpr int R = count, kBefore = Stride == 1, N = R + 1 + kBefore;
    const Band<N, kBefore> band(strip.neighbours, strip.coarse, block, y - kBefore);
    const int64_t first = (int64_t{block} * strip.fine.tile_height + y * Stride) * width;
    const bool has_odd_row = y * Stride + 1 < strip.fine.tile_height;
    const auto [fine_ahead, ahead] =
        strip.lookahead(block * strip.coarse.tile_height + y, R, Stride);
    const Vec *next_grad = grad + band.starts[kBefore] + out_width + ahead,
              *next_raw = raw + (next_grad - grad);
    const Vec* next_source = source_raw + first + fine_ahead;
    const Vec* next_source_grad = source_grad ? source_grad + first + fine_ahead : next_source;
    Vec window[3][N] = {};
    const auto slide = [&](int64_t x, const LaneShift* side) SDC_INLINE_LAMBDA {
      unroll<N>([&](auto i) SDC_INLINE_LAMBDA {
        window[0][i] = window[1][i], window[1][i] = window[2][i];
        window[2][i] = !side         ? band.at(i, x, read)
                       : side->lanes ? shifted(*side, band.at(i, x, read))
                                     : Vec{};
      });
    };
    const auto visit = [&](int64_t x) SDC_INLINE_LAMBDA {
      unroll<R * Stride * Stride>([&](auto pixel) SDC_INLINE_LAMBDA {
        constexpr int u = pixel / Stride, v = pixel % Stride;
        if (Stride == 2 && ((u && !has_odd_row) || (v && 2 * x + 1 == width))) return;
        const int64_t p = first + u * width + x * Stride + v;
        const Vec z = source_raw[p], ahead_of_clamp = z * source.scale + source.shift;
        const Vec value = masked<Masked>(source.live, p, source.clamp(ahead_of_clamp));
        Vec g{};
        unroll<9>([&](auto t) SDC_INLINE_LAMBDA {
          constexpr int dy = u + 1 - t / 3, dx = v + 1 - t % 3;
          if constexpr (dy % Stride == 0 && dx % Stride == 0) {
            const Vec given = window[dx / Stride + 1][dy / Stride + kBefore];
            g += at.taps[t] * given, sums[t] += value * given;
          }
        });
        if (!source_grad) return;
        g = masked<Masked>(source.live, p,
                           ahead_of_clamp <= source.low    ? Vec{}
                           : ahead_of_clamp >= source.high ? Vec{}
                                                           : g);
        sums[9] += g, sums[10] += g * (z - source.center);
        source_grad[p] = overwrite ? g : source_grad[p] + g;
      });
      prefetch<R>(next_grad), prefetch<R>(next_raw);
      prefetch<R * Stride * Stride>(next_source), prefetch<R * Stride * Stride>(next_source_grad);
    };
    if (kBefore) slide(out_width - 1, &strip.neighbours.left);
    slide(0, nullptr);
    for (int64_t x = 1; x < out_width; ++x) slide(x, nullptr), visit(x - 1);
    slide(0, &strip.neighbours.right), visit(out_width - 1);
  });
  sum_each<11>(sums, totals);
}

// Calls body(strip, source run, source, output channel) for each of this worker's output channels.
template <class Body>
SDC_INLINE void for_each_channel(const Worker& worker, int index, bool forward, Body body) {
  const Node& node = worker.node(index);
  const NodePlan& plan = worker.plan.nodes[index];
  const Graph& graph = worker.plan.graph;
  const auto [own, share] = worker.plan.strip_and_share(index, worker.member);
  const Strip strip{worker.plan.neighbours,
                    graph.source_grid(node),
                    node.grid,
                    Range{0, graph.blocks() * node.grid.tile_height}.part(own, plan.strips),
                    worker.pitch(node.sources[0].value),
                    plan.pitch};
  const int sources = node.source_channels(), multiplier = node.channels / sources;
  for_each_run(node.sources, worker.sliced(index, sources).part(share, plan.shares),
               [&](Run run, int at) SDC_INLINE_LAMBDA {
                 const Affine& affine = worker.shared.affines[run.value];
                 const Activation activation = worker.node(run.value).activation;
                 const NodePlan& from = worker.plan.nodes[run.value];
                 // Backward may lack planes on which nothing depends; any numbers will then do.
                 const bool present = forward || from.needs_raw || graph.trains(node.weight);
                 const Rows planes{present ? worker.plane(run.value, run.channel)
                                           : worker.gradient(run.value, run.channel),
                                   from.pitch};
                 Source source{nullptr,
                               worker.live(run.value).lanes.data(),
                               {},
                               {},
                               {},
                               splat(activation == kLinear ? NAN : 0),
                               splat(activation == kRelu6 ? 6 : NAN)};
                 for (int i = 0, c = run.channel; i < run.count; ++i, ++c) {
                   source.raw = planes[i];
                   source.scale = splat(affine.scale[c]), source.shift = splat(affine.shift[c]),
                   source.center = splat(affine.center[c]);
                   for (int j = 0; j < multiplier; ++j)
                     body(strip, Run{run.value, c, 1, run.overwrite && j == 0}, source,
                          (at + i) * multiplier + j);
                 }
               });
}

template <class Body>
SDC_INLINE void for_each_piece(const Strip& strip, int step, Body body) {
  for (int row = strip.rows.begin; row < strip.rows.end; row += step)
    body(Range{row, std::min(row + step, strip.rows.end)});
}

int piece_rows(const Node& node) {
  return int(ceil_div(kPiecePixels / 4, node.grid.tile_width)) * 4;
}

// The weights of channel c start at first + c * step.
struct Taps {
  const float* first;
  int step;
  Taps(const Worker& worker, const Node& node) {
    static constexpr float k = 1.f / 9, kAverage[] = {k, k, k, k, k, k, k, k, k};
    first = node.weight < 0 ? kAverage : worker.shared.tensor(node.weight),
    step = node.weight < 0 ? 0 : 9;
  }
};

template <int Stride, bool Masked, bool Measures>
__attribute__((noinline)) void forward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  const NodePlan& plan = worker.plan.nodes[index];
  const Taps taps(worker, node);
  const int first = worker.sliced(index, node.channels).begin, step = piece_rows(node);
  const int own = std::get<0>(worker.plan.strip_and_share(index, worker.member));
  const Rows planes{worker.plane(index, first), plan.pitch};
  const LiveLanes& live = worker.live(index);
  for_each_channel(worker, index, true,
                   [&](const Strip& strip, Run, const Source& source, int channel)
                       SDC_INLINE_LAMBDA {
                         const auto run = [&](Range piece, float pivot) SDC_INLINE_LAMBDA {
                           return filter<Stride, Masked, Measures>(
                               strip, piece, source, taps.first + channel * taps.step,
                               planes[channel - first], live.lanes.data(), pivot);
                         };
                         if constexpr (Measures) {
                           Moments& moments = worker.moments(index, own)[channel] = {};
                           for_each_piece(strip, step, [&](Range piece) SDC_INLINE_LAMBDA {
                             const Range positions = piece * node.grid.tile_width;
                             merge_moments(moments, run(piece, float(moments.pivot)),
                                           planes[channel - first], positions, live);
                           });
                         } else {
                           run(strip.rows, 0);
                         }
                       });
}

template <int Stride, bool Masked>
void backward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  const Affine& affine = worker.shared.affines[index];
  const Taps taps(worker, node);
  const int step = piece_rows(node);
  const bool batch = node.norm == Norm::kBatch;
  float* const weight_grads = worker.weight_grad(index);
  for_each_channel(
      worker, index, false,
      [&](const Strip& strip, Run run, const Source& source, int c) SDC_INLINE_LAMBDA {
        Backward at;
        at.source = source, at.overwrite = run.overwrite, at.live = worker.live(index).lanes.data();
        unroll<9>([&](auto t)
                      SDC_INLINE_LAMBDA { at.taps[t] = splat(taps.first[c * taps.step + t]); });
        at.scale = splat(affine.scale[c]), at.slope = splat(batch ? affine.slope[c] : 0),
        at.offset = splat(batch ? affine.offset[c] : 0);
        at.grad = worker.gradient(index, c), at.raw = batch ? worker.plane(index, c) : at.grad;
        at.source_grad =
            worker.node(run.value).needs_grad ? worker.gradient(run.value, run.channel) : nullptr;
        GradientSums& sums = worker.sums[worker.plan.nodes[run.value].first_channel + run.channel];
        for_each_piece(strip, step, [&](Range piece) {
          float totals[11];
          unfilter<Stride, Masked>(strip, piece, at, totals);
          for (int t = 0; weight_grads && t < 9; ++t) weight_grads[c * 9 + t] += totals[t];
          sums.plain += totals[9], sums.weighted += totals[10];
        });
      });
}

// Calls body(stride, masked) with constants.
template <class Body>
void specialise(const Worker& worker, int index, Body body) {
  const Node& node = worker.node(index);
  const bool masked = !worker.live(index).all || !worker.live(node.sources[0].value).all;
  dispatch<2>(node.stride - 1, [&](auto less) {
    dispatch<2>(masked, [&](auto mask) { body(std::integral_constant<int, less + 1>{}, mask); });
  });
}

}  // namespace

void streaming_forward(const Worker& worker, int index) {
  specialise(worker, index, [&](auto stride, auto masked) {
    const bool measures = worker.node(index).norm == Norm::kBatch && !worker.shared.backward;
    (measures ? forward<stride, masked, true> : forward<stride, masked, false>)(worker, index);
  });
}

void streaming_backward(const Worker& worker, int index) {
  specialise(worker, index,
             [&](auto stride, auto masked) { backward<stride, masked>(worker, index); });
}

}  // namespace sdc
