// Transposes between PyTorch's layouts and planes, at the edges of a chain.
#include "elements.h"
#include "staging.h"

namespace sdc {
namespace {

constexpr int kUsualLine = 256;  // Vectors.

// A few channels at a few positions, which are evenly spaced in each lane's part of a tensor.
struct Line {
  Range channels, positions;
  int64_t starts[kLanes];
  int lengths[kLanes];  // How many of the positions each lane really has.
  int shortest;
  int64_t ahead;  // From this line's elements to the next one's.
  bool uncached;
  bool packed;  // It has all the channels, so a square can span several pixels.
  Rows scratch;
};

enum Direction { kImport, kExport };

// Moves a square: in the tensor, count(lane) elements from each lane's start; in planes, `size`
// vectors, each at vectors[place(i)].
template <Direction Way, class Element, class Count, class Place>
SDC_INLINE void move_square(Element* data, const Line& line, Count count, Vec* vectors, Place place,
                            int size, bool uncached) {
  Vec square[kLanes];
  unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
    if (!uncached) __builtin_prefetch(data + line.starts[i] + line.ahead);
    if constexpr (Way == kExport) {
      square[i] = i < size ? vectors[place(i)] : Vec{};
    } else {
      square[i] = count(i) > 0 ? load(data + line.starts[i], count(i)) : Vec{};
    }
  });
  transpose(square);
  unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
    if constexpr (Way == kImport) {
      if (i < size) vectors[place(i)] = square[i];
    } else if (uncached) {
      store_uncached(reinterpret_cast<Vec*>(data + line.starts[i]), square[i]);
    } else if (count(i) > 0) {
      store(data + line.starts[i], square[i], count(i));
    }
  });
}

template <Direction Way, class Element>
void move_line(Element* data, const Images& tensor, const Line& line, Rows rows) {
  const int channels = line.channels.size(), pixels = line.positions.size();
  // Each lane has lengths[lane] * scale elements in a row, and the square starts at `first`.
  const auto move_stretch = [&](Element* start, int first, int scale, Vec* vectors,
                                auto place) SDC_INLINE_LAMBDA {
    const auto all = [](int) { return kLanes; };
    const auto some = [&](int lane) SDC_INLINE_LAMBDA {
      return std::min(kLanes, line.lengths[lane] * scale - first);
    };
    const bool full = first + kLanes <= line.shortest * scale;
    if (!full) {
      move_square<Way>(start + first, line, some, vectors, place,
                       std::min(kLanes, pixels * scale - first), false);
    } else if (Way == kExport && sizeof(Element) == 4 && line.uncached) {
      move_square<Way>(start + first, line, all, vectors, place, kLanes, true);
    } else {
      move_square<Way>(start + first, line, all, vectors, place, kLanes, false);
    }
  };
  if (tensor.channel_stride != 1) {
    for (int channel = 0; channel < channels; ++channel)
      for (int p = 0; p < pixels; p += kLanes)
        move_stretch(data + channel * tensor.channel_stride, p, 1, rows[channel] + p,
                     [](int i) { return i; });
  } else if (line.packed) {
    int64_t places[kTransferVectors];
    for (int p = 0, i = 0; p < pixels; ++p)
      for (int channel = 0; channel < channels; ++channel) places[i++] = channel * rows.pitch + p;
    for (int first = 0; first < pixels * channels; first += kLanes)
      move_stretch(data, first, channels, rows.first, [&](int i) { return places[first + i]; });
  } else {
    const auto place = [&](int i) { return i * rows.pitch; };
    for (int p = 0; p < pixels; ++p) {
      Element* const pixel = data + p * tensor.column_stride;
      const auto count = [&](int lane)
                             SDC_INLINE_LAMBDA { return p < line.lengths[lane] ? channels : 0; };
      if (channels == kLanes && p < line.shortest) {
        move_stretch(pixel, 0, kLanes, rows[0] + p, place);
      } else {
        move_square<Way>(pixel, line, count, rows[0] + p, place, channels, false);
      }
    }
  }
}

template <Direction Way>
void move_line(const Images& tensor, const Line& line, Rows rows) {
  with_elements(tensor, [&](auto* data) { move_line<Way>(data, tensor, line, rows); });
}

// Cuts a pass's part of a tensor into lines, numbered in the order of the tensor's memory.
class Lines {
 public:
  Lines(const Worker& worker, const Images& tensor, const std::vector<Run>& runs)
      : worker_(worker),
        tensor_(tensor),
        lanes_(worker.plan.graph.lanes),
        grid_(worker.node(runs[0].value).grid),
        channels_(count_channels(runs)),
        channels_last_(tensor.channel_stride == 1) {
    // Where rows follow each other in memory, a whole tile is one stretch.
    joined_ = lanes_.tiles_x == 1 && grid_.tile_width == grid_.width &&
              tensor.row_stride == grid_.width * tensor.column_stride;
    stretch_ = joined_ ? grid_.pixels() : grid_.tile_width;
    packed_ = channels_last_ && tensor.column_stride == channels_ && channels_ % kLanes &&
              channels_ * kLanes <= kTransferVectors;
    depth_ = packed_ ? channels_ : channels_last_ ? kLanes : 1;
    length_ = std::min(stretch_, std::max(kUsualLine / depth_ / kLanes, 1) * kLanes);
    if (!channels_last_) depth_ = kUsualLine / length_;
    pieces_ = int(ceil_div(stretch_, length_)), groups_ = int(ceil_div(channels_, depth_));
    per_group_ = grid_.pixels() / stretch_ * pieces_;
  }

  // Calls body(line) over this worker's share.
  template <class Body>
  void for_each(Body body) const {
    const Graph& graph = worker_.plan.graph;
    const int64_t count = int64_t{graph.blocks()} * groups_ * per_group_;
    const int64_t end = count * (worker_.member + 1) / graph.members;
    const bool large = outgrows_caches(tensor_, graph.batch);
    const int64_t step = packed_          ? 0
                         : channels_last_ ? tensor_.column_stride
                                          : tensor_.channel_stride;
    Line line;
    line.packed = packed_, line.scratch = {worker_.scratch, length_};
    int64_t index = count * worker_.member / graph.members;
    for (Corner next = corner(index); index < end; ++index) {
      const Corner here = std::exchange(next, corner(index + 1));
      line.ahead = next.offset - here.offset;
      const int64_t misalignment =
          lay_out(line, here) | step | reinterpret_cast<uintptr_t>(tensor_.data) / 4;
      line.uncached = large && misalignment % kLanes == 0;
      body(line);
    }
  }

 private:
  // Where a line starts, in its first lane.
  struct Corner {
    int block, channel, row, first;
    int64_t offset;
  };

  Corner corner(int64_t index) const {
    const int64_t per_block = int64_t{groups_} * per_group_, rest = index % per_block;
    const int group = int(channels_last_ ? rest % groups_ : rest / per_group_);
    const int piece = int(channels_last_ ? rest / groups_ : rest % per_group_);
    Corner at{int(index / per_block), group * depth_, piece / pieces_, piece % pieces_ * length_,
              0};
    at.offset = (worker_.images.begin + at.block * lanes_.images()) * tensor_.image_stride +
                at.channel * tensor_.channel_stride + at.row * tensor_.row_stride +
                at.first * tensor_.column_stride;
    return at;
  }

  // Returns the bits of all the lanes' starts.
  int64_t lay_out(Line& line, const Corner& at) const {
    line.channels = {at.channel, std::min(at.channel + depth_, channels_)};
    line.positions = Range{at.first, std::min(at.first + length_, stretch_)} +
                     (at.block * grid_.pixels() + at.row * stretch_);
    const int images = worker_.images.size() - at.block * lanes_.images();
    int64_t bits = 0;
    int lane = 0;
    for (int image = 0; image < std::min(images, lanes_.images()); ++image) {
      for (int y = 0; y < lanes_.tiles_y * grid_.tile_height; y += grid_.tile_height) {
        for (int x = 0; x < lanes_.tiles_x * grid_.tile_width; x += grid_.tile_width, ++lane) {
          const int64_t rows = grid_.height - y - at.row;
          const int64_t real = joined_ ? rows * grid_.width : rows > 0 ? grid_.width - x : 0;
          line.lengths[lane] = int(std::clamp<int64_t>(real - at.first, 0, line.positions.size()));
          bits |= line.starts[lane] = at.offset + image * tensor_.image_stride +
                                      y * tensor_.row_stride + x * tensor_.column_stride;
        }
      }
    }
    for (; lane < kLanes; ++lane) line.lengths[lane] = 0, line.starts[lane] = at.offset;
    line.shortest = *std::min_element(line.lengths, line.lengths + kLanes);
    return bits;
  }

  const Worker& worker_;
  const Images& tensor_;
  const Lanes lanes_;
  const Grid grid_;
  const int channels_;
  const bool channels_last_;
  bool joined_, packed_;
  int stretch_, length_, depth_, pieces_, groups_, per_group_;
};

}  // namespace

void import_input(const Worker& worker, int input) {
  const Images& tensor = worker.shared.arguments.inputs[input];
  Lines(worker, tensor, worker.plan.input_runs[input]).for_each([&](const Line& line) {
    move_line<kImport>(tensor, line, worker.planes({input, line.channels.begin}, line.positions));
  });
}

void export_input_gradient(const Worker& worker, int input) {
  const Images& tensor = worker.shared.arguments.input_grads[input];
  Lines(worker, tensor, worker.plan.input_runs[input]).for_each([&](const Line& line) {
    move_line<kExport>(tensor, line,
                       worker.gradients({input, line.channels.begin}, line.positions));
  });
}

void export_output(const Worker& worker, int output) {
  const Images& tensor = worker.shared.arguments.outputs[output];
  const std::vector<Run>& runs = worker.plan.graph.outputs[output];
  Lines(worker, tensor, runs).for_each([&](const Line& line) {
    Rows rows = line.scratch;
    for_each_run(runs, line.channels, [&](Run run, int at) {
      if (run.count == line.channels.size()) {
        rows = view_values(worker, run, line.positions, rows);
      } else {
        read_values(worker, run, line.positions, rows.from(at - line.channels.begin));
      }
    });
    move_line<kExport>(tensor, line, rows);
  });
}

void import_output_gradient(const Worker& worker, int output) {
  const Images& tensor = worker.shared.arguments.outputs[output];
  const std::vector<Run>& runs = worker.plan.graph.outputs[output];
  if (!tensor.data) std::fill_n(worker.scratch, kTransferVectors, Vec{});
  Lines(worker, tensor, runs).for_each([&](const Line& line) {
    bool moved = !tensor.data;
    for_each_run(runs, line.channels, [&](Run run, int at) {
      if (!worker.node(run.value).needs_grad) return;
      const bool copies = run.overwrite && deposits_directly(worker, run.value);
      if (!moved && copies && run.count == line.channels.size())
        return move_line<kImport>(tensor, line, worker.gradients(run, line.positions));
      if (!std::exchange(moved, true)) move_line<kImport>(tensor, line, line.scratch);
      deposit(worker, run, line.positions, line.scratch.from(at - line.channels.begin));
    });
  });
}

}  // namespace sdc
