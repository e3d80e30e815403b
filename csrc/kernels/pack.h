// Copying from planes into a thread's scratch. Values go through their affine and activation on the
// way, gradients go back through the affine, and lanes that hold no real pixel are cleared.
#pragma once

#include "runtime/worker.h"

namespace sdc {

// How far ahead a loop over `count` vectors of each row should prefetch: into the next row, which
// the hardware cannot foresee, or else further along its own.
inline int64_t lookahead(Rows rows, int64_t count, bool is_last_row) {
  constexpr int64_t kLongRow = 8192 / sizeof(Vec);
  return count > kLongRow || is_last_row ? kLongRow / 2 : rows.pitch;
}

// Fills the cells that no plane has data for, in `count` packed channels.
void fill_padding(const Packing& packing, Rows to, int count, float fill = 0);

// Each fills the other cells: with values, with raw results' gradients, or with a max pool's taps.
void pack_values(const Worker& worker, ChannelRun run, const Patch& patch, Rows to, float fill = 0,
                 int first_cell = 0);
void pack_gradients(const Worker& worker, ChannelRun run, const Patch& patch, Rows to);
void pack_winners(const Worker& worker, ChannelRun run, const Patch& patch, Rows to);

// The same for a range of positions, with no padding.
void read_values(const Worker& worker, ChannelRun run, Range positions, Rows to);
void read_gradients(const Worker& worker, ChannelRun run, Range positions, Rows to);

// Replaces raw results by values, in their planes.
void finish_values(const Worker& worker, ChannelRun run, Range positions);

// As `read_values` and `read_gradients`, but the planes themselves where they need no change. Spare
// lanes of values are then finite but not zero.
Rows view_values(const Worker& worker, ChannelRun run, Range positions, Rows scratch);
Rows view_gradients(const Worker& worker, ChannelRun run, Range positions, Rows scratch);

}  // namespace sdc
