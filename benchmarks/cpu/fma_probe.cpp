// Multiply-adds with nothing to wait for, on the kernels' own vector type.
#include "kernels/simd.h"

// Returns how many it has done.
extern "C" double multiply_add(long rounds, float factor) {
  using namespace sdc;
  constexpr int kChains = 12;
  Vec sums[kChains];
  unroll<kChains>([&](auto i) { sums[i] = splat(factor * (i + 1)); });
  for (long round = 0; round < rounds; ++round)
    unroll<kChains>([&](auto i) SDC_INLINE_LAMBDA { sums[i] = sums[i] * factor + factor; });
  Vec total{};
  unroll<kChains>([&](auto i) { total += sums[i]; });
  asm("" : : "m"(total));
  return double(rounds) * kChains * kLanes;
}
