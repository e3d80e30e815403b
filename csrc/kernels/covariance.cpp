// Batch statistics of a 1x1 conv whose results are never all there. For z = W x they follow from
// the mean m and the covariance C of the narrow x: the mean is W m, and a row w has variance w C w.
//
// The norm's share of z's gradient is slope * z + offset. So it too reaches W through C, and x
// through one small square matrix, after the rest of the gradient has gone through window by
// window.
#include <cmath>
#include <numeric>

#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

// A variance that is this many times smaller than its terms has lost too many digits.
constexpr double kMostCancellation = 256;

// One group of the conv. Its inputs are in the order of the node's sources.
class Group {
 public:
  Group(const Worker& worker, int index, int number)
      : worker(worker),
        node(worker.node(index)),
        depth(node.source_channels() / node.groups),
        inputs(Range{number, number + 1} * depth),
        outputs(Range{number, number + 1} * (node.channels / node.groups)),
        first_(number * covariance_size(depth)) {}

  int64_t weight_index(int output, int k) const {
    return int64_t{output} * depth + node.columns[inputs.begin + k];
  }
  double weight(int output, int k) const {
    return worker.call.tensor(node.weight)[weight_index(output, k)];
  }
  // This group's part of the numbers for all groups.
  double* part_of(double* numbers) const { return numbers + first_; }

  void read_inputs(Range positions, Rows to) const {
    for_each_run(node.sources, inputs, [&](ChannelRun run, int at) {
      read_values(worker, run, positions, to.from(at - inputs.begin));
    });
  }

  // A gemm of the rows with themselves, through a square of weights.
  Gemm square_gemm(Rows rows) const {
    int* const row_starts = worker.offsets + worker.plan.table_entries;
    for (int k = 0; k <= depth; ++k) {
      worker.pointers[k] = rows[k];
      worker.offsets[k] = k;
      row_starts[k] = k * depth;
    }
    return {.inputs = worker.pointers, .weight_rows = row_starts, .weight_columns = worker.offsets};
  }

  const Worker& worker;
  const Node& node;
  const int depth;
  const Range inputs;
  const Range outputs;

 private:
  const int64_t first_;
};

// One thread's sums for one group, about pivots near the means.
struct PivotedSums {
  double* products;  // [depth][depth], up to the diagonal.
  double* sums;
  double* pivots;
  double* count;

  PivotedSums(double* first, int depth)
      : products(first), sums(first + depth * depth), pivots(sums + depth), count(pivots + depth) {}
};

// Of all threads together.
struct Covariance {
  double* matrix;  // [depth][depth]
  double* means;

  Covariance(double* first, int depth) : matrix(first), means(first + depth * depth) {}
};

template <class Body>
void for_each_group(const Worker& worker, int index, Body body) {
  for (int group = 0; group < worker.node(index).groups; ++group)
    body(Group(worker, index, group));
}

// Calls body(positions) over a pass.
template <class Body>
void for_each_patch(const Worker& worker, int index, Body body) {
  in_even_parts(worker.plan.graph.positions(worker.node(index).grid), kCovariancePixels, body);
}

// The scratch holds two sets of rows, then a square of floats, then doubles.
Rows scratch_rows(const Worker& worker) { return worker.scratch_rows(kCovariancePixels | 1); }
float* scratch_floats(const Group& group) {
  return reinterpret_cast<float*>(scratch_rows(group.worker)[2 * group.depth]);
}
double* scratch_doubles(const Group& group) {
  return reinterpret_cast<double*>(scratch_floats(group)) + covariance_size(group.depth);
}

double* saved_covariances(const Worker& worker, int index) {
  return reinterpret_cast<double*>(worker.saved + worker.plan.nodes[index].saved_covariance);
}

float total_of(Vec x) { return sum_lanes<1>(&x)[0]; }

// Moves a row to its pivot, and gives its sum.
template <bool Masked>
float centre(Vec* row, int count, const uint16_t* live, float pivot) {
  Vec sum{};
  for (int p = 0; p < count; ++p) {
    row[p] = masked<Masked>(live, p, row[p] - pivot);
    sum += row[p];
  }
  return total_of(sum);
}

void add_patch(const Group& group, int index, Range positions, const PivotedSums& own) {
  const LiveLanes& live = group.worker.live(index);
  const Rows rows = scratch_rows(group.worker);
  const int depth = group.depth;
  const int count = live.count(positions);
  if (count == 0)
    return;
  group.read_inputs(positions, rows);
  const auto centre_row = live.all ? centre<false> : centre<true>;
  for (int k = 0; k < depth; ++k) {
    if (*own.count == 0)
      own.pivots[k] = centre<false>(rows[k], positions.size(), nullptr, 0) / float(count);
    own.sums[k] +=
        centre_row(rows[k], positions.size(), &live.lanes[positions.begin], float(own.pivots[k]));
  }
  *own.count += count;
  float* const products = scratch_floats(group);
  std::fill_n(products, depth * depth, 0.f);
  Gemm gemm = group.square_gemm(rows);
  gemm.pixels = positions.size();
  in_even_parts(depth, kDenseBackwardChannels, [&](Range part) {
    gemm.rows = rows.from(part.begin);
    gemm.row_count = part.size();
    gemm.depth = part.end;
    add_weight_gradient(gemm, products + part.begin * depth);
  });
  for (int i = 0; i < depth * depth; ++i)
    own.products[i] += products[i];
}

void combine(const Group& group, const Covariance& total) {
  const CallState& call = group.worker.call;
  const int depth = group.depth;
  const double count = call.samples(group.node);
  std::fill_n(total.matrix, depth * depth + depth, 0.);
  for (int team = 0; team < call.plan.graph.teams; ++team) {
    const PivotedSums part(group.part_of(call.covariance_sums(team)), depth);
    for (int k = 0; k < depth; ++k)
      total.means[k] += (part.sums[k] + *part.count * part.pivots[k]) / count;
  }
  for (int team = 0; team < call.plan.graph.teams; ++team) {
    const PivotedSums part(group.part_of(call.covariance_sums(team)), depth);
    for (int j = 0; j < depth; ++j) {
      const double step = part.pivots[j] - total.means[j];
      for (int k = 0; k <= j; ++k) {
        const double other_step = part.pivots[k] - total.means[k];
        const double moved = step * part.sums[k] + other_step * (part.sums[j] + *part.count * step);
        total.matrix[j * depth + k] += (part.products[j * depth + k] + moved) / count;
        total.matrix[k * depth + j] = total.matrix[j * depth + k];
      }
    }
  }
}

// Returns whether the variance has kept its digits.
bool derive_channel(const Group& group, int index, int output, const Covariance& total) {
  double* const weights = total.means + group.depth;
  for (int k = 0; k < group.depth; ++k)
    weights[k] = group.weight(output, k);
  double mean = 0;
  double variance = 0;
  double terms = 0;
  for (int j = 0; j < group.depth; ++j) {
    mean += weights[j] * total.means[j];
#pragma omp simd reduction(+ : variance, terms)
    for (int k = 0; k < group.depth; ++k) {
      const double term = weights[j] * total.matrix[j * group.depth + k] * weights[k];
      variance += term;
      terms += std::abs(term);
    }
  }
  set_statistics(group.worker.call, index, output, mean, variance);
  return terms <= kMostCancellation * variance;
}

void correct_weight_gradients(const Group& group, int index, Range outputs,
                              const Covariance& total) {
  float* const grads = group.worker.weight_grad(index);
  const ChannelAffine& affine = group.worker.call.own_affines[index];
  const double count = group.worker.call.samples(group.node);
  double* const weights = scratch_doubles(group);
  for (int output = outputs.begin; grads && output < outputs.end; ++output) {
    for (int k = 0; k < group.depth; ++k)
      weights[k] = group.weight(output, k);
    const double sum = total_sums(group.worker.call, index, output).plain;
    for (int j = 0; j < group.depth; ++j) {
      const double* row = total.matrix + j * group.depth;
      const double with_results = count * std::inner_product(row, row + group.depth, weights, 0.);
      grads[group.weight_index(output, j)] += float(
          affine.scale[output] * (affine.slope[output] * with_results - sum * total.means[j]));
    }
  }
}

// The matrix and the offsets that give the inputs' share of the gradient, from the inputs.
void make_correction(const Group& group, int index, float* matrix, float* offsets) {
  const ChannelAffine& affine = group.worker.call.own_affines[index];
  const int depth = group.depth;
  double* const sums = scratch_doubles(group);
  double* const weights = sums + (depth + 1) * depth;
  std::fill(sums, weights, 0.);
  for (int output = group.outputs.begin; output < group.outputs.end; ++output) {
    for (int k = 0; k < depth; ++k)
      weights[k] = group.weight(output, k);
    for (int j = 0; j <= depth; ++j) {
      const double factor = j < depth ? affine.slope[output] * weights[j] : affine.offset[output];
      const double scaled = factor * affine.scale[output];
#pragma omp simd
      for (int k = 0; k < depth; ++k)
        sums[j * depth + k] += scaled * weights[k];
    }
  }
  std::copy_n(sums, depth * depth, matrix);
  std::copy_n(sums + depth * depth, depth, offsets);
}

void correct_input_gradients(const Group& group, int index) {
  const Worker& worker = group.worker;
  const Rows values = scratch_rows(worker);
  float* const matrix = scratch_floats(group);
  make_correction(group, index, matrix, worker.floats);
  Gemm gemm = group.square_gemm(values);
  gemm.rows = values.from(group.depth);
  gemm.row_count = group.depth;
  gemm.depth = group.depth;
  gemm.scales = worker.call.ones;
  gemm.shifts = worker.floats;
  for_each_patch(worker, index, [&](Range positions) {
    group.read_inputs(positions, values);
    gemm.pixels = positions.size();
    multiply(gemm, matrix, /*accumulate=*/false);
    for_each_run(group.node.sources, group.inputs, [&](ChannelRun run, int at) {
      run.overwrite = false;
      pass_back(worker, run, positions, gemm.rows.from(at - group.inputs.begin));
    });
  });
}

}  // namespace

void sum_covariances(const Worker& worker, int index) {
  for_each_group(worker, index, [&](const Group& group) {
    double* const first = group.part_of(worker.call.covariance_sums(worker.team));
    std::fill_n(first, covariance_size(group.depth), 0.);
    const PivotedSums own(first, group.depth);
    for_each_patch(worker, index, [&](Range patch) { add_patch(group, index, patch, own); });
  });
}

bool derive_statistics(const Worker& worker, int index, Range channels) {
  bool exact = true;
  for_each_group(worker, index, [&](const Group& group) {
    const Range own = group.outputs & channels;
    const bool saves = group.node.needs_grad;
    if (own.size() <= 0 && !saves)
      return;
    const Covariance total(scratch_doubles(group), group.depth);
    combine(group, total);
    if (saves) {
      std::copy(total.matrix, total.means + group.depth,
                group.part_of(saved_covariances(worker, index)));
    }
    for (int output = own.begin; output < own.end; ++output)
      exact &= derive_channel(group, index, output, total);
  });
  set_affine(worker.call, index, channels);
  return exact;
}

void add_gradients_of_statistics(const Worker& worker, int index) {
  const Graph& graph = worker.plan.graph;
  const Range channels = Range{0, worker.node(index).channels}.part(worker.team, graph.teams);
  for_each_group(worker, index, [&](const Group& group) {
    const Covariance total(group.part_of(saved_covariances(worker, index)), group.depth);
    correct_weight_gradients(group, index, group.outputs & channels, total);
    if (graph.passes_back(group.node))
      correct_input_gradients(group, index);
  });
}

}  // namespace sdc
