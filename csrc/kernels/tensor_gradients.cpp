// Starts and adds up what the threads sum for the gradients of weights, biases and norms.
#include <utility>

#include "kernels/kernels.h"

namespace sdc {
namespace {

// Calls body(node, this thread's range of its floats) for each weight that needs a gradient.
template <class Body>
void for_each_trained_weight(const Plan& plan, Range nodes, int thread, int threads, Body body) {
  for (int index = nodes.begin; index < nodes.end; ++index) {
    const Node& node = plan.graph.nodes[index];
    const Range floats{0, node.channels * plan.nodes[index].weight.row_size};
    if (plan.graph.trains(node.weight))
      body(index, floats.part(thread, threads));
  }
}

}  // namespace

void clear_sums(const Worker& worker, int thread, int threads) {
  const Plan& plan = worker.plan;
  const CallState& call = worker.call;
  std::fill_n(worker.sums, plan.channels, ChannelSums{});
  const int64_t first = plan.trained_weights * thread / threads;
  std::fill(call.weight_grads + first,
            call.weight_grads + plan.trained_weights * (thread + 1) / threads, 0.f);
  for_each_trained_weight(plan, {0, plan.graph.size()}, thread, threads, [&](int index, Range own) {
    std::fill_n(call.weight_grad(index, 0) + own.begin, own.size(), 0.f);
  });
}

void add_up_weight_gradients(const CallState& call, Range nodes, int thread, int threads) {
  for_each_trained_weight(call.plan, nodes, thread, threads, [&](int index, Range own) {
    float* total = call.weight_grad(index, 0);
    for (int copy = 1; copy < call.copies(index); ++copy) {
      float* part = call.weight_grad(index, copy);
#pragma omp simd
      for (int i = own.begin; i < own.end; ++i)
        total[i] += std::exchange(part[i], 0.f);
    }
  });
}

void finish_tensor_gradients(const Worker& worker, int thread, int threads) {
  const Plan& plan = worker.plan;
  if (!plan.reductions.empty())
    add_up_weight_gradients(worker.call, plan.reductions[0], thread, threads);
  // Where these write a weight's gradient, it is the part that this thread has just added up.
  for (int index = 0; index < plan.graph.size(); ++index) {
    const Node& node = plan.graph.nodes[index];
    if (node.needs_grad && plan.nodes[index].gradient.needs_sums)
      finish_affine_gradients(worker.call, index, Range{0, node.channels}.part(thread, threads));
  }
}

}  // namespace sdc
