// The two register-tiled loops behind every convolution.
#pragma once

#include "staging.h"

namespace sdc {

// Some rows of a patch, and the inputs that each of their pixels is linked to by a weight: input k
// of pixel j is inputs[k][cells[j]], and its weight for row m is at weight_rows[m] +
// weight_columns[k].
struct Product {
  Rows rows;
  int row_count;
  const Vec* const* inputs;
  int depth;
  const int *weight_rows, *weight_columns;
  const Phase* phase;  // Null if cell j is j and pixel j is j.
  int pixels;
  // If given, `multiply` takes each row through its affine and this clamp.
  const float *scales = nullptr, *shifts = nullptr;
  Activation activation = kLinear;
  bool uncached = false;  // The rows are written past the caches.
  bool distant = false;   // The inputs are whole planes, too large for the inner caches.
};

// The affines and the clamp that turn raw planes into values. A product that is given these applies
// them as it first loads each plane, so that cache misses overlap with arithmetic.
struct Pending {
  const float *scales, *shifts;
  Activation activation;
  Rows values;                       // Scratch for the later loads.
  const Vec* const* value_pointers;  // To each of those rows.
};

// rows = weights x inputs, or += .
void multiply(const Product& product, const float* weights, bool accumulate,
              const Pending* of_inputs = nullptr);

// weight_grads += rows x inputs, summed over pixels and lanes.
void correlate(const Product& product, float* weight_grads, const Pending* of_rows = nullptr);

// results[i * pitch] = the dot product of `inputs` with row i of the weights, with the lanes along
// the rows.
void multiply_vector(const float* weights, int rows, const float* inputs, int depth, float* results,
                     int64_t pitch);

}  // namespace sdc
