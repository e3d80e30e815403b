// Resamples one block of one channel, a row at a time: down, and then across.
#pragma once

#include "plan/resampling.h"

namespace sdc {

template <bool CrossesTiles>
SDC_INLINE Vec term_of(const AxisTerms::Term& term, Vec x) {
  return term.weights * (CrossesTiles ? keep(term.shift.lanes, permute(x, term.shift.from)) : x);
}

// `row` has room for one row of the source's tile.
inline void resample(const Resampling& resampling, const Vec* from, Vec* to, Vec* row) {
  constexpr int kAhead = 4096 / sizeof(Vec);
  const int64_t width = resampling.from.tile_width;
  const auto run = [&](auto down, auto across) SDC_INLINE_LAMBDA {
    for (const std::vector<AxisTerms::Term>& row_terms : resampling.rows.by_result) {
      std::fill_n(row, width, Vec{});
      for (const AxisTerms::Term& listed : row_terms) {
        const AxisTerms::Term term = listed;  // A copy stays in registers across stores.
        const Vec* source = from + term.source * width;
        for (int64_t x = 0; x < width; ++x) {
          __builtin_prefetch(source + x + kAhead);
          row[x] += term_of<down>(term, source[x]);
        }
      }
      for (const std::vector<AxisTerms::Term>& terms : resampling.columns.by_result) {
        Vec sum{};
        for (const AxisTerms::Term& term : terms)
          sum += term_of<across>(term, row[term.source]);
        __builtin_prefetch(to + kAhead);
        *to++ = sum;
      }
    }
  };
  dispatch<2, 2>(resampling.rows.crosses_tiles, resampling.columns.crosses_tiles, run);
}

}  // namespace sdc
