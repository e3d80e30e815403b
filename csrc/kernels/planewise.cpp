// Ops without a sliding kernel: sums, means, gates, and the change from one tile size to another.
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

// Short patches go several channels at a time, up to this many vectors.
constexpr int kUsualVectors = 64;
static_assert(2 * kUsualVectors <= kTransposeVectors);

// Gives each lane the value in its image's first tile.
Vec spread(Tiles tiles, Vec x) {
  const int count = tiles.per_image();
  if (count == 1)
    return x;
  Vec result;
  for (int first = 0; first < kLanes; first += count) {
    for (int lane = first; lane < std::min(first + count, kLanes); ++lane)
      result[lane] = x[first];
  }
  return result;
}

// Adds up each image's tiles, into the first.
Vec collect(Tiles tiles, Vec x) {
  const int count = tiles.per_image();
  if (count == 1)
    return x;
  if (count == kLanes)
    return keep(1, sum_lanes<1>(&x));
  Vec result{};
  for (int first = 0; first + count <= kLanes; first += count) {
    float sum = 0;
    for (int tile = 0; tile < count; ++tile)
      sum += x[first + tile];
    result[first] = sum;
  }
  return result;
}

// In short parts, so that rounding does not build up over a large map.
template <class Term>
Vec sum_over(int count, Term term) {
  constexpr int kTermsPerPart = 64;
  Vec total{};
  for (int first = 0; first < count; first += kTermsPerPart) {
    Vec part{};
    for (int p = first; p < std::min(first + kTermsPerPart, count); ++p)
      part += term(p);
    total += part;
  }
  return total;
}

void retile(const std::vector<int>& table, const Vec* from, Vec* to) {
  const float* source = reinterpret_cast<const float*>(from);
  float* target = reinterpret_cast<float*>(to);
  for (size_t i = 0; i < table.size(); ++i)
    target[i] = table[i] < 0 ? 0 : source[table[i]];
}

// A few channels of a node over one patch. But for a sum's, a patch is one block.
struct PlanewisePatch {
  const Worker& worker;
  const Node& node;
  ChannelRun outputs;
  Range positions;
  Range source_positions;
  Range block;
  bool is_first;  // Among this worker's patches.
  Rows scratch;
  Rows source_grads;  // More scratch.

  void forward() const {
    const Rows results = worker.planes(outputs, positions);
    if (node.op == OpKind::kSum) {
      sum_forward(results);
    } else if (node.op == OpKind::kGate) {
      gate_forward(results);
    } else if (node.op == OpKind::kMean) {
      mean_forward(results);
    } else {
      retile_forward(results);
    }
    add_moments(worker, outputs, positions, is_first);
  }

  void backward() const {
    const Rows grads = view_gradients(worker, outputs, positions, scratch);
    if (node.op == OpKind::kSum) {
      sum_backward(grads);
    } else if (node.op == OpKind::kGate) {
      gate_backward(grads);
    } else if (node.op == OpKind::kMean) {
      mean_backward(grads);
    } else {
      retile_backward(grads);
    }
  }

 private:
  void sum_forward(Rows results) const {
    read_operand(0, positions, results);
    const int pixels = positions.size();
    const auto add = [&](ChannelRun run, int at) {
      const Rows values = view_values(worker, run, positions, scratch);
      for (int i = 0; i < run.size; ++i) {
        for (int p = 0; p < pixels; ++p)
          results[at + i][p] += values[i][p];
      }
    };
    const int operands = node.source_channels() / node.channels;
    for (int operand = 1; operand < operands; ++operand)
      for_each_run_of(operand, add);
  }

  void sum_backward(Rows grads) const {
    const int operands = node.source_channels() / node.channels;
    for (int operand = 0; operand < operands; ++operand)
      pass_back_to(operand, positions, grads);
  }

  void gate_forward(Rows results) const {
    Vec gates[kPlanewiseChannels];
    read_operand(0, positions, results);
    read_operand(1, block, {.first = gates, .pitch = 1});
    const int pixels = positions.size();
    for (int i = 0; i < outputs.size; ++i) {
      const Vec gate = spread(tiles(), gates[i]);
      for (int p = 0; p < pixels; ++p)
        results[i][p] *= gate;
    }
  }

  // Each operand's values are replaced by its gradients.
  void gate_backward(Rows grads) const {
    Vec gates[kPlanewiseChannels];
    const Rows maps = source_grads;
    read_operand(0, positions, maps);
    read_operand(1, block, {.first = gates, .pitch = 1});
    const int pixels = positions.size();
    for (int i = 0; i < outputs.size; ++i) {
      const Vec gate = spread(tiles(), gates[i]);
      gates[i] =
          collect(tiles(), sum_over(pixels, [&](int p) { return grads[i][p] * maps[i][p]; }));
      for (int p = 0; p < pixels; ++p)
        maps[i][p] = grads[i][p] * gate;
    }
    pass_back_to(1, block, {.first = gates, .pitch = 1});
    pass_back_to(0, positions, maps);
  }

  void mean_forward(Rows results) const {
    read_operand(0, source_positions, scratch);
    for (int i = 0; i < outputs.size; ++i) {
      const Vec sum = sum_over(source_positions.size(), [&](int p) { return scratch[i][p]; });
      *results[i] = collect(tiles(), sum) * inverse_area();
    }
  }

  void mean_backward(Rows grads) const {
    for (int i = 0; i < outputs.size; ++i)
      std::fill_n(source_grads[i], source_positions.size(),
                  spread(tiles(), *grads[i]) * inverse_area());
    pass_back_to(0, source_positions, source_grads);
  }

  void retile_forward(Rows results) const {
    read_operand(0, source_positions, scratch);
    for (int i = 0; i < outputs.size; ++i)
      retile(worker.plan.nodes[outputs.value].forward_retiling, scratch[i], results[i]);
  }

  void retile_backward(Rows grads) const {
    for (int i = 0; i < outputs.size; ++i)
      retile(worker.plan.nodes[outputs.value].backward_retiling, grads[i], source_grads[i]);
    pass_back_to(0, source_positions, source_grads);
  }

  // Calls body(run, index among the outputs) for these channels of one operand.
  template <class Body>
  void for_each_run_of(int operand, Body body) const {
    const int begin = operand * node.channels + outputs.channel;
    for_each_run(node.sources, {begin, begin + outputs.size},
                 [&](ChannelRun run, int at) { body(run, at - begin); });
  }

  void read_operand(int operand, Range where, Rows to) const {
    for_each_run_of(operand,
                    [&](ChannelRun run, int at) { read_values(worker, run, where, to.from(at)); });
  }

  void pass_back_to(int operand, Range where, Rows from) const {
    for_each_run_of(operand,
                    [&](ChannelRun run, int at) { pass_back(worker, run, where, from.from(at)); });
  }

  Tiles tiles() const { return worker.plan.graph.tiles; }

  float inverse_area() const {
    const Grid& grid = worker.plan.graph.source_grid(node);
    return 1 / (float(grid.height) * float(grid.width));
  }
};

// Calls body(patch) over this worker's share.
template <class Body>
void for_each_patch(const Worker& worker, int index, Body body) {
  const Node& node = worker.node(index);
  const Sweep& sweep = *worker.plan.nodes[index].forward_sweep;
  const std::vector<Patch>& patches = worker.own_patches(index, sweep);
  const Range channels = worker.own_channels(index, worker.sliced(index, node.channels));
  // A sum's sweep counts positions, and those of the other ops count blocks.
  const bool sum = node.op == OpKind::kSum;
  const int pixels = sum ? 1 : node.grid.pixels();
  const int source_pixels = sum ? 1 : worker.plan.graph.source_grid(node).pixels();
  const int longest = sweep.most_pixels * std::max(pixels, source_pixels);
  const int at_once = std::clamp(kUsualVectors / longest, 1, kPlanewiseChannels);
  const Rows scratch = worker.scratch_rows(longest);
  for (int channel = channels.begin; channel < channels.end; channel += at_once) {
    const Range some{channel, std::min(channel + at_once, channels.end)};
    for (const Patch& patch : patches) {
      body(PlanewisePatch{.worker = worker,
                          .node = node,
                          .outputs = ChannelRun::of(index, some),
                          .positions = patch.positions * pixels,
                          .source_positions = patch.positions * source_pixels,
                          .block = patch.positions,
                          .is_first = &patch == &patches[0],
                          .scratch = scratch,
                          .source_grads = scratch.from(at_once)});
    }
  }
}

}  // namespace

void planewise_forward(const Worker& worker, int index) {
  for_each_patch(worker, index, [](const PlanewisePatch& patch) { patch.forward(); });
}

void planewise_backward(const Worker& worker, int index) {
  for_each_patch(worker, index, [](const PlanewisePatch& patch) { patch.backward(); });
}

}  // namespace sdc
