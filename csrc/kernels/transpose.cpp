// Transposes between PyTorch's layouts and planes, at the edges of a chain.
#include "kernels/elements.h"
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

constexpr int kUsualPatchVectors = 256;

// A few channels at a few positions, which are evenly spaced in each lane's part of a tensor.
struct TensorPatch {
  Range channels;
  Range positions;
  int64_t starts[kLanes];  // Each lane's first element.
  int lengths[kLanes];     // How many of the positions each lane really has.
  int shortest;
  int64_t ahead;  // From this patch's elements to the next one's.
  bool uncached;
  bool all_channels;  // Of a dense channels-last tensor, so that a square can span several pixels.
  Rows scratch;
};

enum Direction { kToPlanes, kToTensor };

// Transposes a square: in the tensor, count(lane) elements from each lane's start; in planes,
// `size` vectors, each at vectors[place(i)].
template <Direction Way, class Element, class Count, class Place>
SDC_INLINE void move_square(Element* data, const TensorPatch& patch, Count count, Vec* vectors,
                            Place place, int size, bool uncached) {
  Vec square[kLanes];
  unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
    if (!uncached)
      __builtin_prefetch(data + patch.starts[i] + patch.ahead);
    if constexpr (Way == kToTensor) {
      square[i] = i < size ? vectors[place(i)] : Vec{};
    } else {
      square[i] = count(i) > 0 ? load(data + patch.starts[i], count(i)) : Vec{};
    }
  });
  transpose(square);
  unroll<kLanes>([&](auto i) SDC_INLINE_LAMBDA {
    if constexpr (Way == kToPlanes) {
      if (i < size)
        vectors[place(i)] = square[i];
    } else if (uncached) {
      store_uncached(reinterpret_cast<Vec*>(data + patch.starts[i]), square[i]);
    } else if (count(i) > 0) {
      store(data + patch.starts[i], square[i], count(i));
    }
  });
}

// The square that starts at element `first`, where each lane has `per_pixel` adjacent elements for
// each of its `pixels` positions, or of fewer.
template <Direction Way, class Element, class Place>
SDC_INLINE void move_adjacent(Element* data, const TensorPatch& patch, int pixels, int first,
                              int per_pixel, Vec* vectors, Place place) {
  const auto all = [](int) { return kLanes; };
  const auto some = [&](int lane) SDC_INLINE_LAMBDA {
    return std::min(kLanes, patch.lengths[lane] * per_pixel - first);
  };
  if (first + kLanes > patch.shortest * per_pixel) {
    const int size = std::min(kLanes, pixels * per_pixel - first);
    move_square<Way>(data + first, patch, some, vectors, place, size, /*uncached=*/false);
  } else if (Way == kToTensor && sizeof(Element) == 4 && patch.uncached) {
    move_square<Way>(data + first, patch, all, vectors, place, kLanes, /*uncached=*/true);
  } else {
    move_square<Way>(data + first, patch, all, vectors, place, kLanes, /*uncached=*/false);
  }
}

// Each square is some pixels of one channel.
template <Direction Way, class Element>
SDC_INLINE void move_by_channel(Element* data, const ImageTensor& tensor, const TensorPatch& patch,
                                Rows rows) {
  const int channels = patch.channels.size();
  const int pixels = patch.positions.size();
  const auto place = [](int i) { return i; };
  for (int channel = 0; channel < channels; ++channel) {
    for (int p = 0; p < pixels; p += kLanes)
      move_adjacent<Way>(data + channel * tensor.channel_stride, patch, pixels, p, 1,
                         rows[channel] + p, place);
  }
}

// Each square is some channels of one pixel.
template <Direction Way, class Element>
SDC_INLINE void move_by_pixel(Element* data, const ImageTensor& tensor, const TensorPatch& patch,
                              Rows rows) {
  const int channels = patch.channels.size();
  const int pixels = patch.positions.size();
  const auto place = [&](int i) { return i * rows.pitch; };
  for (int p = 0; p < pixels; ++p) {
    Element* const pixel = data + p * tensor.column_stride;
    const auto count = [&](int lane)
                           SDC_INLINE_LAMBDA { return p < patch.lengths[lane] ? channels : 0; };
    if (channels == kLanes && p < patch.shortest) {
      move_adjacent<Way>(pixel, patch, pixels, 0, kLanes, rows[0] + p, place);
    } else {
      move_square<Way>(pixel, patch, count, rows[0] + p, place, channels, /*uncached=*/false);
    }
  }
}

// Squares run on from the channels of one pixel to those of the next.
template <Direction Way, class Element>
SDC_INLINE void move_across_pixels(Element* data, const TensorPatch& patch, Rows rows) {
  const int channels = patch.channels.size();
  const int pixels = patch.positions.size();
  int64_t places[kTransposeVectors];
  int element = 0;
  for (int p = 0; p < pixels; ++p) {
    for (int channel = 0; channel < channels; ++channel)
      places[element++] = channel * rows.pitch + p;
  }
  for (int first = 0; first < pixels * channels; first += kLanes) {
    const auto place = [&](int i) { return places[first + i]; };
    move_adjacent<Way>(data, patch, pixels, first, channels, rows.first, place);
  }
}

template <Direction Way, class Element>
void move_elements(Element* data, const ImageTensor& tensor, const TensorPatch& patch, Rows rows) {
  if (tensor.channel_stride != 1) {
    move_by_channel<Way>(data, tensor, patch, rows);
  } else if (patch.all_channels) {
    move_across_pixels<Way>(data, patch, rows);
  } else {
    move_by_pixel<Way>(data, tensor, patch, rows);
  }
}

template <Direction Way>
void move_patch(const ImageTensor& tensor, const TensorPatch& patch, Rows rows) {
  with_elements(tensor, [&](auto* data) { move_elements<Way>(data, tensor, patch, rows); });
}

// Cuts a pass's part of a tensor into patches, numbered in the order of the tensor's memory.
class TensorPatches {
 public:
  TensorPatches(const Worker& worker, const ImageTensor& tensor, const ChannelRuns& runs)
      : worker_(worker),
        tensor_(tensor),
        tiles_(worker.plan.graph.tiles),
        grid_(worker.node(runs[0].value).grid),
        channels_(count_channels(runs)),
        channels_last_(tensor.channel_stride == 1) {
    rows_join_ = tiles_.across == 1 && grid_.tile_width == grid_.width &&
                 tensor.row_stride == grid_.width * tensor.column_stride;
    row_length_ = rows_join_ ? grid_.pixels() : grid_.tile_width;
    all_channels_ = channels_last_ && tensor.column_stride == channels_ && channels_ % kLanes &&
                    channels_ * kLanes <= kTransposeVectors;
    if (channels_last_) {
      depth_ = all_channels_ ? channels_ : kLanes;
      length_ = std::min(row_length_, std::max(kUsualPatchVectors / depth_ / kLanes, 1) * kLanes);
    } else {
      length_ = std::min(row_length_, kUsualPatchVectors);
      depth_ = kUsualPatchVectors / length_;
    }
    along_row_ = int(ceil_div(row_length_, length_));
    along_tile_ = grid_.pixels() / row_length_ * along_row_;
    along_channels_ = int(ceil_div(channels_, depth_));
  }

  // Calls body(patch) over this worker's share.
  template <class Body>
  void for_each(Body body) const {
    const Graph& graph = worker_.plan.graph;
    const int64_t count = int64_t{graph.blocks()} * along_channels_ * along_tile_;
    const int64_t begin = count * worker_.rank / graph.team_size;
    const int64_t end = count * (worker_.rank + 1) / graph.team_size;
    const bool large = outgrows_caches(tensor_, graph.batch);
    TensorPatch patch;
    patch.all_channels = all_channels_;
    patch.scratch = worker_.scratch_rows(length_);
    Corner next = corner(begin);
    for (int64_t index = begin; index < end; ++index) {
      const Corner here = std::exchange(next, corner(index + 1));
      lay_out(patch, here);
      patch.ahead = next.offset - here.offset;
      patch.uncached = large && is_aligned(patch);
      body(patch);
    }
  }

 private:
  // Where a patch starts, in its first lane.
  struct Corner {
    int block;
    int channel;
    int row;
    int column;
    int64_t offset = 0;  // In the tensor.
  };

  Corner corner(int64_t index) const {
    const int64_t per_block = int64_t{along_channels_} * along_tile_;
    const int64_t in_block = index % per_block;
    const int in_channels =
        int(channels_last_ ? in_block % along_channels_ : in_block / along_tile_);
    const int in_tile = int(channels_last_ ? in_block / along_channels_ : in_block % along_tile_);
    Corner at{.block = int(index / per_block),
              .channel = in_channels * depth_,
              .row = in_tile / along_row_,
              .column = in_tile % along_row_ * length_};
    const int image = worker_.images.begin + at.block * tiles_.images_per_block();
    at.offset = image * tensor_.image_stride + at.channel * tensor_.channel_stride +
                at.row * tensor_.row_stride + at.column * tensor_.column_stride;
    return at;
  }

  void lay_out(TensorPatch& patch, const Corner& at) const {
    patch.channels = {at.channel, std::min(at.channel + depth_, channels_)};
    patch.positions = Range{at.column, std::min(at.column + length_, row_length_)} +
                      (at.block * grid_.pixels() + at.row * row_length_);
    const int per_block = tiles_.images_per_block();
    const int images = std::min(worker_.images.size() - at.block * per_block, per_block);
    int lane = 0;
    for (int image = 0; image < images; ++image) {
      for (int y = 0; y < tiles_.down * grid_.tile_height; y += grid_.tile_height) {
        for (int x = 0; x < tiles_.across * grid_.tile_width; x += grid_.tile_width) {
          const int64_t real = real_length(y + at.row, x) - at.column;
          patch.lengths[lane] = int(std::clamp<int64_t>(real, 0, patch.positions.size()));
          patch.starts[lane] = at.offset + image * tensor_.image_stride + y * tensor_.row_stride +
                               x * tensor_.column_stride;
          ++lane;
        }
      }
    }
    for (; lane < kLanes; ++lane) {
      patch.lengths[lane] = 0;
      patch.starts[lane] = at.offset;
    }
    patch.shortest = *std::min_element(patch.lengths, patch.lengths + kLanes);
  }

  // How many real pixels there are from (y, x) to the end of the image's row.
  int64_t real_length(int y, int x) const {
    const int64_t rows = grid_.height - y;
    if (rows_join_)
      return rows * grid_.width;
    return rows > 0 ? grid_.width - x : 0;
  }

  // Whether every square of floats starts on a whole vector.
  bool is_aligned(const TensorPatch& patch) const {
    int64_t bits = reinterpret_cast<uintptr_t>(tensor_.data) / sizeof(float);
    if (!all_channels_)
      bits |= channels_last_ ? tensor_.column_stride : tensor_.channel_stride;
    for (int64_t start : patch.starts)
      bits |= start;
    return bits % kLanes == 0;
  }

  const Worker& worker_;
  const ImageTensor& tensor_;
  const Tiles tiles_;
  const Grid grid_;
  const int channels_;
  const bool channels_last_;
  bool rows_join_;  // Rows follow each other in memory, so a whole tile counts as one row.
  bool all_channels_;
  int row_length_;
  // The most channels and positions in a patch.
  int depth_;
  int length_;
  // Counts of patches.
  int along_row_;
  int along_tile_;
  int along_channels_;
};

// A patch that lies in one run may need no copy.
Rows view_output(const Worker& worker, const ChannelRuns& runs, const TensorPatch& patch) {
  Rows rows = patch.scratch;
  for_each_run(runs, patch.channels, [&](ChannelRun run, int at) {
    if (run.size == patch.channels.size()) {
      rows = view_values(worker, run, patch.positions, rows);
    } else {
      read_values(worker, run, patch.positions, rows.from(at - patch.channels.begin));
    }
  });
  return rows;
}

// The patch's scratch holds zeros if the tensor is absent.
void pass_back_patch(const Worker& worker, const ImageTensor& tensor, const ChannelRuns& runs,
                     const TensorPatch& patch) {
  bool in_scratch = !tensor.data;
  for_each_run(runs, patch.channels, [&](ChannelRun run, int at) {
    if (!worker.node(run.value).needs_grad)
      return;
    const bool copies = run.overwrite && passes_back_unchanged(worker, run);
    if (!in_scratch && copies && run.size == patch.channels.size()) {
      move_patch<kToPlanes>(tensor, patch, worker.gradients(run, patch.positions));
      return;
    }
    if (!in_scratch)
      move_patch<kToPlanes>(tensor, patch, patch.scratch);
    in_scratch = true;
    pass_back(worker, run, patch.positions, patch.scratch.from(at - patch.channels.begin));
  });
}

}  // namespace

void transpose_input(const Worker& worker, int input) {
  const ImageTensor& tensor = worker.call.arguments.inputs[input];
  TensorPatches(worker, tensor, worker.plan.input_runs[input])
      .for_each([&](const TensorPatch& patch) {
        const ChannelRun run = ChannelRun::of(input, patch.channels);
        move_patch<kToPlanes>(tensor, patch, worker.planes(run, patch.positions));
      });
}

void transpose_input_gradient(const Worker& worker, int input) {
  const ImageTensor& tensor = worker.call.arguments.input_grads[input];
  TensorPatches(worker, tensor, worker.plan.input_runs[input])
      .for_each([&](const TensorPatch& patch) {
        const ChannelRun run = ChannelRun::of(input, patch.channels);
        move_patch<kToTensor>(tensor, patch, worker.gradients(run, patch.positions));
      });
}

void transpose_output(const Worker& worker, int output) {
  const ImageTensor& tensor = worker.call.arguments.outputs[output];
  const ChannelRuns& runs = worker.plan.graph.outputs[output];
  TensorPatches(worker, tensor, runs).for_each([&](const TensorPatch& patch) {
    move_patch<kToTensor>(tensor, patch, view_output(worker, runs, patch));
  });
}

void transpose_output_gradient(const Worker& worker, int output) {
  const ImageTensor& tensor = worker.call.arguments.outputs[output];
  const ChannelRuns& runs = worker.plan.graph.outputs[output];
  if (!tensor.data)
    std::fill_n(worker.scratch, kTransposeVectors, Vec{});
  TensorPatches(worker, tensor, runs).for_each([&](const TensorPatch& patch) {
    pass_back_patch(worker, tensor, runs, patch);
  });
}

}  // namespace sdc
