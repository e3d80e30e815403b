// Transposes between PyTorch's layouts and planes, at the edges of a chain.
#include "staging.h"

namespace sdc {
namespace {

SDC_INLINE Vec load(const float* from, int count) { return load_first<Vec>(from, count); }
SDC_INLINE void store(float* to, Vec x, int count) { store_first(to, x, count); }

SDC_INLINE Vec load(const uint16_t* from, int count) {
  return Vec(__builtin_convertvector(load_first<HalfWords>(from, count), Words) << 16);
}
SDC_INLINE void store(uint16_t* to, Vec x, int count) {
  const Words bits = Words(x), nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  const Words rounded = x == x ? nearest_even : bits | 0x400000;
  store_first(to, __builtin_convertvector(rounded >> 16, HalfWords), count);
}

// Up to kLanes channels by kTransferPixels positions, evenly spaced in each lane's part of a
// tensor.
struct Line {
  Range channels, positions;
  int64_t starts[kLanes];  // Of channel 0.
  int lengths[kLanes];     // How many of the positions each lane really has.
};

template <bool Import, class Element>
void move_line(const Images& tensor, const Line& line, Rows rows) {
  Element* const data =
      static_cast<Element*>(tensor.data) + line.channels.begin * tensor.channel_stride;
  const int channels = line.channels.size(), pixels = line.positions.size();
  // A square of floats: in the tensor at `offset`, count(lane) long in each lane; in planes, `size`
  // vectors that are `step` apart.
  const auto move_square = [&](int64_t offset, auto count, Vec* vectors, int64_t step,
                               int size) SDC_INLINE_LAMBDA {
    Vec square[kLanes];
    unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
      if constexpr (Import) {
        const int n = count(i);
        square[i] = n > 0 ? load(data + line.starts[i] + offset, n) : Vec{};
      } else {
        square[i] = i < size ? vectors[i * step] : Vec{};
      }
    });
    transpose(square);
    unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
      if constexpr (Import) {
        if (i < size) vectors[i * step] = square[i];
      } else {
        if (const int n = count(i); n > 0) store(data + line.starts[i] + offset, square[i], n);
      }
    });
  };
  if (tensor.channel_stride == 1) {
    for (int p = 0; p < pixels; ++p) {
      const auto count = [&](int lane)
                             SDC_INLINE_LAMBDA { return p < line.lengths[lane] ? channels : 0; };
      move_square(p * tensor.column_stride, count, rows[0] + p, rows.pitch, channels);
    }
    return;
  }
  for (int channel = 0; channel < channels; ++channel) {
    for (int p = 0; p < pixels; p += kLanes) {
      const auto count = [&](int lane)
                             SDC_INLINE_LAMBDA { return std::min(kLanes, line.lengths[lane] - p); };
      move_square(channel * tensor.channel_stride + p, count, rows[channel] + p, 1,
                  std::min(kLanes, pixels - p));
    }
  }
}

template <bool Import>
void move_line(const Images& tensor, const Line& line, Rows rows) {
  (tensor.bfloat16 ? move_line<Import, uint16_t> : move_line<Import, float>)(tensor, line, rows);
}

// Calls body(line, run) over this worker's share of a tensor whose channels are `runs`.
template <class Body>
void for_each_line(const Worker& worker, const Images& tensor, const std::vector<Run>& runs,
                   Body body) {
  const Graph& graph = worker.plan.graph;
  const Lanes lanes = graph.lanes;
  const Grid& grid = worker.node(runs[0].value).grid;
  const int channels = count_channels(runs);
  // Where rows follow each other in memory, a whole tile is one stretch.
  const bool joined = lanes.tiles_x == 1 && grid.tile_width == grid.width &&
                      tensor.row_stride == grid.width * tensor.column_stride;
  const int length = joined ? grid.pixels() : grid.tile_width, per_block = grid.pixels() / length;
  const int pieces = int(ceil_div(length, kTransferPixels)),
            groups = int(ceil_div(channels, kLanes));
  const int64_t items = int64_t{graph.blocks()} * per_block * pieces * groups;
  const int64_t begin = items * worker.member / graph.members,
                end = items * (worker.member + 1) / graph.members;
  Line line;
  for (int64_t item = begin; item < end; ++item) {
    const int group = int(item % groups);
    if (group == 0 || item == begin) {
      const int stretch = int(item / groups / pieces),
                first = int(item / groups % pieces) * kTransferPixels;
      line.positions = Range{first, std::min(first + kTransferPixels, length)} + stretch * length;
      const int block = stretch / per_block, row = stretch % per_block;
      int lane = 0;
      for (int slot = 0; slot < lanes.images(); ++slot) {
        const int image = worker.images.begin + block * lanes.images() + slot;
        for (int y = row; y < lanes.tiles_y * grid.tile_height; y += grid.tile_height) {
          for (int x = 0; x < lanes.tiles_x * grid.tile_width; x += grid.tile_width, ++lane) {
            const int64_t real = joined            ? int64_t{grid.height - y} * grid.width
                                 : y < grid.height ? grid.width - x
                                                   : 0;
            line.lengths[lane] =
                image < worker.images.end
                    ? int(std::clamp<int64_t>(real - first, 0, line.positions.size()))
                    : 0;
            line.starts[lane] = image * tensor.image_stride + y * tensor.row_stride +
                                (x + first) * tensor.column_stride;
          }
        }
      }
      std::fill(line.lengths + lane, line.lengths + kLanes, 0);
    }
    line.channels = Range{group, group + 1} * kLanes & Range{0, channels};
    body(line);
  }
}

Rows scratch_rows(const Worker& worker) { return {worker.scratch, kTransferPixels + 1}; }

}  // namespace

void import_input(const Worker& worker, int input) {
  const Images& tensor = worker.shared.arguments.inputs[input];
  for_each_line(worker, tensor, worker.plan.input_runs[input], [&](const Line& line) {
    move_line<true>(
        tensor, line,
        {worker.plane(input, line.channels.begin) + line.positions.begin, worker.pitch(input)});
  });
}

void export_input_gradient(const Worker& worker, int input) {
  const Images& tensor = worker.shared.arguments.input_grads[input];
  for_each_line(worker, tensor, worker.plan.input_runs[input], [&](const Line& line) {
    move_line<false>(
        tensor, line,
        {worker.gradient(input, line.channels.begin) + line.positions.begin, worker.pitch(input)});
  });
}

void export_output(const Worker& worker, int output) {
  const Images& tensor = worker.shared.arguments.outputs[output];
  const std::vector<Run>& runs = worker.plan.graph.outputs[output];
  for_each_line(worker, tensor, runs, [&](const Line& line) {
    Rows rows = scratch_rows(worker);
    for_each_run(runs, line.channels, [&](Run run, int at) {
      if (run.count == line.channels.size()) {
        rows = view_values(worker, run, line.positions, rows);
      } else {
        read_values(worker, run, line.positions, rows.from(at - line.channels.begin));
      }
    });
    move_line<false>(tensor, line, rows);
  });
}

void import_output_gradient(const Worker& worker, int output) {
  const Images& tensor = worker.shared.arguments.outputs[output];
  const std::vector<Run>& runs = worker.plan.graph.outputs[output];
  const Rows rows = scratch_rows(worker);
  if (!tensor.data) std::fill_n(rows.first, kLanes * rows.pitch, Vec{});
  for_each_line(worker, tensor, runs, [&](const Line& line) {
    bool moved = !tensor.data;
    for_each_run(runs, line.channels, [&](Run run, int at) {
      if (!worker.node(run.value).needs_grad) return;
      if (!moved && run.count == line.channels.size() && run.overwrite &&
          deposits_directly(worker, run.value))
        return move_line<true>(tensor, line,
                               {worker.gradient(run.value, run.channel) + line.positions.begin,
                                worker.pitch(run.value)});
      if (!std::exchange(moved, true)) move_line<true>(tensor, line, rows);
      deposit(worker, run, line.positions, rows.from(at - line.channels.begin));
    });
  });
}

}  // namespace sdc
