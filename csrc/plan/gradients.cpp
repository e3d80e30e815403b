// Which reader starts and which completes each gradient, and when weight gradients are added up.
#include "plan/plan.h"

namespace sdc {
namespace {

// Threads meet to add up their weight gradients, but for no fewer floats each than this.
constexpr int64_t kFewestReducedWeights = 1 << 15;

// For each value that the runs read, whether they read all of it.
std::map<int, bool> read_whole(const Graph& graph, const ChannelRuns& runs) {
  std::map<int, int> channels_read;
  for (const ChannelRun& run : runs)
    channels_read[run.value] += run.size;
  std::map<int, bool> whole;
  for (const auto& [value, channels] : channels_read)
    whole[value] = channels == graph.nodes[value].channels;
  return whole;
}

// Lets a reader overwrite the gradient of each value that it is first to reach, if it reads it all.
void find_overwrites(Plan& plan, ChannelRuns& runs, std::vector<bool>& reached) {
  const std::map<int, bool> whole = read_whole(plan.graph, runs);
  for (ChannelRun& run : runs) {
    if (reached[run.value])
      continue;
    run.overwrite = whole.at(run.value);
    plan.nodes[run.value].gradient.starts_at_zero = !run.overwrite;
  }
  for (const ChannelRun& run : runs)
    reached[run.value] = true;
}

// A sum passes its gradient on as it is, so operands can have its planes in place of a copy: one
// that goes on to add to them, or any number that only read them.
void share_gradient(Plan& plan, int index) {
  const Node& node = plan.graph.nodes[index];
  if (node.op != OpKind::kSum || node.norm != NormKind::kNone ||
      plan.stage_of(index).sliced_nodes().size() + plan.stage_of(index).projects > 1)
    return;
  std::vector<int> writers;
  std::vector<int> readers;
  int at = 0;
  for (const ChannelRun& run : node.sources) {
    const Node& source = plan.graph.nodes[run.value];
    const GradientPlan& gradient = plan.nodes[run.value].gradient;
    const bool is_operand = at % node.channels == 0 && run.size == node.channels;
    at += run.size;
    if (!source.needs_grad || !is_operand || run.size != source.channels || !run.overwrite)
      continue;
    const bool may_share_on = source.op == OpKind::kSum && source.norm == NormKind::kNone;
    if (gradient.completer >= 0 && !run.completes) {
      writers = {run.value};
    } else if (run.completes && source.activation == Activation::kNone &&
               !gradient.affine_in_place && !may_share_on) {
      readers.push_back(run.value);
    }
  }
  for (int value : readers.size() > writers.size() ? readers : writers)
    plan.nodes[value].gradient.shared_with = index;
}

}  // namespace

// Visits readers in backward's order.
void Plan::plan_gradients() {
  std::vector<bool> reached(graph.size());
  for (ChannelRuns& runs : graph.outputs)
    find_overwrites(*this, runs, reached);
  for (int index = graph.size() - 1; index >= 0; --index) {
    Node& node = graph.nodes[index];
    NodePlan& plan = nodes[index];
    plan.gradient.starts_at_zero |= !reached[index];
    if (node.is_1x1_conv()) {
      const Stage& stage = stage_of(index);
      plan.gradient.affine_in_place = stage.is_projection(index) && stage.slices() > 1 &&
                                      (node.norm != NormKind::kNone || !plan.last_live->all);
    }
    find_overwrites(*this, node.sources, reached);
    const bool can_complete =
        plan.kernel != KernelKind::kDepthwise3x3 || node.channels == node.source_channels();
    for (const auto& [value, whole] : read_whole(graph, node.sources))
      nodes[value].gradient.completer = can_complete && whole ? index : -1;
  }
  for (int index = 0; index < graph.size(); ++index) {
    for (ChannelRun& run : graph.nodes[index].sources)
      run.completes = nodes[run.value].gradient.completer == index;
    share_gradient(*this, index);
  }
}

// Threads can meet in mid-pass only if all passes run at once.
void Plan::plan_reductions() {
  const auto trained = [&](Range range) {
    int64_t floats = 0;
    for (int index = range.begin; index < range.end; ++index) {
      const int64_t copies = graph.teams * nodes[index].threads.position_shares - 1;
      if (graph.trains(graph.nodes[index].weight))
        floats += copies * nodes[index].weight.row_size * graph.nodes[index].channels;
    }
    return floats;
  };
  const bool can_meet = graph.passes() == graph.teams && !graph.direct_rows;
  int64_t most = can_meet ? kFewestReducedWeights * graph.threads() : trained({0, graph.size()});
  for (const Stage& stage : graph.stages)
    most = std::max(most, trained({stage.begin, stage.end}));
  int64_t used = 0;
  for (const Stage& stage : graph.stages) {
    if (reductions.empty() || used + trained({stage.begin, stage.end}) > most) {
      reductions.push_back({stage.begin, stage.end});
      used = 0;
    }
    reductions.back().end = stage.end;
    for (int index = stage.begin; index < stage.end; ++index)
      nodes[index].weight.gradient_offset = std::exchange(used, used + trained({index, index + 1}));
    trained_weights = std::max(trained_weights, used);
  }
}

}  // namespace sdc
