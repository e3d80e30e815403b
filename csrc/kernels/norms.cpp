// The per-channel arithmetic of biases and BatchNorm, forward and backward.
#include <cmath>

#include "kernels/kernels.h"

namespace sdc {
namespace {

enum Coefficient { kScale, kShift, kCenter, kSlope, kOffset };

float* coefficients(const CallState& call, Coefficient which, int node) {
  return call.coefficients + int64_t{which} * call.plan.channels +
         call.plan.nodes[node].first_channel;
}

// What a node is normalised by, whether given or measured. A bare affine has mean 0 and
// variance 1.
struct NormStatistics {
  const float* mean;
  const float* variance;
  float to_biased;
  float eps;
  float factor;

  float inverse_deviation(int channel) const {
    return factor / std::sqrt(variance[channel] * to_biased + eps);
  }
};

NormStatistics statistics_of(const CallState& call, int index) {
  const Node& node = call.plan.graph.nodes[index];
  if (!node.takes_statistics()) {
    return {.mean = node.mean < 0 ? call.zeros : call.tensor(node.mean),
            .variance = node.mean < 0 ? call.ones : call.tensor(node.variance),
            .to_biased = 1,
            .eps = node.eps,
            .factor = node.factor};
  }
  const float* means = call.arguments.statistics + call.plan.nodes[index].first_statistic;
  return {.mean = means,
          .variance = means + call.plan.statistics,
          .to_biased = float(1 - 1 / call.samples(node)),
          .eps = node.eps,
          .factor = 1};
}

}  // namespace

// Backward calls this on the same floats as forward did, and so sees the same activations.
void set_affine(const CallState& call, int index, Range channels) {
  const Node& node = call.plan.graph.nodes[index];
  const NormStatistics statistics = statistics_of(call, index);
  const float* bias = node.bias < 0 ? call.zeros : call.tensor(node.bias);
  const float* beta = node.shift < 0 ? call.zeros : call.tensor(node.shift);
  const float* gamma = node.scale < 0 ? call.ones : call.tensor(node.scale);
  float* __restrict scale = coefficients(call, kScale, index);
  float* __restrict shift = coefficients(call, kShift, index);
  float* __restrict center = coefficients(call, kCenter, index);
  const float offset = node.offset;
#pragma omp simd
  for (int c = channels.begin; c < channels.end; ++c) {
    scale[c] = gamma[c] * statistics.inverse_deviation(c);
    center[c] = statistics.mean[c] - bias[c];
    shift[c] = beta[c] + offset - center[c] * scale[c];
  }
}

ChannelSums total_sums(const CallState& call, int node, int channel) {
  const Plan& plan = call.plan;
  const ChannelSums* sums = call.sums + plan.nodes[node].first_channel + channel;
  ChannelSums total{};
  for (int thread = 0; thread < plan.graph.threads(); ++thread) {
    total.plain += sums->plain;
    total.weighted += sums->weighted;
    sums += plan.channels;
  }
  return total;
}

void set_statistics(const CallState& call, int index, int channel, double mean, double variance) {
  const Node& node = call.plan.graph.nodes[index];
  const float* bias = call.tensor(node.bias);
  const double count = call.samples(node);
  float* means = call.arguments.statistics + call.plan.nodes[index].first_statistic;
  means[channel] = float(mean + (bias ? bias[channel] : 0));
  means[call.plan.statistics + channel] = variance < 0 ? 0 : float(variance * count / (count - 1));
}

void prepare_affines(CallState& call) {
  std::fill_n(call.zeros, call.plan.widest, 0.f);
  std::fill_n(call.ones, call.plan.widest, 1.f);
  const ChannelAffine identity{.scale = call.ones,
                               .shift = call.zeros,
                               .center = call.zeros,
                               .slope = call.zeros,
                               .offset = call.zeros};
  for (int index = 0; index < call.plan.graph.size(); ++index) {
    const Node& node = call.plan.graph.nodes[index];
    ChannelAffine affine = identity;
    if (node.norm != NormKind::kNone) {
      affine = {.scale = coefficients(call, kScale, index),
                .shift = coefficients(call, kShift, index),
                .center = coefficients(call, kCenter, index),
                .slope = coefficients(call, kSlope, index),
                .offset = coefficients(call, kOffset, index)};
      if (node.norm == NormKind::kFixed || call.backward)
        set_affine(call, index, {0, node.channels});
    } else if (node.bias >= 0) {
      affine.shift = call.tensor(node.bias);
    }
    call.own_affines[index] = affine;
    call.pending_affines[index] = call.plan.nodes[index].value.is_finished() ? identity : affine;
  }
}

void finish_statistics(const CallState& call, int index, Range channels) {
  const double count = call.samples(call.plan.graph.nodes[index]);
  for (int c = channels.begin; c < channels.end; ++c) {
    // Moves every copy's sums to the first copy's pivot.
    const double pivot = call.moments(index, 0)[c].pivot;
    double sum = 0;
    double squares = 0;
    for (int copy = 0; copy < call.copies(index); ++copy) {
      const ChannelMoments& part = call.moments(index, copy)[c];
      const double step = part.pivot - pivot;
      sum += part.sum + part.count * step;
      squares += part.squares + step * (2 * part.sum + part.count * step);
    }
    set_statistics(call, index, c, pivot + sum / count, (squares - sum * sum / count) / count);
  }
  set_affine(call, index, channels);
}

void finish_gradient_sums(const CallState& call, int index, Range channels) {
  const NormStatistics statistics = statistics_of(call, index);
  const double count = call.samples(call.plan.graph.nodes[index]);
  for (int c = channels.begin; c < channels.end; ++c) {
    const ChannelSums total = total_sums(call, index, c);
    const double factor = -1 / count;
    const double inverse = statistics.inverse_deviation(c);
    const float slope = float(factor * inverse * inverse * total.weighted);
    coefficients(call, kSlope, index)[c] = slope;
    const double center = coefficients(call, kCenter, index)[c];
    coefficients(call, kOffset, index)[c] = float(factor * total.plain - center * slope);
  }
}

void finish_affine_gradients(const CallState& call, int index, Range channels) {
  const Graph& graph = call.plan.graph;
  const Node& node = graph.nodes[index];
  const NormStatistics statistics = statistics_of(call, index);
  const std::vector<float*>& grads = call.arguments.tensor_grads;
  const bool is_one_weight = node.takes_statistics() && graph.trains(node.weight) &&
                             call.plan.nodes[index].weight.row_size == 1;
  for (int c = channels.begin; c < channels.end; ++c) {
    const ChannelSums total = total_sums(call, index, c);
    if (graph.trains(node.shift))
      grads[node.shift][c] = float(total.plain);
    if (graph.trains(node.scale))
      grads[node.scale][c] = float(total.weighted * statistics.inverse_deviation(c));
    // Batch statistics take any bias out again.
    const float reach = node.takes_statistics() ? 0 : call.own_affines[index].scale[c];
    if (graph.trains(node.bias))
      grads[node.bias][c] = float(total.plain * reach);
    // They take out a filter of one weight too, but for eps. Summing would give only rounding.
    if (is_one_weight && call.tensor(node.weight)[c] != 0) {
      const double inverse = statistics.inverse_deviation(c);
      grads[node.weight][c] = float(total.weighted * call.own_affines[index].scale[c] * node.eps *
                                    inverse * inverse / call.tensor(node.weight)[c]);
    }
  }
}

}  // namespace sdc
