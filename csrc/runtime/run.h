// Runs a plan forward or backward on OpenMP's threads.
#pragma once

#include "plan/plan.h"
#include "runtime/arguments.h"

namespace sdc {

int64_t saved_bytes(const Plan& plan);
int64_t workspace_bytes(const Plan& plan, bool backward);

void run(const Plan& plan, const Arguments& arguments);

}  // namespace sdc
