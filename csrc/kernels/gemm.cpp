// A microtile is the M x N sums that one loop keeps in registers.
#include "kernels/gemm.h"

#include "kernels/activations.h"

namespace sdc {
namespace {

// Rows in a microtile: as a rule, and where there are too few pixels to fill it.
constexpr int kTall = 6;
constexpr int kTallest = kRegisters == 32 ? 8 : 6;

// The most columns whose sums fit in registers beside one row of operands.
constexpr int columns_for(int rows, bool activating) {
  const int spare = activating && kRegisters == 32 ? 4 : 1;
  for (int columns : {8, 4, 3}) {
    if (rows * columns + (rows > 1 ? columns : 0) + spare <= kRegisters)
      return columns;
  }
  return 2;
}

// Calls body(first, size as a constant) from `first` to `end`, in steps of Size and then of less.
template <int Size, class Body>
SDC_INLINE void in_microtiles(int first, int end, Body body) {
  for (; first + Size <= end; first += Size)
    body(first, std::integral_constant<int, Size>{});
  if constexpr (Size > 1)
    in_microtiles<(Size > 4 ? 4 : Size - 1)>(first, end, body);
}

// A gemm walks too many rows at once for the hardware to prefetch them.
template <int Column>
SDC_INLINE void prefetch_ahead(const Vec* vector) {
  constexpr int kBytesAhead = 768;
  if (Column * sizeof(Vec) % kCacheLine == 0)
    __builtin_prefetch(reinterpret_cast<const char*>(vector) + kBytesAhead);
}

// How a gemm loads its operands.
enum Access {
  kFlat,        // Pixel after pixel.
  kIndexed,     // Through a phase's tables.
  kKeeping,     // Flat, through a pending clamp, keeping the values for later microtiles.
  kActivating,  // The same, keeping nothing.
  kFetching,    // Flat, with prefetches.
};

Access access_of(const Gemm& gemm) { return gemm.phase ? kIndexed : kFlat; }

// M rows of `multiply`. A microtile's columns are pixels.
template <int M, Access How>
class RowProducts {
 public:
  // The inputs are read from pixel `offset` on.
  static void run(const Gemm& gemm, int first_row, const float* weights, bool accumulate,
                  const PendingClamp* pending, int64_t offset) {
    RowProducts rows(gemm, first_row, weights, pending, offset);
    in_microtiles<columns_for(M, kActivates)>(0, gemm.pixels,
                                              [&](int64_t first, auto size) SDC_INLINE_LAMBDA {
                                                rows.template microtile<size>(first, accumulate);
                                              });
  }

 private:
  static constexpr bool kActivates = How == kKeeping || How == kActivating;

  SDC_INLINE RowProducts(const Gemm& gemm, int first_row, const float* weights,
                         const PendingClamp* pending, int64_t offset)
      : gemm_(gemm),
        pending_(pending),
        first_row_(first_row),
        offset_(offset),
        rows_(gemm.rows.from(first_row)),
        inputs_(gemm.inputs),
        columns_(gemm.weight_columns),
        depth_(gemm.depth),
        clamp_(kActivates ? pending->activation : Activation::kNone) {
    unroll<M>([&](auto m)
                  SDC_INLINE_LAMBDA { weights_[m] = weights + gemm.weight_rows[first_row + m]; });
    next_weights_ = weights_[M - 1] + depth_ * (M + 1);
  }

  template <int N>
  SDC_INLINE void microtile(int64_t first, bool accumulate) {
    Vec sums[M * N];
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
    add_products<N>(first, sums);
    if (accumulate)
      unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] += output(i / N, first + i % N); });
    if (gemm_.scales)
      finish<N>(sums);
    write<N>(first, sums);
  }

  template <int N>
  SDC_INLINE void add_products(int64_t first, Vec (&sums)[M * N]) {
    int64_t cells[N];
    unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
      cells[n] = How == kIndexed ? gemm_.phase->cells[first + n] : n;
    });
    const float* scales = kActivates ? pending_->scales : nullptr;
    const float* shifts = kActivates ? pending_->shifts : nullptr;
    Vec* kept = kActivates ? pending_->values.first + first : nullptr;
    for (int64_t k = 0; k < depth_; ++k) {
      const Vec* input = How == kIndexed ? inputs_[k] : opaque(inputs_[k] + offset_ + first);
      const int64_t column = columns_[k];
      // With so few pixels, the weights are the stream to keep up with.
      if (N <= 2 && M == kTallest)
        __builtin_prefetch(next_weights_ + k * M);
      Vec x[N];
      unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
        x[n] = input[cells[n]];
        if (kActivates || How == kFetching)
          prefetch_ahead<n>(input + cells[n]);
      });
      if constexpr (kActivates) {
        clamp_.set_affine(scales, shifts, k);
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA {
          x[n] = clamp_(x[n]);
          if (How == kKeeping)
            kept[k * kPendingPixels + n] = x[n];
        });
      }
      unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
        const Vec weight = splat(weights_[m][column]);
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] += weight * x[n]; });
      });
    }
  }

  // Applies the rows' own affine and clamp.
  template <int N>
  SDC_INLINE void finish(Vec (&sums)[M * N]) const {
    Clamp clamp(gemm_.activation);
    unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
      clamp.set_affine(gemm_.scales, gemm_.shifts, first_row_ + m);
      unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] = clamp(sums[m * N + n]); });
    });
  }

  template <int N>
  SDC_INLINE void write(int64_t first, const Vec (&sums)[M * N]) const {
    if (kFillsCacheLines && gemm_.uncached) {
      unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA {
        store_uncached(&output(i / N, first + i % N), sums[i]);
      });
      return;
    }
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA {
      Vec& to = output(i / N, first + i % N);
      to = sums[i];
      if (How != kIndexed && N > 2)
        prefetch_ahead<i % N>(&to);
    });
  }

  SDC_INLINE Vec& output(int row, int64_t pixel) const {
    return rows_[row][How == kIndexed ? gemm_.phase->pixels[pixel] : pixel];
  }

  const Gemm& gemm_;
  const PendingClamp* pending_;
  int first_row_;
  int64_t offset_;
  // Copies, which stay in registers across stores.
  Rows rows_;
  const Vec* const* inputs_;
  const int* columns_;
  int depth_;
  Clamp clamp_;
  const float* weights_[M];
  const float* next_weights_;
};

// M rows of `add_weight_gradient`. A microtile's columns are inputs.
template <int M, Access How>
class RowWeightGradients {
 public:
  static void run(const Gemm& gemm, int first_row, Range inputs, float* weight_grads,
                  const PendingClamp* pending) {
    constexpr int kColumns = M == 1 ? 9 : columns_for(M, How == kKeeping);
    RowWeightGradients rows(gemm, first_row, pending);
    in_microtiles<kColumns>(inputs.begin, inputs.end, [&](int first, auto size) SDC_INLINE_LAMBDA {
      rows.template microtile<size>(first, weight_grads);
    });
  }

 private:
  SDC_INLINE RowWeightGradients(const Gemm& gemm, int first_row, const PendingClamp* pending)
      : gemm_(gemm),
        pending_(pending),
        first_row_(first_row),
        rows_(gemm.rows.from(first_row)),
        count_(gemm.pixels),
        cells_(How == kIndexed ? gemm.phase->cells.data() : nullptr),
        pixels_(How == kIndexed ? gemm.phase->pixels.data() : nullptr),
        clamp_(How == kKeeping ? pending->activation : Activation::kNone),
        kept_(How == kKeeping ? pending->values.from(first_row) : rows_) {}

  template <int N>
  SDC_INLINE void microtile(int first, float* weight_grads) {
    Vec sums[M * N];
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = Vec{}; });
    add_products<N>(first, sums);
    float totals[M * N];
    sum_each<M * N>(sums, totals);
    const int* weight_rows = gemm_.weight_rows + first_row_;
    const int* columns = gemm_.weight_columns + first;
    unroll<M * N>([&](auto i) SDC_INLINE_LAMBDA {
      weight_grads[int64_t{weight_rows[i / N]} + columns[i % N]] += totals[i];
    });
  }

  template <int N>
  SDC_INLINE void add_products(int first, Vec (&sums)[M * N]) {
    const Vec* inputs[N];
    unroll<N>([&](auto n) SDC_INLINE_LAMBDA { inputs[n] = gemm_.inputs[first + n]; });
    const float* scales = How == kKeeping ? pending_->scales + first_row_ : nullptr;
    const float* shifts = How == kKeeping ? pending_->shifts + first_row_ : nullptr;
    for (int64_t j = 0; j < count_; ++j) {
      const int64_t cell = How == kIndexed ? cells_[j] : j;
      const int64_t pixel = How == kIndexed ? pixels_[j] : j;
      Vec x[N];
      unroll<N>([&](auto n) SDC_INLINE_LAMBDA { x[n] = inputs[n][cell]; });
      unroll<M>([&](auto m) SDC_INLINE_LAMBDA {
        Vec y = rows_[m][pixel];
        if constexpr (How == kKeeping) {
          prefetch_ahead<0>(rows_[m] + pixel);
          clamp_.set_affine(scales, shifts, m);
          y = clamp_(y);
          kept_[m][j] = y;
        }
        unroll<N>([&](auto n) SDC_INLINE_LAMBDA { sums[m * N + n] += y * x[n]; });
      });
    }
  }

  const Gemm& gemm_;
  const PendingClamp* pending_;
  int first_row_;
  // Copies, which stay in registers across stores.
  Rows rows_;
  int count_;
  const int* cells_;
  const int* pixels_;
  Clamp clamp_;
  Rows kept_;
};

// By access, then by row count.
constexpr auto kProducts = table<(kFetching + 1) * kTallest>(
    []<int I>() { return RowProducts<I % kTallest + 1, Access(I / kTallest)>::run; });
constexpr auto kWeightGradients = table<(kKeeping + 1) * kTall>(
    []<int I>() { return RowWeightGradients<I % kTall + 1, Access(I / kTall)>::run; });

void multiply_rows(Access how, const Gemm& gemm, Range rows, const float* weights, bool accumulate,
                   const PendingClamp* pending = nullptr, int64_t offset = 0) {
  kProducts[how * kTallest + rows.size() - 1](gemm, rows.begin, weights, accumulate, pending,
                                              offset);
}

void add_rows_gradient(Access how, const Gemm& gemm, Range rows, Range inputs, float* weight_grads,
                       const PendingClamp* pending = nullptr) {
  kWeightGradients[how * kTall + rows.size() - 1](gemm, rows.begin, inputs, weight_grads, pending);
}

int most_rows(const Gemm& gemm) { return gemm.pixels < 4 ? kTallest : kTall; }

// The first rows activate a few pixels at a time, whose values then stay in L1 for the other rows.
void multiply_keeping(const Gemm& gemm, const float* weights, bool accumulate,
                      const PendingClamp& pending) {
  Gemm raw = gemm;
  Gemm activated = gemm;
  activated.inputs = pending.value_pointers;
  for (int first = 0; first < gemm.pixels; first += kPendingPixels) {
    raw.pixels = std::min(kPendingPixels, gemm.pixels - first);
    raw.rows.first = gemm.rows.first + first;
    activated.pixels = raw.pixels;
    activated.rows.first = raw.rows.first;
    in_even_parts(gemm.row_count, most_rows(gemm), [&](Range rows) {
      if (rows.begin == 0) {
        multiply_rows(kKeeping, raw, rows, weights, accumulate, &pending, first);
      } else {
        multiply_rows(kFlat, activated, rows, weights, accumulate);
      }
    });
  }
}

template <int M>
SDC_INLINE void gemv_rows(const float* weights, int first, const float* inputs, int depth,
                          float* results, int64_t pitch) {
  Vec sums[M] = {};
  for (int k = 0; k < depth; k += kLanes) {
    const int count = std::min(kLanes, depth - k);
    const Vec x = load_first<Vec>(inputs + k, count);
    unroll<M>([&](auto i) SDC_INLINE_LAMBDA {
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

void multiply(const Gemm& gemm, const float* weights, bool accumulate,
              const PendingClamp* of_inputs) {
  if (!of_inputs) {
    in_even_parts(gemm.row_count, most_rows(gemm), [&](Range rows) {
      const bool fetches = gemm.distant && rows.begin == 0;
      multiply_rows(fetches ? kFetching : access_of(gemm), gemm, rows, weights, accumulate);
    });
  } else if (gemm.row_count <= kTallest) {
    multiply_rows(kActivating, gemm, {0, gemm.row_count}, weights, accumulate, of_inputs);
  } else {
    multiply_keeping(gemm, weights, accumulate, *of_inputs);
  }
}

void add_weight_gradient(const Gemm& gemm, float* weight_grads, const PendingClamp* of_rows) {
  Gemm activated = gemm;
  if (of_rows)
    activated.rows = of_rows->values;
  in_even_parts(gemm.row_count, kTall, [&](Range rows) {
    // The first microtile activates the rows for the others.
    const int leading = of_rows ? std::min(gemm.depth, columns_for(rows.size(), true)) : 0;
    if (leading)
      add_rows_gradient(kKeeping, gemm, rows, {0, leading}, weight_grads, of_rows);
    add_rows_gradient(access_of(gemm), activated, rows, {leading, gemm.depth}, weight_grads);
  });
}

void gemv(const float* weights, int rows, const float* inputs, int depth, float* results,
          int64_t pitch) {
  in_microtiles<4>(0, rows, [&](int first, auto size) SDC_INLINE_LAMBDA {
    gemv_rows<size>(weights, first, inputs, depth, results, pitch);
  });
}

}  // namespace sdc
