#pragma once

#include "headrace/checkpoint.h"
#include "headrace/checkpointer.h"

namespace headrace {

// Matches a State with a checkpoint by name. Nothing is written before the plan is accepted.
RestorePlan plan_restore(Checkpoint& checkpoint, State& state, const RestoreOptions& options,
                         int rank, int ranks);

}  // namespace headrace
