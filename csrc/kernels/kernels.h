// The steps that a running plan is made of.
#pragma once

#include "runtime/worker.h"

namespace sdc {

// Each takes this worker's share of one node, in the current slice.
void dense_forward(const Worker& worker, int node);
void dense_backward(const Worker& worker, int node);
void winograd_forward(const Worker& worker, int node);
void winograd_backward(const Worker& worker, int node);
void depthwise_forward(const Worker& worker, int node);
void depthwise_backward(const Worker& worker, int node);
void depthwise3x3_forward(const Worker& worker, int node);
void depthwise3x3_backward(const Worker& worker, int node);
void standardise_forward(const Worker& worker, int node);
void standardise_backward(const Worker& worker, int node);
void planewise_forward(const Worker& worker, int node);
void planewise_backward(const Worker& worker, int node);

// Takes this worker's share of a whole direct graph, in either direction.
void run_direct(const Worker& worker);

// Each moves this worker's share of the current images between a tensor and planes.
void transpose_input(const Worker& worker, int input);
void transpose_output(const Worker& worker, int output);
void transpose_output_gradient(const Worker& worker, int output);
void transpose_input_gradient(const Worker& worker, int input);

// Each takes one thread's part. The second leaves the copies at zero, for other nodes to use.
void clear_sums(const Worker& worker, int thread, int threads);
void add_up_weight_gradients(const CallState& call, Range nodes, int thread, int threads);
void finish_tensor_gradients(const Worker& worker, int thread, int threads);

// Points each node's affine at its coefficients, and fills in those that are known up front.
void prepare_affines(CallState& call);
// Each combines what all threads have summed for some channels of a node.
void finish_statistics(const CallState& call, int node, Range channels);
void finish_gradient_sums(const CallState& call, int node, Range channels);
void finish_affine_gradients(const CallState& call, int node, Range channels);
// Parts of those. The mean is of the raw results, and the variance is biased.
void set_statistics(const CallState& call, int node, int channel, double mean, double variance);
void set_affine(const CallState& call, int node, Range channels);
ChannelSums total_sums(const CallState& call, int node, int channel);

// The steps for a node that derives its statistics. The second needs all threads to have taken the
// first, and returns false if the statistics have to be measured after all.
void sum_covariances(const Worker& worker, int node);
bool derive_statistics(const Worker& worker, int node, Range channels);
void add_gradients_of_statistics(const Worker& worker, int node);

}  // namespace sdc
