// Dense 3x3 convs by Winograd's F(2x2, 3x3), which takes 16 multiplies for a quad of 2x2 pixels in
// place of 36. The 4x4 cells under a quad become 16 points, and each point has a gemm of its own.
//
// Backward is the same conv from gradients to sources, with the kernel turned round. The points of
// the gradients then serve the weights' gradient too.
#include <numeric>

#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/pack.h"
#include "kernels/panels.h"
#include "kernels/sums.h"

namespace sdc {
namespace {

constexpr int kTaps = 9;

template <size_t N>
using Line = std::array<Vec, N>;

// The transforms along one axis, and the transposes of the last two.
SDC_INLINE Line<4> cells_to_points(Line<4> d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}
SDC_INLINE Line<4> taps_to_points(Line<3> g) {
  return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
}
SDC_INLINE Line<2> points_to_pixels(Line<4> m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
SDC_INLINE Line<3> points_to_taps(Line<4> u) {
  const Vec middle = (u[1] + u[2]) * 0.5f;
  return {u[0] + middle, (u[1] - u[2]) * 0.5f, u[3] + middle};
}
SDC_INLINE Line<4> pixels_to_points(Line<2> y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }

// Applies one of those along both axes, from read(y, x) to write(y, x, vector).
template <size_t From, size_t To, class Read, class Write>
SDC_INLINE void transform(Line<To> (*along)(Line<From>), Read read, Write write) {
  Line<From> columns[To];
  unroll<From>([&](auto y) SDC_INLINE_LAMBDA {
    Line<From> row;
    unroll<From>([&](auto x) SDC_INLINE_LAMBDA { row[x] = read(y, x); });
    const Line<To> across = along(row);
    unroll<To>([&](auto x) SDC_INLINE_LAMBDA { columns[x][y] = across[x]; });
  });
  unroll<To>([&](auto x) SDC_INLINE_LAMBDA {
    const Line<To> down = along(columns[x]);
    unroll<To>([&](auto y) SDC_INLINE_LAMBDA { write(y, x, down[y]); });
  });
}

// For each point, a row of vectors for each channel.
struct Points {
  Vec* first;
  int64_t pitch;
  int64_t point_pitch;

  Rows rows(int point) const { return {.first = first + point * point_pitch, .pitch = pitch}; }
  Vec* end() const { return first + kWinogradPoints * point_pitch; }
  SDC_INLINE auto reader(int channel, int64_t at) const {
    const Vec* from = first + channel * pitch + at;
    return [=, *this](int y, int x) SDC_INLINE_LAMBDA { return from[(4 * y + x) * point_pitch]; };
  }
  SDC_INLINE auto writer(int channel, int64_t at) const {
    Vec* to = first + channel * pitch + at;
    return [=, *this](int y, int x, Vec value)
               SDC_INLINE_LAMBDA { to[(4 * y + x) * point_pitch] = value; };
  }
};

// One worker's part of a panel, in either direction. It makes `rows` channels out of `depth`.
class Winograd {
 public:
  Winograd(const Worker& worker, int index, const Panel& panel, Range part)
      : worker_(worker),
        index_(index),
        panel_(panel),
        part_(part),
        backward_(worker.call.backward),
        sweep_(*worker.plan.nodes[index].forward_sweep),
        patches_(worker.own_patches(index, sweep_)),
        width_(worker.node(index).grid.tile_width),
        rows_(part.size()),
        depth_((backward_ ? panel.rows : panel.inputs()).size()),
        packed_(worker.scratch_rows(sweep_.most_cells | 1)),
        inputs_(place(packed_[1], depth_, sweep_.most_pixels | 1)),
        results_(place(inputs_.end(), rows_, inputs_.pitch)),
        weights_(place(results_.end(), rows_, ceil_div(depth_, kLanes))),
        weight_grads_(place(weights_.end(), rows_, weights_.pitch)) {
    transform_weights();
    std::iota(worker.offsets, worker.offsets + depth_, 0);
    for (int row = 0; row < rows_; ++row)
      row_starts()[row] = int(row * weights_.pitch * kLanes);
  }

  void forward() const {
    const ChannelRun outputs = ChannelRun::of(index_, part_ + panel_.rows.begin);
    for (const Patch& patch : patches_) {
      fill_padding(*patch.packing, packed_, 1);
      for_each_channel(panel_.runs, panel_.inputs(), [&](ChannelRun channel, int k) {
        pack_values(worker_, channel, patch, packed_);
        transform_cells(patch, k);
      });
      for (int point = 0; point < kWinogradPoints; ++point)
        multiply(gemm_at(point, patch), floats(weights_, point), /*accumulate=*/false);
      for (int row = 0; row < rows_; ++row) {
        const ChannelRun channel = outputs.part({row, row + 1});
        transform_results(patch, row, worker_.planes(channel, pixels_of(patch)).first);
        take_results(worker_, channel, pixels_of(patch), &patch == &patches_[0]);
      }
    }
  }

  void backward() const {
    float* const totals = worker_.weight_grad(index_);
    if (totals)
      std::fill(weight_grads_.first, weight_grads_.end(), Vec{});
    for (const Patch& patch : patches_)
      patch_backward(patch, totals != nullptr);
    if (totals)
      add_weight_gradients(totals);
  }

 private:
  // Odd pitches keep the points out of each other's cache sets.
  static Points place(Vec* first, int channels, int64_t pitch) {
    return {.first = first, .pitch = pitch, .point_pitch = channels * pitch | 1};
  }
  static float* floats(const Points& points, int point) {
    return reinterpret_cast<float*>(points.rows(point).first);
  }
  static Range pixels_of(const Patch& patch) { return patch.positions * 4; }
  int* row_starts() const { return worker_.offsets + worker_.plan.table_entries; }

  template <class Body>
  static void for_each_channel(const ChannelRuns& runs, Range range, Body body) {
    for_each_run(runs, range, [&](ChannelRun run, int at) {
      for (int i = 0; i < run.size; ++i)
        body(run.part({i, i + 1}), at + i - range.begin);
    });
  }

  void patch_backward(const Patch& patch, bool trains) const {
    fill_padding(*patch.packing, packed_, 1);
    for (int k = 0; k < depth_; ++k) {
      pack_gradients(worker_, ChannelRun::of(index_, Range{k, k + 1} + panel_.rows.begin), patch,
                     packed_);
      transform_cells(patch, k);
    }
    bool wanted = false;
    for_each_channel(panel_.runs, part_, [&](ChannelRun source, int row) {
      wanted |= worker_.node(source.value).needs_grad;
      if (!trains)
        return;
      read_values(worker_, source, pixels_of(patch), packed_);
      transform_values(patch, row);
    });
    // The sources' gradients take the place of their values.
    for (int point = 0; point < kWinogradPoints; ++point) {
      const Gemm gemm = gemm_at(point, patch);
      if (trains)
        add_weight_gradient(gemm, floats(weight_grads_, point));
      if (wanted)
        multiply(gemm, floats(weights_, point), /*accumulate=*/false);
    }
    for_each_channel(panel_.runs, wanted ? part_ : Range{}, [&](ChannelRun source, int row) {
      transform_results(patch, row, packed_.first);
      pass_back(worker_, source, pixels_of(patch), packed_);
    });
  }

  Gemm gemm_at(int point, const Patch& patch) const {
    const Rows inputs = inputs_.rows(point);
    for (int k = 0; k < depth_; ++k)
      worker_.pointers[k] = inputs[k];
    return {.rows = results_.rows(point),
            .row_count = rows_,
            .inputs = worker_.pointers,
            .depth = depth_,
            .weight_rows = row_starts(),
            .weight_columns = worker_.offsets,
            .pixels = patch.positions.size()};
  }

  // Where the weight from input k to a row has a tap.
  int64_t weight_index(int row, int k, int tap) const {
    const int output = panel_.rows.begin + (backward_ ? k : part_.begin + row);
    const int column = panel_.columns[backward_ ? part_.begin + row : k];
    return int64_t{output} * worker_.plan.nodes[index_].weight.row_size + column +
           (backward_ ? kTaps - 1 - tap : tap);
  }

  // Calls body(row, first input, how many), for as many inputs at a time as there are lanes.
  template <class Body>
  void for_each_weight_vector(Body body) const {
    for (int row = 0; row < rows_; ++row) {
      for (int first = 0; first < depth_; first += kLanes)
        body(row, first, std::min(kLanes, depth_ - first));
    }
  }

  void transform_weights() const {
    const float* weights = worker_.call.tensor(worker_.node(index_).weight);
    for_each_weight_vector([&](int row, int first, int count) {
      Vec taps[kTaps] = {};
      for (int lane = 0; lane < count; ++lane) {
        for (int tap = 0; tap < kTaps; ++tap)
          taps[tap][lane] = weights[weight_index(row, first + lane, tap)];
      }
      const auto read = [&](int y, int x) { return taps[3 * y + x]; };
      transform(taps_to_points, read, weights_.writer(row, first / kLanes));
    });
  }

  void add_weight_gradients(float* totals) const {
    for_each_weight_vector([&](int row, int first, int count) {
      Vec taps[kTaps];
      const auto write = [&](int y, int x, Vec value) { taps[3 * y + x] = value; };
      transform(points_to_taps, weight_grads_.reader(row, first / kLanes), write);
      for (int lane = 0; lane < count; ++lane) {
        for (int tap = 0; tap < kTaps; ++tap)
          totals[weight_index(row, first + lane, tap)] += taps[tap][lane];
      }
    });
  }

  void transform_cells(const Patch& patch, int k) const {
    const int64_t pitch = patch.packing->pitch;
    const Points points = inputs_;
    int64_t quad = 0;
    for (int corner : patch.packing->phases[0].cells) {
      const Vec* cells = packed_.first + corner;
      const auto read = [=](int y, int x) SDC_INLINE_LAMBDA { return cells[y * pitch + x]; };
      transform(cells_to_points, read, points.writer(k, quad++));
    }
  }

  // Calls body(quad, its first pixel in the patch).
  template <class Body>
  SDC_INLINE void for_each_quad(const Patch& patch, Body body) const {
    const int64_t quads = patch.positions.size();
    const int64_t width = width_;
    for (int64_t quad = 0, row = 0; quad < quads; row += 2 * width) {
      for (int64_t x = 0; x < width; x += 2)
        body(quad++, row + x);
    }
  }

  void transform_results(const Patch& patch, int row, Vec* pixels) const {
    const Points points = results_;
    const int64_t width = width_;
    for_each_quad(patch, [=](int64_t quad, int64_t corner) SDC_INLINE_LAMBDA {
      const auto write = [=](int y, int x, Vec value)
                             SDC_INLINE_LAMBDA { pixels[corner + y * width + x] = value; };
      transform(points_to_pixels, points.reader(row, quad), write);
    });
  }

  void transform_values(const Patch& patch, int row) const {
    const Points points = results_;
    const int64_t width = width_;
    const Vec* pixels = packed_.first;
    for_each_quad(patch, [=](int64_t quad, int64_t corner) SDC_INLINE_LAMBDA {
      const auto read = [=](int y, int x)
                            SDC_INLINE_LAMBDA { return pixels[corner + y * width + x]; };
      transform(pixels_to_points, read, points.writer(row, quad));
    });
  }

  const Worker& worker_;
  const int index_;
  const Panel& panel_;
  const Range part_;
  const bool backward_;
  const Sweep& sweep_;  // Its pixels are quads.
  const std::vector<Patch>& patches_;
  const int width_;
  const int rows_;
  const int depth_;

  // Scratch.
  const Rows packed_;  // One channel.
  const Points inputs_;
  const Points results_;
  const Points weights_;  // Lanes run along the depth.
  const Points weight_grads_;
};

}  // namespace

void winograd_forward(const Worker& worker, int index) {
  for_each_own_panel(worker, index, PanelSide::kRows, [&](const Panel& panel, Range rows) {
    Winograd(worker, index, panel, rows).forward();
  });
}

void winograd_backward(const Worker& worker, int index) {
  for_each_own_panel(worker, index, PanelSide::kInputs, [&](const Panel& panel, Range inputs) {
    Winograd(worker, index, panel, inputs).backward();
  });
}

}  // namespace sdc
