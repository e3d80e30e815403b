// The activations and their derivatives.
#pragma once

#include <cmath>

#include "plan/graph.h"

namespace sdc {

constexpr int kActivations = kMemberCount<Activation>;

SDC_INLINE Vec between(Vec x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

// The highest power comes first.
template <int N>
SDC_INLINE Vec polynomial(Vec x, const float (&coefficients)[N]) {
  Vec sum = splat(coefficients[0]);
  repeat<N - 1>([&](int i) SDC_INLINE_LAMBDA { sum = sum * x + coefficients[i + 1]; });
  return sum;
}

// exp(x) = power * (1 + fraction * slope), to about 2e-7, for x from -80 to 89. At that upper bound
// the power has the bits of infinity.
struct Exponential {
  Vec power;
  Vec fraction;
  Vec slope;

  // Of x times the factor.
  SDC_INLINE explicit Exponential(Vec x, float factor = 1) {
    const float to_base_2 = 1.44269504f * factor;
    // Adding this rounds to a whole number, and leaves it in the low bits with an exponent's bias.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Vec rounded = x * to_base_2 + kRounder;
    fraction = x * to_base_2 - (rounded - kRounder);
    power = Vec(Words(rounded) << 23);
    slope = polynomial(fraction,
                       {0.00132647273f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f});
  }
  SDC_INLINE Vec value() const { return (slope * fraction + 1) * power; }
  SDC_INLINE Vec less_one() const { return slope * fraction * power + (power - 1); }
};

// 1 + exp(-x), the reciprocal of the sigmoid.
SDC_INLINE Vec sigmoid_divisor(Vec x) { return Exponential(between(x, -89, 80), -1).value() + 1; }

SDC_INLINE Vec sigmoid(Vec x) { return 1 / sigmoid_divisor(x); }

SDC_INLINE Vec hardsigmoid(Vec x) { return between(x * (1.f / 6) + 0.5f, 0, 1); }

// Past this, both GELUs are x or zero to rounding.
constexpr float kGeluReach = 9;

// The standard normal distribution, to 1e-7, by Abramowitz and Stegun's formula 26.2.17.
struct Normal {
  Vec density;
  Vec below;

  SDC_INLINE explicit Normal(Vec x) {
    density = Exponential(x * x, -0.5f).value() * 0.398942280f;
    const Vec t = 1 / (1 + 0.2316419f * Vec(Words(x) & 0x7fffffffu));
    const Vec tail =
        density * t *
        polynomial(t, {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f});
    below = x > 0 ? 1 - tail : tail;
  }
};

// GELU's tanh form is x * sigmoid(x * (linear + cubic * x^2)).
constexpr float kGeluLinear = 1.59576912f;
constexpr float kGeluCubic = kGeluLinear * 0.044715f;

// `alpha` is a leaky ReLU's slope, or the scale of an ELU's negative side.
template <Activation Kind>
SDC_INLINE Vec activate(Vec x, Vec alpha) {
  using enum Activation;
  if constexpr (Kind == kRelu)
    return at_least(x, Vec{});
  if constexpr (Kind == kRelu6)
    return between(x, 0, 6);
  if constexpr (Kind == kSilu)
    return x / sigmoid_divisor(x);
  if constexpr (Kind == kHardswish)
    return x * hardsigmoid(x);
  if constexpr (Kind == kSigmoid)
    return sigmoid(x);
  if constexpr (Kind == kHardsigmoid)
    return hardsigmoid(x);
  if constexpr (Kind == kLeakyRelu)
    return x > 0 ? x : x * alpha;
  if constexpr (Kind == kElu)
    return x > 0 ? x : alpha * Exponential(between(x, -80, 0)).less_one();
  if constexpr (Kind == kGelu) {
    const Vec bounded = at_least(x, splat(-kGeluReach));
    return bounded * Normal(at_most(bounded, splat(kGeluReach))).below;
  }
  if constexpr (Kind == kGeluTanh)
    return x / sigmoid_divisor(x * (kGeluLinear + kGeluCubic * x * x));
  return x;
}

// The gradient at x, given the gradient at activate(x). Kinks fall as they do in PyTorch.
template <Activation Kind>
SDC_INLINE Vec activate_backward(Vec x, Vec alpha, Vec grad) {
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
  if constexpr (Kind == kLeakyRelu)
    return x > 0 ? grad : grad * alpha;
  if constexpr (Kind == kElu)
    return x > 0 ? grad : grad * alpha * Exponential(between(x, -80, 0)).value();
  if constexpr (Kind == kGelu) {
    const Vec bounded = between(x, -kGeluReach, kGeluReach);
    const Normal normal(bounded);
    return grad * (normal.below + bounded * normal.density);
  }
  if constexpr (Kind == kGeluTanh) {
    const Vec bounded = between(x, -kGeluReach, kGeluReach);
    const Vec square = bounded * bounded;
    const Vec s = sigmoid(bounded * (kGeluLinear + kGeluCubic * square));
    return grad * s * (1 + bounded * (1 - s) * (kGeluLinear + 3 * kGeluCubic * square));
  }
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
