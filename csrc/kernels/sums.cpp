#include "kernels/sums.h"

#include "kernels/activations.h"
#include "kernels/pack.h"

namespace sdc {
namespace {

// Several sets of accumulators hide the latency of adding to them.
constexpr int kSets = 4;

// Calls step(index, set) over a range.
template <class Step>
SDC_INLINE void alternate(Range range, Step step) {
  int64_t p = range.begin;
  for (; p + kSets <= range.end; p += kSets)
    unroll<kSets>([&](auto set) SDC_INLINE_LAMBDA { step(p + set, set); });
  for (; p < range.end; ++p)
    step(p, 0);
}

// The totals of two kinds of accumulators, in lanes 0 and 1.
SDC_INLINE Vec totals(const Vec (&a)[kSets], const Vec (&b)[kSets]) {
  Vec both[] = {(a[0] + a[1]) + (a[2] + a[3]), (b[0] + b[1]) + (b[2] + b[3])};
  return sum_lanes<2>(both);
}

// The sums of the distances from the pivot and of their squares, in lanes 0 and 1.
SDC_INLINE Vec sums_about(float pivot, const Vec* plane, Range positions, const LiveLanes& lanes) {
  const uint16_t* live = lanes.lanes.data();
  Vec sum[kSets] = {};
  Vec squares[kSets] = {};
  dispatch<2>(!lanes.all, [&](auto is_masked) SDC_INLINE_LAMBDA {
    constexpr bool kMasked = is_masked;
    alternate(positions, [&](int64_t p, int set) SDC_INLINE_LAMBDA {
      const Vec distance = masked<kMasked>(live, p, plane[p] - pivot);
      sum[set] += distance;
      squares[set] += distance * distance;
    });
  });
  return totals(sum, squares);
}

// What becomes of the gradient that the planes hold already.
enum class Earlier { kNone, kActivated, kUnactivated };

// The operands of `pass_back`. Each starts at the first channel and the first position.
struct PassBack {
  int channels;
  int positions;
  Rows given;
  Rows raw;
  Rows grads;
  const float* scales;
  const float* shifts;
  const float* centers;
  float alpha;
  const uint16_t* live;
  ChannelSums* sums;  // Null if none are wanted.
  bool uncached;

  template <Activation Kind, bool Masked, Earlier Held>
  static void run(const PassBack& given) {
    const PassBack own = given;  // A copy stays in registers across stores.
    for (int i = 0; i < own.channels; ++i)
      own.run_channel<Kind, Masked, Held>(i);
  }

  template <Activation Kind, bool Masked, Earlier Held>
  SDC_INLINE void run_channel(int i) const {
    const Vec* from = given[i];
    const Vec* results = raw[i];
    Vec* to = grads[i];
    const Vec* next_results = results + lookahead(raw, positions, i + 1 == channels);
    const Vec* next_grads =
        uncached ? next_results : to + lookahead(grads, positions, i + 1 == channels);
    const Vec scale = splat(scales[i]);
    const Vec shift = splat(shifts[i]);
    const Vec center = splat(centers[i]);
    Vec plain[kSets] = {};
    Vec weighted[kSets] = {};
    alternate({0, positions}, [&](int64_t p, int set) SDC_INLINE_LAMBDA {
      if (set * sizeof(Vec) % kCacheLine == 0) {
        __builtin_prefetch(next_results + p);
        __builtin_prefetch(next_grads + p);
      }
      const Vec z = results[p];
      const Vec sum = Held == Earlier::kUnactivated ? from[p] + to[p] : from[p];
      const Vec g =
          masked<Masked>(live, p, activate_backward<Kind>(z * scale + shift, splat(alpha), sum));
      plain[set % kSumSets] += g;
      weighted[set % kSumSets] += g * (z - center);
      store(to + p, Held == Earlier::kActivated ? to[p] + g : g,
            Held == Earlier::kNone && uncached);
    });
    if (!sums)
      return;
    const Vec both = totals(plain, weighted);
    sums[i].plain += both[0];
    sums[i].weighted += both[1];
  }

  static constexpr int kSumSets = kRegisters == 32 ? kSets : 2;
};

// By activation, then by mask, then by what is held.
constexpr auto kPassBacks = table<kActivations * 2 * 3>(
    []<int I>() { return PassBack::run<Activation(I / 6), I / 3 % 2, Earlier(I % 3)>; });

}  // namespace

void pass_back(const Worker& worker, ChannelRun run, Range positions, Rows from) {
  const Node& node = worker.node(run.value);
  if (!node.needs_grad)
    return;
  const NodePlan& plan = worker.plan.nodes[run.value];
  const ChannelAffine& affine = worker.call.own_affines[run.value];
  const LiveLanes& live = worker.live(run.value);
  const bool unchanged = passes_back_unchanged(worker, run);
  const bool summed = plan.gradient.needs_sums && !unchanged;
  // Where nothing depends on the raw results, they may not be there, and any numbers will do.
  const bool reads_raw = plan.gradient.reads_raw && !unchanged;
  const PassBack operands{
      .channels = run.size,
      .positions = positions.size(),
      .given = from,
      .raw = reads_raw ? worker.planes(run, positions) : from,
      .grads = worker.gradients(run, positions),
      .scales = affine.scale + run.channel,
      .shifts = affine.shift + run.channel,
      .centers = affine.center + run.channel,
      .alpha = node.alpha,
      .live = &live.lanes[positions.begin],
      .sums = summed ? worker.sums + plan.first_channel + run.channel : nullptr,
      .uncached = node.uncached && run.overwrite && plan.gradient.shared_with < 0};
  const Activation activation = unchanged ? Activation::kNone : node.activation;
  const Earlier held = run.overwrite   ? Earlier::kNone
                       : run.completes ? Earlier::kUnactivated
                                       : Earlier::kActivated;
  kPassBacks[(int(activation) * 2 + !live.all) * 3 + int(held)](operands);
}

void merge_moments(ChannelMoments& moments, Vec totals, const Vec* plane, Range positions,
                   const LiveLanes& live) {
  const int count = live.count(positions);
  // Pivots start at zero, and move only if the first values lie several deviations from it.
  if (moments.count == 0 && totals[0] * totals[0] > 0.8f * float(count) * totals[1]) {
    const float mean = totals[0] / float(count);
    moments.pivot = mean;
    totals = sums_about(mean, plane, positions, live);
  }
  moments.count += count;
  moments.sum += totals[0];
  moments.squares += totals[1];
}

void take_results(const Worker& worker, ChannelRun run, Range positions, bool first) {
  if (worker.plan.nodes[run.value].value.contents == Contents::kFinished)
    finish_values(worker, run, positions);
  const Node& node = worker.node(run.value);
  if (node.is_windowed() ? !worker.window.measures
                         : !node.takes_statistics() || worker.call.backward)
    return;
  const LiveLanes& live = worker.live(run.value);
  const Rows planes = worker.planes(run);
  ChannelMoments* moments = worker.moments(run.value) + run.channel;
  for (int i = 0; i < run.size; ++i) {
    if (first && worker.window.index == 0)
      moments[i] = {};
    const Vec totals = sums_about(float(moments[i].pivot), planes[i], positions, live);
    merge_moments(moments[i], totals, planes[i], positions, live);
  }
}

}  // namespace sdc
