// Runs a plan's forward or backward pass on a pool of threads.
#pragma once

#include "plan.h"
#include "tensor.h"

namespace sdc {

int64_t saved_bytes(const Plan& plan);
int64_t workspace_bytes(const Plan& plan, bool backward);

// Both buffers must be aligned to this.
constexpr int kAlignment = 64;

void run(const Plan& plan, const Arguments& arguments, bool backward);

}  // namespace sdc
