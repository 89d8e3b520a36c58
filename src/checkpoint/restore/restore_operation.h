// Choosing and reading a checkpoint among those of a directory.
#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/council.h"
#include "checkpoint/repository/repository.h"
#include "headrace/checkpointer.h"
#include "storage/storage.h"

namespace headrace {

// See Checkpointer::restore. Rank 0 chooses each checkpoint that is tried, and tells its `history`
// what it has read and found damaged.
std::optional<std::int64_t> restore_from(const Repository& repository, const Planner& planner,
                                         const RestoreOptions& restore,
                                         const CheckpointerOptions& options, Council& council,
                                         JobHistory& history);

}  // namespace headrace
