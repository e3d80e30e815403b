// Resamples one block of one channel, a row at a time: down, and then across.
#pragma once

#include "plan/resampling.h"

namespace sdc {

// results[i] is the sum of the terms over from[term.source * step + i], for i < N.
template <bool CrossesTiles, int N>
SDC_INLINE void sum_terms(const std::vector<AxisTerms::Term>& terms, const Vec* from, int64_t step,
                          Vec* results) {
  constexpr int kAhead = 4096 / sizeof(Vec);
  Vec sums[N] = {};
  for (const AxisTerms::Term& term : terms) {
    const Vec* source = from + term.source * step;
    repeat<N>([&](int i) SDC_INLINE_LAMBDA {
      const Vec x = source[i];
      sums[i] +=
          term.weights * (CrossesTiles ? keep(term.shift.lanes, permute(x, term.shift.from)) : x);
    });
  }
  repeat<N>([&](int i) SDC_INLINE_LAMBDA {
    __builtin_prefetch(results + i + kAhead);
    results[i] = sums[i];
  });
}

// `row` has room for one row of the source's tile.
inline void resample(const Resampling& resampling, const Vec* from, Vec* to, Vec* row) {
  const int width = resampling.from.tile_width;
  const AxisTerms& columns = resampling.columns;
  const auto run = [&](auto down, auto across) SDC_INLINE_LAMBDA {
    for (const std::vector<AxisTerms::Term>& row_terms : resampling.rows.by_result) {
      Vec* const blended = columns.is_identity ? to : row;
      in_microtiles<4>(0, width, [&](int x, auto size) SDC_INLINE_LAMBDA {
        sum_terms<down, size>(row_terms, from + x, width, blended + x);
      });
      for (size_t x = 0; !columns.is_identity && x < columns.by_result.size(); ++x)
        sum_terms<across, 1>(columns.by_result[x], row, 1, to + x);
      to += columns.by_result.size();
    }
  };
  dispatch<2, 2>(resampling.rows.crosses_tiles, columns.crosses_tiles, run);
}

}  // namespace sdc
