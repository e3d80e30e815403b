// Bands of rows that slide over channels-last tensors where they lie, with channels in the lanes.
#pragma once

#include "kernels/activations.h"
#include "kernels/bands.h"
#include "kernels/elements.h"

namespace sdc::direct {

using bands::kTaps;

// One vector of channels of a dense channels-last tensor. Masks are free only on the widest
// vectors, so on the others whole vectors get kernels of their own.
template <class Element, bool Whole>
struct TensorPixels {
  Element* data = nullptr;
  int64_t stride = 0;
  int channels = 0;
  bool uncached = false;
  // These strides defeat the hardware's prefetching. Instead, each vector of channels fetches its
  // part of the next patch in the order of memory, as if that were a plane at this address.
  const Element* ahead = nullptr;
  int64_t ahead_stride = 0;

  SDC_INLINE Vec read(int64_t start, int64_t x) const {
    return load(opaque(data + x * stride) + start * stride, Whole ? kLanes : channels);
  }
  SDC_INLINE void write(int64_t start, int64_t x, Vec value) const {
    Element* const to = opaque(data + x * stride) + start * stride;
    if (kFillsCacheLines && sizeof(Element) == 4 && uncached) {
      store_uncached(reinterpret_cast<Vec*>(to), value);
      return;
    }
    store(to, value, Whole ? kLanes : channels);
  }
  template <int Count>
  SDC_INLINE void prefetch(int64_t start, int64_t x) const {
    const Element* const first = ahead + (start + x * Count) * ahead_stride;
    if (!kFillsCacheLines || !uncached)
      prefetch_bytes<Count * kLanes * sizeof(Element)>(first);
  }
};

// The same channels in a thread's scratch.
struct ScratchPixels {
  Vec* data = nullptr;

  SDC_INLINE Vec read(int64_t start, int64_t x) const { return opaque(data + x)[start]; }
  SDC_INLINE void write(int64_t start, int64_t x, Vec value) const {
    opaque(data + x)[start] = value;
  }
  template <int Count>
  SDC_INLINE void prefetch(int64_t, int64_t) const {}
};

// Writes a band's column, if the pixels are there at all.
template <class Pixels, int Count>
SDC_INLINE void write_column(const Pixels& to, int64_t first, int64_t step, int64_t x,
                             const Vec (&values)[Count]) {
  if (to.data)
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA { to.write(first + i * step, x, values[i]); });
}

// Results go to scratch, to a tensor or to both.
template <class Source, class Tensor>
struct DirectForward {
  Source source;
  ScratchPixels scratch;
  Tensor output;
  const Vec* taps;
  const Clamp& finish;
  int64_t width;

  SDC_INLINE Vec tap(int t) const { return taps[t]; }
  SDC_INLINE Vec read(int64_t start, int64_t x) const { return source.read(start, x); }

  template <int R, int Stride>
  SDC_INLINE auto prefetcher(int row, int64_t source_start) const {
    return [=, this](int64_t x) SDC_INLINE_LAMBDA {
      source.template prefetch<R * Stride * Stride>(source_start, x);
      if (output.data)
        output.template prefetch<R>(row * width, x);
    };
  }

  template <int Count>
  SDC_INLINE void write(int64_t first, int64_t step, int64_t x, Vec (&values)[Count]) const {
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA { values[i] = finish(values[i]); });
    write_column(scratch, first, step, x, values);
    write_column(output, first, step, x, values);
  }
};

// The source's gradient is added to scratch, or written to a tensor if there is one. Gradients
// reach scratch by plain copies, which could not hide their own prefetching, so it is done here.
template <class Source, class Tensor>
struct DirectBackward {
  Source source;
  Source source_grad;
  ScratchPixels grad;
  Tensor output_grad;
  const Vec* taps;
  int64_t width;

  SDC_INLINE Vec tap(int t) const { return in_register(taps[t]); }
  SDC_INLINE Vec read(int64_t start, int64_t x) const { return source.read(start, x); }
  SDC_INLINE Vec read_gradient(int64_t start, int64_t x) const { return grad.read(start, x); }

  template <int R, int Stride>
  SDC_INLINE auto prefetcher(int row, int64_t source_start) const {
    return [=, this](int64_t x) SDC_INLINE_LAMBDA {
      if (output_grad.data)
        output_grad.template prefetch<R>(row * width, x);
      source.template prefetch<R * Stride * Stride>(source_start, x);
      if (source_grad.data)
        source_grad.template prefetch<R * Stride * Stride>(source_start, x);
    };
  }

  template <int Count>
  SDC_INLINE void pass_back(int64_t first, int64_t step, int64_t x, const Vec (&)[Count],
                            Vec (&grads)[Count]) const {
    if (!source_grad.data)
      return;
    unroll<Count>([&](auto i) SDC_INLINE_LAMBDA {
      if (std::is_same_v<Source, ScratchPixels>)
        grads[i] += source_grad.read(first + i * step, x);
      source_grad.write(first + i * step, x, grads[i]);
    });
  }
};

// Both work on a copy of the channel, which stores cannot alias.
template <int Stride, class Channel>
__attribute__((noinline)) void rows_forward(const bands::ConvGrids& grids, Range rows,
                                            const Channel& given) {
  const Channel channel = given;
  bands::forward<Stride>(grids, rows, channel);
}

// Adds to the weights' gradients, if there are any.
template <int Stride, class Channel>
__attribute__((noinline)) void rows_backward(const bands::ConvGrids& grids, Range rows,
                                             const Channel& given, Vec* weight_grads) {
  const Channel channel = given;
  Vec sums[kTaps] = {};
  bands::backward<Stride>(grids, rows, channel, sums);
  if (weight_grads)
    unroll<kTaps>([&](auto t) SDC_INLINE_LAMBDA { weight_grads[t] += sums[t]; });
}

}  // namespace sdc::direct
