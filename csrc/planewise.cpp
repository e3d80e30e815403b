// Ops without a sliding kernel: sums, means, gates, and the change from one tile size to another.
#include "staging.h"

namespace sdc {
namespace {

constexpr int kPieceVectors = 64;
static_assert(2 * kPieceVectors <= kTransferVectors);

// Gives each lane the value in its image's first tile.
Vec spread(Lanes lanes, Vec x) {
  if (lanes.tiles() == 1) return x;
  Vec result;
  for (int first = 0; first < kLanes; first += lanes.tiles())
    for (int lane = first; lane < std::min(first + lanes.tiles(), kLanes); ++lane)
      result[lane] = x[first];
  return result;
}

// Adds up each image's tiles, into the first.
Vec collect(Lanes lanes, Vec x) {
  if (lanes.tiles() == 1) return x;
  Vec result{};
  if (lanes.tiles() == kLanes) return keep(1, sum_lanes<1>(&x));
  for (int first = 0; first + lanes.tiles() <= kLanes; first += lanes.tiles()) {
    float sum = 0;
    for (int tile = 0; tile < lanes.tiles(); ++tile) sum += x[first + tile];
    result[first] = sum;
  }
  return result;
}

// In short stretches, so that rounding does not build up over a large map.
template <class Term>
Vec sum_over(int count, Term term) {
  Vec total{};
  for (int first = 0; first < count; first += 64) {
    Vec part{};
    for (int p = first; p < std::min(first + 64, count); ++p) part += term(p);
    total += part;
  }
  return total;
}

void gather(const std::vector<int>& table, const Vec* from, Vec* to) {
  const float* source = reinterpret_cast<const float*>(from);
  float* target = reinterpret_cast<float*>(to);
  for (size_t i = 0; i < table.size(); ++i) target[i] = table[i] < 0 ? 0 : source[table[i]];
}

// A few channels of a node over one patch.
struct Piece {
  Run own;
  Range positions, source_positions;
  int block;
  Rows first, second;  // Scratch.

  // Calls body(run, index in the piece) for these channels of the node's nth operand.
  template <class Body>
  void for_operand(const Node& node, int operand, Body body) const {
    const int begin = operand * node.channels + own.channel;
    for_each_run(node.sources, {begin, begin + own.count},
                 [&](Run run, int at) { body(run, at - begin); });
  }
};

// Calls body(piece, strip, whether the piece starts the strip) over this worker's share.
template <class Body>
void for_each_piece(const Worker& worker, int index, Body body) {
  const Node& node = worker.node(index);
  const NodePlan& plan = worker.plan.nodes[index];
  const int strip = worker.strip(index), share = worker.share(index);
  const Range channels = worker.sliced(index, node.channels).part(share, plan.shares);
  // A sum's patches count positions, and those of the other ops count blocks.
  const bool sum = node.op == Op::kSum;
  const int pixels = sum ? 1 : node.grid.pixels();
  const int source_pixels = sum ? 1 : worker.plan.graph.source_grid(node).pixels();
  const int longest = plan.sweep->most_pixels * std::max(pixels, source_pixels);
  const int chunk = std::clamp(kPieceVectors / longest, 1, kPlanewiseChunk);
  const Rows first{worker.scratch, longest}, second = first.from(chunk);
  for (int channel = channels.begin; channel < channels.end; channel += chunk) {
    const Run own{index, channel, std::min(chunk, channels.end - channel)};
    for (const Patch& patch : plan.sweep->strips[strip]) {
      const Range at = patch.positions;
      body(Piece{own, at * pixels, at * source_pixels, at.begin, first, second}, strip,
           &patch == &plan.sweep->strips[strip][0]);
    }
  }
}

void read_operand(const Worker& worker, const Piece& piece, int operand, Range positions, Rows to) {
  piece.for_operand(worker.node(piece.own.value), operand,
                    [&](Run run, int at) { read_values(worker, run, positions, to.from(at)); });
}

void deposit_operand(const Worker& worker, const Piece& piece, int operand, Range positions,
                     Rows from) {
  piece.for_operand(worker.node(piece.own.value), operand,
                    [&](Run run, int at) { deposit(worker, run, positions, from.from(at)); });
}

float inverse_area(const Grid& grid) { return 1 / (float(grid.height) * float(grid.width)); }

}  // namespace

void planewise_forward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  const Graph& graph = worker.plan.graph;
  const int operands = node.source_channels() / node.channels;
  for_each_piece(worker, index, [&](const Piece& piece, int strip, bool starts_strip) {
    const Rows out = worker.planes(piece.own, piece.positions);
    const int count = piece.own.count, pixels = piece.source_positions.size();
    const bool in_place = node.op == Op::kSum || node.op == Op::kGate;
    read_operand(worker, piece, 0, piece.source_positions, in_place ? out : piece.first);
    if (node.op == Op::kSum) {
      for (int operand = 1; operand < operands; ++operand) {
        piece.for_operand(node, operand, [&](Run run, int at) {
          const Rows values = view_values(worker, run, piece.positions, piece.first);
          for (int i = 0; i < run.count; ++i)
            for (int p = 0; p < pixels; ++p) out[at + i][p] += values[i][p];
        });
      }
    } else if (node.op == Op::kGate) {
      Vec gates[kPlanewiseChunk];
      read_operand(worker, piece, 1, {piece.block, piece.block + 1}, {gates, 1});
      for (int i = 0; i < count; ++i) {
        const Vec gate = spread(graph.lanes, gates[i]);
        for (int p = 0; p < pixels; ++p) out[i][p] *= gate;
      }
    } else if (node.op == Op::kMean) {
      for (int i = 0; i < count; ++i) {
        const Vec sum = sum_over(pixels, [&](int p) { return piece.first[i][p]; });
        *out[i] = collect(graph.lanes, sum) * inverse_area(graph.source_grid(node));
      }
    } else {
      for (int i = 0; i < count; ++i)
        gather(worker.plan.nodes[index].retiling, piece.first[i], out[i]);
    }
    add_moments(worker, piece.own, piece.positions, strip, starts_strip);
  });
}

void planewise_backward(const Worker& worker, int index) {
  const Node& node = worker.node(index);
  const Graph& graph = worker.plan.graph;
  const int operands = node.source_channels() / node.channels;
  for_each_piece(worker, index, [&](const Piece& piece, int, bool) {
    const Rows grads = view_gradients(worker, piece.own, piece.positions, piece.first);
    const Rows passed = piece.second;
    const int count = piece.own.count, pixels = piece.source_positions.size();
    if (node.op == Op::kSum) {
      for (int operand = 0; operand < operands; ++operand)
        deposit_operand(worker, piece, operand, piece.positions, grads);
      return;
    }
    if (node.op == Op::kGate) {
      const Range block{piece.block, piece.block + 1};
      Vec gates[kPlanewiseChunk];
      read_operand(worker, piece, 0, piece.positions, passed);
      read_operand(worker, piece, 1, block, {gates, 1});
      for (int i = 0; i < count; ++i) {
        const Vec gate = spread(graph.lanes, gates[i]);
        gates[i] = collect(graph.lanes,
                           sum_over(pixels, [&](int p) { return grads[i][p] * passed[i][p]; }));
        for (int p = 0; p < pixels; ++p) passed[i][p] = grads[i][p] * gate;
      }
      deposit_operand(worker, piece, 1, block, {gates, 1});
    } else if (node.op == Op::kMean) {
      for (int i = 0; i < count; ++i)
        std::fill_n(passed[i], pixels,
                    spread(graph.lanes, *grads[i]) * inverse_area(graph.source_grid(node)));
    } else {
      for (int i = 0; i < count; ++i)
        gather(worker.plan.nodes[index].reverse_retiling, grads[i], passed[i]);
    }
    deposit_operand(worker, piece, 0, piece.source_positions, passed);
  });
}

}  // namespace sdc
