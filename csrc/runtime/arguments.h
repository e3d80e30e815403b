// The tensors of one call, as the kernels see them once the bindings have checked them.
#pragma once

#include <cstdint>
#include <vector>

namespace sdc {

// The saved bytes and the workspace must be aligned to this.
constexpr int kAlignment = 64;

// An (N, C, H, W) tensor whose channel stride or column stride is 1.
struct ImageTensor {
  void* data = nullptr;
  bool bfloat16 = false;
  int64_t image_stride = 0;
  int64_t channel_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

struct Arguments {
  bool backward = false;
  bool keeps_saved = false;  // Or else backward may write over the saved bytes that it has read.
  std::vector<ImageTensor> inputs;
  std::vector<ImageTensor> outputs;  // Or their gradients, in backward. A missing one is zero.
  std::vector<float*> tensors;
  float* statistics = nullptr;  // Means, then unbiased variances.
  void* saved = nullptr;
  void* workspace = nullptr;

  // Backward writes these.
  std::vector<ImageTensor> input_grads;
  std::vector<float*> tensor_grads;
};

}  // namespace sdc
