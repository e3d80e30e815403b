// One sweep gives the source's gradient, the weights' gradient, and the sums for the source's norm.
#include "kernels/depthwise3x3.h"

namespace sdc {
namespace depthwise3x3 {
namespace {

// What becomes of the source's gradient.
enum Outcome {
  kDrop,
  kOverwrite,
  kOverwriteUncached,
  kAdd,
  kComplete,  // What other readers have left goes through the activation with it.
};

// A sweep's totals are the weights' gradients, and then these two.
constexpr int kPlainSum = kTaps;
constexpr int kWeightedSum = kTaps + 1;
constexpr int kTotals = kTaps + 2;

struct ChannelConstants {
  // Of the source.
  Clamp source;
  Vec center{};
  // Of the result.
  Vec taps[kTaps] = {};
  Vec slope{};
  Vec offset{};
};

struct ChannelPlanes {
  const Vec* source_raw;
  const Vec* grad;
  const Vec* raw;
  Vec* source_grad;
  const uint16_t* source_live;
  const uint16_t* live;
};

template <int Stride, bool Masked, Outcome Kind>
struct BackwardChannel : ChannelPlanes {
  const BandShare& share;
  // They stay in memory unless there are registers to spare.
  std::conditional_t<Stride == 2 && kRegisters == 32, const ChannelConstants,
                     const ChannelConstants&>
      constants;
  Vec sums[kTotals] = {};

  SDC_INLINE Vec tap(int t) const {
    return kRegisters == 32 ? in_register(constants.taps[t]) : constants.taps[t];
  }

  SDC_INLINE Vec read(int64_t start, int64_t x) const {
    return masked<Masked>(source_live, start + x, constants.source(opaque(source_raw + x)[start]));
  }

  SDC_INLINE Vec read_gradient(int64_t start, int64_t x) const {
    const Vec correction = opaque(raw + x)[start] * constants.slope + constants.offset;
    return masked<Masked>(live, start + x, opaque(grad + x)[start] + correction);
  }

  template <int R, int>
  SDC_INLINE auto prefetcher(int row, int64_t source_start) const {
    const BandShare::Lookahead ahead = share.lookahead(row, R, Stride);
    const int64_t coarse = int64_t{row + 1} * share.coarse.tile_width + ahead.coarse;
    const int64_t fine = source_start + ahead.fine;
    return [=, this](int64_t x) SDC_INLINE_LAMBDA {
      constexpr int kFine = R * Stride * Stride;
      prefetch<R>(grad + coarse, x);
      prefetch<R>(raw + coarse, x);
      prefetch<kFine>(source_raw + fine, x);
      if (Kind != kDrop && Kind != kOverwriteUncached)
        prefetch<kFine>(source_grad + fine, x);
    };
  }

  template <int Count>
  SDC_INLINE void pass_back(int64_t first, int64_t step, int64_t x, const Vec (&values)[Count],
                            Vec (&grads)[Count]) {
    if (Kind == kDrop)
      return;
    Vec* const column = opaque(source_grad + x);
    const Clamp& source = constants.source;
    repeat<Count>([&](int i) SDC_INLINE_LAMBDA {
      const int64_t start = first + i * step;
      Vec g = Kind == kComplete ? grads[i] + column[start] : grads[i];
      // A clamped value sits on its bound.
      g = masked<Masked>(source_live, start + x,
                         strictly_between(values[i], source.low, source.high, g));
      sums[kPlainSum] += g;
      sums[kWeightedSum] += g * (opaque(source_raw + x)[start] - constants.center);
      grads[i] = Kind == kAdd ? column[start] + g : g;
    });
    repeat<Count>([&](int i) SDC_INLINE_LAMBDA {
      store(column + first + i * step, grads[i], Kind == kOverwriteUncached);
    });
  }
};

template <int Stride, bool Masked, Outcome Kind>
__attribute__((noinline)) void patch_backward(const BandShare& share, Range rows,
                                              const ChannelPlanes& planes,
                                              const ChannelConstants& constants, float* totals) {
  BackwardChannel<Stride, Masked, Kind> channel{planes, share, constants};
  bands::backward<Stride>(share, rows, channel, channel.sums);
  Vec sums[kTotals];
  repeat<kTotals>([&](int i) SDC_INLINE_LAMBDA { sums[i] = channel.sums[i]; });
  sum_each<kTotals>(sums, totals);
}

// `patch_backward` for one stride and mask, by outcome.
using PatchKernels = std::array<decltype(&patch_backward<1, false, kDrop>), kComplete + 1>;

template <int Stride, bool Masked>
constexpr PatchKernels kPatchKernels = table<kComplete + 1>([]<int I>() {
  constexpr bool kSameAsOverwrite = I == kOverwriteUncached && !kFillsCacheLines;
  return &patch_backward<Stride, Masked, (kSameAsOverwrite ? kOverwrite : Outcome(I))>;
});

// For the first of a source channel's results, or for a later one.
Outcome outcome_of(const Worker& worker, ChannelRun run, int multiplier, bool first) {
  const Node& source = worker.node(run.value);
  if (!source.needs_grad)
    return kDrop;
  if (run.overwrite && first)
    return source.uncached && multiplier == 1 ? kOverwriteUncached : kOverwrite;
  return run.completes ? kComplete : kAdd;
}

// The results of one run of sources, which starts at source channel `at`.
void run_backward(const Worker& worker, int index, const BandShare& share,
                  const PatchKernels& kernels, ChannelRun run, int at) {
  const bool source_needs_grad = worker.node(run.value).needs_grad;
  float* const weight_grads = worker.weight_grad(index);
  if (!source_needs_grad && !weight_grads)
    return;
  const NodePlan& from = worker.plan.nodes[run.value];
  const ChannelAffine own = worker.call.own_affines[index];
  const ChannelAffine affine = worker.call.own_affines[run.value];
  const bool normed = share.node.takes_statistics();
  const bool takes_sums = from.gradient.completer < 0 || run.completes;
  const Rows source_grads = source_needs_grad ? worker.gradients(run) : worker.scratch_rows(0);
  // Planes on which nothing depends may not be there; any numbers will then do.
  const Rows sources = from.gradient.reads_raw || weight_grads ? worker.planes(run) : source_grads;
  const auto first_kernel = kernels[outcome_of(worker, run, share.multiplier, /*first=*/true)];
  const auto later_kernel = kernels[outcome_of(worker, run, share.multiplier, /*first=*/false)];

  ChannelConstants constants{.source = Clamp(from.value.pending_activation)};
  for (int i = 0; i < run.size; ++i) {
    constants.source.set_affine(affine.scale, affine.shift, run.channel + i);
    constants.center = splat(affine.center[run.channel + i]);
    ChannelSums& sums = worker.sums[from.first_channel + run.channel + i];
    for (int j = 0; j < share.multiplier; ++j) {
      const int c = (at + i) * share.multiplier + j;
      // The scale is left out of the sweep, and goes into the taps and the totals instead.
      const float scale = own.scale[c];
      const float* weights = share.weights(c);
      repeat<kTaps>([&](int t)
                        SDC_INLINE_LAMBDA { constants.taps[t] = splat(weights[t] * scale); });
      if (normed) {
        constants.slope = splat(own.slope[c]);
        constants.offset = splat(own.offset[c]);
      }
      const Vec* grad = worker.gradient(index, c);
      const ChannelPlanes planes{.source_raw = sources[i],
                                 .grad = grad,
                                 .raw = normed ? worker.plane(index, c) : grad,
                                 .source_grad = source_grads[i],
                                 .source_live = worker.live(run.value).lanes.data(),
                                 .live = worker.live(index).lanes.data()};
      const auto kernel = j == 0 ? first_kernel : later_kernel;
      share.for_each_patch([&](Range rows) {
        float totals[kTotals];
        kernel(share, rows, planes, constants, totals);
        if (weight_grads) {
          for (int t = 0; t < kTaps; ++t)
            weight_grads[c * kTaps + t] += totals[t] * scale;
        }
        if (takes_sums) {
          sums.plain += totals[kPlainSum];
          sums.weighted += totals[kWeightedSum];
        }
      });
    }
  }
}

}  // namespace
}  // namespace depthwise3x3

void depthwise3x3_backward(const Worker& worker, int index) {
  using namespace depthwise3x3;
  const BandShare share(worker, index);
  const PatchKernels* kernels = nullptr;
  share.specialise(
      [&](auto stride, auto is_masked) { kernels = &kPatchKernels<stride, is_masked>; });
  for_each_run(share.node.sources, share.sources, [&](ChannelRun run, int at) {
    run_backward(worker, index, share, *kernels, run, at);
  });
}

}  // namespace sdc
