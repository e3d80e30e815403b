// The matrix products behind the convs. Their elements are vectors, but for the weights.
#pragma once

#include "runtime/worker.h"

namespace sdc {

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
};

// The affines and the clamp that turn raw planes into values. A gemm that is given these applies
// them as it first loads each plane, so that cache misses overlap with arithmetic.
struct PendingClamp {
  const float* scales = nullptr;
  const float* shifts = nullptr;
  Activation activation = Activation::kNone;
  Rows values{};                               // Scratch for the later loads.
  const Vec* const* value_pointers = nullptr;  // To each of those rows.
};

// rows = weights x inputs, or += .
void multiply(const Gemm& gemm, const float* weights, bool accumulate,
              const PendingClamp* of_inputs = nullptr);

// weight_grads += rows x inputs, summed over pixels and lanes.
void add_weight_gradient(const Gemm& gemm, float* weight_grads,
                         const PendingClamp* of_rows = nullptr);

// results[i * pitch] = the dot product of `inputs` with row i of the weights, with the lanes along
// the rows.
void gemv(const float* weights, int rows, const float* inputs, int depth, float* results,
          int64_t pitch);

}  // namespace sdc
