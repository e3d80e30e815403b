// The matrix products behind the convs. Their elements are vectors, but for the weights.
#pragma once

#include "kernels/upcoming.h"

namespace sdc {

// The affines and the clamp that turn a gemm's inputs into values. With few rows, a pass of their
// own would take as long as the gemm, so it applies them as it loads.
struct PendingClamp {
  const float* scales;
  const float* shifts;
  Activation activation;
};
constexpr int kMostClampingRows = kRegisters == 32 ? 12 : 8;

// Some rows of a patch, and the inputs that each of their pixels is linked to by a weight. Input k
// of pixel j is inputs[k][cells[j]]. Its weight for row m is at weight_rows[m] + weight_columns[k].
struct Gemm {
  Rows rows{};
  int row_count = 0;
  const Vec* const* inputs = nullptr;
  int depth = 0;
  const int* weight_rows = nullptr;
  const int* weight_columns = nullptr;
  const Phase* phase = nullptr;  // Null if cell j is j and pixel j is j.
  int pixels = 0;
  // If given, `multiply` takes each row through its affine and this clamp.
  const float* scales = nullptr;
  const float* shifts = nullptr;
  Activation activation = Activation::kNone;
  bool uncached = false;  // The rows are written past the caches.
  bool distant = false;   // The inputs are whole planes, too large for the inner caches.
  Upcoming* upcoming = nullptr;
  const PendingClamp* pending = nullptr;  // If given, the inputs are raw planes.
};

// rows = weights x inputs, or += .
void multiply(const Gemm& gemm, const float* weights, bool accumulate);

// weight_grads += rows x inputs, summed over pixels and lanes.
void add_weight_gradient(const Gemm& gemm, float* weight_grads);

// results[i * pitch] = the dot product of `inputs` with row i of the weights, with the lanes along
// the rows.
void gemv(const float* weights, int rows, const float* inputs, int depth, float* results,
          int64_t pitch);

}  // namespace sdc
