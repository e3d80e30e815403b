// Bands of rows that slide over channels-last tensors where they lie, with channels in the lanes.
#pragma once

#include "bands.h"
#include "elements.h"

namespace sdc::direct {

// One vector of channels of a dense channels-last tensor. Masks are free only on the widest
// vectors, so on the others whole vectors get kernels of their own.
template <class Element, bool Whole>
struct Pixels {
  Element* data = nullptr;
  int64_t stride = 0;
  int channels = 0;
  bool uncached = false;
  // These strides defeat the hardware's prefetching. Instead, each vector of channels fetches its
  // share of the next chunk in the order of memory, as if that were a plane at this address.
  const Element* ahead = nullptr;
  int64_t share = 0;  // Elements for each pixel.

  SDC_INLINE Vec read(int64_t start, int64_t x) const {
    return load(opaque(data + x * stride) + start * stride, Whole ? kLanes : channels);
  }
  SDC_INLINE void write(int64_t start, int64_t x, Vec value) const {
    Element* const to = opaque(data + x * stride) + start * stride;
    if (kFillsCacheLines && sizeof(Element) == 4 && uncached)
      return store_uncached(reinterpret_cast<Vec*>(to), value);
    store(to, value, Whole ? kLanes : channels);
  }
  template <int Count>
  SDC_INLINE void prefetch(int64_t start, int64_t x) const {
    const char* const first = reinterpret_cast<const char*>(ahead + (start + x * Count) * share);
    unroll<ceil_div(Count * kLanes * sizeof(Element), 64)>([&](auto line) SDC_INLINE_LAMBDA {
      if (!uncached) __builtin_prefetch(first + 64 * line);
    });
  }
};

// The same channels in a thread's scratch.
struct Plane {
  Vec* data = nullptr;

  SDC_INLINE Vec read(int64_t start, int64_t x) const { return opaque(data + x)[start]; }
  SDC_INLINE void write(int64_t start, int64_t x, Vec value) const {
    opaque(data + x)[start] = value;
  }
  template <int Count>
  SDC_INLINE void prefetch(int64_t, int64_t) const {}
};

// Results go to a plane, to a tensor or to both.
template <class Source, class Target>
struct Forward {
  Source source;
  Plane plane;
  Target target;
  const Vec* taps;
  const Clamp& finish;
  int64_t width;

  SDC_INLINE Vec tap(int t) const { return taps[t]; }
  SDC_INLINE Vec read(int64_t start, int64_t x) const { return source.read(start, x); }

  template <int R, int Stride>
  SDC_INLINE auto prefetcher(int row, int64_t source_start) const {
    return [=, this](int64_t x) SDC_INLINE_LAMBDA {
      source.template prefetch<R * Stride * Stride>(source_start, x);
      if (target.data) target.template prefetch<R>(row * width, x);
    };
  }

  template <int Count>
  SDC_INLINE void write(int64_t first, int64_t step, int64_t x, Vec (&values)[Count]) const {
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA { values[i] = finish(values[i]); });
    const auto write_to = [&](const auto& to) SDC_INLINE_LAMBDA {
      if (to.data)
        unroll<Count>([&](auto i) SDC_INLINE_LAMBDA { to.write(first + i * step, x, values[i]); });
    };
    write_to(plane), write_to(target);
  }
};

// The source's gradient is added to a plane, or written to a tensor if there is one. Gradients
// arrive by plain copies, which could not hide their own prefetching, so `coming` does it here.
template <class Source, class Tensor>
struct Backward {
  Source source, source_grad;
  Plane grad;
  Tensor coming;
  const Vec* taps;
  int64_t width;

  SDC_INLINE Vec tap(int t) const { return in_register(taps[t]); }
  SDC_INLINE Vec read(int64_t start, int64_t x) const { return source.read(start, x); }
  SDC_INLINE Vec read_gradient(int64_t start, int64_t x) const { return grad.read(start, x); }

  template <int R, int Stride>
  SDC_INLINE auto prefetcher(int row, int64_t source_start) const {
    return [=, this](int64_t x) SDC_INLINE_LAMBDA {
      if (coming.data) coming.template prefetch<R>(row * width, x);
      source.template prefetch<R * Stride * Stride>(source_start, x);
      if (source_grad.data) source_grad.template prefetch<R * Stride * Stride>(source_start, x);
    };
  }

  template <int Count>
  SDC_INLINE void pass_back(int64_t first, int64_t step, int64_t x, const Vec (&)[Count],
                            Vec (&grads)[Count]) const {
    if (!source_grad.data) return;
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA {
      if (std::is_same_v<Source, Plane>) grads[i] += source_grad.read(first + i * step, x);
      source_grad.write(first + i * step, x, grads[i]);
    });
  }
};

template <int Stride, class Channel>
__attribute__((noinline)) void filter(const bands::Geometry& geometry, Range rows,
                                      const Channel& given) {
  const Channel channel = given;
  bands::filter<Stride>(geometry, rows, channel);
}

// Adds to the nine totals, if there are any.
template <int Stride, class Channel>
__attribute__((noinline)) void unfilter(const bands::Geometry& geometry, Range rows,
                                        const Channel& given, Vec* totals) {
  const Channel channel = given;
  Vec sums[9] = {};
  bands::unfilter<Stride>(geometry, rows, channel, sums);
  if (totals) unroll<9>([&](auto t) SDC_INLINE_LAMBDA { totals[t] += sums[t]; });
}

}  // namespace sdc::direct
