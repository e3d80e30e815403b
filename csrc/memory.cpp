// Decides which planes are saved for backward, and packs the others into as little space as their
// lifetimes allow.
#include <stdexcept>

#include "plan.h"

namespace sdc {
namespace {

class Arena {
 public:
  // `lifetime` counts nodes, in either direction.
  int64_t reserve(int64_t size, Range lifetime) {
    int64_t offset = 0;
    for (const Block& block : blocks_) {
      if ((block.lifetime & lifetime).size() <= 0) continue;
      if (offset + size <= block.offset) break;
      offset = std::max(offset, block.offset + block.size);
    }
    const auto after = std::find_if(blocks_.begin(), blocks_.end(),
                                    [&](const Block& block) { return block.offset > offset; });
    blocks_.insert(after, {offset, size, lifetime});
    extent = std::max(extent, offset + size);
    return offset;
  }
  int64_t extent = 0;

 private:
  struct Block {
    int64_t offset, size;
    Range lifetime;
  };
  std::vector<Block> blocks_;  // By offset.
};

struct Usage {
  int last_reader = 0;
  bool escapes = false;                         // Read outside its stage, or an output.
  bool wanted = false, wanted_outside = false;  // By backward.
};

}  // namespace

void Plan::plan_memory() {
  const int count = int(nodes.size());
  std::vector<Usage> usage(count);
  for (const auto& runs : graph.outputs)
    for (const Run& run : runs) usage[run.value] = {count, true};
  const auto stage_nodes = [&](int index) {
    const bool staged = index < count && nodes[index].stage >= 0;
    return staged ? graph.stages[nodes[index].stage].nodes
                  : Range{index < count ? 0 : count, index + 1};
  };

  Arena forward, backward;
  for (int index = count - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    NodePlan& plan = nodes[index];
    Usage& use = usage[index];
    const Stage* stage = plan.stage < 0 ? nullptr : &graph.stages[plan.stage];
    const bool whole = !stage || stage->is_projection(index) || node.op == Op::kMax;
    use.last_reader = std::max(use.last_reader, index);
    plan.needs_raw = node.needs_grad && (node.activation != kLinear || node.norm == Norm::kBatch ||
                                         graph.trains(node.scale) || node.op == Op::kMax);
    use.wanted |= plan.needs_raw;
    use.wanted_outside |= plan.needs_raw && use.escapes;
    const bool saved = stage && use.wanted && (node.keep || use.wanted_outside || whole);
    plan.recomputed = stage && use.wanted && !saved;
    const bool wants_sources =
        plan.recomputed || graph.trains(node.weight) || (node.op == Op::kGate && node.needs_grad);
    for (const Run& run : node.sources) {
      Usage& source = usage[run.value];
      const bool outside = nodes[run.value].stage != plan.stage;
      source.last_reader = std::max(source.last_reader, index);
      source.escapes |= outside;
      source.wanted |= wants_sources;
      source.wanted_outside |= wants_sources && outside;
    }

    // A max pool keeps the winning taps in a second set of planes.
    const int64_t all = node.channels * plan.pitch * (node.op == Op::kMax ? 2 : 1);
    const auto one_slice = [&](Arena& arena, Range lifetime) {
      const int64_t most = stage->widest_slice();
      const int factor = node.channels / stage->width();
      return Place{arena.reserve(most * factor * plan.pitch, lifetime), false, factor};
    };
    // Slices repeat a stage's nodes, so what lasts beyond a slice must last for whole stages.
    const Range inside{index, use.last_reader + 1};
    const Range across{stage_nodes(index).begin, stage_nodes(use.last_reader).end};
    const auto place = [&](Arena& arena) {
      return whole || use.escapes ? Place{arena.reserve(all, across)} : one_slice(arena, inside);
    };
    if (saved) {
      plan.forward = plan.backward = {saved_vectors, true};
      saved_vectors += all;
    } else {
      plan.forward = place(forward);
      if (plan.recomputed) plan.backward = one_slice(backward, {index, stage->nodes.end});
      if (!stage && use.wanted) plan.backward = {backward.reserve(all, {0, count + 1})};
    }
    if (!node.needs_grad) continue;
    // A gradient that starts at zero is cleared ahead of the whole pass.
    plan.gradient =
        plan.cleared ? Place{backward.reserve(all, {across.begin, count + 1})} : place(backward);
  }
  forward_vectors = forward.extent, backward_vectors = backward.extent;
  const double vectors =
      double(saved_vectors) * graph.passes() +
      double(std::max(forward_vectors, backward_vectors)) * graph.teams +
      double(scratch_vectors + scratch_entries + trained_weights) * graph.teams * graph.members;
  if (vectors > 0x1p50) throw std::bad_alloc();
}

}  // namespace sdc
