// Reading and writing the elements of PyTorch's tensors: float32, or bfloat16 held as uint16_t.
#pragma once

#include "kernels/simd.h"
#include "runtime/arguments.h"

namespace sdc {

SDC_INLINE Vec load(const float* from, int count) { return load_first<Vec>(from, count); }
SDC_INLINE void store(float* to, Vec x, int count) { store_first(to, x, count); }

SDC_INLINE Vec load(const uint16_t* from, int count) {
  return Vec(__builtin_convertvector(load_first<HalfWords>(from, count), Words) << 16);
}
SDC_INLINE void store(uint16_t* to, Vec x, int count) {
  const Words bits = Words(x);
  const Words nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  const Words rounded = x == x ? nearest_even : bits | 0x400000;
  store_first(to, __builtin_convertvector(rounded >> 16, HalfWords), count);
}

// Calls body(data) with a pointer of the tensor's own type.
template <class Body>
SDC_INLINE void with_elements(const ImageTensor& tensor, Body body) {
  if (tensor.bfloat16) {
    body(static_cast<uint16_t*>(tensor.data));
  } else {
    body(static_cast<float*>(tensor.data));
  }
}

// Whether results would not stay in cache anyway, and are best written around it.
inline bool outgrows_caches(const ImageTensor& tensor, int batch) {
  constexpr int64_t kMostCachedFloats = 2 << 20;
  return kFillsCacheLines && !tensor.bfloat16 && batch * tensor.image_stride >= kMostCachedFloats;
}

}  // namespace sdc
