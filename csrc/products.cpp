#include "products.h"

namespace sdc {
namespace {

constexpr int kTallest = kRegisters == 32 ? 8 : 6;

// The most columns whose accumulators fit in registers beside one row of operands.
constexpr int columns_for(int rows) {
  for (int columns : {8, 4, 3})
    if (rows * columns + (rows > 1 ? columns : 0) + 1 <= kRegisters) return columns;
  return 2;
}

// Calls tile(first, size as a constant) over [0, count), in tiles of Size and then of what is left.
template <int Size, class Tile>
SDC_INLINE void in_tiles(int first, int count, Tile tile) {
  for (; first + Size <= count; first += Size) tile(first, std::integral_constant<int, Size>{});
  if constexpr (Size > 1) in_tiles<(Size > 4 ? 4 : Size - 1)>(first, count, tile);
}

// Calls body(first row, row count as a constant, indexed as a constant) over even tiles of rows.
template <class Body>
SDC_INLINE void in_row_tiles(const Product& product, int tallest, Body body) {
  for (int first = 0, tiles = (product.row_count + tallest - 1) / tallest; tiles > 0; --tiles) {
    const int left = product.row_count - first,
              rows = left >= tiles * tallest ? tallest : (left + tiles - 1) / tiles;
    dispatch<kTallest>(rows - 1, [&](auto less) SDC_INLINE_LAMBDA {
      dispatch<2>(product.phase != nullptr, [&](auto indexed) SDC_INLINE_LAMBDA {
        body(first, std::integral_constant<int, less + 1>{}, indexed);
      });
    });
    first += rows;
  }
}

template <int M, bool Indexed>
__attribute__((noinline)) void multiply_rows(const Product& product, int first_row,
                                             const float* weights, bool accumulate) {
  const Rows rows = product.rows.from(first_row);
  const Vec* const* inputs = product.inputs;
  const int *columns = product.weight_columns, depth = product.depth;
  const float* row_weights[M];
  unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
    row_weights[m] = weights + product.weight_rows[first_row + m];
  });
  in_tiles<columns_for(M)>(0, product.pixels, [&](int first, auto size) SDC_INLINE_LAMBDA {
    constexpr int N = size;
    int64_t cells[N];
    Vec sums[M * N];
    const auto output = [&](int i) SDC_INLINE_LAMBDA -> Vec& {
      return rows[i / N][Indexed ? product.phase->pixels[first + i % N] : int64_t{first} + i % N];
    };
    unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
      cells[n] = Indexed ? product.phase->cells[first + n] : int64_t{first} + n;
    });
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
    for (int k = 0; k < depth; ++k) {
      const Vec* input = inputs[k];
      const int64_t column = columns[k];
      Vec x[N];
      unroll<N>([&](auto n) SDC_INLINE_LAMBDA { x[n] = input[cells[n]]; });
      unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
        const Vec weight = splat(row_weights[m][column]);
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] += weight * x[n]; });
      });
    }
    if (accumulate) unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] += output(i); });
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { output(i) = sums[i]; });
  });
}

template <int M, bool Indexed>
__attribute__((noinline)) void correlate_rows(const Product& product, int first_row,
                                              float* weight_grads) {
  const Rows rows = product.rows.from(first_row);
  const int *cells = nullptr, *pixels = nullptr, count = product.pixels;
  if (Indexed) cells = product.phase->cells.data(), pixels = product.phase->pixels.data();
  in_tiles<M == 1 ? 9 : columns_for(M)>(
      0, product.depth, [&](int first, auto size) SDC_INLINE_LAMBDA {
        constexpr int N = size;
        const Vec* inputs[N];
        Vec sums[M * N];
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA { inputs[n] = product.inputs[first + n]; });
        unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
        for (int64_t j = 0; j < count; ++j) {
          const int64_t cell = Indexed ? cells[j] : j, pixel = Indexed ? pixels[j] : j;
          Vec x[N];
          unroll<N>([&](auto n) SDC_INLINE_LAMBDA { x[n] = inputs[n][cell]; });
          unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
            const Vec y = rows[m][pixel];
            unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] += y * x[n]; });
          });
        }
        float totals[M * N];
        sum_each<M * N>(sums, totals);
        for (int m = 0; m < M; ++m) {
          float* row = weight_grads + product.weight_rows[first_row + m];
          for (int n = 0; n < N; ++n) row[product.weight_columns[first + n]] += totals[m * N + n];
        }
      });
}

}  // namespace

void multiply(const Product& product, const float* weights, bool accumulate) {
  in_row_tiles(product, product.pixels < 4 ? kTallest : 6,
               [&](int first, auto rows, auto indexed) SDC_INLINE_LAMBDA {
                 multiply_rows<rows, indexed>(product, first, weights, accumulate);
               });
}

void correlate(const Product& product, float* weight_grads) {
  in_row_tiles(product, 6, [&](int first, auto rows, auto indexed) SDC_INLINE_LAMBDA {
    if constexpr (rows <= 6) correlate_rows<rows, indexed>(product, first, weight_grads);
  });
}

}  // namespace sdc
