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
  int first_cell = 0;  // Those before it are left as they are.

  int64_t length() const { return packing.cells; }

  template <class Read>
  SDC_INLINE void operator()(int i, Read read) const {
    Vec* cells = to[i];
    for (const Packing::Copy& copy : packing.copies) {
      Vec* cell = cells + copy.cell;
      const int64_t first = origin + copy.position;
      const int64_t count = copy.count;
#pragma GCC unroll 2
      for (int64_t j = std::max(first_cell - copy.cell, 0); j < count; ++j)
        cell[j] = read(first + j);
    }
    for (const Packing::Halo& halo : packing.far_halos) {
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

  int64_t length() const { return positions.size(); }

  template <class Read>
  SDC_INLINE void operator()(int i, Read read) const {
    Vec* row = to[i];
    const int64_t first = positions.begin;
    const int64_t count = positions.size();
#pragma GCC unroll 2
    for (int64_t j = 0; j < count; ++j)
      row[j] = read(first + j);
  }
};

template <class Destination>
SDC_INLINE void copy_activated(const Worker& worker, ChannelRun run, const ChannelAffine& affine,
                               Activation kind, Vec fill, Destination destination) {
  const float* scales = affine.scale + run.channel;
  const float* shifts = affine.shift + run.channel;
  const Rows planes = worker.planes(run);
  const Vec alpha = splat(worker.node(run.value).alpha);
  const bool has_spare_lanes = !worker.live(run.value).all;
  const uint16_t* live = worker.live(run.value).lanes.data();
  const auto copy = [&](auto activation, auto is_masked) SDC_INLINE_LAMBDA {
    constexpr Activation kActivation = activation;
    constexpr bool kMasked = is_masked;
    for (int i = 0; i < run.size; ++i) {
      const Vec* raw = planes[i];
      const int64_t ahead = lookahead(planes, destination.length(), i + 1 == run.size);
      const Vec scale = splat(scales[i]);
      const Vec shift = splat(shifts[i]);
      destination(i, [=](int64_t p) SDC_INLINE_LAMBDA {
        __builtin_prefetch(raw + ahead + p);
        return masked<kMasked>(live, p, activate<kActivation>(raw[p] * scale + shift, alpha), fill);
      });
    }
  };
  dispatch<kActivations, 2>(kind, has_spare_lanes, copy);
}

void activate_rows(const Worker& worker, ChannelRun run, const ChannelAffine& affine,
                   Activation kind, Range positions, Rows to) {
  copy_activated(worker, run, affine, kind, Vec{}, IntoRows{.positions = positions, .to = to});
}

// Fills the halos whose vectors the packing holds already, for all channels at once. Small tiles
// are mostly halo.
void spread_halos(const Packing& packing, Rows to, int count, Vec fill = Vec{}) {
  for (const Packing::Halo& halo : packing.near_halos) {
    const LaneShift shift = *halo.shift;
    const int64_t from = halo.position;
    const int64_t cell = halo.cell;
    for (int i = 0; i < count; ++i)
      to[i][cell] = keep(shift.lanes, permute(to[i][from], shift.from), fill);
  }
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
    const int64_t ahead = lookahead(grads, destination.length(), i + 1 == run.size);
    const Vec scale = splat(scales[i]);
    destination(i, [=](int64_t p) SDC_INLINE_LAMBDA {
      __builtin_prefetch(grad + ahead + p);
      return masked<Masked>(live, p, grad[p] * scale);
    });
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
    const int64_t ahead = lookahead(grads, destination.length(), i + 1 == run.size);
    const Vec* raw = planes[i];
    const Vec scale = splat(affine.scale[run.channel + i]);
    const Vec slope = splat(affine.slope[run.channel + i]);
    const Vec offset = splat(affine.offset[run.channel + i]);
    destination(i, [=](int64_t p) SDC_INLINE_LAMBDA {
      __builtin_prefetch(grad + ahead + p);
      __builtin_prefetch(raw + ahead + p);
      return masked<Masked>(live, p, (grad[p] + (raw[p] * slope + offset)) * scale);
    });
  }
}

template <class Destination>
SDC_INLINE void copy_gradients(const Worker& worker, ChannelRun run, Destination destination) {
  dispatch<2>(!worker.live(run.value).all, [&](auto is_masked) SDC_INLINE_LAMBDA {
    const Node& node = worker.node(run.value);
    if (node.takes_statistics() && !node.derives_statistics()) {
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

void pack_values(const Worker& worker, ChannelRun run, const Patch& patch, Rows to, float fill,
                 int first_cell) {
  IntoPacking destination = into_packing(patch, to, splat(fill));
  destination.first_cell = first_cell;
  copy_activated(worker, run, worker.call.pending_affines[run.value],
                 worker.plan.nodes[run.value].value.pending_activation, splat(fill), destination);
  spread_halos(*patch.packing, to, run.size, splat(fill));
}

void pack_gradients(const Worker& worker, ChannelRun run, const Patch& patch, Rows to) {
  copy_gradients(worker, run, into_packing(patch, to));
  spread_halos(*patch.packing, to, run.size);
}

void pack_winners(const Worker& worker, ChannelRun run, const Patch& patch, Rows to) {
  const IntoPacking destination = into_packing(patch, to);
  for (int i = 0; i < run.size; ++i) {
    const Vec* taps = worker.plane(run.value, worker.node(run.value).channels + run.channel + i);
    destination(i, [=](int64_t p) { return taps[p]; });
  }
  spread_halos(*patch.packing, to, run.size);
}

void read_values(const Worker& worker, ChannelRun run, Range positions, Rows to) {
  activate_rows(worker, run, worker.call.pending_affines[run.value],
                worker.plan.nodes[run.value].value.pending_activation, positions, to);
}

void finish_values(const Worker& worker, ChannelRun run, Range positions) {
  activate_rows(worker, run, worker.call.own_affines[run.value], worker.node(run.value).activation,
                positions, worker.planes(run, positions));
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
