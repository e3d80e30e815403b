// One sweep gives the source's gradient, the weights' gradient, and the sums for the source's norm.
#include "streaming.h"

namespace sdc {
namespace streaming {
namespace {

// What becomes of the source's gradient.
enum Mode { kDrop, kOverwrite, kOverwriteUncached, kAdd, kComplete };

constexpr int kPlainSum = 9, kWeightedSum = 10, kTotals = 11;  // After the nine weight gradients.

struct Constants {
  Clamp source;
  Vec center{}, taps[9] = {}, slope{}, offset{};
};

struct Planes {
  const Vec *source_raw, *grad, *raw;
  Vec* source_grad;
  const uint16_t *source_live, *live;
};

template <int Stride, bool Masked, int Kind>
struct Channel : Planes {
  const Strip& strip;
  // They stay in memory unless there are registers to spare.
  std::conditional_t<Stride == 2 && kRegisters == 32, const Constants, const Constants&> constants;
  Vec sums[kTotals] = {};

  SDC_INLINE Vec tap(int t) const { return in_register(constants.taps[t]); }

  SDC_INLINE Vec read(int64_t start, int64_t x) const {
    return masked<Masked>(source_live, start + x, constants.source(opaque(source_raw + x)[start]));
  }

  SDC_INLINE Vec read_gradient(int64_t start, int64_t x) const {
    const Vec correction = opaque(raw + x)[start] * constants.slope + constants.offset;
    return masked<Masked>(live, start + x, opaque(grad + x)[start] + correction);
  }

  template <int R, int>
  SDC_INLINE auto prefetcher(int row, int64_t source_start) const {
    const auto ahead = strip.lookahead(row, R, Stride);
    const int64_t coarse = int64_t{row + 1} * strip.coarse.tile_width + ahead.second;
    const int64_t fine = source_start + ahead.first;
    return [=, this](int64_t x) SDC_INLINE_LAMBDA {
      constexpr int kFine = R * Stride * Stride;
      prefetch<R>(grad + coarse, x), prefetch<R>(raw + coarse, x);
      prefetch<kFine>(source_raw + fine, x);
      if (Kind != kDrop && Kind != kOverwriteUncached) prefetch<kFine>(source_grad + fine, x);
    };
  }

  template <int Count>
  SDC_INLINE void pass_back(int64_t first, int64_t step, int64_t x, const Vec (&values)[Count],
                            Vec (&grads)[Count]) {
    if (Kind == kDrop) return;
    Vec* const column = opaque(source_grad + x);
    const Clamp& source = constants.source;
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA {
      const int64_t start = first + i * step;
      Vec g = Kind == kComplete ? grads[i] + column[start] : grads[i];
      // A clamped value sits on its bound.
      g = masked<Masked>(source_live, start + x,
                         strictly_between(values[i], source.low, source.high, g));
      sums[kPlainSum] += g;
      sums[kWeightedSum] += g * (opaque(source_raw + x)[start] - constants.center);
      grads[i] = Kind == kAdd ? column[start] + g : g;
    });
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA {
      store(column + first + i * step, grads[i], Kind == kOverwriteUncached);
    });
  }
};

template <int Stride, bool Masked, int Kind>
__attribute__((noinline)) void unfilter(const Strip& strip, Range piece, const Planes& planes,
                                        const Constants& constants, float* totals) {
  Channel<Stride, Masked, Kind> channel{planes, strip, constants};
  bands::unfilter<Stride>(strip, piece, channel, channel.sums);
  Vec sums[kTotals];
  unroll<kTotals>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = channel.sums[i]; });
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
    Constants constants{Clamp(from.activation)};
    for (int i = 0, c = at * strip.multiplier; i < run.count; ++i) {
      constants.source.take(affine.scale, affine.shift, run.channel + i);
      constants.center = splat(affine.center[run.channel + i]);
      GradientSums& sums = worker.sums[from.first_channel + run.channel + i];
      for (int j = 0; j < strip.multiplier; ++j, ++c) {
        // The scale is left out of the sweep, and goes into the taps and the totals instead.
        const float scale = own.scale[c], *weights = strip.weights(c);
        unroll<9>([&](auto t) SDC_INLINE_LAMBDA { constants.taps[t] = splat(weights[t] * scale); });
        if (batch) constants.slope = splat(own.slope[c]), constants.offset = splat(own.offset[c]);
        const Vec* grad = worker.gradient(index, c);
        const Planes planes{sources[i],
                            grad,
                            batch ? worker.plane(index, c) : grad,
                            source_grads[i],
                            worker.live(run.value).lanes.data(),
                            worker.live(index).lanes.data()};
        const auto kernel = kernels[!passes_on                ? kDrop
                                    : run.overwrite && j == 0 ? overwriting
                                                              : adding];
        strip.for_each_piece([&](Range piece) {
          float totals[kTotals];
          kernel(strip, piece, planes, constants, totals);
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
