#include "kernels/depthwise_rows.h"

namespace sdc {
namespace {

constexpr int kWidest = kRegisters == 32 ? 12 : 8;

// Adds one row of taps to the sums of N adjacent pixels.
template <int Kernel, int Stride, int Sets, int N>
SDC_INLINE void add_kernel_row(const Vec* cells, const float* taps, Vec (&sums)[Sets][N]) {
  Vec weights[Kernel];
  unroll<Kernel>([&](auto kx) SDC_INLINE_LAMBDA { weights[kx] = splat(taps[kx]); });
  unroll<(N - 1) * Stride + Kernel>([&](auto x) SDC_INLINE_LAMBDA {
    const Vec cell = cells[x];
    unroll<Kernel>([&](auto kx) SDC_INLINE_LAMBDA {
      constexpr int offset = x - kx;
      if constexpr (offset >= 0 && offset % Stride == 0 && offset / Stride < N)
        sums[kx % Sets][offset / Stride] += weights[kx] * cell;
    });
  });
}

// N pixels of each row of a patch, from column `first`, under some rows of the kernel. The taps are
// in the order of the cells.
template <int Kernel, int Stride, int N>
void filter_columns(const RowFilter& filter, Range rows, int first, const Vec* cells,
                    const float* taps, Vec* results) {
  // A few pixels have too few sums to fill the pipelines, so alternate taps get their own.
  constexpr int kSets = 2 * N <= kWidest ? 2 : 1;
  const std::vector<int>& starts = filter.packing.phases[0].cells;
  const int64_t pitch = filter.packing.pitch;
  const int64_t width = filter.stencil.to.tile_width;
  const int64_t pixels = starts.size();
  for (int64_t pixel = first; pixel < pixels; pixel += width) {
    Vec sums[kSets][N] = {};
    const Vec* row = cells + starts[pixel] + rows.begin * pitch;
    for (int ky = rows.begin; ky < rows.end; ++ky) {
      add_kernel_row<Kernel, Stride>(row, taps + ky * Kernel, sums);
      row += pitch;
    }
    unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
      const Vec sum = kSets == 2 ? sums[0][n] + sums[kSets - 1][n] : sums[0][n];
      results[pixel + n] = filter.accumulate ? results[pixel + n] + sum : sum;
    });
  }
}

// By kernel size (3, 5 or 7), then by stride, then by width.
constexpr auto kFilters = table<3 * 2 * kWidest>([]<int I>() {
  return filter_columns<I / kWidest / 2 * 2 + 3, I / kWidest % 2 + 1, I % kWidest + 1>;
});

}  // namespace

void filter_rows(const RowFilter& filter, const Vec* cells, const float* weights, Vec* results) {
  const Stencil& stencil = filter.stencil;
  // A transposed sweep lists its taps from the last cell to the first.
  float reversed[7 * 7];
  if (stencil.transposed) {
    std::reverse_copy(weights, weights + stencil.kernel * stencil.kernel, reversed);
    weights = reversed;
  }
  const std::vector<int>& taps = filter.packing.phases[0].tap_cells;
  const auto [low, high] = std::minmax(taps.front(), taps.back());
  const Range rows{low / filter.packing.pitch, high / filter.packing.pitch + 1};
  const auto* by_width = &kFilters[(stencil.kernel - 3 + stencil.stride - 1) * kWidest];
  in_even_parts(stencil.to.tile_width, kWidest, [&](Range columns) {
    by_width[columns.size() - 1](filter, rows, columns.begin, cells, weights, results);
  });
}

}  // namespace sdc
