#include "products.h"

namespace sdc {
namespace {

// Rows in a register tile: as a rule, and where there are too few pixels to fill it.
constexpr int kTall = 6, kTallest = kRegisters == 32 ? 8 : 6;

// The most columns whose accumulators fit in registers beside one row of operands.
constexpr int columns_for(int rows, bool activating) {
  const int spare = activating && kRegisters == 32 ? 4 : 1;
  for (int columns : {8, 4, 3})
    if (rows * columns + (rows > 1 ? columns : 0) + spare <= kRegisters) return columns;
  return 2;
}

// Calls tile(first, size as a constant) over [0, count), in tiles of Size and then of what is left.
template <int Size, class Tile>
SDC_INLINE void in_tiles(int first, int count, Tile tile) {
  for (; first + Size <= count; first += Size) tile(first, std::integral_constant<int, Size>{});
  if constexpr (Size > 1) in_tiles<(Size > 4 ? 4 : Size - 1)>(first, count, tile);
}

// A product walks too many rows at once for the hardware to prefetch them.
template <int Column>
SDC_INLINE void prefetch_ahead(const Vec* vector) {
  if (Column * sizeof(Vec) % 64 == 0)
    __builtin_prefetch(reinterpret_cast<const char*>(vector) + 768);
}

// How a product finds its operands. kKeeping activates them too, and keeps them for later tiles.
enum Access { kFlat, kIndexed, kKeeping, kActivating, kFetching };

Access access_of(const Product& product) { return product.phase ? kIndexed : kFlat; }

template <int M, int How>
void multiply_rows(const Product& product, int first_row, const float* weights, bool accumulate,
                   const Pending* pending, int64_t offset) {
  constexpr bool kActivates = How == kKeeping || How == kActivating;
  const Rows rows = product.rows.from(first_row);
  const Vec* const* inputs = product.inputs;
  const int *columns = product.weight_columns, depth = product.depth;
  const float* row_weights[M];
  unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
    row_weights[m] = weights + product.weight_rows[first_row + m];
  });
  const float* next_weights = row_weights[M - 1] + depth * (M + 1);
  Clamp clamp(kActivates ? pending->activation : kLinear);
  in_tiles<columns_for(
      M, kActivates)>(0, product.pixels, [&](int64_t first, auto size) SDC_INLINE_LAMBDA {
    constexpr int N = size;
    int64_t cells[N];
    Vec sums[M * N];
    const auto output = [&](int i) SDC_INLINE_LAMBDA -> Vec& {
      return rows[i / N][How == kIndexed ? product.phase->pixels[first + i % N] : first + i % N];
    };
    unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
      cells[n] = How == kIndexed ? product.phase->cells[first + n] : n;
    });
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
    const float *scales = nullptr, *shifts = nullptr;
    Vec* kept = nullptr;
    if (kActivates)
      scales = pending->scales, shifts = pending->shifts, kept = pending->values.first + first;
    for (int64_t k = 0; k < depth; ++k) {
      const Vec* input = How == kIndexed ? inputs[k] : opaque(inputs[k] + offset + first);
      const int64_t column = columns[k];
      // With so few pixels, the weights are the stream to keep up with.
      if (N <= 2 && M == kTallest) __builtin_prefetch(next_weights + k * M);
      Vec x[N];
      unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
        x[n] = input[cells[n]];
        if (kActivates || How == kFetching) prefetch_ahead<n>(input + cells[n]);
      });
      if constexpr (kActivates) {
        clamp.take(scales, shifts, k);
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
          x[n] = clamp(x[n]);
          if (How == kKeeping) kept[k * kPendingPixels + n] = x[n];
        });
      }
      unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
        const Vec weight = splat(row_weights[m][column]);
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] += weight * x[n]; });
      });
    }
    if (accumulate) unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] += output(i); });
    if (product.scales) {
      Clamp finish(product.activation);
      unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
        finish.take(product.scales, product.shifts, first_row + m);
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] = finish(sums[m * N + n]); });
      });
    }
    if (kFillsCacheLines && product.uncached)
      return unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { store_uncached(&output(i), sums[i]); });
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA {
      output(i) = sums[i];
      if (How != kIndexed && N > 2) prefetch_ahead<i % N>(&output(i));
    });
  });
}

// Over some of the inputs.
template <int M, int How>
void correlate_rows(const Product& product, int first_row, Range depth, float* weight_grads,
                    const Pending* pending) {
  const Rows rows = product.rows.from(first_row);
  const int *cells = nullptr, *pixels = nullptr, count = product.pixels;
  if (How == kIndexed) cells = product.phase->cells.data(), pixels = product.phase->pixels.data();
  Clamp clamp(How == kKeeping ? pending->activation : kLinear);
  const Rows kept = How == kKeeping ? pending->values.from(first_row) : rows;
  in_tiles<M == 1 ? 9 : columns_for(M, How == kKeeping)>(
      depth.begin, depth.end, [&](int first, auto size) SDC_INLINE_LAMBDA {
        constexpr int N = size;
        const Vec* inputs[N];
        Vec sums[M * N];
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA { inputs[n] = product.inputs[first + n]; });
        unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
        const float *scales = nullptr, *shifts = nullptr;
        if (How == kKeeping)
          scales = pending->scales + first_row, shifts = pending->shifts + first_row;
        for (int64_t j = 0; j < count; ++j) {
          const int64_t cell = How == kIndexed ? cells[j] : j,
                        pixel = How == kIndexed ? pixels[j] : j;
          Vec x[N];
          unroll<N>([&](auto n) SDC_INLINE_LAMBDA { x[n] = inputs[n][cell]; });
          unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
            Vec y = rows[m][pixel];
            if (How == kKeeping) prefetch_ahead<0>(rows[m] + pixel);
            if constexpr (How == kKeeping) clamp.take(scales, shifts, m), kept[m][j] = y = clamp(y);
            unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] += y * x[n]; });
          });
        }
        float totals[M * N];
        sum_each<M * N>(sums, totals);
        const int *weight_rows = product.weight_rows + first_row,
                  *columns = product.weight_columns + first;
        unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA {
          weight_grads[int64_t{weight_rows[i / N]} + columns[i % N]] += totals[i];
        });
      });
}

// The kernels by access, then by row count.
constexpr auto kMultiply = table<(kFetching + 1) * kTallest>(
    []<int I>() { return multiply_rows<I % kTallest + 1, I / kTallest>; });
constexpr auto kCorrelate =
    table<(kKeeping + 1) * kTall>([]<int I>() { return correlate_rows<I % kTall + 1, I / kTall>; });
auto multiplier(Access how, Range rows) { return kMultiply[how * kTallest + rows.size() - 1]; }
auto correlator(Access how, Range rows) { return kCorrelate[how * kTall + rows.size() - 1]; }

}  // namespace

void multiply(const Product& product, const float* weights, bool accumulate,
              const Pending* of_inputs) {
  const int tallest = product.pixels < 4 ? kTallest : kTall;
  if (!of_inputs) {
    return in_even_parts(product.row_count, tallest, [&](Range rows) {
      const bool fetches = product.distant && rows.begin == 0;
      multiplier(fetches ? kFetching : access_of(product), rows)(product, rows.begin, weights,
                                                                 accumulate, nullptr, 0);
    });
  }
  if (product.row_count <= kTallest)
    return multiplier(kActivating, {0, product.row_count})(product, 0, weights, accumulate,
                                                           of_inputs, 0);
  // A few pixels at a time, so that the values stay in L1 for the other rows.
  Product raw = product, activated = product;
  activated.inputs = of_inputs->value_pointers;
  for (int first = 0; first < product.pixels; first += kPendingPixels) {
    raw.pixels = activated.pixels = std::min(kPendingPixels, product.pixels - first);
    raw.rows.first = activated.rows.first = product.rows.first + first;
    in_even_parts(product.row_count, tallest, [&](Range rows) {
      const bool leads = rows.begin == 0;
      multiplier(leads ? kKeeping : kFlat, rows)(leads ? raw : activated, rows.begin, weights,
                                                 accumulate, of_inputs, leads ? first : 0);
    });
  }
}

void multiply_vector(const float* weights, int rows, const float* inputs, int depth, float* results,
                     int64_t pitch) {
  in_tiles<4>(0, rows, [&](int first, auto size) SDC_INLINE_LAMBDA {
    Vec sums[size] = {};
    for (int k = 0; k < depth; k += kLanes) {
      const int count = std::min(kLanes, depth - k);
      const Vec x = load_first<Vec>(inputs + k, count);
      unroll<size>([&](auto i) SDC_INLINE_LAMBDA {
        const float* row = weights + int64_t{first + i} * depth + k;
        __builtin_prefetch(row + size * depth);
        sums[i] += x * load_first<Vec>(row, count);
      });
    }
    float totals[size];
    sum_each<size>(sums, totals);
    for (int i = 0; i < size; ++i) results[(first + i) * pitch] = totals[i];
  });
}

void correlate(const Product& product, float* weight_grads, const Pending* of_rows) {
  Product activated = product;
  if (of_rows) activated.rows = of_rows->values;
  in_even_parts(product.row_count, kTall, [&](Range rows) {
    const int leading = of_rows ? std::min(product.depth, columns_for(rows.size(), true)) : 0;
    if (leading)
      correlator(kKeeping, rows)(product, rows.begin, {0, leading}, weight_grads, of_rows);
    correlator(access_of(product), rows)(activated, rows.begin, {leading, product.depth},
                                         weight_grads, nullptr);
  });
}

}  // namespace sdc
