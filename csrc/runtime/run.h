// Runs a plan forward or backward on OpenMP's threads.
#pragma once

#include "plan/plan.h"
#include "runtime/arguments.h"

namespace sdc {

int64_t saved_bytes(const Plan& plan);
int64_t workspace_bytes(const Plan& plan, bool backward, bool keeps_saved);

// Returns how often the first thread met others.
int run(const Plan& plan, const Arguments& arguments);

}  // namespace sdc
