// Decides which planes are saved for backward, and fits the others into as little space as their
// lifetimes allow.
#pragma once

#include "plan/plan.h"

namespace sdc {

// Fills in every Storage and Recall, and the plan's vector counts. Throws bad_alloc if those are
// beyond any machine.
void plan_memory(Plan& plan);

}  // namespace sdc
