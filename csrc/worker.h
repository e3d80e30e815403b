// One thread's view of a running plan, and the steps that it can take.
#pragma once

#include "plan.h"
#include "tensor.h"

namespace sdc {

// Per channel: value = activation(raw * scale + shift). With g the gradient ahead of the
// activation, the raw result's gradient is (g + raw * slope + offset) * scale.
struct Affine {
  const float *scale, *shift, *center, *slope, *offset;
};

// Of one channel in one strip, about a pivot near the mean so that the variance does not cancel.
struct Moments {
  double pivot, count, sum, squares;
};

// Of g and of g * (raw - center), for one channel on one thread.
struct GradientSums {
  double plain, weighted;
};

// Equally spaced rows of vectors, one for each channel of a run.
struct Rows {
  Vec* first;
  int64_t pitch;
  Vec* operator[](int64_t row) const { return first + row * pitch; }
  Rows from(int row) const { return {(*this)[row], pitch}; }
};

// What the threads of a call share.
struct Shared {
  const Plan& plan;
  const Arguments& arguments;
  bool backward;
  std::vector<Affine> own_affines, affines;  // By node: its own, and what is left for its readers.
  float* coefficients;                       // What the affines point to: [5][channel].
  float *zeros, *ones;                       // For channels without a coefficient.
  Moments* moments;                          // See `moments_of`.
  GradientSums* sums;                        // [thread][channel]
  float* weight_grads;                       // [copy - 1][weight]; copy 0 is the gradient itself.

  float* tensor(int index) const { return index < 0 ? nullptr : arguments.tensors[index]; }
  // By channel, for one strip of one team. Nodes take turns with these, except that a projection
  // has its own: its first groups are done while later slices still have statistics to take.
  Moments* moments_of(int node, int strip) const {
    const bool projection = plan.graph.stages[plan.nodes[node].stage].is_projection(node);
    return moments + (2 * int64_t{strip} + projection) * plan.widest;
  }
  float* weight_grad(int node, int copy) const {
    if (copy == 0) return arguments.tensor_grads[plan.graph.nodes[node].weight];
    return weight_grads + (copy - 1) * plan.trained_weights + plan.nodes[node].weight_offset;
  }
};

struct alignas(64) Worker {
  const Shared& shared;
  const Plan& plan;
  int team, member;
  Vec *arena, *scratch;
  // Scratch tables: two of pointers, one of offsets and two of floats, each plan.scratch_entries
  // long.
  const Vec** pointers;
  int* offsets;
  float* coefficients;
  GradientSums* sums;

  // Where the team is.
  Vec* saved = nullptr;
  Range images{}, slice{};
  int slice_index = 0;

  const Node& node(int index) const { return plan.graph.nodes[index]; }
  int64_t pitch(int value) const { return plan.nodes[value].pitch; }
  const LiveLanes& live(int value) const {
    return images.end == plan.graph.batch ? *plan.nodes[value].last_live : *plan.nodes[value].live;
  }
  Vec* plane(int value, int channel) const {
    const NodePlan& at = plan.nodes[value];
    return locate(shared.backward ? at.backward : at.forward, at.pitch, channel);
  }
  Vec* gradient(int value, int channel) const {
    return locate(plan.nodes[value].gradient, pitch(value), channel);
  }
  Rows planes(Run run, Range positions = {}) const {
    return {plane(run.value, run.channel) + positions.begin, pitch(run.value)};
  }
  Rows gradients(Run run, Range positions = {}) const {
    return {gradient(run.value, run.channel) + positions.begin, pitch(run.value)};
  }

  int strip(int index) const { return member ? member % plan.nodes[index].strips : 0; }
  int share(int index) const { return member ? member / plan.nodes[index].strips : 0; }
  // The part of `channels` that the current slice of a node's stage covers.
  Range sliced(int index, int channels) const {
    return slice * (channels / plan.graph.stages[plan.nodes[index].stage].width());
  }
  Moments* moments(int index, int strip) const {
    return shared.moments_of(index, team * plan.nodes[index].strips + strip);
  }
  float* weight_grad(int index) const {
    if (!plan.graph.trains(node(index).weight)) return nullptr;
    return shared.weight_grad(index, team * plan.nodes[index].strips + strip(index));
  }

 private:
  Vec* locate(const Place& place, int64_t pitch, int channel) const {
    const int stored = channel - slice.begin * place.slice_factor;
    return (place.saved ? saved : arena) + place.offset + stored * pitch;
  }
};

// Each takes this worker's share of one node, in the current slice.
void dense_forward(const Worker& worker, int node);
void dense_backward(const Worker& worker, int node);
void depthwise_forward(const Worker& worker, int node);
void depthwise_backward(const Worker& worker, int node);
void streaming_forward(const Worker& worker, int node);
void streaming_backward(const Worker& worker, int node);
void planewise_forward(const Worker& worker, int node);
void planewise_backward(const Worker& worker, int node);

// Takes this worker's share of a whole direct graph, in either direction.
void run_direct(const Worker& worker);

// Each moves this worker's share of the current images between a tensor and planes.
void import_input(const Worker& worker, int input);
void export_output(const Worker& worker, int output);
void import_output_gradient(const Worker& worker, int output);
void export_input_gradient(const Worker& worker, int input);

// Points each node's affine at its coefficients, and fills in those that are known up front.
void prepare_affines(Shared& shared);
// Each combines what all threads found for some channels of a node.
void finish_statistics(const Shared& shared, int node, Range channels);
void finish_gradient_sums(const Shared& shared, int node, Range channels);
void finish_affine_gradients(const Shared& shared, int node, Range channels);

}  // namespace sdc
