#include "kernels/depthwise_rows.h"

namespace sdc {
namespace {

constexpr int kWidest = kRegisters == 32 ? 12 : 8;
constexpr int kSegmentKinds = std::size(kSegments);

template <int Count>
SDC_INLINE void prefetch_next(const Vec*& stream) {
  prefetch_bytes<Count * sizeof(Vec)>(stream);
  stream += Count;
}

// Adds one run of taps to the sums of N adjacent pixels.
template <int Taps, int Step, int Sets, int N>
SDC_INLINE void add_segment(const Vec* cells, const float* taps, Vec (&sums)[Sets][N]) {
  Vec weights[Taps];
  repeat<Taps>([&](int tap) SDC_INLINE_LAMBDA { weights[tap] = splat(taps[tap]); });
  repeat<(N - 1) * Step + Taps>([&](int x) SDC_INLINE_LAMBDA {
    if (x % Step < Taps) {
      const Vec cell = Taps > Step ? in_register(cells[x]) : cells[x];
      repeat<Taps>([&](int tap) SDC_INLINE_LAMBDA {
        const int offset = x - tap;
        if (offset >= 0 && offset % Step == 0 && offset / Step < N)
          sums[tap % Sets][offset / Step] += weights[tap] * cell;
      });
    }
  });
}

// N pixels of each row, from column `first`.
template <int Taps, int Step, int N>
void filter_columns(const PackedPhase& packed, Range group, int first, const float* taps,
                    Vec* results, bool accumulate, Prefetches& prefetches) {
  // A few pixels have too few sums to fill the pipelines, so alternate taps get their own.
  constexpr int kSets = 2 * N <= kWidest && Taps > 1 ? 2 : 1;
  const Phase& phase = packed.phase;
  const Vec* const cells = packed.cells;
  const int* const starts = phase.cells.data();
  const int* const places = phase.pixels.data();
  const int* const tap_cells = phase.tap_cells.data();
  const int64_t pixels = phase.pixels.size();
  const int64_t width = phase.width;
  const int64_t pixel_step = packed.pixel_step;
  Prefetches ahead = prefetches;
  for (int64_t pixel = first; pixel < pixels; pixel += width) {
    Vec sums[kSets][N];
    repeat<kSets * N>([&](int i) SDC_INLINE_LAMBDA { sums[i / N][i % N] = Vec{}; });
    const Vec* const corner = cells + starts[pixel];
    for (int64_t tap = group.begin; tap < group.end; tap += Taps)
      add_segment<Taps, Step>(opaque(corner + tap_cells[tap]), taps + tap, sums);
    prefetch_next<N * Step * Step>(ahead.first);
    prefetch_next<N>(ahead.second);
    Vec* const row = results + places[pixel];
    if constexpr (kSets == 2)
      repeat<N>([&](int n) SDC_INLINE_LAMBDA { sums[0][n] += sums[1][n]; });
    if (accumulate)
      repeat<N>([&](int n) SDC_INLINE_LAMBDA { sums[0][n] += row[n * pixel_step]; });
    Vec* to = row;
    repeat<N>([&](int n) SDC_INLINE_LAMBDA {
      *to = sums[0][n];
      to = opaque(to + pixel_step);
    });
  }
  prefetches = ahead;
}

// By segment, then by cell step, then by width.
constexpr auto kFilters = table<kSegmentKinds * 2 * kWidest>([]<int I>() {
  return filter_columns<kSegments[I / kWidest / 2], I / kWidest % 2 + 1, I % kWidest + 1>;
});

// The sums for some runs of taps, each `Taps` long, stay in registers through a whole patch.
constexpr int kMostTapSums = kRegisters == 32 ? 25 : 10;
constexpr int kMostRuns = 5;
constexpr int kGradientPixels = 4;

constexpr int most_runs(int taps) { return std::min(kMostTapSums / taps, kMostRuns); }

template <int Taps, int Runs>
class TapGradients {
 public:
  static void run(const PackedPhase& packed, int first_tap, const Vec* values, float* weight_grads,
                  Prefetches ahead) {
    const Phase& phase = packed.phase;
    TapGradients gradients(packed, first_tap, ahead);
    const int64_t pixels = phase.pixels.size();
    const int width = phase.width;
    for (int64_t pixel = 0; pixel < pixels; pixel += width) {
      const Vec* const corner = packed.cells + phase.cells[pixel];
      const Vec* const row = values + phase.pixels[pixel];
      in_microtiles<kGradientPixels>(0, width, [&](int64_t x, auto size) SDC_INLINE_LAMBDA {
        gradients.template add<size>(corner + x, row + x * gradients.pixel_step_);
      });
    }
    Vec sums[Runs * Taps];
    repeat<Runs * Taps>([&](int i) SDC_INLINE_LAMBDA { sums[i] = gradients.sums_[i]; });
    float totals[Runs * Taps];
    sum_each<Runs * Taps>(sums, totals);
    for (int tap = 0; tap < Runs * Taps; ++tap)
      weight_grads[phase.tap_weights[first_tap + tap]] += totals[tap];
  }

 private:
  SDC_INLINE TapGradients(const PackedPhase& packed, int first_tap, Prefetches ahead)
      : pixel_step_(packed.pixel_step), ahead_(ahead) {
    repeat<Runs>([&](int run) SDC_INLINE_LAMBDA {
      starts_[run] = packed.phase.tap_cells[first_tap + run * Taps];
    });
    repeat<Runs * Taps>([&](int i) SDC_INLINE_LAMBDA { sums_[i] = Vec{}; });
  }

  template <int N>
  SDC_INLINE void add(const Vec* corner, const Vec* row) {
    Vec values[N];
    repeat<N>([&](int n) SDC_INLINE_LAMBDA { values[n] = in_register(row[n * pixel_step_]); });
    prefetch_next<N>(ahead_.first);
    prefetch_next<N>(ahead_.second);
    repeat<Runs>([&](int run) SDC_INLINE_LAMBDA {
      add_run(opaque(corner + starts_[run]), values, sums_ + run * Taps);
    });
  }

  template <int N>
  SDC_INLINE static void add_run(const Vec* cells, const Vec (&values)[N], Vec* sums) {
    repeat<N + Taps - 1>([&](int x) SDC_INLINE_LAMBDA {
      const Vec cell = in_register(cells[x]);
      repeat<Taps>([&](int tap) SDC_INLINE_LAMBDA {
        if (x >= tap && x - tap < N)
          sums[tap] += values[x - tap] * cell;
      });
    });
  }

  const int64_t pixel_step_;
  Prefetches ahead_;
  int64_t starts_[Runs];
  Vec sums_[Runs * Taps];
};

// By segment, then by the number of runs.
constexpr auto kTapGradients = table<kSegmentKinds * kMostRuns>([]<int I>() {
  constexpr int kTaps = kSegments[I / kMostRuns];
  return TapGradients<kTaps, std::min(I % kMostRuns + 1, most_runs(kTaps))>::run;
});

}  // namespace

void filter_rows(const PackedPhase& packed, const float* taps, Vec* results, bool accumulate,
                 Prefetches& ahead) {
  // Pixels that lie further apart share few cells, and go one by one.
  const bool is_near = packed.cell_step <= 2;
  const int step_index = is_near ? packed.cell_step - 1 : 0;
  for (const TapGroup& group : packed.phase.groups) {
    const auto* by_width = &kFilters[(group.segment * 2 + step_index) * kWidest];
    const bool adds = accumulate || group.taps.begin > 0;
    // The first group does the prefetching.
    Prefetches at_hand{.first = packed.cells, .second = results};
    const auto filter = [&](Range columns) {
      by_width[columns.size() - 1](packed, group.taps, columns.begin, taps, results, adds,
                                   group.taps.begin ? at_hand : ahead);
    };
    if (is_near) {
      in_even_parts(packed.phase.width, kWidest, filter);
    } else {
      in_even_parts(packed.phase.width, 1, filter);
    }
  }
}

void add_tap_gradients(const PackedPhase& packed, const Vec* values, float* weight_grads,
                       Prefetches ahead) {
  for (const TapGroup& group : packed.phase.groups) {
    const int taps = kSegments[group.segment];
    in_even_parts(group.taps.size() / taps, most_runs(taps), [&](Range runs) {
      kTapGradients[group.segment * kMostRuns + runs.size() - 1](
          packed, group.taps.begin + runs.begin * taps, values, weight_grads, ahead);
    });
  }
}

}  // namespace sdc
