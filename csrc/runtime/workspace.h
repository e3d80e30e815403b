// Divides a call's workspace among its threads.
#pragma once

#include "runtime/worker.h"

namespace sdc {

class WorkspaceLayout {
 public:
  WorkspaceLayout(const Plan& plan, bool backward, bool keeps_saved) : plan_(plan) {
    reserve<Vec>(thread_size_, plan.scratch_vectors);
    pointers_ = reserve<Vec*>(thread_size_, 5 * plan.table_entries);
    floats_ = reserve<float>(thread_size_, 2 * plan.table_entries);
    offsets_ = reserve<int>(thread_size_, 2 * plan.table_entries);
    const int64_t spare = keeps_saved ? plan.backward_spare_vectors : 0;
    reserve<Vec>(arena_size_, backward ? plan.backward_vectors + spare : plan.forward_vectors);

    const int64_t threads = plan.graph.threads();
    reserve<char>(size_, threads * thread_size_);
    zeros_ = reserve<float>(size_, plan.widest);
    ones_ = reserve<float>(size_, plan.widest);
    arenas_ = reserve<char>(size_, plan.graph.teams * arena_size_);
    coefficients_ = reserve<float>(size_, 5 * plan.channels);
    moments_ = reserve<ChannelMoments>(size_, plan.statistics ? 2 * threads * plan.widest : 0);
    sums_ = reserve<ChannelSums>(size_, backward ? threads * plan.channels : 0);
    weight_grads_ = reserve<float>(size_, backward ? plan.trained_weights : 0);
    covariance_sums_ = reserve<double>(size_, plan.graph.teams * plan.covariance_doubles);
  }

  int64_t size() const { return size_; }

  CallState call_state(const Arguments& arguments) const {
    return {.plan = plan_,
            .arguments = arguments,
            .backward = arguments.backward,
            .own_affines = std::vector<ChannelAffine>(plan_.nodes.size()),
            .pending_affines = std::vector<ChannelAffine>(plan_.nodes.size()),
            .coefficients = at<float>(arguments, coefficients_),
            .zeros = at<float>(arguments, zeros_),
            .ones = at<float>(arguments, ones_),
            .all_moments = at<ChannelMoments>(arguments, moments_),
            .sums = at<ChannelSums>(arguments, sums_),
            .weight_grads = at<float>(arguments, weight_grads_),
            .all_covariance_sums = at<double>(arguments, covariance_sums_)};
  }

  Worker worker(const CallState& call, int thread) const {
    const int team = thread / plan_.graph.team_size;
    const int64_t own = thread * thread_size_;
    return {.call = call,
            .plan = plan_,
            .team = team,
            .rank = thread % plan_.graph.team_size,
            .arena = at<Vec>(call.arguments, arenas_ + team * arena_size_),
            .scratch = at<Vec>(call.arguments, own),
            .pointers = at<const Vec*>(call.arguments, own + pointers_),
            .offsets = at<int>(call.arguments, own + offsets_),
            .floats = at<float>(call.arguments, own + floats_),
            .sums = call.sums + (call.backward ? int64_t{thread} * plan_.channels : 0)};
  }

 private:
  // Appends an aligned array to `size` bytes, and returns where it starts.
  template <class Element>
  static int64_t reserve(int64_t& size, int64_t count) {
    return std::exchange(size, size + ceil_div(count * sizeof(Element), kAlignment) * kAlignment);
  }

  template <class Element>
  static Element* at(const Arguments& arguments, int64_t offset) {
    return reinterpret_cast<Element*>(static_cast<char*>(arguments.workspace) + offset);
  }

  const Plan& plan_;
  // All in bytes.
  int64_t size_ = 0;
  int64_t arena_size_ = 0;
  int64_t thread_size_ = 0;
  // In a thread's memory, which starts with its scratch.
  int64_t pointers_;
  int64_t floats_;
  int64_t offsets_;
  // In the workspace, which starts with the threads' memory.
  int64_t zeros_;
  int64_t ones_;
  int64_t arenas_;
  int64_t coefficients_;
  int64_t moments_;
  int64_t sums_;
  int64_t weight_grads_;
  int64_t covariance_sums_;
};

}  // namespace sdc
