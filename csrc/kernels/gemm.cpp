// A microtile is the M x N sums that one loop keeps in registers.
#include "kernels/gemm.h"

#include "kernels/activations.h"

namespace sdc {
namespace {

// Rows in a microtile: as a rule, and where there are too few pixels to fill it.
constexpr int kTall = 6;
constexpr int kTallest = kRegisters == 32 ? 8 : 6;

// The most columns whose sums fit in registers beside one row of operands.
constexpr int columns_for(int rows, int spare = 1) {
  for (int columns : {8, 4, 3}) {
    if (rows * columns + (rows > 1 ? columns : 0) + spare <= kRegisters)
      return columns;
  }
  return 2;
}

// A gemm walks too many rows at once for the hardware to prefetch them.
SDC_INLINE void prefetch_ahead(int column, const Vec* vector) {
  constexpr int kBytesAhead = 768;
  if (column * sizeof(Vec) % kCacheLine == 0)
    __builtin_prefetch(reinterpret_cast<const char*>(vector) + kBytesAhead);
}

// How a gemm loads its operands.
enum Access {
  kFlat,       // Pixel after pixel.
  kIndexed,    // Through a phase's tables.
  kFetching,   // Flat, with prefetches.
  kStreaming,  // Flat, with so few pixels that the weights are the stream to keep up with.
  kClamping,   // As kFetching, through a pending clamp.
};

// To the second cache, since a patch would not fit in the first.
template <int Count>
SDC_INLINE void prefetch_later(const Vec* first) {
  repeat<ceil_div(Count * sizeof(Vec), kCacheLine)>([&](int line) SDC_INLINE_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const char*>(first) + kCacheLine * line, 0, 2);
  });
}

Upcoming::Share take_upcoming(const Gemm& gemm, int64_t work, int most) {
  return gemm.upcoming ? gemm.upcoming->take(work, most) : Upcoming::Share{};
}

Access access_of(const Gemm& gemm) { return gemm.phase ? kIndexed : kFlat; }

// M rows of `multiply`. A microtile's columns are pixels.
template <int M, Access How>
class RowProducts {
 public:
  static void run(const Gemm& gemm, int first_row, const float* weights, bool accumulate) {
    RowProducts rows(gemm, first_row, weights);
    const Upcoming::Share later = take_upcoming(gemm, int64_t{M} * gemm.depth, 4 * gemm.depth);
    constexpr int kColumns = columns_for(M, How == kClamping ? 4 : 1);
    in_microtiles<kColumns>(0, gemm.pixels, [&](int64_t first, auto size) SDC_INLINE_LAMBDA {
      if constexpr (How == kFlat || How == kStreaming) {
        for (const Vec* plane : later.planes)
          prefetch_later<size>(plane + later.position + first);
      }
      rows.template microtile<size>(first, accumulate);
    });
  }

 private:
  SDC_INLINE RowProducts(const Gemm& gemm, int first_row, const float* weights)
      : gemm_(gemm),
        first_row_(first_row),
        rows_(gemm.rows.from(first_row)),
        inputs_(gemm.inputs),
        columns_(gemm.weight_columns),
        depth_(gemm.depth) {
    repeat<M>([&](int m)
                  SDC_INLINE_LAMBDA { weights_[m] = weights + gemm.weight_rows[first_row + m]; });
    if constexpr (How == kStreaming && M > 1)
      next_weights_ = weights_[M - 1] + (weights_[1] - weights_[0]) * (M + 1);
  }

  template <int N>
  SDC_INLINE void microtile(int64_t first, bool accumulate) {
    Vec sums[M * N];
    repeat<M * N>([&](int i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
    add_products<N>(first, sums);
    if (accumulate)
      repeat<M * N>([&](int i) SDC_INLINE_LAMBDA { sums[i] += output(i / N, first + i % N); });
    if (gemm_.scales)
      finish<N>(sums);
    write<N>(first, sums);
  }

  template <int N>
  SDC_INLINE void add_products(int64_t first, Vec (&sums)[M * N]) {
    int64_t cells[N];
    repeat<N>([&](int n) SDC_INLINE_LAMBDA {
      cells[n] = How == kIndexed ? gemm_.phase->cells[first + n] : n;
    });
    const PendingClamp pending = How == kClamping ? *gemm_.pending : PendingClamp{};
    Clamp clamp(pending.activation);
    for (int64_t k = 0; k < depth_; ++k) {
      const Vec* input = How == kIndexed ? inputs_[k] : opaque(inputs_[k] + first);
      const int64_t column = columns_[k];
      if (How == kStreaming && M > 1)
        __builtin_prefetch(next_weights_ + k * M);
      Vec x[N];
      repeat<N>([&](int n) SDC_INLINE_LAMBDA {
        x[n] = input[cells[n]];
        if (How == kFetching || How == kClamping)
          prefetch_ahead(n, input + cells[n]);
      });
      if constexpr (How == kClamping) {
        clamp.set_affine(pending.scales, pending.shifts, k);
        repeat<N>([&](int n) SDC_INLINE_LAMBDA { x[n] = clamp(x[n]); });
      }
      repeat<M>([&](int m) SDC_INLINE_LAMBDA {
        const Vec weight = splat(weights_[m][column]);
        repeat<N>([&](int n) SDC_INLINE_LAMBDA { sums[m * N + n] += weight * x[n]; });
      });
    }
  }

  // Applies the rows' own affine and clamp.
  template <int N>
  SDC_INLINE void finish(Vec (&sums)[M * N]) const {
    Clamp clamp(gemm_.activation);
    repeat<M>([&](int m) SDC_INLINE_LAMBDA {
      clamp.set_affine(gemm_.scales, gemm_.shifts, first_row_ + m);
      repeat<N>([&](int n) SDC_INLINE_LAMBDA { sums[m * N + n] = clamp(sums[m * N + n]); });
    });
  }

  template <int N>
  SDC_INLINE void write(int64_t first, const Vec (&sums)[M * N]) const {
    if (kFillsCacheLines && gemm_.uncached) {
      repeat<M * N>(
          [&](int i) SDC_INLINE_LAMBDA { store_uncached(&output(i / N, first + i % N), sums[i]); });
      return;
    }
    repeat<M * N>([&](int i) SDC_INLINE_LAMBDA { output(i / N, first + i % N) = sums[i]; });
    if (kFillsCacheLines && How != kIndexed && How != kStreaming && !gemm_.upcoming)
      repeat<M * N>(
          [&](int i) SDC_INLINE_LAMBDA { prefetch_ahead(i % N, &output(i / N, first + i % N)); });
  }

  SDC_INLINE Vec& output(int row, int64_t pixel) const {
    return rows_[row][How == kIndexed ? gemm_.phase->pixels[pixel] : pixel];
  }

  const Gemm& gemm_;
  int first_row_;
  // Copies, which stay in registers across stores.
  Rows rows_;
  const Vec* const* inputs_;
  const int* columns_;
  int depth_;
  const float* weights_[M];
  const float* next_weights_ = nullptr;
};

// M rows of `add_weight_gradient`. A microtile's columns are inputs.
template <int M, Access How>
class RowWeightGradients {
 public:
  static void run(const Gemm& gemm, int first_row, float* weight_grads) {
    RowWeightGradients rows(gemm, first_row);
    in_microtiles<columns_for(M)>(0, gemm.depth, [&](int first, auto size) SDC_INLINE_LAMBDA {
      rows.template microtile<size>(first, weight_grads);
    });
  }

 private:
  static constexpr int kLaterPlanes = 2;

  SDC_INLINE RowWeightGradients(const Gemm& gemm, int first_row)
      : gemm_(gemm),
        first_row_(first_row),
        rows_(gemm.rows.from(first_row)),
        count_(gemm.pixels),
        cells_(How == kIndexed ? gemm.phase->cells.data() : nullptr),
        pixels_(How == kIndexed ? gemm.phase->pixels.data() : nullptr) {}

  template <int N>
  SDC_INLINE void microtile(int first, float* weight_grads) {
    Vec sums[M * N];
    repeat<M * N>([&](int i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
    add_products<N>(first, sums);
    float totals[M * N];
    sum_each<M * N>(sums, totals);
    const int* weight_rows = gemm_.weight_rows + first_row_;
    const int* columns = gemm_.weight_columns + first;
    repeat<M * N>([&](int i) SDC_INLINE_LAMBDA {
      weight_grads[int64_t{weight_rows[i / N]} + columns[i % N]] += totals[i];
    });
  }

  template <int N>
  SDC_INLINE void add_products(int first, Vec (&sums)[M * N]) {
    const Vec* inputs[N];
    repeat<N>([&](int n) SDC_INLINE_LAMBDA { inputs[n] = gemm_.inputs[first + n]; });
    // A share that is short of planes fetches what is at hand.
    const Upcoming::Share later = take_upcoming(gemm_, M * N, kLaterPlanes);
    const Vec* fetched[kLaterPlanes];
    repeat<kLaterPlanes>([&](int i) SDC_INLINE_LAMBDA {
      fetched[i] = i < std::ssize(later.planes) ? later.planes[i] + later.position : inputs[0];
    });
    for (int64_t j = 0; j < count_; ++j) {
      if constexpr (How == kFlat)
        repeat<kLaterPlanes>([&](int i) SDC_INLINE_LAMBDA { prefetch_later<1>(fetched[i] + j); });
      const int64_t cell = How == kIndexed ? cells_[j] : j;
      const int64_t pixel = How == kIndexed ? pixels_[j] : j;
      Vec x[N];
      repeat<N>([&](int n) SDC_INLINE_LAMBDA { x[n] = in_register(inputs[n][cell]); });
      repeat<M>([&](int m) SDC_INLINE_LAMBDA {
        const Vec y = in_register(rows_[m][pixel]);
        repeat<N>([&](int n) SDC_INLINE_LAMBDA { sums[m * N + n] += y * x[n]; });
      });
    }
  }

  const Gemm& gemm_;
  int first_row_;
  // Copies, which stay in registers across stores.
  Rows rows_;
  int count_;
  const int* cells_;
  const int* pixels_;
};

// By access, then by row count.
constexpr auto kProducts = table<(kClamping + 1) * kTallest>(
    []<int I>() { return RowProducts<I % kTallest + 1, Access(I / kTallest)>::run; });
constexpr auto kWeightGradients = table<(kIndexed + 1) * kTall>(
    []<int I>() { return RowWeightGradients<I % kTall + 1, Access(I / kTall)>::run; });

template <int M>
SDC_INLINE void gemv_rows(const float* weights, int first, const float* inputs, int depth,
                          float* results, int64_t pitch) {
  Vec sums[M] = {};
  for (int k = 0; k < depth; k += kLanes) {
    const int count = std::min(kLanes, depth - k);
    const Vec x = load_first<Vec>(inputs + k, count);
    repeat<M>([&](int i) SDC_INLINE_LAMBDA {
      const float* row = weights + int64_t{first + i} * depth + k;
      __builtin_prefetch(row + M * depth);
      sums[i] += x * load_first<Vec>(row, count);
    });
  }
  float totals[M];
  sum_each<M>(sums, totals);
  for (int i = 0; i < M; ++i)
    results[(first + i) * pitch] = totals[i];
}

}  // namespace

void multiply(const Gemm& gemm, const float* weights, bool accumulate) {
  if (gemm.pending) {
    in_even_parts(gemm.row_count, kRegisters == 32 ? kTallest : 4, [&](Range rows) {
      kProducts[kClamping * kTallest + rows.size() - 1](gemm, rows.begin, weights, accumulate);
    });
    return;
  }
  constexpr int kFewPixels = 1024 / sizeof(Vec);
  const bool streams = !gemm.phase && gemm.pixels <= kFewPixels;
  in_even_parts(gemm.row_count, gemm.pixels < 4 ? kTallest : kTall, [&](Range rows) {
    const bool fetches = gemm.distant && rows.begin == 0;
    const Access how = fetches ? kFetching : streams ? kStreaming : access_of(gemm);
    kProducts[how * kTallest + rows.size() - 1](gemm, rows.begin, weights, accumulate);
  });
}

void add_weight_gradient(const Gemm& gemm, float* weight_grads) {
  in_even_parts(gemm.row_count, kTall, [&](Range rows) {
    kWeightGradients[access_of(gemm) * kTall + rows.size() - 1](gemm, rows.begin, weight_grads);
  });
}

void gemv(const float* weights, int rows, const float* inputs, int depth, float* results,
          int64_t pitch) {
  in_microtiles<4>(0, rows, [&](int first, auto size) SDC_INLINE_LAMBDA {
    gemv_rows<size>(weights, first, inputs, depth, results, pitch);
  });
}

}  // namespace sdc
