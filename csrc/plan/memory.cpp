#include "plan/memory.h"

#include <new>

namespace sdc {
namespace {

// Gives each reservation the lowest offset that is free throughout its lifetime.
class Arena {
 public:
  // `lifetime` counts nodes, in either direction. Gives -1 if it would end past the limit.
  int64_t reserve(int64_t size, Range lifetime, int64_t limit = INT64_MAX) {
    int64_t offset = 0;
    for (const Reservation& other : reservations_) {
      if ((other.lifetime & lifetime).size() <= 0)
        continue;
      if (offset + size <= other.offset)
        break;
      offset = std::max(offset, other.offset + other.size);
    }
    if (offset + size > limit)
      return -1;
    const auto after = std::ranges::upper_bound(reservations_, offset, {}, &Reservation::offset);
    reservations_.insert(after, {.offset = offset, .size = size, .lifetime = lifetime});
    extent_ = std::max(extent_, offset + size);
    return offset;
  }
  int64_t extent() const { return extent_; }

 private:
  struct Reservation {
    int64_t offset;
    int64_t size;
    Range lifetime;
  };
  std::vector<Reservation> reservations_;  // By offset.
  int64_t extent_ = 0;
};

// The memory of one direction.
struct Arenas {
  Arena workspace;
  Arena spare;
};

// What a value's readers ask of it.
struct Demand {
  int last_reader = 0;
  bool escapes = false;  // It is read outside its stage, or is an output.
  bool escapes_past_sums =
      false;                    // The same, but for sums, which can leave its activation to others.
  bool wanted = false;          // Backward reads it.
  bool wanted_outside = false;  // Backward reads it outside its stage.
};

class MemoryPlanner {
 public:
  explicit MemoryPlanner(Plan& plan)
      : plan_(plan), graph_(plan.graph), demands_(graph_.size()), saved_from_(graph_.size() + 2) {}

  void run() {
    for (const ChannelRuns& runs : graph_.outputs) {
      for (const ChannelRun& run : runs)
        demands_[run.value] = {
            .last_reader = graph_.size(), .escapes = true, .escapes_past_sums = true};
    }
    // From the last node, so that all of a value's readers have had their say.
    for (int index = graph_.size() - 1; index >= 0; --index) {
      add_own_demand(index);
      plan_.nodes[index].value.recall = choose_recall(index);
      add_demands_on_sources(index);
      place_saved(index);
    }
    for (int index = graph_.size() - 1; index >= 0; --index) {
      place_value(index);
      if (graph_.nodes[index].needs_grad)
        place_gradient(index);
    }
    plan_.forward_vectors = forward_.workspace.extent();
    plan_.backward_vectors = backward_.workspace.extent();
    plan_.backward_spare_vectors = backward_.spare.extent();
  }

 private:
  bool is_input(int index) const { return index < graph_.inputs; }

  bool is_sliced(int index) const {
    return !is_input(index) && !plan_.stage_of(index).is_projection(index) &&
           !graph_.nodes[index].extra_planes();
  }

  void add_own_demand(int index) {
    Demand& demand = demands_[index];
    const bool reads_raw = plan_.nodes[index].gradient.reads_raw;
    const int completer = plan_.nodes[index].gradient.completer;
    const bool completed_inside =
        completer >= 0 && plan_.nodes[completer].stage == plan_.nodes[index].stage;
    demand.last_reader = std::max(demand.last_reader, index);
    demand.wanted |= reads_raw;
    demand.wanted_outside |=
        reads_raw && (completed_inside ? demand.escapes_past_sums : demand.escapes);
  }

  Recall choose_recall(int index) const {
    const Demand& demand = demands_[index];
    if (!demand.wanted)
      return Recall::kNever;
    if (is_input(index))
      return Recall::kFromInput;
    const bool saved = graph_.nodes[index].keep || demand.wanted_outside || !is_sliced(index);
    return saved ? Recall::kSaved : Recall::kRecomputed;
  }

  void add_demands_on_sources(int index) {
    const Node& node = graph_.nodes[index];
    const NodePlan& plan = plan_.nodes[index];
    const bool multiplies = node.op == OpKind::kGate || node.op == OpKind::kProduct;
    const bool wanted = plan.value.recall == Recall::kRecomputed || graph_.trains(node.weight) ||
                        (multiplies && node.needs_grad);
    for (const ChannelRun& run : node.sources) {
      Demand& demand = demands_[run.value];
      const bool outside = plan_.nodes[run.value].stage != plan.stage;
      demand.last_reader = std::max(demand.last_reader, index);
      demand.escapes |= outside;
      demand.escapes_past_sums |= outside && node.op != OpKind::kSum;
      demand.wanted |= wanted;
      demand.wanted_outside |= wanted && outside;
    }
  }

  // The size of all of a node's planes.
  int64_t vectors(int index) const {
    const Node& node = graph_.nodes[index];
    return (node.channels + node.extra_planes()) * plan_.nodes[index].pitch;
  }

  // Slices repeat a stage's nodes, so what lasts beyond a slice must last for whole stages.
  Range whole_lifetime(int index) const {
    const int last = demands_[index].last_reader;
    const bool ends_in_stage = !is_input(last) && last < graph_.size();
    return {is_input(index) ? 0 : plan_.stage_of(index).begin,
            ends_in_stage ? plan_.stage_of(last).end : last + 1};
  }

  // Passes that take turns keep to their team's workspace, which stays in cache.
  Storage reserve(Arenas& arenas, int64_t size, Range lifetime) const {
    const int last = lifetime.end - 1;
    const int later = is_input(last) || last >= graph_.size() ? last + 1 : plan_.stage_of(last).end;
    if (graph_.passes() == graph_.teams) {
      const int64_t offset = arenas.spare.reserve(size, lifetime, saved_from_[later]);
      if (offset >= 0)
        return {.offset = offset, .home = Home::kSpare};
    }
    return {.offset = arenas.workspace.reserve(size, lifetime)};
  }

  Storage reserve_all(Arenas& arenas, int index, Range lifetime) const {
    return reserve(arenas, vectors(index), lifetime);
  }

  Storage reserve_slice(Arenas& arenas, int index, Range lifetime) const {
    const Stage& stage = plan_.stage_of(index);
    const int factor = graph_.nodes[index].channels / stage.width();
    const int64_t size = int64_t{stage.widest_slice()} * factor * plan_.nodes[index].pitch;
    Storage storage = reserve(arenas, size, lifetime);
    storage.slice_factor = factor;
    storage.windowed = graph_.nodes[index].is_windowed();
    return storage;
  }

  Storage reserve_for_readers(Arenas& arenas, int index) const {
    const Demand& demand = demands_[index];
    if (is_sliced(index) && !demand.escapes)
      return reserve_slice(arenas, index, {index, demand.last_reader + 1});
    return reserve_all(arenas, index, whole_lifetime(index));
  }

  void place_saved(int index) {
    const Node& node = graph_.nodes[index];
    NodePlan& plan = plan_.nodes[index];
    if (plan.value.recall == Recall::kSaved) {
      plan.value.forward = {.offset = plan_.saved_vectors, .home = Home::kSaved};
      plan.value.backward = plan.value.forward;
      plan_.saved_vectors += vectors(index);
    }
    if (node.derives_statistics() && node.needs_grad) {
      const int64_t doubles = node.groups * covariance_size(node.source_channels() / node.groups);
      plan.saved_covariance = plan_.saved_vectors;
      plan_.saved_vectors += ceil_div(doubles * sizeof(double), sizeof(Vec));
    }
    saved_from_[index] = plan_.saved_vectors;
  }

  void place_value(int index) {
    ValuePlan& value = plan_.nodes[index].value;
    if (value.recall == Recall::kSaved)
      return;
    value.forward = reserve_for_readers(forward_, index);
    if (value.recall == Recall::kRecomputed)
      value.backward = reserve_slice(backward_, index, {index, plan_.stage_of(index).end});
    if (value.recall == Recall::kFromInput) {
      value.backward = reserve_all(backward_, index, whole_lifetime(index));
      value.recalled_by = std::min(whole_lifetime(index).end, graph_.size());
    }
  }

  void place_gradient(int index) {
    GradientPlan& gradient = plan_.nodes[index].gradient;
    if (gradient.shared_with >= 0) {
      gradient.storage = plan_.nodes[gradient.shared_with].gradient.storage;
      return;
    }
    const int heir = last_heir(index);
    if (heir == index && !gradient.starts_at_zero) {
      gradient.storage = reserve_for_readers(backward_, index);
      return;
    }
    // One that starts at zero is cleared ahead of the whole pass.
    const int end = gradient.starts_at_zero ? graph_.size() + 1 : whole_lifetime(index).end;
    gradient.storage = reserve_all(backward_, index, {whole_lifetime(heir).begin, end});
  }

  // The earliest node whose gradient goes on in this one's planes.
  int last_heir(int index) const {
    int last = index;
    for (int earlier = 0; earlier < index; ++earlier) {
      if (plan_.nodes[earlier].gradient.shared_with == index)
        last = std::min(last, last_heir(earlier));
    }
    return last;
  }

  Plan& plan_;
  const Graph& graph_;
  std::vector<Demand> demands_;
  Arenas forward_;
  Arenas backward_;
  std::vector<int64_t> saved_from_;  // By node: the saved vectors of it and all later ones.
};

}  // namespace

void plan_memory(Plan& plan) {
  MemoryPlanner(plan).run();
  const Graph& graph = plan.graph;
  const double per_pass = double(plan.saved_vectors);
  const double per_team = double(plan.forward_vectors + plan.backward_vectors + plan.saved_vectors);
  const double per_thread =
      double(plan.scratch_vectors + plan.table_entries + plan.trained_weights);
  // Byte counts must not overflow.
  if (per_pass * graph.passes() + per_team * graph.teams + per_thread * graph.threads() > 0x1p50)
    throw std::bad_alloc();
}

}  // namespace sdc
