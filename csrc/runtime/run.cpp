#include "runtime/run.h"

#include <omp.h>

#include <span>

#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "runtime/barrier.h"
#include "runtime/workspace.h"

namespace sdc {
namespace {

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
    case KernelKind::kWinograd:
      return {.forward = winograd_forward, .backward = winograd_backward};
    case KernelKind::kStandardise:
      return {.forward = standardise_forward, .backward = standardise_backward};
    case KernelKind::kPlanewise:
      break;
  }
  return {.forward = planewise_forward, .backward = planewise_backward};
}

using Flags = std::vector<std::atomic<bool>>;

// Takes some workers through a call on one thread: its own, or all of them if OpenMP grants too few
// threads. The bits come out the same either way.
class Runner {
 public:
  // There is a barrier for each team, then one for all. A thread that is alone has none.
  Runner(std::span<Worker> workers, Barrier* barriers, Flags& must_measure)
      : workers_(workers),
        barriers_(barriers),
        must_measure_(must_measure),
        call_(workers[0].call),
        plan_(call_.plan),
        graph_(plan_.graph) {}

  // Returns how often this thread met others.
  int run() {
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
    return meetings_;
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
    worker.spare =
        call_.arguments.keeps_saved ? worker.arena + plan_.backward_vectors : worker.saved;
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
    meetings_ += graph_.team_size > 1;
    if (barriers_ && graph_.team_size > 1)
      barriers_[workers_[0].team].wait(graph_.team_size);
  }

  // The same across teams. The step is given the thread's number and the thread count.
  template <class Step>
  void all_threads(Step step) {
    for (const Worker& worker : workers_)
      step(worker, worker.team * graph_.team_size + worker.rank, graph_.threads());
    meetings_ += graph_.threads() > 1;
    wait_for_all();
  }

  void wait_for_all() {
    if (barriers_)
      barriers_[graph_.teams].wait(graph_.threads());
  }

  // Lets each thread combine, for its part of some channels, what all threads have summed.
  template <class Step>
  void meet(Range channels, Step step) {
    if (graph_.teams > 1)
      wait_for_all();
    all_threads([&](const Worker& worker, int thread, int threads) {
      step(worker, channels.part(thread, threads));
    });
  }

  // For a node with batch statistics: for the current slice, or for all channels.
  void combine_sums(int index, bool whole = false) {
    const Node& node = graph_.nodes[index];
    if (!node.takes_statistics())
      return;
    const auto finish = call_.backward ? finish_gradient_sums : finish_statistics;
    meet(whole ? Range{0, node.channels} : workers_[0].sliced(index, node.channels),
         [&](const Worker&, Range channels) { finish(call_, index, channels); });
  }

  // Calls body() in each window.
  template <class Body>
  void in_windows(const std::vector<Range>& windows, bool measures, Body body) {
    const int count = int(windows.size());
    for (int index = 0; index < count; ++index) {
      for (Worker& worker : workers_) {
        worker.window = {
            .index = index, .count = count, .positions = windows[index], .measures = measures};
      }
      body();
    }
    for (Worker& worker : workers_)
      worker.window = {};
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
    const bool windowed = graph_.nodes[stage.begin].is_windowed();
    if (graph_.nodes[stage.begin].derives_statistics())
      find_statistics(stage);
    for (int slice = 0; slice < stage.slices(); ++slice) {
      enter_slice(stage, slice);
      for (int index = stage.begin + windowed; index < stage.end; ++index) {
        compute(index);
        if (!stage.is_projection(index))
          combine_sums(index);
      }
    }
    if (stage.projects)
      combine_sums(stage.end - 1, /*whole=*/true);
  }

  // Of a stage's windowed node, ahead of its results.
  void find_statistics(const Stage& stage) {
    const int index = stage.begin;
    each_team(sum_covariances, index);
    meet({0, graph_.nodes[index].channels}, [&](const Worker& worker, Range channels) {
      if (!derive_statistics(worker, index, channels))
        must_measure_[index] = true;
    });
    for (int slice = 0; must_measure_[index] && slice < stage.slices(); ++slice) {
      enter_slice(stage, slice);
      in_windows(plan_.nodes[index].backward_windows, true, [&] { node_forward(index); });
      combine_sums(index);
    }
  }

  // A node's results, and the windows of its source that it needs.
  void compute(int index) {
    if (!graph_.nodes[index - 1].is_windowed()) {
      node_forward(index);
      return;
    }
    in_windows(plan_.nodes[index - 1].forward_windows, false, [&] {
      node_forward(index - 1);
      node_forward(index);
    });
  }

  void node_forward(int index) { each_team(kernels_of(plan_.nodes[index].kernel).forward, index); }

  void backward() {
    for (int index = 0; index < graph_.size(); ++index) {
      if (graph_.nodes[index].needs_grad && plan_.nodes[index].gradient.starts_at_zero)
        each_team(clear_gradient, index);
    }
    for (int output = 0; output < int(graph_.outputs.size()); ++output)
      each_team(transpose_output_gradient, output);
    size_t reduction = plan_.reductions.size() - 1;
    for (int stage = int(graph_.stages.size()) - 1; stage >= 0; --stage) {
      stage_backward(graph_.stages[stage]);
      // The first reduction waits for the last pass.
      if (reduction > 0 && graph_.stages[stage].begin == plan_.reductions[reduction].begin)
        reduce(plan_.reductions[reduction--]);
    }
    for (int input = 0; input < graph_.inputs; ++input) {
      if (graph_.nodes[input].needs_grad)
        each_team(transpose_input_gradient, input);
    }
  }

  void reduce(Range nodes) {
    wait_for_all();
    all_threads([&](const Worker&, int thread, int threads) {
      add_up_weight_gradients(call_, nodes, thread, threads);
    });
  }

  void stage_backward(const Stage& stage) {
    const int last = stage.end - 1;
    for (int input = 0; input < graph_.inputs; ++input) {
      if (plan_.nodes[input].value.recalled_by == stage.end)
        each_team(transpose_input, input);
    }
    if (stage.projects && graph_.nodes[last].needs_grad) {
      combine_sums(last, /*whole=*/true);
      if (plan_.nodes[last].gradient.affine_in_place)
        each_team(affine_backward_in_place, last);
    }
    for (int slice = 0; slice < stage.slices(); ++slice) {
      enter_slice(stage, slice);
      slice_backward(stage);
    }
    const Node& first = graph_.nodes[stage.begin];
    if (first.derives_statistics() && first.needs_grad) {
      combine_sums(stage.begin, /*whole=*/true);
      each_team(add_gradients_of_statistics, stage.begin);
    }
  }

  void slice_backward(const Stage& stage) {
    const int first = stage.begin + graph_.nodes[stage.begin].is_windowed();
    for (int index = first; index < stage.end; ++index) {
      if (plan_.nodes[index].value.recall == Recall::kRecomputed)
        compute(index);
    }
    for (int index = stage.end - 1; index >= first; --index) {
      if (!graph_.nodes[index].needs_grad)
        continue;
      if (!stage.is_projection(index))
        combine_sums(index);
      if (graph_.nodes[index - 1].is_windowed()) {
        backward_in_windows(index - 1);
      } else {
        node_backward(index);
      }
    }
  }

  // Of a windowed node and its reader.
  void backward_in_windows(int index) {
    in_windows(plan_.nodes[index].backward_windows, false, [&] {
      if (plan_.nodes[index].value.recall == Recall::kRecomputed)
        node_forward(index);
      node_backward(index + 1);
      node_backward(index);
    });
  }

  void node_backward(int index) {
    const Node& node = graph_.nodes[index];
    if (graph_.passes_back(node) || graph_.trains(node.weight))
      each_team(kernels_of(plan_.nodes[index].kernel).backward, index);
  }

  std::span<Worker> workers_;
  Barrier* barriers_;
  Flags& must_measure_;  // By node: whether any thread found its derived statistics too inexact.
  const CallState& call_;
  const Plan& plan_;
  const Graph& graph_;
  int meetings_ = 0;
};

}  // namespace

int64_t saved_bytes(const Plan& plan) {
  return plan.saved_vectors * plan.graph.passes() * sizeof(Vec);
}

int64_t workspace_bytes(const Plan& plan, bool backward, bool keeps_saved) {
  return WorkspaceLayout(plan, backward, keeps_saved).size();
}

int run(const Plan& plan, const Arguments& arguments) {
  const WorkspaceLayout layout(plan, arguments.backward, arguments.keeps_saved);
  CallState call = layout.call_state(arguments);
  prepare_affines(call);
  const int threads = plan.graph.threads();
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread)
    workers.push_back(layout.worker(call, thread));
  Flags must_measure(plan.graph.size());
  // One thread stays clear of OpenMP, whose pool does not survive a fork.
  if (threads == 1)
    return Runner(workers, nullptr, must_measure).run();
  int meetings = 0;
  std::vector<Barrier> barriers(plan.graph.teams + 1);
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    if (omp_get_num_threads() == threads) {
      const int own =
          Runner(std::span(workers).subspan(thread, 1), barriers.data(), must_measure).run();
      if (thread == 0)
        meetings = own;
    } else if (thread == 0) {
      meetings = Runner(workers, nullptr, must_measure).run();
    }
  }
  return meetings;
}

}  // namespace sdc
