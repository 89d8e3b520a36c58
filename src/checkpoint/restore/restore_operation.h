#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/coordinator/coordinator.h"
#include "checkpoint/repository/repository.h"
#include "checkpoint/restore/restore_tier.h"
#include "headrace/checkpointer.h"
#include "storage/storage.h"

namespace headrace {

// Implements Checkpointer::restore, and gives the step that it restored, if any. All ranks call it.
// It tries checkpoints in turn until one is intact, and tells `history` which it has read and which
// it has found damaged. With a `tier`, the steps on the nodes' disks count too, and are read first.
std::optional<std::int64_t> restore_from(const Repository& repository, const Planner& planner,
                                         const RestoreOptions& restore,
                                         const CheckpointerOptions& options,
                                         Coordinator& coordinator, JobHistory& history,
                                         RestoreTier* tier = nullptr);

// Carries out a plan for a checkpoint that the caller has opened at `path`. No other rank takes
// part, and damage is an error, since there is no other checkpoint to try.
void restore_opened(Checkpoint& checkpoint, RestorePlan plan, bool strict, const Path& path,
                    const std::function<void(const std::string&)>& warn);

}  // namespace headrace
