// The tensors of one call, as the kernels see them once the bindings have checked them.
#pragma once

#include <cstdint>
#include <vector>

namespace sdc {

// An (N, C, H, W) tensor whose channel stride or column stride is 1.
struct Images {
  void* data = nullptr;
  bool bfloat16 = false;
  int64_t image_stride = 0, channel_stride = 0, row_stride = 0, column_stride = 0;
};

struct Arguments {
  std::vector<Images> inputs, input_grads;
  std::vector<Images> outputs;  // Or their gradients, in backward. A missing one is zero.
  std::vector<float*> tensors, tensor_grads;
  float* statistics = nullptr;  // Means, then unbiased variances.
  void *saved = nullptr, *workspace = nullptr;
};

}  // namespace sdc
