#include "run.h"

#include <omp.h>

#include <atomic>
#include <span>
#include <thread>

#include "staging.h"

namespace sdc {
namespace {

// OpenMP's own barrier costs a system call, and cannot span part of its threads.
class alignas(kAlignment) Barrier {
 public:
  void wait(int threads) {
    finish_uncached_stores();
    const unsigned round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == threads) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
      return;
    }
    for (int64_t spins = 0; round_.load(std::memory_order_acquire) == round; ++spins)
      if (spins > kPatience) std::this_thread::yield();
  }

 private:
  static constexpr int kPatience = 20000;
  std::atomic<int> arrived_{0};
  std::atomic<unsigned> round_{0};
};

// Each team's strips add to a copy of their own of a weight's gradient.
template <class Body>
void for_each_trained_weight(const Plan& plan, Body body) {
  for (int index = 0; index < int(plan.nodes.size()); ++index) {
    const Node& node = plan.graph.nodes[index];
    if (plan.graph.trains(node.weight))
      body(index, plan.graph.teams * plan.nodes[index].strips,
           node.channels * plan.nodes[index].weight_row);
  }
}

void clear_gradients(const Worker& worker, int thread, int threads) {
  std::fill_n(worker.sums, worker.plan.channels, GradientSums{});
  for_each_trained_weight(worker.plan, [&](int index, int copies, int size) {
    const Range mine = Range{0, size}.part(thread / copies, threads / copies);
    std::fill_n(worker.shared.weight_grad(index, thread % copies) + mine.begin, mine.size(), 0.f);
  });
}

void finish_gradients(const Worker& worker, int thread, int threads) {
  const Plan& plan = worker.plan;
  for_each_trained_weight(plan, [&](int index, int copies, int size) {
    const Range mine = Range{0, size}.part(thread, threads);
    float* total = worker.shared.weight_grad(index, 0);
    for (int copy = 1; copy < copies; ++copy) {
      const float* part = worker.shared.weight_grad(index, copy);
      for (int i = mine.begin; i < mine.end; ++i) total[i] += part[i];
    }
  });
  for (int index = 0; index < int(plan.nodes.size()); ++index) {
    const Node& node = plan.graph.nodes[index];
    if (node.needs_grad && plan.nodes[index].summed)
      finish_affine_gradients(worker.shared, index, Range{0, node.channels}.part(thread, threads));
  }
}

// The workers that one thread plays: its own, or all of them if OpenMP grants too few threads. The
// bits come out the same either way.
class Crew {
 public:
  // There is a barrier for each team, then one for all.
  Crew(std::span<Worker> workers, Barrier* barriers)
      : workers_(workers),
        barriers_(barriers),
        shared_(workers[0].shared),
        plan_(shared_.plan),
        graph_(plan_.graph) {}

  void run() {
    if (shared_.backward) everyone(clear_gradients);
    graph_.direct_rows ? together(run_direct) : run_passes();
    if (shared_.backward) meet(), everyone(finish_gradients);
    finish_uncached_stores();
  }

 private:
  void run_passes() {
    const std::span<Worker> all = workers_;
    for (int first = 0; first + all[0].team < graph_.passes(); first += graph_.teams) {
      workers_ =
          all.first(std::min<size_t>(all.size(), size_t(graph_.passes() - first) * graph_.members));
      for (Worker& worker : workers_) {
        const int pass = first + worker.team;
        worker.images = Range{pass, pass + 1} * graph_.pass_images & Range{0, graph_.batch};
        worker.saved = static_cast<Vec*>(shared_.arguments.saved) + pass * plan_.saved_vectors;
      }
      shared_.backward ? backward() : forward();
    }
    workers_ = all;
  }

  // Every member of a team takes its share of a step before any starts the next.
  template <class Step, class... Args>
  void together(Step step, Args... args) {
    for (const Worker& worker : workers_) step(worker, args...);
    if (barriers_ && graph_.members > 1) barriers_[workers_[0].team].wait(graph_.members);
  }

  // The same across teams.
  template <class Step>
  void everyone(Step step) {
    for (const Worker& worker : workers_)
      step(worker, worker.team * graph_.members + worker.member, graph_.threads());
    meet();
  }
  void meet() {
    if (barriers_) barriers_[graph_.teams].wait(graph_.threads());
  }

  // Combines what all threads found for some channels.
  void share_channels(void (*finish)(const Shared&, int, Range), int index, Range channels) {
    if (graph_.teams > 1) meet();
    everyone([&](const Worker&, int thread, int threads) {
      finish(shared_, index, channels.part(thread, threads));
    });
  }

  // Calls body(channel, positions) over all of a value, with each member on its own positions.
  template <class Body>
  void share_positions(int index, Body body) {
    const Node& node = graph_.nodes[index];
    together([&](const Worker& worker) {
      const Range positions =
          Range{0, graph_.positions(node.grid)}.part(worker.member, graph_.members);
      body(worker, Run{index, 0, node.channels}, positions,
           Rows{worker.gradient(index, 0) + positions.begin, worker.pitch(index)});
    });
  }

  void enter(const Stage& stage, int slice) {
    for (Worker& worker : workers_) worker.slice = stage.slice(slice), worker.slice_index = slice;
  }
  Range sliced(int index) const { return workers_[0].sliced(index, graph_.nodes[index].channels); }
  bool takes_statistics(int index) const { return graph_.nodes[index].norm == Norm::kBatch; }

  struct Kernels {
    void (*forward)(const Worker&, int), (*backward)(const Worker&, int);
  };
  Kernels kernels(int index) const {
    const Node& node = graph_.nodes[index];
    if (plan_.nodes[index].streams) return {streaming_forward, streaming_backward};
    if (node.is_depthwise()) return {depthwise_forward, depthwise_backward};
    if (node.op == Op::kDense) return {dense_forward, dense_backward};
    return {planewise_forward, planewise_backward};
  }

  void compute(int index) { together(kernels(index).forward, index); }

  void differentiate(int index) {
    const Node& node = graph_.nodes[index];
    const bool feeds = std::any_of(node.sources.begin(), node.sources.end(), [&](const Run& run) {
      return graph_.nodes[run.value].needs_grad;
    });
    if (!feeds && !graph_.trains(node.weight)) return;
    together(kernels(index).backward, index);
  }

  void forward() {
    for (int input = 0; input < graph_.inputs; ++input) together(import_input, input);
    for (const Stage& stage : graph_.stages) {
      const int projection = stage.sliced_nodes().end;
      for (int slice = 0; slice < stage.slices(); ++slice) {
        enter(stage, slice);
        for (int index = stage.nodes.begin; index < stage.nodes.end; ++index) {
          compute(index);
          if (index < projection && takes_statistics(index))
            share_channels(finish_statistics, index, sliced(index));
        }
      }
      if (stage.projects && takes_statistics(projection))
        share_channels(finish_statistics, projection, {0, graph_.nodes[projection].channels});
    }
    for (int output = 0; output < int(graph_.outputs.size()); ++output)
      together(export_output, output);
  }

  void backward() {
    for (int index = 0; index < int(graph_.nodes.size()); ++index) {
      if (index < graph_.inputs && plan_.nodes[index].backward.offset >= 0)
        together(import_input, index);
      if (!graph_.nodes[index].needs_grad || !plan_.nodes[index].cleared) continue;
      share_positions(index, [](const Worker&, Run all, Range positions, Rows grads) {
        for (int c = 0; c < all.count; ++c) std::fill_n(grads[c], positions.size(), Vec{});
      });
    }
    for (int output = 0; output < int(graph_.outputs.size()); ++output)
      together(import_output_gradient, output);
    std::for_each(graph_.stages.rbegin(), graph_.stages.rend(),
                  [&](const Stage& stage) { backward(stage); });
    for (int input = 0; input < graph_.inputs; ++input)
      if (graph_.nodes[input].needs_grad) together(export_input_gradient, input);
  }

  void backward(const Stage& stage) {
    const int projection = stage.sliced_nodes().end;
    if (stage.projects && graph_.nodes[projection].needs_grad) {
      if (takes_statistics(projection))
        share_channels(finish_gradient_sums, projection, {0, graph_.nodes[projection].channels});
      if (plan_.nodes[projection].settled) share_positions(projection, read_gradients);
    }
    for (int slice = 0; slice < stage.slices(); ++slice) {
      enter(stage, slice);
      for (int index = stage.nodes.begin; index < projection; ++index)
        if (plan_.nodes[index].recomputed) compute(index);
      for (int index = stage.nodes.end - 1; index >= stage.nodes.begin; --index) {
        if (!graph_.nodes[index].needs_grad) continue;
        if (index < projection && takes_statistics(index))
          share_channels(finish_gradient_sums, index, sliced(index));
        differentiate(index);
      }
    }
  }

  std::span<Worker> workers_;
  Barrier* barriers_;
  const Shared& shared_;
  const Plan& plan_;
  const Graph& graph_;
};

// Where the parts of the workspace start, in bytes.
struct Layout {
  int64_t size = 0;
  int64_t coefficients, zeros, ones, moments, sums, weight_grads;
  int64_t arenas, arena_size, threads, thread_size, pointers, offsets, floats;

  Layout(const Plan& plan, bool backward) {
    const Graph& graph = plan.graph;
    const int64_t count = graph.threads();
    take(plan.scratch_vectors * sizeof(Vec));
    pointers = take(2 * plan.scratch_entries * sizeof(Vec*));
    floats = take(2 * plan.scratch_entries * sizeof(float));
    offsets = take(plan.scratch_entries * sizeof(int));
    thread_size = std::exchange(size, 0);
    arena_size = ceil_div((backward ? plan.backward_vectors : plan.forward_vectors) * sizeof(Vec),
                          kAlignment) *
                 kAlignment;
    threads = take(count * thread_size);
    zeros = take(plan.widest * sizeof(float));
    ones = take(plan.widest * sizeof(float));
    arenas = take(graph.teams * arena_size);
    coefficients = take(5 * sizeof(float) * plan.channels);
    moments = take(plan.statistics ? 2 * count * plan.widest * sizeof(Moments) : 0);
    sums = take(backward ? count * plan.channels * sizeof(GradientSums) : 0);
    weight_grads = take(backward ? (count - 1) * plan.trained_weights * sizeof(float) : 0);
  }
  int64_t take(int64_t bytes) {
    return std::exchange(size, size + ceil_div(bytes, kAlignment) * kAlignment);
  }
};

}  // namespace

int64_t saved_bytes(const Plan& plan) {
  return plan.saved_vectors * plan.graph.passes() * sizeof(Vec);
}
int64_t workspace_bytes(const Plan& plan, bool backward) { return Layout(plan, backward).size; }

void run(const Plan& plan, const Arguments& arguments, bool backward) {
  const Layout layout(plan, backward);
  const auto at = [&](int64_t offset) -> void* {
    return static_cast<char*>(arguments.workspace) + offset;
  };
  Shared shared{plan,
                arguments,
                backward,
                std::vector<Affine>(plan.nodes.size()),
                std::vector<Affine>(plan.nodes.size()),
                static_cast<float*>(at(layout.coefficients)),
                static_cast<float*>(at(layout.zeros)),
                static_cast<float*>(at(layout.ones)),
                static_cast<Moments*>(at(layout.moments)),
                static_cast<GradientSums*>(at(layout.sums)),
                static_cast<float*>(at(layout.weight_grads))};
  prepare_affines(shared);
  const int teams = plan.graph.teams, members = plan.graph.members, threads = teams * members;
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t own = layout.threads + thread * layout.thread_size;
    workers.push_back(
        {shared, plan, thread / members, thread % members,
         static_cast<Vec*>(at(layout.arenas + thread / members * layout.arena_size)),
         static_cast<Vec*>(at(own)), static_cast<const Vec**>(at(own + layout.pointers)),
         static_cast<int*>(at(own + layout.offsets)), static_cast<float*>(at(own + layout.floats)),
         shared.sums + (backward ? int64_t{thread} * plan.channels : 0)});
  }
  // One thread stays clear of OpenMP, whose pool does not survive a fork.
  if (threads == 1) return Crew(workers, nullptr).run();
  std::vector<Barrier> barriers(teams + 1);
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    if (omp_get_num_threads() == threads) {
      Crew({&workers[thread], 1}, barriers.data()).run();
    } else if (thread == 0) {
      Crew(workers, nullptr).run();
    }
  }
}

}  // namespace sdc
