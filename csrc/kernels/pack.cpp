#include "kernels/pack.h"

#include "kernels/activations.h"

namespace sdc {
namespace {

// A destination is called with a channel's index in its run, and with read(position), which gives
// one vector of that channel.
struct IntoPacking {
  const Packing& packing;
  int64_t origin;
  Rows to;
  Vec fill;

  template <class Read>
  SDC_INLINE void operator()(int i, Read read) const {
    Vec* cells = to[i];
    for (const Packing::Copy& copy : packing.copies) {
      Vec* cell = cells + copy.cell;
      const int64_t first = origin + copy.position;
      const int64_t count = copy.count;
      for (int64_t j = 0; j < count; ++j)
        cell[j] = read(first + j);
    }
    for (const Packing::Halo& halo : packing.halos) {
      const Vec moved = permute(read(origin + halo.position), halo.shift->from);
      cells[halo.cell] = keep(halo.shift->lanes, moved, fill);
    }
  }
};

SDC_INLINE IntoPacking into_packing(const Patch& patch, Rows to, Vec fill = Vec{}) {
  return {.packing = *patch.packing, .origin = patch.origin, .to = to, .fill = fill};
}

struct IntoRows {
  Range positions;
  Rows to;

  template <class Read>
  SDC_INLINE void operator()(int i, Read read) const {
    Vec* row = to[i];
    for (int64_t j = 0; j < positions.size(); ++j)
      row[j] = read(positions.begin + j);
  }
};

template <class Destination>
SDC_INLINE void copy_values(const Worker& worker, ChannelRun run, Vec fill,
                            Destination destination) {
  const ChannelAffine& affine = worker.call.pending_affines[run.value];
  const float* scales = affine.scale + run.channel;
  const float* shifts = affine.shift + run.channel;
  const Rows planes = worker.planes(run);
  const bool has_spare_lanes = !worker.live(run.value).all;
  const uint16_t* live = worker.live(run.value).lanes.data();
  const auto copy = [&](auto activation, auto is_masked) SDC_INLINE_LAMBDA {
    constexpr Activation kActivation = activation;
    constexpr bool kMasked = is_masked;
    for (int i = 0; i < run.size; ++i) {
      const Vec* raw = planes[i];
      const Vec scale = splat(scales[i]);
      const Vec shift = splat(shifts[i]);
      destination(i, [=](int64_t p) SDC_INLINE_LAMBDA {
        return masked<kMasked>(live, p, activate<kActivation>(raw[p] * scale + shift), fill);
      });
    }
  };
  dispatch<kActivations, 2>(worker.plan.nodes[run.value].value.pending_activation, has_spare_lanes,
                            copy);
}

// Through an affine that does not depend on the batch.
template <bool Masked, class Destination>
SDC_INLINE void copy_scaled_gradients(const Worker& worker, ChannelRun run,
                                      Destination destination) {
  const float* scales = worker.call.own_affines[run.value].scale + run.channel;
  const Rows grads = worker.gradients(run);
  const uint16_t* live = worker.live(run.value).lanes.data();
  for (int i = 0; i < run.size; ++i) {
    const Vec* grad = grads[i];
    const Vec scale = splat(scales[i]);
    destination(
        i, [=](int64_t p) SDC_INLINE_LAMBDA { return masked<Masked>(live, p, grad[p] * scale); });
  }
}

// Through batch statistics.
template <bool Masked, class Destination>
SDC_INLINE void copy_normed_gradients(const Worker& worker, ChannelRun run,
                                      Destination destination) {
  const ChannelAffine affine = worker.call.own_affines[run.value];
  const Rows grads = worker.gradients(run);
  const Rows planes = worker.planes(run);
  const uint16_t* live = worker.live(run.value).lanes.data();
  for (int i = 0; i < run.size; ++i) {
    const Vec* grad = grads[i];
    const Vec* raw = planes[i];
    const Vec scale = splat(affine.scale[run.channel + i]);
    const Vec slope = splat(affine.slope[run.channel + i]);
    const Vec offset = splat(affine.offset[run.channel + i]);
    destination(i, [=](int64_t p) SDC_INLINE_LAMBDA {
      return masked<Masked>(live, p, (grad[p] + (raw[p] * slope + offset)) * scale);
    });
  }
}

template <class Destination>
SDC_INLINE void copy_gradients(const Worker& worker, ChannelRun run, Destination destination) {
  dispatch<2>(!worker.live(run.value).all, [&](auto is_masked) SDC_INLINE_LAMBDA {
    if (worker.node(run.value).takes_statistics()) {
      copy_normed_gradients<is_masked>(worker, run, destination);
    } else {
      copy_scaled_gradients<is_masked>(worker, run, destination);
    }
  });
}

}  // namespace

void fill_padding(const Packing& packing, Rows to, int count, float fill) {
  for (int i = 0; i < count; ++i) {
    for (int cell : packing.padding)
      to[i][cell] = splat(fill);
  }
}

void pack_values(const Worker& worker, ChannelRun run, const Patch& patch, Rows to, float fill) {
  copy_values(worker, run, splat(fill), into_packing(patch, to, splat(fill)));
}

void pack_gradients(const Worker& worker, ChannelRun run, const Patch& patch, Rows to) {
  copy_gradients(worker, run, into_packing(patch, to));
}

void pack_winners(const Worker& worker, ChannelRun run, const Patch& patch, Rows to) {
  const IntoPacking destination = into_packing(patch, to);
  for (int i = 0; i < run.size; ++i) {
    const Vec* taps = worker.plane(run.value, worker.node(run.value).channels + run.channel + i);
    destination(i, [=](int64_t p) { return taps[p]; });
  }
}

void read_values(const Worker& worker, ChannelRun run, Range positions, Rows to) {
  copy_values(worker, run, Vec{}, IntoRows{.positions = positions, .to = to});
}

void read_gradients(const Worker& worker, ChannelRun run, Range positions, Rows to) {
  copy_gradients(worker, run, IntoRows{.positions = positions, .to = to});
}

Rows view_values(const Worker& worker, ChannelRun run, Range positions, Rows scratch) {
  if (!worker.plan.nodes[run.value].value.is_raw())
    return worker.planes(run, positions);
  read_values(worker, run, positions, scratch);
  return scratch;
}

Rows view_gradients(const Worker& worker, ChannelRun run, Range positions, Rows scratch) {
  const bool unchanged =
      worker.node(run.value).norm == NormKind::kNone && worker.live(run.value).all;
  if (unchanged || worker.plan.nodes[run.value].gradient.affine_in_place)
    return worker.gradients(run, positions);
  read_gradients(worker, run, positions, scratch);
  return scratch;
}

}  // namespace sdc
