// The activations and their derivatives.
#pragma once

#include <cmath>

#include "plan/graph.h"

namespace sdc {

constexpr int kActivations = kMemberCount<Activation>;

// 1 + exp(-x), the reciprocal of the sigmoid, to about 2e-7.
SDC_INLINE Vec sigmoid_divisor(Vec x) {
  constexpr float kMinusLog2E = -1.44269504f;
  // Adding this rounds to a whole number, and leaves it in the low bits with an exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  // exp(-x) = 2^n 2^f, with |f| <= 1/2. At the lower bound, 2^n has the bits of infinity.
  const Vec bounded = at_most(at_least(x, splat(-89)), splat(80));
  const Vec rounded = bounded * kMinusLog2E + kRounder;
  const Vec f = bounded * kMinusLog2E - (rounded - kRounder);
  constexpr float kMinimax[] = {0.00132647273f, 0.00967151299f, 0.0555073358f,
                                0.240222424f,   0.693147004f,   1};
  Vec series = splat(kMinimax[0]);
  unroll<5>([&](auto i) SDC_INLINE_LAMBDA { series = series * f + kMinimax[i + 1]; });
  return series * Vec(Words(rounded) << 23) + 1;
}

SDC_INLINE Vec sigmoid(Vec x) { return 1 / sigmoid_divisor(x); }

SDC_INLINE Vec hardsigmoid(Vec x) {
  return at_most(at_least(x * (1.f / 6) + 0.5f, Vec{}), splat(1));
}

template <Activation Kind>
SDC_INLINE Vec activate(Vec x) {
  using enum Activation;
  if constexpr (Kind == kRelu)
    return at_least(x, Vec{});
  if constexpr (Kind == kRelu6)
    return at_most(at_least(x, Vec{}), splat(6));
  if constexpr (Kind == kSilu)
    return x / sigmoid_divisor(x);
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
