// The per-channel arithmetic of biases and BatchNorm, forward and backward.
#include <cmath>

#include "worker.h"

namespace sdc {
namespace {

enum Table { kScale, kShift, kCenter, kSlope, kOffset };

float* table(const Shared& shared, Table which, int node) {
  return shared.coefficients + int64_t{which} * shared.plan.channels +
         shared.plan.nodes[node].first_channel;
}

double samples(const Shared& shared, const Node& node) {
  return double(shared.plan.graph.batch) * node.grid.height * node.grid.width;
}

// What a node is normalised by, whether given or measured.
struct Statistics {
  const float *mean, *variance;
  float to_biased, eps;

  Statistics(const Shared& shared, int index) {
    const Node& node = shared.plan.graph.nodes[index];
    mean = shared.tensor(node.mean), variance = shared.tensor(node.variance);
    to_biased = 1, eps = node.eps;
    if (node.norm != Norm::kBatch) return;
    mean = shared.arguments.statistics + shared.plan.nodes[index].first_statistic;
    variance = mean + shared.plan.statistics;
    to_biased = float(1 - 1 / samples(shared, node));
  }
  float inverse_deviation(int channel) const {
    return 1 / std::sqrt(variance[channel] * to_biased + eps);
  }
};

// Backward calls this on the same floats as forward did, and so sees the same activations.
void set_affine(const Shared& shared, int index, Range channels) {
  const Node& node = shared.plan.graph.nodes[index];
  const Statistics statistics(shared, index);
  const auto or_constant = [&](int tensor, const float* constant) {
    return tensor < 0 ? constant : shared.tensor(tensor);
  };
  const float *bias = or_constant(node.bias, shared.zeros),
              *beta = or_constant(node.shift, shared.zeros);
  const float* gamma = or_constant(node.scale, shared.ones);
  float* __restrict scale = table(shared, kScale, index);
  float* __restrict shift = table(shared, kShift, index);
  float* __restrict center = table(shared, kCenter, index);
#pragma omp simd
  for (int c = channels.begin; c < channels.end; ++c) {
    scale[c] = gamma[c] * statistics.inverse_deviation(c);
    center[c] = statistics.mean[c] - bias[c];
    shift[c] = beta[c] - center[c] * scale[c];
  }
}

GradientSums total_sums(const Shared& shared, int node, int channel) {
  const Plan& plan = shared.plan;
  const GradientSums* sums = shared.sums + plan.nodes[node].first_channel + channel;
  GradientSums total{};
  for (int thread = 0; thread < plan.graph.threads(); ++thread, sums += plan.channels)
    total.plain += sums->plain, total.weighted += sums->weighted;
  return total;
}

}  // namespace

void prepare_affines(Shared& shared) {
  std::fill_n(shared.zeros, shared.plan.widest, 0.f);
  std::fill_n(shared.ones, shared.plan.widest, 1.f);
  const Affine identity{shared.ones, shared.zeros, shared.zeros, shared.zeros, shared.zeros};
  for (int index = 0; index < int(shared.affines.size()); ++index) {
    const Node& node = shared.plan.graph.nodes[index];
    Affine& affine = shared.own_affines[index] = identity;
    if (node.bias >= 0) affine.shift = shared.tensor(node.bias);
    if (node.norm != Norm::kNone) {
      affine = {table(shared, kScale, index), table(shared, kShift, index),
                table(shared, kCenter, index), table(shared, kSlope, index),
                table(shared, kOffset, index)};
      if (node.norm == Norm::kFixed || shared.backward)
        set_affine(shared, index, {0, node.channels});
    }
    shared.affines[index] = shared.plan.nodes[index].finished ? identity : affine;
  }
}

void finish_statistics(const Shared& shared, int index, Range channels) {
  const Plan& plan = shared.plan;
  const Node& node = plan.graph.nodes[index];
  const float* bias = shared.tensor(node.bias);
  float* means = shared.arguments.statistics + plan.nodes[index].first_statistic;
  const double count = samples(shared, node);
  for (int c = channels.begin; c < channels.end; ++c) {
    // Moves every strip's sums to the first strip's pivot.
    const double pivot = shared.moments_of(index, 0)[c].pivot;
    double sum = 0, squares = 0;
    for (int strip = 0; strip < plan.graph.teams * plan.nodes[index].strips; ++strip) {
      const Moments& part = shared.moments_of(index, strip)[c];
      const double step = part.pivot - pivot;
      sum += part.sum + part.count * step;
      squares += part.squares + step * (2 * part.sum + part.count * step);
    }
    const double variance = (squares - sum * sum / count) / (count - 1);
    means[c] = float(pivot + sum / count + (bias ? bias[c] : 0));
    means[plan.statistics + c] = variance < 0 ? 0 : float(variance);
  }
  set_affine(shared, index, channels);
}

void finish_gradient_sums(const Shared& shared, int index, Range channels) {
  const Statistics statistics(shared, index);
  const double count = samples(shared, shared.plan.graph.nodes[index]);
  for (int c = channels.begin; c < channels.end; ++c) {
    const GradientSums total = total_sums(shared, index, c);
    const double factor = -1 / count;
    const double inverse = statistics.inverse_deviation(c);
    const float slope = table(shared, kSlope, index)[c] =
        float(factor * inverse * inverse * total.weighted);
    const double center = table(shared, kCenter, index)[c];
    table(shared, kOffset, index)[c] = float(factor * total.plain - center * slope);
  }
}

void finish_affine_gradients(const Shared& shared, int index, Range channels) {
  const Graph& graph = shared.plan.graph;
  const Node& node = graph.nodes[index];
  const Statistics statistics(shared, index);
  const auto& grads = shared.arguments.tensor_grads;
  for (int c = channels.begin; c < channels.end; ++c) {
    const GradientSums total = total_sums(shared, index, c);
    if (graph.trains(node.shift)) grads[node.shift][c] = float(total.plain);
    if (graph.trains(node.scale))
      grads[node.scale][c] = float(total.weighted * statistics.inverse_deviation(c));
    // Batch statistics take any bias out again.
    const float reach = node.norm == Norm::kBatch ? 0 : shared.affines[index].scale[c];
    if (graph.trains(node.bias)) grads[node.bias][c] = float(total.plain * reach);
  }
}

}  // namespace sdc
