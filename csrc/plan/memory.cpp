#include "plan/memory.h"

#include <new>

namespace sdc {
namespace {

// Gives each reservation the lowest offset that is free throughout its lifetime.
class Arena {
 public:
  // `lifetime` counts nodes, in either direction.
  int64_t reserve(int64_t size, Range lifetime) {
    int64_t offset = 0;
    for (const Reservation& other : reservations_) {
      if ((other.lifetime & lifetime).size() <= 0)
        continue;
      if (offset + size <= other.offset)
        break;
      offset = std::max(offset, other.offset + other.size);
    }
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

// What a value's readers ask of it.
struct Demand {
  int last_reader = 0;
  bool escapes = false;         // It is read outside its stage, or is an output.
  bool wanted = false;          // Backward reads it.
  bool wanted_outside = false;  // Backward reads it outside its stage.
};

class MemoryPlanner {
 public:
  explicit MemoryPlanner(Plan& plan) : plan_(plan), graph_(plan.graph), demands_(graph_.size()) {}

  void run() {
    for (const ChannelRuns& runs : graph_.outputs) {
      for (const ChannelRun& run : runs)
        demands_[run.value] = {.last_reader = graph_.size(), .escapes = true};
    }
    // From the last node, so that all of a value's readers have had their say.
    for (int index = graph_.size() - 1; index >= 0; --index) {
      add_own_demand(index);
      plan_.nodes[index].value.recall = choose_recall(index);
      add_demands_on_sources(index);
      place_value(index);
      if (graph_.nodes[index].needs_grad)
        place_gradient(index);
    }
    plan_.forward_vectors = forward_.extent();
    plan_.backward_vectors = backward_.extent();
  }

 private:
  bool is_input(int index) const { return index < graph_.inputs; }

  bool is_sliced(int index) const {
    return !is_input(index) && !plan_.stage_of(index).is_projection(index) &&
           graph_.nodes[index].op != OpKind::kMax;
  }

  void add_own_demand(int index) {
    Demand& demand = demands_[index];
    const bool reads_raw = plan_.nodes[index].gradient.reads_raw;
    demand.last_reader = std::max(demand.last_reader, index);
    demand.wanted |= reads_raw;
    demand.wanted_outside |= reads_raw && demand.escapes;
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
    const bool wanted = plan.value.recall == Recall::kRecomputed || graph_.trains(node.weight) ||
                        (node.op == OpKind::kGate && node.needs_grad);
    for (const ChannelRun& run : node.sources) {
      Demand& demand = demands_[run.value];
      const bool outside = plan_.nodes[run.value].stage != plan.stage;
      demand.last_reader = std::max(demand.last_reader, index);
      demand.escapes |= outside;
      demand.wanted |= wanted;
      demand.wanted_outside |= wanted && outside;
    }
  }

  // The size of all of a node's planes. A max pool keeps the winning taps in a second set.
  int64_t vectors(int index) const {
    const Node& node = graph_.nodes[index];
    return node.channels * plan_.nodes[index].pitch * (node.op == OpKind::kMax ? 2 : 1);
  }

  // Slices repeat a stage's nodes, so what lasts beyond a slice must last for whole stages.
  Range whole_lifetime(int index) const {
    const int last = demands_[index].last_reader;
    const bool ends_in_stage = !is_input(last) && last < graph_.size();
    return {is_input(index) ? 0 : plan_.stage_of(index).begin,
            ends_in_stage ? plan_.stage_of(last).end : last + 1};
  }

  Storage reserve_all(Arena& arena, int index, Range lifetime) const {
    return {.offset = arena.reserve(vectors(index), lifetime)};
  }

  Storage reserve_slice(Arena& arena, int index, Range lifetime) const {
    const Stage& stage = plan_.stage_of(index);
    const int factor = graph_.nodes[index].channels / stage.width();
    const int64_t size = int64_t{stage.widest_slice()} * factor * plan_.nodes[index].pitch;
    return {.offset = arena.reserve(size, lifetime), .slice_factor = factor};
  }

  Storage reserve_for_readers(Arena& arena, int index) const {
    const Demand& demand = demands_[index];
    if (is_sliced(index) && !demand.escapes)
      return reserve_slice(arena, index, {index, demand.last_reader + 1});
    return reserve_all(arena, index, whole_lifetime(index));
  }

  void place_value(int index) {
    ValuePlan& value = plan_.nodes[index].value;
    if (value.recall == Recall::kSaved) {
      value.forward = {.offset = plan_.saved_vectors, .saved = true};
      value.backward = value.forward;
      plan_.saved_vectors += vectors(index);
      return;
    }
    value.forward = reserve_for_readers(forward_, index);
    if (value.recall == Recall::kRecomputed)
      value.backward = reserve_slice(backward_, index, {index, plan_.stage_of(index).end});
    if (value.recall == Recall::kFromInput)
      value.backward = reserve_all(backward_, index, {0, graph_.size() + 1});
  }

  void place_gradient(int index) {
    GradientPlan& gradient = plan_.nodes[index].gradient;
    if (gradient.starts_at_zero) {
      // It is cleared ahead of the whole pass.
      const Range lifetime{whole_lifetime(index).begin, graph_.size() + 1};
      gradient.storage = reserve_all(backward_, index, lifetime);
    } else {
      gradient.storage = reserve_for_readers(backward_, index);
    }
  }

  Plan& plan_;
  const Graph& graph_;
  std::vector<Demand> demands_;
  Arena forward_;
  Arena backward_;
};

}  // namespace

void plan_memory(Plan& plan) {
  MemoryPlanner(plan).run();
  const Graph& graph = plan.graph;
  const double per_pass = double(plan.saved_vectors);
  const double per_team = double(std::max(plan.forward_vectors, plan.backward_vectors));
  const double per_thread =
      double(plan.scratch_vectors + plan.table_entries + plan.trained_weights);
  // Byte counts must not overflow.
  if (per_pass * graph.passes() + per_team * graph.teams + per_thread * graph.threads() > 0x1p50)
    throw std::bad_alloc();
}

}  // namespace sdc
