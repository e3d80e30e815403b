// The vector type that every kernel is written over. Only this file knows instruction sets.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// Forced inlining keeps arrays in registers, but instrumenting all of it would take minutes.
#if defined(SDC_FOR_SANITIZERS)
#define SDC_INLINE_LAMBDA
#else
#define SDC_INLINE_LAMBDA __attribute__((always_inline))
#endif
#define SDC_INLINE inline SDC_INLINE_LAMBDA

namespace sdc {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

// Calls body(0) ... body(N - 1) with constants, so that arrays indexed by them stay in registers.
template <int N, class Body>
SDC_INLINE void unroll(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) SDC_INLINE_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

// The same for a body that takes a plain int, and so is compiled once.
template <int N, class Body>
SDC_INLINE void repeat(Body body) {
#if defined(SDC_FOR_SANITIZERS)
  for (int i = 0; i < N; ++i)
    body(i);
#else
  [&]<int... I>(std::integer_sequence<int, I...>)
      SDC_INLINE_LAMBDA { (body(I), ...); }(std::make_integer_sequence<int, N>{});
#endif
}

// Calls body with `value`, an integer, bool or enum below N, as a constant.
template <int N, class Value, class Body>
SDC_INLINE void dispatch(Value value, Body body) {
  unroll<N>([&](auto number) SDC_INLINE_LAMBDA {
    constexpr auto kValue = Value(decltype(number)::value);
    if (value == kValue)
      body(std::integral_constant<Value, kValue>{});
  });
}

// The same for two values.
template <int N, int M, class First, class Second, class Body>
SDC_INLINE void dispatch(First first, Second second, Body body) {
  dispatch<N>(first, [&](auto a) SDC_INLINE_LAMBDA {
    dispatch<M>(second, [&](auto b) SDC_INLINE_LAMBDA { body(a, b); });
  });
}

// An array of pick<0>() ... pick<N - 1>(), such as the instances of a kernel.
template <int N, class Pick>
constexpr auto table(Pick pick) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return std::array{pick.template operator()<I>()...};
  }(std::make_integer_sequence<int, N>{});
}

// Keeps the compiler from holding every offset from this address in a register of its own.
template <class Element>
SDC_INLINE Element* opaque(Element* address) {
  asm("" : "+r"(address));
  return address;
}

// Keeps the compiler from loading a vector again for each use.
SDC_INLINE Vec in_register(Vec x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

SDC_INLINE Vec splat(float x) { return x - Vec{}; }

SDC_INLINE Vec square_root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane)
    x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Both bounds let a NaN in x through.
SDC_INLINE Vec at_least(Vec x, Vec bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, bound, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}

SDC_INLINE Vec at_most(Vec x, Vec bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, bound, x);
#elif defined(__AVX2__)
  return _mm256_min_ps(bound, x);
#else
  return bound < x ? bound : x;
#endif
}

// y, but zero where x is at or past a bound.
SDC_INLINE Vec strictly_between(Vec x, Vec low, Vec high, Vec y) {
#if defined(__AVX512F__)
  const __mmask16 above = _mm512_cmp_ps_mask(x, low, _CMP_NLE_UQ);
  return _mm512_maskz_mov_ps(_mm512_mask_cmp_ps_mask(above, x, high, _CMP_NGE_UQ), y);
#else
  return ((x <= low) | (x >= high)) ? Vec{} : y;
#endif
}

// x in the lanes whose bit is set, and `fill` in the others.
SDC_INLINE Vec keep(uint16_t lanes, Vec x, Vec fill = Vec{}) {
#if defined(__AVX512F__)
  return _mm512_mask_mov_ps(fill, lanes, x);
#else
  Ints bits;
  unroll<kLanes>([&](auto lane) SDC_INLINE_LAMBDA { bits[int{lane}] = 1 << lane; });
  return (bits & lanes) == bits ? x : fill;
#endif
}

// Lane i takes x[from[i]].
SDC_INLINE Vec permute(Vec x, Ints from) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(from), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, __m256i(from));
#else
  return Vec{x[from[0]], x[from[1]], x[from[2]], x[from[3]]};
#endif
}

constexpr bool kMasksAreFree = kLanes == 16;

// Touches only the first `count` elements, at any alignment. The other lanes load as zero.
template <class Vector, class Element>
SDC_INLINE Vector load_first(const Element* from, int count) {
  Vector x{};
#if defined(__AVX512F__)
  const auto lanes = __mmask16((1u << count) - 1);
  if constexpr (sizeof(Element) == 4)
    return Vector(_mm512_maskz_loadu_ps(lanes, from));
  if constexpr (sizeof(Element) == 2)
    return Vector(_mm256_maskz_loadu_epi16(lanes, from));
#endif
  if (count == kLanes) {
    std::memcpy(&x, from, sizeof x);
    return x;
  }
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Element) == 4)
    return _mm256_maskload_ps(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count));
#endif
  for (int i = 0; i < count; ++i)
    x[i] = from[i];
  return x;
}

template <class Vector, class Element>
SDC_INLINE void store_first(Element* to, Vector x, int count) {
#if defined(__AVX512F__)
  const auto lanes = __mmask16((1u << count) - 1);
  if constexpr (sizeof(Element) == 4)
    return _mm512_mask_storeu_ps(to, lanes, x);
  if constexpr (sizeof(Element) == 2)
    return _mm256_mask_storeu_epi16(to, lanes, __m256i(x));
#endif
  if (count == kLanes) {
    std::memcpy(to, &x, sizeof x);
  } else {
    unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
      if (i < count)
        to[i] = x[int{i}];
    });
  }
}

constexpr int kCacheLine = 64;

template <int Bytes>
SDC_INLINE void prefetch_bytes(const void* first) {
  unroll<(Bytes + kCacheLine - 1) / kCacheLine>([&](auto line) SDC_INLINE_LAMBDA {
    __builtin_prefetch(static_cast<const char*>(first) + kCacheLine * line);
  });
}

// Writes past the caches, which saves reading the line first. It pays only for whole lines.
constexpr bool kFillsCacheLines = sizeof(Vec) == kCacheLine;
SDC_INLINE void store_uncached(Vec* to, Vec x) {
#if defined(__AVX512F__)
  _mm512_stream_ps(reinterpret_cast<float*>(to), x);
#else
  *to = x;
#endif
}
SDC_INLINE void store(Vec* to, Vec x, bool uncached) {
  if (kFillsCacheLines && uncached)
    return store_uncached(to, x);
  *to = x;
}
SDC_INLINE void finish_uncached_stores() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

// Leaves the core to a sibling hyperthread for a moment.
SDC_INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Swaps a's odd groups of Width lanes with b's even ones: one round of a transposition.
template <int Width>
SDC_INLINE void exchange(Vec& a, Vec& b) {
  [&]<int... I>(std::integer_sequence<int, I...>) SDC_INLINE_LAMBDA {
    const Vec low = __builtin_shufflevector(a, b, (I & Width ? kLanes + I - Width : I)...);
    b = __builtin_shufflevector(a, b, (I & Width ? kLanes + I : I + Width)...);
    a = low;
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int Width = kLanes / 2>
SDC_INLINE void transpose(Vec (&rows)[kLanes]) {
  unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
    if constexpr (!(i & Width))
      exchange<Width>(rows[i], rows[i + Width]);
  });
  if constexpr (Width > 1)
    transpose<Width / 2>(rows);
}

// Lane i of the result is the sum of all lanes of rows[i], for i < Count. Spoils the rows.
template <int Count, int Width = 1>
SDC_INLINE Vec sum_lanes(Vec* rows) {
  if constexpr (Width == kLanes) {
    return rows[0];
  } else {
    unroll<(Count + 1) / 2>([&](auto i) SDC_INLINE_LAMBDA {
      Vec a = rows[2 * i];
      Vec b = rows[2 * i + 1 < Count ? 2 * i + 1 : 2 * i];
      exchange<Width>(a, b);
      rows[i] = a + b;
    });
    return sum_lanes<(Count + 1) / 2, 2 * Width>(rows);
  }
}

// totals[i] is the sum of all lanes of rows[i]. Spoils the rows.
template <int Count>
SDC_INLINE void sum_each(Vec* rows, float* totals) {
  unroll<(Count + kLanes - 1) / kLanes>([&](auto part) SDC_INLINE_LAMBDA {
    constexpr int kFirst = part * kLanes;
    constexpr int kSize = Count - kFirst < kLanes ? Count - kFirst : kLanes;
    const Vec sums = sum_lanes<kSize>(rows + kFirst);
    std::memcpy(totals + kFirst, &sums, kSize * sizeof(float));
  });
}

}  // namespace sdc
