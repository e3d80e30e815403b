// The activations and their derivatives.
#pragma once

#include <cmath>
#include <initializer_list>

#include "plan/graph.h"

namespace sdc {

constexpr int kActivations = kMemberCount<Activation>;

// Within 2 ulp, and never denormal.
SDC_INLINE Vec sigmoid(Vec x) {
  constexpr float kLimit = 80;
  constexpr float kRounder = 0x1.8p23f;
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f;
  constexpr float kLn2Low = -2.12194440e-4f;
  // exp(t) = 2^n exp(r), with |r| <= ln(2) / 2 and a Taylor series for exp(r).
  const Vec t = at_most(at_least(-x, splat(-kLimit)), splat(kLimit));
  const Vec shifted = t * kLog2E + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = t - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * r + term;
  const Vec power = Vec((Words(shifted) + 127) << 23);
  return x < -kLimit ? Vec{} : 1 / (series * power + 1);
}

SDC_INLINE Vec hardsigmoid(Vec x) { return at_most(at_least(x + 3, Vec{}), splat(6)) * (1.f / 6); }

template <Activation Kind>
SDC_INLINE Vec activate(Vec x) {
  using enum Activation;
  if constexpr (Kind == kRelu)
    return at_least(x, Vec{});
  if constexpr (Kind == kRelu6)
    return at_most(at_least(x, Vec{}), splat(6));
  if constexpr (Kind == kSilu)
    return x * sigmoid(x);
  if constexpr (Kind == kHardswish)
    return x * hardsigmoid(x);
  if constexpr (Kind == kSigmoid)
    return sigmoid(x);
  if constexpr (Kind == kHardsigmoid)
    return hardsigmoid(x);
  return x;
}

// The gradient at x, given the gradient at activate(x). Kinks fall as they do in PyTorch.
template <Activation Kind>
SDC_INLINE Vec activate_backward(Vec x, Vec grad) {
  using enum Activation;
  const Vec zero{};
  if constexpr (Kind == kRelu)
    return x <= 0 ? zero : grad;
  if constexpr (Kind == kRelu6)
    return strictly_between(x, zero, splat(6), grad);
  if constexpr (Kind == kSilu || Kind == kSigmoid) {
    const Vec s = sigmoid(x);
    return grad * s * (Kind == kSilu ? 1 + x * (1 - s) : 1 - s);
  }
  if constexpr (Kind == kHardswish)
    return x <= -3 ? zero : x >= 3 ? grad : grad * (x * (1.f / 3) + 0.5f);
  if constexpr (Kind == kHardsigmoid)
    return strictly_between(x, splat(-3), splat(3), grad * (1.f / 6));
  return grad;
}

// An affine and an activation that `clamps`. A NaN bound is no bound, so this serves all three.
struct Clamp {
  Vec scale{};
  Vec shift{};
  Vec low;
  Vec high;

  SDC_INLINE explicit Clamp(Activation activation)
      : low(splat(activation == Activation::kNone ? NAN : 0)),
        high(splat(activation == Activation::kRelu6 ? 6 : NAN)) {}
  SDC_INLINE void set_affine(const float* scales, const float* shifts, int64_t channel) {
    scale = splat(scales[channel]);
    shift = splat(shifts[channel]);
  }
  SDC_INLINE Vec operator()(Vec raw) const {
    return at_most(at_least(raw * scale + shift, low), high);
  }
};

}  // namespace sdc
