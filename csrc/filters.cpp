#include "filters.h"

namespace sdc {
namespace {

constexpr int kWidest = kRegisters == 32 ? 12 : 8;

// N pixels of each row of a patch, from column `first`, under some rows of the kernel. The taps are
// in the order of the cells.
template <int Kernel, int Stride, int N>
void filter_columns(const RowFilter& filter, Range rows, int first, const Vec* cells,
                    const float* taps, Vec* results) {
  // A narrow tile has too few sums to fill the pipelines, so alternate taps get their own.
  constexpr int kSets = 2 * N <= kWidest ? 2 : 1;
  const std::vector<int>& starts = filter.window.phases[0].cells;
  const int64_t pitch = filter.window.pitch, width = filter.width, pixels = starts.size();
  for (int64_t pixel = first; pixel < pixels; pixel += width) {
    Vec sums[kSets][N] = {};
    const Vec* row = cells + starts[pixel] + rows.begin * pitch;
    for (int ky = rows.begin; ky < rows.end; ++ky, row += pitch) {
      Vec weights[Kernel];
      unroll<Kernel>([&](auto kx)
                         SDC_INLINE_LAMBDA { weights[kx] = splat(taps[ky * Kernel + kx]); });
      unroll<(N - 1) * Stride + Kernel>([&](auto x) SDC_INLINE_LAMBDA {
        const Vec cell = row[x];
        unroll<Kernel>([&](auto kx) SDC_INLINE_LAMBDA {
          constexpr int offset = x - kx;
          if constexpr (offset >= 0 && offset % Stride == 0 && offset / Stride < N)
            sums[kx % kSets][offset / Stride] += weights[kx] * cell;
        });
      });
    }
    unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
      const Vec sum = kSets == 2 ? sums[0][n] + sums[kSets - 1][n] : sums[0][n];
      results[pixel + n] = filter.accumulate ? results[pixel + n] + sum : sum;
    });
  }
}

// By kernel size, stride and tile width.
constexpr auto kFilters = table<3 * 2 * kWidest>([]<int I>() {
  return filter_columns<I / kWidest / 2 * 2 + 3, I / kWidest % 2 + 1, I % kWidest + 1>;
});

}  // namespace

void filter_rows(const RowFilter& filter, const Vec* cells, const float* weights, Vec* results) {
  // A transposed sweep lists its taps from the last cell to the first.
  float reversed[7 * 7];
  const int count = filter.kernel * filter.kernel;
  const bool transposed = filter.transposed;
  const std::vector<int>& taps = filter.window.phases[0].tap_cells;
  const auto [low, high] = std::minmax(taps.front(), taps.back());
  const Range rows{low / filter.window.pitch, high / filter.window.pitch + 1};
  if (transposed) std::reverse_copy(weights, weights + count, reversed);
  const auto* by_width = &kFilters[(filter.kernel - 3 + filter.stride - 1) * kWidest];
  in_even_parts(filter.width, kWidest, [&](Range columns) {
    by_width[columns.size() - 1](filter, rows, columns.begin, cells,
                                 transposed ? reversed : weights, results);
  });
}

}  // namespace sdc
