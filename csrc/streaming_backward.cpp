// One sweep gives the source's gradient, the weights' gradient, and the sums for the source's norm.
#include <array>

#include "streaming.h"

namespace sdc {
namespace streaming {
namespace {

// One channel's constants. There are too few registers for them, so they stay in memory.
struct Channel {
  Clamp source;
  Vec center{}, taps[9] = {}, slope{}, offset{};
  const Vec *source_raw = nullptr, *grad = nullptr, *raw = nullptr;
  const uint16_t *source_live = nullptr, *live = nullptr;
  Vec* source_grad = nullptr;
};

// What becomes of the source's gradient.
enum Mode { kDrop, kOverwrite, kOverwriteUncached, kAdd, kComplete };

constexpr int kPlainSum = 9, kWeightedSum = 10, kTotals = 11;  // After the nine weight gradients.

template <int Stride, bool Masked, int Kind>
__attribute__((noinline)) void unfilter(const Strip& strip, Range piece, const Channel& channel,
                                        float* totals) {
  // At stride 2 no tap reaches up or to the left.
  constexpr int kBefore = Stride == 1, kBandRows = Stride == 1 && kRegisters == 32 ? 2 : 1;
  const Clamp& source = channel.source;
  const Vec *const grad = channel.grad, *const raw = channel.raw,
                   *const source_raw = channel.source_raw;
  Vec* const source_grad = channel.source_grad;
  const int64_t width = strip.fine.tile_width, out_width = strip.coarse.tile_width;
  Vec sums[kTotals] = {};
  const auto read = [&](int64_t p) SDC_INLINE_LAMBDA {
    return masked<Masked>(channel.live, p, grad[p] + (raw[p] * channel.slope + channel.offset));
  };
  strip.for_each_band<kBandRows>(piece, [&](int block, int y, auto count) SDC_INLINE_LAMBDA {
    constexpr int R = count, kRows = R + 1 + kBefore, kPixels = R * Stride * Stride;
    const Band<kRows, kBefore> band(strip.neighbours, strip.coarse, block, y - kBefore);
    const int64_t first = (int64_t{block} * strip.fine.tile_height + y * Stride) * width;
    const bool has_odd_row = y * Stride + 1 < strip.fine.tile_height;
    const auto ahead = strip.lookahead(block * strip.coarse.tile_height + y, R, Stride);
    const int64_t coming = band.starts[kBefore] + out_width + ahead.second;
    const Vec *next_grad = grad + coming, *next_raw = raw + coming;
    const Vec *next_source = source_raw + first + ahead.first,
              *next_source_grad = source_grad + first + ahead.first;
    Vec window[3][kRows] = {};
    const auto slide = [&](int64_t x, const LaneShift* side) SDC_INLINE_LAMBDA {
      unroll<kRows>([&](auto i) SDC_INLINE_LAMBDA {
        window[0][i] = window[1][i], window[1][i] = window[2][i];
        window[2][i] = !side || side->lanes ? band.at(i, x, read) : Vec{};
        if (side && side->lanes) window[2][i] = shifted(*side, window[2][i]);
      });
    };
    const auto visit = [&](int64_t x) SDC_INLINE_LAMBDA {
      unroll<kPixels>([&](auto i) SDC_INLINE_LAMBDA {
        constexpr int u = i / Stride, v = i % Stride;
        if (Stride == 2 && ((u && !has_odd_row) || (v && 2 * x + 1 == width))) return;
        const int64_t p = first + u * width + x * Stride + v;
        const Vec value = masked<Masked>(channel.source_live, p, source(source_raw[p]));
        Vec g = -Vec{};
        // The last taps meet the oldest gradients, so the chain of sums can start with them.
        unroll<9>([&](auto j) SDC_INLINE_LAMBDA {
          constexpr int t = 2 - j / 3 + j % 3 * 3, dy = u + 1 - t / 3, dx = v + 1 - t % 3;
          if constexpr (dy % Stride == 0 && dx % Stride == 0) {
            const Vec given = window[dx / Stride + 1][dy / Stride + kBefore];
            g += channel.taps[t] * given, sums[t] += value * given;
          }
        });
        if constexpr (Kind != kDrop) {
          if (Kind == kComplete) g += source_grad[p];
          // A clamped value sits on its bound.
          g = masked<Masked>(channel.source_live, p,
                             strictly_between(value, source.low, source.high, g));
          sums[kPlainSum] += g, sums[kWeightedSum] += g * (source_raw[p] - channel.center);
          store(source_grad + p, Kind == kAdd ? source_grad[p] + g : g, Kind == kOverwriteUncached);
        }
      });
      prefetch<R>(next_grad), prefetch<R>(next_raw), prefetch<kPixels>(next_source);
      if (Kind != kDrop && Kind != kOverwriteUncached) prefetch<kPixels>(next_source_grad);
    };
    if (kBefore) slide(out_width - 1, &strip.neighbours.left);
    slide(0, nullptr);
    for (int64_t x = 1; x < out_width; ++x) slide(x, nullptr), visit(x - 1);
    slide(0, &strip.neighbours.right), visit(out_width - 1);
  });
  sum_each<kTotals>(sums, totals);
}

template <int Stride, bool Masked>
void backward(const Worker& worker, int index, const Strip& strip) {
  constexpr Mode kUncached = kFillsCacheLines ? kOverwriteUncached : kOverwrite;
  static constexpr std::array kernels{
      unfilter<Stride, Masked, kDrop>, unfilter<Stride, Masked, kOverwrite>,
      unfilter<Stride, Masked, kUncached>, unfilter<Stride, Masked, kAdd>,
      unfilter<Stride, Masked, kComplete>};
  const Affine own = worker.shared.affines[index];
  const bool batch = strip.node.norm == Norm::kBatch;
  float* const weight_grads = worker.weight_grad(index);
  for_each_run(strip.node.sources, strip.sources, [&](Run run, int at) {
    const Affine affine = worker.shared.affines[run.value];
    const NodePlan& from = worker.plan.nodes[run.value];
    const bool passes_on = worker.node(run.value).needs_grad;
    if (!passes_on && !weight_grads) return;
    const Rows source_grads = passes_on ? worker.gradients(run) : Rows{worker.scratch, 0};
    // Planes on which nothing depends may not be there; any numbers will then do.
    const Rows sources = from.needs_raw || weight_grads ? worker.planes(run) : source_grads;
    const bool completes = from.completer < 0 || from.completer == index;
    const bool uncached = worker.node(run.value).uncached && strip.multiplier == 1;
    const Mode overwriting = uncached ? kOverwriteUncached : kOverwrite;
    const Mode adding = from.completer == index ? kComplete : kAdd;
    Channel channel{Clamp(from.activation)};
    channel.source_live = worker.live(run.value).lanes.data(),
    channel.live = worker.live(index).lanes.data();
    for (int i = 0, c = at * strip.multiplier; i < run.count; ++i) {
      channel.source.take(affine.scale, affine.shift, run.channel + i),
          channel.center = splat(affine.center[run.channel + i]);
      channel.source_raw = sources[i], channel.source_grad = source_grads[i];
      GradientSums& sums = worker.sums[from.first_channel + run.channel + i];
      for (int j = 0; j < strip.multiplier; ++j, ++c) {
        // The scale is left out of the sweep, and goes into the taps and the totals instead.
        const float scale = own.scale[c], *weights = strip.weights(c);
        unroll<9>([&](auto t) SDC_INLINE_LAMBDA { channel.taps[t] = splat(weights[t] * scale); });
        if (batch) channel.slope = splat(own.slope[c]), channel.offset = splat(own.offset[c]);
        channel.grad = worker.gradient(index, c),
        channel.raw = batch ? worker.plane(index, c) : channel.grad;
        const auto kernel = kernels[!passes_on                ? kDrop
                                    : run.overwrite && j == 0 ? overwriting
                                                              : adding];
        strip.for_each_piece([&](Range piece) {
          float totals[kTotals];
          kernel(strip, piece, channel, totals);
          for (int t = 0; weight_grads && t < 9; ++t) weight_grads[c * 9 + t] += totals[t] * scale;
          if (completes) sums.plain += totals[kPlainSum], sums.weighted += totals[kWeightedSum];
        });
      }
    }
  });
}

}  // namespace
}  // namespace streaming

void streaming_backward(const Worker& worker, int index) {
  const streaming::Strip strip(worker, index);
  strip.specialise(
      [&](auto stride, auto masked) { streaming::backward<stride, masked>(worker, index, strip); });
}

}  // namespace sdc
