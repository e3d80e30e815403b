// Ops without a sliding kernel: sums, products, means, gates and resampling.
#include <functional>

#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/resample.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

// Gives each lane the value in its image's first tile.
SDC_INLINE Vec spread(const ImageLanes& images, Vec x) { return permute(x, images.first); }

// Adds up each image's tiles, into the first.
SDC_INLINE Vec collect(const ImageLanes& images, Vec x) {
  for (const LaneShift& fold : images.folds)
    x += keep(fold.lanes, permute(x, fold.from));
  return keep(images.firsts, x);
}

template <class Term>
SDC_INLINE Vec sum_over(int count, Term term) {
  Vec even{};
  Vec odd{};
  for (int p = 0; p + 1 < count; p += 2) {
    even += term(p);
    odd += term(p + 1);
  }
  return count % 2 ? even + odd + term(count - 1) : even + odd;
}

// A few channels of a node over one patch. Unless the node goes by pixel, a patch is one block.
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
  Vec* spare_row;

  void forward() const {
    const Rows results = worker.planes(outputs, positions);
    if (node.op == OpKind::kSum) {
      sum_forward(results);
    } else if (node.op == OpKind::kProduct) {
      product_forward(results);
    } else if (node.op == OpKind::kGate) {
      gate_forward();
    } else if (node.op == OpKind::kMean) {
      mean_forward(results);
    } else {
      resample_forward(results);
    }
    take_results(worker, outputs, positions, is_first);
  }

  void backward() const {
    if (node.op == OpKind::kGate) {
      gate_backward();
      return;
    }
    const Rows grads = view_gradients(worker, outputs, positions, scratch);
    if (node.op == OpKind::kSum) {
      sum_backward(grads);
    } else if (node.op == OpKind::kProduct) {
      product_backward(grads);
    } else if (node.op == OpKind::kMean) {
      mean_backward(grads);
    } else {
      resample_backward(grads);
    }
  }

 private:
  void sum_forward(Rows results) const {
    const int operands = node.source_channels() / node.channels;
    // Planes are written once, by the last operand.
    const Rows earlier = operands > 1 ? source_grads : results;
    read_operand(0, positions, earlier);
    for (int operand = 1; operand < operands; ++operand) {
      const Rows to = operand + 1 == operands ? results : earlier;
      for_each_run_of(operand, [&](ChannelRun run, int at) {
        combine(std::plus{}, earlier.from(at), view_values(worker, run, positions, scratch),
                to.from(at), run.size, node.uncached && operand + 1 == operands);
      });
    }
  }

  template <class Operator>
  void combine(Operator op, Rows first, Rows second, Rows to, int count, bool uncached) const {
    const int pixels = positions.size();
    for (int i = 0; i < count; ++i) {
      const Vec* a = first[i];
      const Vec* b = second[i];
      Vec* result = to[i];
      for (int p = 0; p < pixels; ++p) {
        __builtin_prefetch(b + p + pixels);
        store(result + p, op(a[p], b[p]), uncached);
      }
    }
  }

  void sum_backward(Rows grads) const {
    const int operands = node.source_channels() / node.channels;
    for (int operand = 0; operand < operands; ++operand)
      for_each_run_of(operand, [&](ChannelRun run, int at) {
        const bool shares = worker.plan.nodes[run.value].gradient.shared_with == outputs.value;
        if (!shares || !passes_back_unchanged(worker, run))
          pass_back(worker, run, positions, grads.from(at));
      });
  }

  void product_forward(Rows results) const {
    read_operand(0, positions, source_grads);
    for_each_run_of(1, [&](ChannelRun run, int at) {
      combine(std::multiplies{}, source_grads.from(at),
              view_values(worker, run, positions, scratch), results.from(at), run.size,
              node.uncached);
    });
  }

  void product_backward(Rows grads) const {
    for (int operand : {0, 1}) {
      if (!needs_grad(operand))
        continue;
      for_each_run_of(1 - operand, [&](ChannelRun run, int at) {
        const Rows to = source_grads.from(at);
        combine(std::multiplies{}, grads.from(at), view_values(worker, run, positions, to), to,
                run.size, /*uncached=*/false);
      });
      pass_back_to(operand, positions, source_grads);
    }
  }

  // Calls body(positions) over the source's block. Short pieces stay in L1, and keep rounding from
  // building up in a sum over a large map.
  template <class Body>
  void in_pieces(Body body) const {
    for (int first = source_positions.begin; first < source_positions.end;
         first += kPlanewiseVectors)
      body(Range{first, first + kPlanewiseVectors} & source_positions);
  }

  void read_gates(Vec* gates) const {
    read_operand(1, block, {.first = gates, .pitch = 1});
    for (int i = 0; i < outputs.size; ++i)
      gates[i] = spread(images(), gates[i]);
  }

  // Calls body(channel among the outputs, its values) for the first operand.
  template <class Body>
  SDC_INLINE void for_each_map(Range piece, Rows spare, Body body) const {
    for_each_run_of(0, [&](ChannelRun run, int at) {
      // A sum over the lanes must not see the spare ones.
      Rows maps = spare.from(at);
      if (worker.live(run.value).all) {
        maps = view_values(worker, run, piece, maps);
      } else {
        read_values(worker, run, piece, maps);
      }
      for (int i = 0; i < run.size; ++i)
        body(at + i, maps[i]);
    });
  }

  void gate_forward() const {
    Vec gates[kPlanewiseChannels];
    read_gates(gates);
    in_pieces([&](Range piece) {
      const Rows results = worker.planes(outputs, piece);
      for_each_map(piece, results, [&](int i, const Vec* map) {
        const Vec gate = gates[i];
        Vec* row = results[i];
        for (int p = 0, count = piece.size(); p < count; ++p)
          row[p] = map[p] * gate;
      });
    });
  }

  void gate_backward() const {
    Vec gates[kPlanewiseChannels];
    Vec sums[kPlanewiseChannels];
    read_gates(gates);
    std::fill_n(sums, outputs.size, Vec{});
    in_pieces([&](Range piece) {
      const Rows grads = view_gradients(worker, outputs, piece, scratch);
      for_each_map(piece, source_grads, [&](int i, const Vec* map) {
        const Vec gate = gates[i];
        const Vec* grad = grads[i];
        Vec* row = source_grads[i];
        sums[i] += sum_over(piece.size(), [=](int p) SDC_INLINE_LAMBDA {
          __builtin_prefetch(grad + p + kPlanewiseVectors / 4);
          const Vec product = grad[p] * map[p];
          row[p] = grad[p] * gate;
          return product;
        });
      });
      pass_back_to(0, piece, source_grads);
    });
    for (int i = 0; i < outputs.size; ++i)
      sums[i] = collect(images(), sums[i]);
    pass_back_to(1, block, {.first = sums, .pitch = 1});
  }

  void mean_forward(Rows results) const {
    for (int i = 0; i < outputs.size; ++i)
      *results[i] = Vec{};
    in_pieces([&](Range piece) {
      for_each_map(piece, scratch, [&](int i, const Vec* map) {
        *results[i] += sum_over(piece.size(), [=](int p) { return map[p]; });
      });
    });
    for (int i = 0; i < outputs.size; ++i)
      *results[i] = collect(images(), *results[i]) * inverse_area();
  }

  void mean_backward(Rows grads) const {
    for (int i = 0; i < outputs.size; ++i) {
      std::fill_n(source_grads[i], std::min(source_positions.size(), kPlanewiseVectors),
                  spread(images(), *grads[i]) * inverse_area());
    }
    in_pieces([&](Range piece) { pass_back_to(0, piece, source_grads); });
  }

  void resample_forward(Rows results) const {
    const Resampling& resampling = worker.plan.nodes[outputs.value].forward_resampling;
    for_each_run_of(0, [&](ChannelRun run, int at) {
      const Rows values = view_values(worker, run, source_positions, scratch);
      for (int i = 0; i < run.size; ++i)
        resample(resampling, values[i], results[at + i], spare_row);
    });
  }

  void resample_backward(Rows grads) const {
    const Resampling& resampling = worker.plan.nodes[outputs.value].backward_resampling;
    for (int i = 0; i < outputs.size; ++i)
      resample(resampling, grads[i], source_grads[i], spare_row);
    pass_back_to(0, source_positions, source_grads);
  }

  bool needs_grad(int operand) const {
    bool needed = false;
    for_each_run_of(operand,
                    [&](ChannelRun run, int) { needed |= worker.node(run.value).needs_grad; });
    return needed;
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

  const ImageLanes& images() const { return worker.plan.image_lanes; }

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
  // The sweep counts positions or blocks.
  const bool by_pixel = node.goes_by_pixel();
  const int pixels = by_pixel ? 1 : node.grid.pixels();
  const int source_pixels = by_pixel ? 1 : worker.plan.graph.source_grid(node).pixels();
  const int longest = sweep.most_pixels * std::max(pixels, source_pixels);
  const int at_once = std::clamp(kPlanewiseVectors / longest, 1, kPlanewiseChannels);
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
                          .source_grads = scratch.from(at_once),
                          .spare_row = scratch[2 * at_once]});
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
