#include "runtime/run.h"

#include <omp.h>

#include <span>

#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "runtime/barrier.h"
#include "runtime/workspace.h"

namespace sdc {
namespace {

// Calls body(node, the range of its weight's floats) for each weight that needs a gradient.
template <class Body>
void for_each_trained_weight(const Plan& plan, Body body) {
  for (int index = 0; index < plan.graph.size(); ++index) {
    const Node& node = plan.graph.nodes[index];
    if (plan.graph.trains(node.weight))
      body(index, Range{0, node.channels * plan.nodes[index].weight.row_size});
  }
}

void clear_sums(const Worker& worker, int thread, int threads) {
  std::fill_n(worker.sums, worker.plan.channels, ChannelSums{});
  for_each_trained_weight(worker.plan, [&](int index, Range floats) {
    const int copies = worker.call.copies(index);
    const Range mine = floats.part(thread / copies, threads / copies);
    std::fill_n(worker.call.weight_grad(index, thread % copies) + mine.begin, mine.size(), 0.f);
  });
}

void finish_tensor_gradients(const Worker& worker, int thread, int threads) {
  const Plan& plan = worker.plan;
  for_each_trained_weight(plan, [&](int index, Range floats) {
    const Range mine = floats.part(thread, threads);
    float* total = worker.call.weight_grad(index, 0);
    for (int copy = 1; copy < worker.call.copies(index); ++copy) {
      const float* part = worker.call.weight_grad(index, copy);
      for (int i = mine.begin; i < mine.end; ++i)
        total[i] += part[i];
    }
  });
  for (int index = 0; index < plan.graph.size(); ++index) {
    const Node& node = plan.graph.nodes[index];
    if (node.needs_grad && plan.nodes[index].gradient.needs_sums)
      finish_affine_gradients(worker.call, index, Range{0, node.channels}.part(thread, threads));
  }
}

// For the steps that take all channels of a node at once.
Range own_positions(const Worker& worker, int index) {
  const Graph& graph = worker.plan.graph;
  return Range{0, graph.positions(graph.nodes[index].grid)}.part(worker.rank, graph.team_size);
}

void clear_gradient(const Worker& worker, int index) {
  const Range positions = own_positions(worker, index);
  for (int channel = 0; channel < worker.node(index).channels; ++channel)
    std::fill_n(worker.gradient(index, channel) + positions.begin, positions.size(), Vec{});
}

void affine_backward_in_place(const Worker& worker, int index) {
  const Range positions = own_positions(worker, index);
  const ChannelRun all = ChannelRun::of(index, {0, worker.node(index).channels});
  read_gradients(worker, all, positions, worker.gradients(all, positions));
}

struct KernelPair {
  void (*forward)(const Worker&, int);
  void (*backward)(const Worker&, int);
};

KernelPair kernels_of(KernelKind kind) {
  switch (kind) {
    case KernelKind::kDepthwise:
      return {.forward = depthwise_forward, .backward = depthwise_backward};
    case KernelKind::kDepthwise3x3:
      return {.forward = depthwise3x3_forward, .backward = depthwise3x3_backward};
    case KernelKind::kDense:
    case KernelKind::kDenseByImage:
      return {.forward = dense_forward, .backward = dense_backward};
    case KernelKind::kPlanewise:
      break;
  }
  return {.forward = planewise_forward, .backward = planewise_backward};
}

// Takes some workers through a call on one thread: its own, or all of them if OpenMP grants too few
// threads. The bits come out the same either way.
class Runner {
 public:
  // There is a barrier for each team, then one for all. A thread that is alone has none.
  Runner(std::span<Worker> workers, Barrier* barriers)
      : workers_(workers),
        barriers_(barriers),
        call_(workers[0].call),
        plan_(call_.plan),
        graph_(plan_.graph) {}

  void run() {
    if (call_.backward)
      all_threads(clear_sums);
    if (graph_.direct_rows) {
      each_team(run_direct);
    } else {
      run_passes();
    }
    if (call_.backward) {
      wait_for_all();
      all_threads(finish_tensor_gradients);
    }
    finish_uncached_stores();
  }

 private:
  void run_passes() {
    const std::span<Worker> all = workers_;
    for (int first = 0; first + all[0].team < graph_.passes(); first += graph_.teams) {
      // The last passes may be too few for all teams.
      const size_t busy = size_t(graph_.passes() - first) * graph_.team_size;
      workers_ = all.first(std::min(all.size(), busy));
      for (Worker& worker : workers_)
        enter_pass(worker, first + worker.team);
      if (call_.backward) {
        backward();
      } else {
        forward();
      }
    }
    workers_ = all;
  }

  void enter_pass(Worker& worker, int pass) const {
    worker.images = Range{pass, pass + 1} * graph_.pass_images & Range{0, graph_.batch};
    worker.saved = static_cast<Vec*>(call_.arguments.saved) + pass * plan_.saved_vectors;
  }

  void enter_slice(const Stage& stage, int slice) {
    for (Worker& worker : workers_) {
      worker.slice = stage.slice(slice);
      worker.slice_index = slice;
    }
  }

  // Every thread of a team takes its share of a step before any starts the next.
  template <class Step, class... Args>
  void each_team(Step step, Args... args) {
    for (const Worker& worker : workers_)
      step(worker, args...);
    if (barriers_ && graph_.team_size > 1)
      barriers_[workers_[0].team].wait(graph_.team_size);
  }

  // The same across teams. The step is given the thread's number and the thread count.
  template <class Step>
  void all_threads(Step step) {
    for (const Worker& worker : workers_)
      step(worker, worker.team * graph_.team_size + worker.rank, graph_.threads());
    wait_for_all();
  }

  void wait_for_all() {
    if (barriers_)
      barriers_[graph_.teams].wait(graph_.threads());
  }

  // Combines what all threads have summed for a node with batch statistics: for the current slice,
  // or for the whole of a projection.
  void combine_sums(int index) {
    const Node& node = graph_.nodes[index];
    if (!node.takes_statistics())
      return;
    const bool whole = plan_.stage_of(index).is_projection(index);
    const Range channels =
        whole ? Range{0, node.channels} : workers_[0].sliced(index, node.channels);
    const auto finish = call_.backward ? finish_gradient_sums : finish_statistics;
    if (graph_.teams > 1)
      wait_for_all();
    all_threads([&](const Worker&, int thread, int threads) {
      finish(call_, index, channels.part(thread, threads));
    });
  }

  void forward() {
    for (int input = 0; input < graph_.inputs; ++input)
      each_team(transpose_input, input);
    for (const Stage& stage : graph_.stages)
      stage_forward(stage);
    for (int output = 0; output < int(graph_.outputs.size()); ++output)
      each_team(transpose_output, output);
  }

  void stage_forward(const Stage& stage) {
    for (int slice = 0; slice < stage.slices(); ++slice) {
      enter_slice(stage, slice);
      for (int index = stage.begin; index < stage.end; ++index) {
        node_forward(index);
        if (!stage.is_projection(index))
          combine_sums(index);
      }
    }
    if (stage.projects)
      combine_sums(stage.end - 1);
  }

  void node_forward(int index) { each_team(kernels_of(plan_.nodes[index].kernel).forward, index); }

  void backward() {
    for (int index = 0; index < graph_.size(); ++index) {
      const NodePlan& plan = plan_.nodes[index];
      if (plan.value.recall == Recall::kFromInput)
        each_team(transpose_input, index);
      if (graph_.nodes[index].needs_grad && plan.gradient.starts_at_zero)
        each_team(clear_gradient, index);
    }
    for (int output = 0; output < int(graph_.outputs.size()); ++output)
      each_team(transpose_output_gradient, output);
    for (int stage = int(graph_.stages.size()) - 1; stage >= 0; --stage)
      stage_backward(graph_.stages[stage]);
    for (int input = 0; input < graph_.inputs; ++input) {
      if (graph_.nodes[input].needs_grad)
        each_team(transpose_input_gradient, input);
    }
  }

  void stage_backward(const Stage& stage) {
    const int last = stage.end - 1;
    if (stage.projects && graph_.nodes[last].needs_grad) {
      combine_sums(last);
      if (plan_.nodes[last].gradient.affine_in_place)
        each_team(affine_backward_in_place, last);
    }
    for (int slice = 0; slice < stage.slices(); ++slice) {
      enter_slice(stage, slice);
      for (int index = stage.begin; index <= last; ++index) {
        if (plan_.nodes[index].value.recall == Recall::kRecomputed)
          node_forward(index);
      }
      for (int index = last; index >= stage.begin; --index) {
        if (!graph_.nodes[index].needs_grad)
          continue;
        if (!stage.is_projection(index))
          combine_sums(index);
        node_backward(index);
      }
    }
  }

  void node_backward(int index) {
    const Node& node = graph_.nodes[index];
    const auto needs_grad = [&](const ChannelRun& run) {
      return graph_.nodes[run.value].needs_grad;
    };
    if (std::ranges::any_of(node.sources, needs_grad) || graph_.trains(node.weight))
      each_team(kernels_of(plan_.nodes[index].kernel).backward, index);
  }

  std::span<Worker> workers_;
  Barrier* barriers_;
  const CallState& call_;
  const Plan& plan_;
  const Graph& graph_;
};

}  // namespace

int64_t saved_bytes(const Plan& plan) {
  return plan.saved_vectors * plan.graph.passes() * sizeof(Vec);
}

int64_t workspace_bytes(const Plan& plan, bool backward) {
  return WorkspaceLayout(plan, backward).size();
}

void run(const Plan& plan, const Arguments& arguments) {
  const WorkspaceLayout layout(plan, arguments.backward);
  CallState call = layout.call_state(arguments);
  prepare_affines(call);
  const int threads = plan.graph.threads();
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread)
    workers.push_back(layout.worker(call, thread));
  // One thread stays clear of OpenMP, whose pool does not survive a fork.
  if (threads == 1) {
    Runner(workers, nullptr).run();
    return;
  }
  std::vector<Barrier> barriers(plan.graph.teams + 1);
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    if (omp_get_num_threads() == threads) {
      Runner(std::span(workers).subspan(thread, 1), barriers.data()).run();
    } else if (thread == 0) {
      Runner(workers, nullptr).run();
    }
  }
}

}  // namespace sdc
