// A 1x1 conv that only a depthwise conv reads can exist one window of rows at a time, in cache. The
// depthwise conv takes each window as it would a thread's share.
#pragma once

#include "plan/plan.h"

namespace sdc {

// Finds the positions of each window, once the reader has its sweeps, and sizes what holds them.
void plan_windows(Plan& plan, int index);

}  // namespace sdc
