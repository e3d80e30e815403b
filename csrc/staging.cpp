#include "staging.h"

namespace sdc {
namespace {

// Calls body(mask), where mask(position, x) replaces the spare lanes of x.
template <class Body>
SDC_INLINE void with_mask(const uint16_t* live, Vec fill, Body body) {
  if (live) {
    body([=](int64_t position, Vec x) SDC_INLINE_LAMBDA { return keep(live[position], x, fill); });
  } else {
    body([](int64_t, Vec x) SDC_INLINE_LAMBDA { return x; });
  }
}

// Both call copy(i, read) for each channel of a run, where read(position) gives one vector.
template <class Copy>
SDC_INLINE void with_values(const Worker& worker, Run run, Vec fill, Copy copy) {
  const Affine& affine = worker.shared.affines[run.value];
  const float *scales = affine.scale + run.channel, *shifts = affine.shift + run.channel;
  const Rows planes = worker.planes(run);
  dispatch<kActivations>(worker.plan.nodes[run.value].activation, [&](auto kind) SDC_INLINE_LAMBDA {
    with_mask(worker.live(run.value).unless_all(), fill, [&](auto mask) SDC_INLINE_LAMBDA {
      for (int i = 0; i < run.count; ++i) {
        const Vec *raw = planes[i], scale = splat(scales[i]), shift = splat(shifts[i]);
        copy(i, [=](int64_t p) SDC_INLINE_LAMBDA {
          return mask(p, activate<decltype(kind)::value>(raw[p] * scale + shift));
        });
      }
    });
  });
}

template <class Copy>
SDC_INLINE void with_gradients(const Worker& worker, Run run, Copy copy) {
  const Affine affine = worker.shared.affines[run.value];
  const Rows grads = worker.gradients(run);
  with_mask(worker.live(run.value).unless_all(), Vec{}, [&](auto mask) SDC_INLINE_LAMBDA {
    if (worker.node(run.value).norm != Norm::kBatch) {
      for (int i = 0; i < run.count; ++i) {
        const Vec *grad = grads[i], scale = splat(affine.scale[run.channel + i]);
        copy(i, [=](int64_t p) SDC_INLINE_LAMBDA { return mask(p, grad[p] * scale); });
      }
      return;
    }
    const Rows planes = worker.planes(run);
    for (int i = 0, c = run.channel; i < run.count; ++i, ++c) {
      const Vec *grad = grads[i], *raw = planes[i];
      const Vec scale = splat(affine.scale[c]);
      const Vec slope = splat(affine.slope[c]), offset = splat(affine.offset[c]);
      copy(i, [=](int64_t p) SDC_INLINE_LAMBDA {
        return mask(p, (grad[p] + (raw[p] * slope + offset)) * scale);
      });
    }
  });
}

SDC_INLINE auto into_windows(const Patch& patch, Rows to, Vec fill) {
  return [&window = *patch.window, origin = int64_t{patch.origin}, to, fill](int i, auto read)
             SDC_INLINE_LAMBDA {
               Vec* cells = to[i];
               for (const Window::Segment& segment : window.segments) {
                 Vec* cell = cells + segment.cell;
                 const int64_t first = origin + segment.position;
                 for (int64_t j = 0, count = segment.count; j < count; ++j)
                   cell[j] = read(first + j);
               }
               for (const Window::Halo& halo : window.halos) {
                 const Vec moved = permute(read(origin + halo.position), halo.shift->from);
                 cells[halo.cell] = keep(halo.shift->lanes, moved, fill);
               }
             };
}

SDC_INLINE auto into_rows(Range positions, Rows to) {
  return [=](int i, auto read) SDC_INLINE_LAMBDA {
    Vec* row = to[i];
    for (int64_t j = 0; j < positions.size(); ++j) row[j] = read(positions.begin + j);
  };
}

// Several sets of accumulators hide the latency of adding to them.
constexpr int kSets = 4;

// Calls step(index, set) over a range.
template <class Step>
SDC_INLINE void alternate(Range range, Step step) {
  int64_t p = range.begin;
  for (; p + kSets <= range.end; p += kSets)
    unroll<kSets>([&](auto set) SDC_INLINE_LAMBDA { step(p + set, set); });
  for (; p < range.end; ++p) step(p, 0);
}

// The totals of two kinds of accumulators, in lanes 0 and 1.
SDC_INLINE Vec totals(const Vec (&a)[kSets], const Vec (&b)[kSets]) {
  Vec both[] = {(a[0] + a[1]) + (a[2] + a[3]), (b[0] + b[1]) + (b[2] + b[3])};
  return sum_lanes<2>(both);
}

// The sums of the distances from the pivot and of their squares, in lanes 0 and 1.
SDC_INLINE Vec sums_about(float pivot, const Vec* plane, Range positions, const uint16_t* live) {
  Vec sum[kSets] = {}, squares[kSets] = {};
  with_mask(live, Vec{}, [&](auto mask) SDC_INLINE_LAMBDA {
    alternate(positions, [&](int64_t p, int set) SDC_INLINE_LAMBDA {
      const Vec distance = mask(p, plane[p] - pivot);
      sum[set] += distance, squares[set] += distance * distance;
    });
  });
  return totals(sum, squares);
}

}  // namespace

void blank_windows(const Window& window, Rows to, int count, float fill) {
  for (int i = 0; i < count; ++i)
    for (int cell : window.blanks) to[i][cell] = splat(fill);
}

void stage_values(const Worker& worker, Run run, const Patch& patch, Rows to, float fill) {
  with_values(worker, run, splat(fill), into_windows(patch, to, splat(fill)));
}

void stage_gradients(const Worker& worker, Run run, const Patch& patch, Rows to) {
  with_gradients(worker, run, into_windows(patch, to, Vec{}));
}

void stage_winners(const Worker& worker, Run run, const Patch& patch, Rows to) {
  for (int i = 0; i < run.count; ++i) {
    const Vec* taps = worker.plane(run.value, worker.node(run.value).channels + run.channel + i);
    into_windows(patch, to, Vec{})(i, [=](int64_t p) { return taps[p]; });
  }
}

void read_values(const Worker& worker, Run run, Range positions, Rows to) {
  with_values(worker, run, Vec{}, into_rows(positions, to));
}

void read_gradients(const Worker& worker, Run run, Range positions, Rows to) {
  with_gradients(worker, run, into_rows(positions, to));
}

Rows view_values(const Worker& worker, Run run, Range positions, Rows scratch) {
  if (worker.plan.nodes[run.value].plain) return worker.planes(run, positions);
  read_values(worker, run, positions, scratch);
  return scratch;
}

Rows view_gradients(const Worker& worker, Run run, Range positions, Rows scratch) {
  const NodePlan& plan = worker.plan.nodes[run.value];
  if (plan.settled || (worker.node(run.value).norm == Norm::kNone && worker.live(run.value).all))
    return worker.gradients(run, positions);
  read_gradients(worker, run, positions, scratch);
  return scratch;
}

void deposit(const Worker& worker, Run run, Range positions, Rows from) {
  const Node& node = worker.node(run.value);
  if (!node.needs_grad) return;
  const NodePlan& plan = worker.plan.nodes[run.value];
  const Affine affine = worker.shared.affines[run.value];
  const Rows grads = worker.gradients(run, positions);
  // Where nothing depends on the raw results, they may not be there, and any numbers will do.
  const Rows planes = plan.needs_raw && plan.completer < 0 ? worker.planes(run, positions) : from;
  const LiveLanes& lanes = worker.live(run.value);
  const uint16_t* live = lanes.all ? nullptr : &lanes.lanes[positions.begin];
  const bool direct = deposits_directly(worker, run.value), uncached = node.uncached;
  dispatch<kActivations>(direct ? kLinear : node.activation, [&](auto kind) SDC_INLINE_LAMBDA {
    with_mask(live, Vec{}, [&](auto mask) SDC_INLINE_LAMBDA {
      dispatch<2>(run.overwrite, [&](auto overwrite) SDC_INLINE_LAMBDA {
        for (int i = 0, c = run.channel; i < run.count; ++i, ++c) {
          const Vec *given = from[i], *raw = planes[i];
          const Vec scale = splat(affine.scale[c]), shift = splat(affine.shift[c]);
          const Vec center = splat(affine.center[c]);
          Vec *grad = grads[i], plain[kSets] = {}, weighted[kSets] = {};
          alternate({0, positions.size()}, [&](int64_t p, int set) SDC_INLINE_LAMBDA {
            const Vec z = raw[p];
            const Vec g = mask(p, chain_rule<decltype(kind)::value>(z * scale + shift, given[p]));
            plain[set] += g, weighted[set] += g * (z - center);
            store(grad + p, overwrite ? g : grad[p] + g, overwrite && uncached);
          });
          if (direct || !plan.summed) continue;
          const Vec both = totals(plain, weighted);
          GradientSums& sums = worker.sums[plan.first_channel + c];
          sums.plain += both[0], sums.weighted += both[1];
        }
      });
    });
  });
}

void merge_moments(Moments& moments, Vec totals, const Vec* plane, Range positions,
                   const LiveLanes& live) {
  const int count = live.count(positions);
  // Pivots start at zero, and move only if the first values lie several deviations from it.
  if (moments.count == 0 && totals[0] * totals[0] > 0.8f * float(count) * totals[1]) {
    const float mean = totals[0] / float(count);
    moments.pivot = mean, totals = sums_about(mean, plane, positions, live.unless_all());
  }
  moments.count += count, moments.sum += totals[0], moments.squares += totals[1];
}

void add_moments(const Worker& worker, Run run, Range positions, int strip, bool first) {
  if (worker.node(run.value).norm != Norm::kBatch || worker.shared.backward) return;
  const LiveLanes& live = worker.live(run.value);
  const Rows planes = worker.planes(run);
  Moments* moments = worker.moments(run.value, strip) + run.channel;
  for (int i = 0; i < run.count; ++i) {
    if (first) moments[i] = {};
    const Vec totals = sums_about(float(moments[i].pivot), planes[i], positions, live.unless_all());
    merge_moments(moments[i], totals, planes[i], positions, live);
  }
}

}  // namespace sdc
